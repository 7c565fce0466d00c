# Teaches a 135M model to give a sum within 16 tokens. It takes minutes on two CPU cores.
# `open-rl init` writes the same config and data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/quickstart
steps: 10
seed: 0
data: {train: configs/quickstart/train.jsonl, eval: configs/quickstart/test.jsonl}
reward: math
rollout: {prompts_per_step: 8, samples_per_prompt: 8, max_tokens: 16}
optim: {lr: 1e-5}
eval: {every: 5}
checkpoint: {every: 5, keep: 1}
