"""Runs first in every Python process that a test starts.

Importing torch makes millions of lasting objects. The collector's passes over them, during the imports
and again at exit, take a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
