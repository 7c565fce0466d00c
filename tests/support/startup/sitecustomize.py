"""Run by each Python that a test starts, to spare it most collections of garbage.

Those are a quarter of the time of importing torch, and most of the seconds that it takes to exit.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
