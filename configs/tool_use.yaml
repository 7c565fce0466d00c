# Teaches a 135M model to use a calculator for products. It takes minutes on two CPU cores.
# Run `open-rl train configs/sft.yaml` first, or `make tool-use` for both.
model: runs/sft/hf
run_dir: runs/tool_use
steps: 6
data: {train: configs/tool_use/train.jsonl, eval: configs/tool_use/test.jsonl}
tools: [calculator]
reward: math
rollout: {prompts_per_step: 4, samples_per_prompt: 8, max_tokens: 80, max_turns: 3, max_staleness: 1}
optim: {lr: 1e-5}
checkpoint: {keep: 1}
