"""Takes a config, and gives a finished run. This is the only package that reads all of a config.

`train` is the entry. It makes a `Plan` (with the checks in `preflight/`), fits that to the hardware
(`sizing/`), starts the other processes (`leader`), and builds each rank's Trainer (`assembly`).
"""
