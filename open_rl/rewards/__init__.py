"""Scores finished episodes with built-in verifiers and users' reward functions.

This package takes a task and its episodes, and gives a `Score` for each episode. `routing` decides
which rewards apply to a row, and `scorer` calls them and sums their values. Each reward runs in
worker processes of its own (`pool`, `function`), so a call that hangs can be killed.
"""
