"""The tools and environments that a config can name without any code of the user's.

The tools, `calculator` and `python`, take a model's arguments and return text. The environments,
`reasoning_gym` and `openenv`, take a row and the model's replies, and return `Feedback`.
"""
