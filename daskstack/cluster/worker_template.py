"""Preloaded by the fork server, so that every local worker starts with its libraries imported."""

import os
from contextlib import suppress

import numpy as np

from daskstack.importing import import_without_gc

for _name in ("daskstack.execution.dask_executor", "daskstack.estimators", "lightgbm", "numba"):
    # The task that needs a broken library reports the import error.
    with suppress(Exception):
        import_without_gc(_name)

# Otherwise unseeded estimators would draw the same numbers on every worker.
os.register_at_fork(after_in_child=np.random.seed)
