"""python alone.py SCRIPT...: runs it as if KERAS_BACKEND were the only framework installed.

Keras imports whatever it finds. Hiding the rest saves time, and shows that plait needs none of it.
"""

import gc
import os
import runpy
import sys
from importlib.machinery import PathFinder

OPTIONAL = {"jax", "matplotlib", "pandas", "sklearn", "tensorflow", "torch"}
HIDDEN = OPTIONAL - {os.environ["KERAS_BACKEND"]}


class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in HIDDEN else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
gc.set_threshold(100_000)  # or collections take much of the time of the imports
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
