"""Faster imports of large libraries, for processes that daskstack itself starts."""

import gc
import importlib
import sys
from types import ModuleType


def import_without_gc(name: str) -> ModuleType:
    """Import with the garbage collector disabled: an import allocates only long-lived objects."""
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
