"""Runs first in each process that the tests start. The collector would take 40% of importing torch and leaving."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
