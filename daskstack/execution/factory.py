"""Selecting the executor for a job."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from daskstack.execution.executor import Executor
from daskstack.execution.long_task import is_on_dask_worker
from daskstack.execution.thread_executor import ThreadExecutor
from daskstack.execution.thread_limits import is_thread_limited

if TYPE_CHECKING:
    from distributed import Client


@contextmanager
def open_executor(client: Client | None, n_jobs: int | None = None) -> Iterator[Executor]:
    """Yield an executor on `client`, else on the default client, else on `n_jobs` threads."""
    executor = _create_executor(client, n_jobs)
    with executor.open_session():
        try:
            yield executor
        except BaseException:
            executor.cancel_all()
            raise


def is_inside_task() -> bool:
    return is_thread_limited() or is_on_dask_worker()


def _create_executor(client: Client | None, n_jobs: int | None) -> Executor:
    if is_inside_task():
        # Tasks that wait for other tasks can occupy every thread of the cluster and deadlock.
        return ThreadExecutor(1)
    if client is None and "distributed" in sys.modules:
        with suppress(ValueError):
            client = sys.modules["distributed"].default_client()
    if client is None:
        return ThreadExecutor(n_jobs)
    from daskstack.execution.dask_executor import DaskExecutor

    return DaskExecutor(client)
