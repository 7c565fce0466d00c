# Supervised fine-tuning: shows a 135M model how a tool is called. The warm start of tool_use.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/sft
objective: sft
steps: 16
data: {train: configs/tool_use/sft.jsonl, eval: configs/tool_use/sft_test.jsonl}
chat: {template: configs/tool_use/chat_template.jinja}  # SmolLM2's own has no place for tools.
tools: [calculator]
sft: {conversations_per_step: 16}
optim: {lr: 1e-4, schedule: linear}
checkpoint: {keep: 1}
