"""Takes data sources, such as files and Hub datasets, and gives tokenised tasks.

`sources` reads raw rows, `rows` finds the prompt and the answer in each, and `tasks` tokenises the
prompts. `screening` decides what happens to bad rows. During training, `order` and `curriculum`
choose which task is drawn next.
"""
