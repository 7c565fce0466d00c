# OLMo 3 7B on maths and code, on 4 nodes of 8 GPUs. The code runs under bubblewrap.
model: allenai/Olmo-3-7B-Instruct-DPO  # OLMo 3 Instruct as it was before RL.
steps: 500
data:
  train:
    - {name: math, path: hamishivi/DAPO-Math-17k-Processed_filtered, weight: 1}
    - {name: code, path: hamishivi/rlvr_acecoder_filtered_filtered, weight: 1}
  eval: {aime_2025: {path: MathArena/aime_2025, split: train}}  # All 30 problems are in `train`.
  system_prompt: >-
    Work through the problem. If it asks for code, end with one block of Python that needs only the
    standard library, NumPy or SymPy. Otherwise end with the answer in \boxed{}, and box nothing else.
  max_prompt_tokens: 2048
  skip_long_prompts: true
  skip_bad_rows: true
# Not `auto`, since AIME's rows have no `dataset` column. `math` passes over the code rows.
reward: [{name: code, datasets: code}, math]
rollout: {prompts_per_step: 64, samples_per_prompt: 8, max_tokens: 8192}
objective: {clip_high: 0.272, advantages: centred}
resources: {nodes: 4, gpus_per_node: 8, ranks: 8, actors: 24}  # One node trains and three sample.
eval: {samples_per_prompt: 8, top_p: 0.95}
