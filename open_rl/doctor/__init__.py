"""`open-rl doctor`: takes this machine and perhaps a config, and gives a verdict for each check.

A check is a function that returns what it measured, and raises if that is wrong. `runner` gives
each a process of its own, so that a crash in one hides nothing about the others.
"""
