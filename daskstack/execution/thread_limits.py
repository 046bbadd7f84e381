"""Limiting the BLAS and OpenMP thread pools to one thread while a task runs."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from daskstack.data.memory import reuse_freed_memory

# Importing any of these can load another native thread pool.
_THREADED_LIBRARIES = ("scipy.linalg", "sklearn", "lightgbm", "xgboost", "torch")

_lock = threading.Lock()
_thread_state = threading.local()
_process_settings = ExitStack()
_active_task_count = 0


def is_thread_limited() -> bool:
    return getattr(_thread_state, "is_limited", False)


@contextmanager
def limit_threads() -> Iterator[None]:
    """The BLAS and malloc settings are per process, so the last task to exit restores them."""
    global _active_task_count
    if is_thread_limited():
        yield
        return
    with _lock:
        controller = _get_controller(tuple(name in sys.modules for name in _THREADED_LIBRARIES))
        if not _active_task_count:
            _limit_blas(controller)
            _process_settings.enter_context(reuse_freed_memory())
        _active_task_count += 1
    _thread_state.is_limited = True
    try:
        with controller.limit(limits=1):
            yield
    finally:
        _thread_state.is_limited = False
        with _lock:
            _active_task_count -= 1
            if not _active_task_count:
                _process_settings.close()


@cache
def _get_controller(imported: tuple[bool, ...]) -> ThreadpoolController:
    """Scan the loaded thread pools once for each set of `imported` libraries."""
    return ThreadpoolController()


@cache
def _get_blas_thread(process_id: int) -> ThreadPoolExecutor:
    """One per process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(1, "daskstack-blas")


def _limit_blas(controller: ThreadpoolController) -> None:
    """Only the thread that limited OpenBLAS can restore it, so a dedicated thread does both."""
    thread, limit = _get_blas_thread(os.getpid()), ExitStack()
    thread.submit(lambda: limit.enter_context(controller.limit(limits=1, user_api="blas"))).result()
    _process_settings.callback(lambda: thread.submit(limit.close).result())
