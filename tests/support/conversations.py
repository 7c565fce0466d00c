"""Conversations and settings for the tests of supervised fine-tuning."""

import tiny

SUPERVISED = {"objective": "sft", "reward": []}
# This template writes only the last assistant turn in full, so that a conversation forks.
FORGETFUL = tiny.TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else m.content[:1] }}"
)


def conversation(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
