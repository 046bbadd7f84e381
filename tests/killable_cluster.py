"""A local cluster whose worker processes can be killed at a chosen task."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import dask
import distributed
from distributed.utils import get_mp_context

_PRELOADED_MODULES = ["dask_ml", "tests.fault_injection", "daskstack.cluster.worker_template"]
_DASK_CONFIG = {
    # By default, Dask tries for 30 seconds to connect to a worker that has just died.
    "distributed.comm.timeouts.connect": "5s",
    # By default, the cluster removes a worker that is killed twice in quick succession.
    "distributed.deploy.lost-worker-timeout": "24h",
}


class TaskTrigger(distributed.SchedulerPlugin):
    """Runs an action when the scheduler assigns a chosen task, independent of timing."""

    def __init__(self) -> None:
        self.set_trigger("", 0, None)

    def set_trigger(self, prefix: str, count: int, action: Callable[[str], object] | None) -> None:
        """Call `action` with the worker of the `count`-th task whose name starts with `prefix`."""
        self._prefix, self._count, self._action = prefix, count, action
        self.task_count, self.triggered_by = 0, ""

    async def start(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        name = dask.utils.key_split(key)
        if finish == "processing" and name.startswith(self._prefix):
            self.task_count += 1
            if self.task_count == self._count and self._action is not None:
                self.triggered_by = name
                self._action(self._scheduler.tasks[key].processing_on.address)


@dataclass(frozen=True)
class KillableCluster:
    cluster: distributed.LocalCluster
    trigger: TaskTrigger

    @property
    def address(self) -> str:
        return self.cluster.scheduler_address

    def kill_worker(self, address: str) -> bool:
        """Send SIGKILL to the worker's process. Its nanny starts a new one."""
        for nanny in self.cluster.workers.values():
            if nanny.worker_address == address and nanny.pid:
                with suppress(ProcessLookupError):
                    os.kill(nanny.pid, signal.SIGKILL)
                    return True
        return False


@contextmanager
def fork_workers() -> Iterator[None]:
    """Workers that start in this context are forked after their imports, which takes no time."""
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        get_mp_context().set_forkserver_preload(_PRELOADED_MODULES)
        yield


@contextmanager
def start_killable_cluster(thread_count: int = 1) -> Iterator[KillableCluster]:
    """Two workers on loopback, forked after their imports so that they restart quickly."""
    trigger = TaskTrigger()
    with (
        dask.config.set(_DASK_CONFIG),
        fork_workers(),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=thread_count,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"plugins": [trigger], "dashboard": False},
            silence_logs="CRITICAL",
        ) as cluster,
    ):
        yield KillableCluster(cluster, trigger)
