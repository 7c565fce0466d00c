"""`open-rl doctor` takes this machine and an optional config, and gives a verdict on each check.

A check is a function that returns a description of what it measured, and raises if the result is
wrong. `runner` runs each heavy check in a process of its own, so that a crash in one check does not
hide the results of the others.
"""
