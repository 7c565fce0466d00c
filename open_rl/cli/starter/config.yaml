# Teaches a 135M model to give a sum within 16 tokens. It takes minutes on two CPU cores.
# Any key can also be set on the command line, as in `steps=20 optim.lr=2e-6`.

model: HuggingFaceTB/SmolLM2-135M-Instruct  # A Hub name or a folder.
steps: 10

# A relative path would begin at the working directory, not at this file.
run_dir: $run_dir
data:  # Rows like {"question": "...", "answer": "18"}, as JSON lines, CSV or Parquet.
  train: $train
  eval: $test

reward: math  # Or exact, choice, code, judge, my_rewards.py:function, ...

rollout:
  prompts_per_step: 8
  samples_per_prompt: 8  # The model learns from how their rewards differ.
  max_tokens: 16  # Real problems need hundreds or thousands.

optim: {lr: 1e-5}  # Begin at 1e-6 for a larger model or a longer run.
eval: {every: 5}
checkpoint: {every: 5, keep: 1}
