"""Whether freed memory returns to the operating system, or is reused by the process."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_glibc = _libc if hasattr(_libc, "malloc_trim") else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_MMAP_THRESHOLD = 2**17


def release_free_memory() -> None:
    """Arrow's pool retains freed buffers, and glibc retains freed small allocations."""
    pa.allocate_buffer(1)  # mimalloc releases nothing from a thread that has never allocated
    pa.default_memory_pool().release_unused()
    if _glibc is not None:
        _glibc.malloc_trim(0)


def collect_garbage() -> None:
    gc.collect()
    release_free_memory()


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Suspend Dask's MALLOC_TRIM_THRESHOLD_, under which every temporary array page-faults.

    That variable has already fixed both thresholds, so they are restored exactly.
    """
    trim_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if _glibc is None or not trim_threshold.isdigit() or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    _glibc.mallopt(_M_TRIM_THRESHOLD, 2**25)
    _glibc.mallopt(_M_MMAP_THRESHOLD, 2**24)
    try:
        yield
    finally:
        _glibc.mallopt(_M_TRIM_THRESHOLD, int(trim_threshold))
        _glibc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)
