# Qwen3-4B-Instruct does maths with a Python tool, on 8 GPUs. The tool runs under bubblewrap.
model: Qwen/Qwen3-4B-Instruct-2507
steps: 500
data:
  train: hamishivi/DAPO-Math-17k-Processed_filtered
  eval: {aime_2025: {path: MathArena/aime_2025, split: train}}  # All 30 problems are in `train`.
  system_prompt: >-
    Work through the problem, and call the python tool to calculate, search or check.
    End with the answer in \boxed{}, and box nothing else.
  max_prompt_tokens: 2048
  skip_long_prompts: true
  skip_bad_rows: true
tools: [python]
reward: math
rollout: {prompts_per_step: 16, samples_per_prompt: 8, max_tokens: 8192}  # Tool results count too.
resources: {gpus_per_node: 8, ranks: 4, actors: 4}
eval: {samples_per_prompt: 8, top_p: 0.95}
