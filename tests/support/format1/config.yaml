model: model
run_dir: run
steps: 2
seed: 0
data:
  train:
  - path: train.jsonl
    name: null
    subset: null
    split: null
    limit: null
  eval:
  - path: test.jsonl
    name: null
    subset: null
    split: null
    limit: null
  system_prompt: null
  wrap_prompts: false
  max_prompt_tokens: null
  skip_long_prompts: false
reward:
- name: rewards.py:digits
  weight: 1.0
  timeout: null
  workers: null
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_tokens: 8
  temperature: 1.0
  max_staleness: 0
  drop_equal_rewards: true
  refill: 4
  max_empty_steps: 10
objective:
  name: dapo
  clip_low: 0.2
  clip_high: 0.28
  normaliser: token
  advantages: standardised
  max_importance_weight: 2.0
  kl_coef: 0.0
optim:
  name: adamw
  lr: 0.002
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_steps: 0
  schedule: constant
trainer:
  precision: null
  pack_length: null
  compile: null
  activation_checkpointing: null
  max_logprob_gap: null
actor:
  backend: null
  kv_cache_gib: null
  max_requests: null
  timeout: 1800.0
  vllm_args: []
eval:
  every: 50
  samples_per_prompt: 4
  temperature: null
  top_p: 1.0
  top_k: 0
  max_tokens: null
  pass_reward: 1.0
checkpoint:
  every: 1
  keep: 3
  export_dtype: float32
wandb: null
