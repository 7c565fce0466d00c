# OLMo 2 1B on GSM8K, on one GPU.
model: allenai/OLMo-2-0425-1B-Instruct
run_dir: runs/gsm8k
steps: 200
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  skip_bad_rows: true
reward: math
rollout: {prompts_per_step: 8, samples_per_prompt: 16, max_tokens: 512}
optim: {lr: 1e-6}
