# Qwen3-4B-Base on DAPO-Math-17k, on 8 GPUs. After open-instruct's recipe of the same name.
model: Qwen/Qwen3-4B-Base
steps: 1000
data:
  # The original release repeats every problem about 100 times.
  train: hamishivi/DAPO-Math-17k-Processed_filtered
  eval: {aime_2025: {path: MathArena/aime_2025, split: train}}  # All 30 problems are in `train`.
  system_prompt: Work through the problem. End with the answer in \boxed{}, and box nothing else.
  max_prompt_tokens: 2048
  skip_long_prompts: true
  skip_bad_rows: true
reward: math
rollout: {prompts_per_step: 8, samples_per_prompt: 16, max_tokens: 8192, max_staleness: 4, refill: 4}
objective:
  clip_low: 0.2
  clip_high: 0.272
  advantages: centred
  normaliser: token
  max_importance_weight: 2
  kl_coef: 0
optim: {lr: 1e-6, schedule: constant}
trainer: {pack_length: 10240}
resources: {gpus_per_node: 8, ranks: 4, actors: 4}
eval: {every: 100, samples_per_prompt: 32, top_p: 0.95}
