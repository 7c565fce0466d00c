# Teaches a 135M model to answer a reading question within 16 tokens. Minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/quickstart
steps: 20
seed: 0
data: {train: configs/quickstart/train.jsonl, eval: configs/quickstart/test.jsonl}
reward: math
rollout: {prompts_per_step: 8, samples_per_prompt: 8, max_tokens: 16}
optim: {lr: 1e-5}
eval: {every: 10}
checkpoint: {every: 10, keep: 1}
