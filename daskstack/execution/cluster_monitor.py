"""Checks the workers' library versions, and detects stalled clusters."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import math
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, cast

import dask
import distributed
from dask.utils import format_bytes, parse_timedelta

from daskstack.data.memory import collect_garbage
from daskstack.errors import ClusterError
from daskstack.execution.executor import POLL_SECONDS
from daskstack.execution.long_task import LongTask
from daskstack.planning import WorkerSpec

_ADVICE = "Install the same versions on every worker, preferably from one image."
_checkers = weakref.WeakKeyDictionary[distributed.Client, "VersionChecker"]()
log = logging.getLogger("daskstack")
# Longer than Dask's `worker-ttl`, after which the scheduler replaces a silent worker itself.
_STALL_TIMEOUT = "daskstack.stall-timeout", "10 minutes"
_NO_WORKERS_TIMEOUT = "daskstack.no-workers-timeout", "1 hour"
_PAUSE_TIMEOUT_SECONDS = 60
_TRIM_INTERVAL_SECONDS = 5
_LARGE_WORKER_TIMEOUT_SECONDS = 300
_MISSED_HEARTBEAT_SECONDS = 3
_ACTIVE_STATES = ("executing", "long-running", "cancelled", "resumed")
WorkerInfo = dict[str, Any]  # an entry of `Client.scheduler_info()["workers"]`


def _start_request(
    client: distributed.Client, method: Callable[..., Awaitable[Any]], **options: Any
) -> concurrent.futures.Future[Any]:
    """Call `method` on the client's event loop without waiting for it."""

    async def send_request() -> Any:
        return await method(**options)

    return asyncio.run_coroutine_threadsafe(send_request(), cast(Any, client.loop).asyncio_loop)


class VersionChecker:
    """Queries each worker once, without blocking, because a suspended one never responds."""

    def __init__(self) -> None:
        self._client_versions = _create_inspector()()[0]
        self._requests: dict[str, concurrent.futures.Future[Any]] = {}
        self._host_memory: dict[str, int] = {}

    def verify_workers(
        self, client: distributed.Client, addresses: Iterable[str]
    ) -> dict[str, int]:
        """Return the host memory of each worker that has responded with matching versions."""
        for address in addresses:
            if address in self._host_memory:
                continue
            if address not in self._requests:
                query = partial(client.run, _create_inspector(), workers=[address])
                self._requests[address] = _start_request(client, query, on_error="return")
            elif self._requests[address].done():
                self._check_response(address, self._requests.pop(address).result()[address])
        return self._host_memory

    def _check_response(self, address: str, response: Any) -> None:
        if isinstance(response, OSError):
            return  # the worker has left, or is queried again
        if isinstance(response, BaseException):
            raise ClusterError(
                f"The worker at {address} cannot run this client's code ({response!r}). {_ADVICE}"
            )
        versions, host_memory = response
        for name, version in versions.items():
            if version != (expected := self._client_versions[name]):
                actual = f"no {name}" if version is None else f"{name} {version}"
                raise ClusterError(
                    f"The worker at {address} has {actual}, and this client has {expected}. "
                    + _ADVICE
                )
        self._host_memory[address] = host_memory


def _create_inspector() -> Callable[[], tuple[dict[str, str | None], int]]:
    # A nested function is pickled by value, so it also runs on a worker without daskstack.
    def inspect_environment() -> tuple[dict[str, str | None], int]:
        import sys
        from importlib import metadata, util

        from distributed.system import MEMORY_LIMIT

        versions: dict[str, str | None] = {"Python": "{}.{}".format(*sys.version_info)}
        for name in ("daskstack", "lightgbm", "numba", "numpy", "pandas", "pyarrow", "sklearn"):
            try:
                versions[name] = metadata.version("scikit-learn" if name == "sklearn" else name)
            except metadata.PackageNotFoundError:
                versions[name] = "an unknown version"
            if util.find_spec(name) is None:
                versions[name] = None
        return versions, MEMORY_LIMIT

    return inspect_environment


def _create_rescheduler() -> Callable[..., None]:
    # Pickled by value, because the scheduler may not have daskstack.
    def schedule_stranded_tasks(dask_scheduler: distributed.Scheduler) -> None:
        keys = [task.key for task in dask_scheduler.unrunnable if task.loose_restrictions]
        if dask_scheduler.running:
            dask_scheduler.transitions(dict.fromkeys(keys, "processing"), "daskstack-new-worker")

    return schedule_stranded_tasks


def _get_running_addresses(infos: dict[str, WorkerInfo]) -> set[str]:
    return {address for address, info in infos.items() if info["status"] == "running"}


class ClusterMonitor:
    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        self._versions = _checkers[client] = _checkers.get(client) or VersionChecker()
        self._worker_infos: dict[str, WorkerInfo] = {}
        self._polled_at = -math.inf
        self._activity: object = None
        self._active_at, self._trimmed_at = time.monotonic(), -math.inf
        self._demand_task: distributed.Future | None = None
        self._clock_offset = self._call_scheduler(client.run_on_scheduler, time.time) - time.time()

    def get_scheduler_time(self) -> float:
        return time.time() + self._clock_offset

    def check_connected(self) -> None:
        if self._client.status != "running":
            raise ClusterError(
                "The connection to the Dask scheduler was lost. Run the job again once it is "
                "back: scoring resumes, and so does a fit with a checkpoint."
            )

    def get_workers(self) -> list[WorkerSpec]:
        """Return the workers whose library versions are verified."""
        self._poll_workers()
        infos = self._worker_infos
        host_memory = self._versions.verify_workers(self._client, infos)
        workers_per_host = Counter(info["host"] for info in infos.values())
        return [
            WorkerSpec(
                address,
                info["nthreads"],
                info["memory_limit"] or host_memory[address] // workers_per_host[info["host"]],
            )
            for address, info in sorted(infos.items())
            if address in host_memory
        ]

    def wait_for_workers(self, check_progress: Callable[[], None]) -> list[WorkerSpec]:
        """Wait for at least one worker, and for the version check of every responsive one."""
        while not (workers := self.get_workers()) or (
            self._worker_infos.keys() - {w.address for w in workers} - set(self._find_silent())
        ):
            check_progress()
            time.sleep(POLL_SECONDS / 25)
        return workers

    def select_workers(self, task: LongTask, check_progress: Callable[[], None]) -> list[str]:
        """Return the workers that are large enough for `task`, or an empty list if all are."""
        deadline, resources = time.monotonic() + _LARGE_WORKER_TIMEOUT_SECONDS, task.resources
        while resources is not None and (workers := self.get_workers()):
            if eligible := [w.address for w in workers if resources.fits_in(w.available_memory)]:
                return eligible if len(eligible) < len(workers) else []
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The task {task.name} needs {format_bytes(resources.memory)}, which no worker "
                    "has any longer. Add a larger worker, or fit again to get a new plan."
                )
            check_progress()
            time.sleep(POLL_SECONDS)
        return []

    def get_responsive_subset(self) -> list[str]:
        """Return the responsive workers' addresses, or an empty list if all are responsive."""
        silent = self._find_silent()
        return [address for address in self._worker_infos if address not in silent and silent]

    def check_progress(self, is_past_deadline: bool) -> None:
        self.get_workers()
        infos, silent = self._worker_infos, self._find_silent()
        if is_past_deadline and (silent or not infos):
            raise ClusterError(f"time_limit has expired. {self._describe_stall(silent, [])}")
        paused = [address for address, info in infos.items() if info["status"] == "paused"]
        if paused and time.monotonic() - self._trimmed_at > _TRIM_INTERVAL_SECONDS:
            # Dask's own garbage collection leaves the freed memory with the allocators.
            self._trimmed_at = time.monotonic()
            trim = partial(self._client.run, collect_garbage, workers=paused, on_error="ignore")
            _start_request(self._client, trim)
        task_counts = {a: info["metrics"].get("task_counts", {}) for a, info in infos.items()}
        # Tasks on a paused worker stay blocked however busy the other workers are.
        observed = [address for address in paused if task_counts[address].get("ready")] or infos
        activity = [(task_counts[a], infos[a]["metrics"].get("managed_bytes")) for a in observed]
        is_computing = any(
            task_counts[address].get(state)
            for address in set(observed).difference(silent)
            for state in _ACTIVE_STATES
        )
        if is_computing or activity != self._activity:
            self._activity, self._active_at = activity, time.monotonic()
        setting = _STALL_TIMEOUT if infos else _NO_WORKERS_TIMEOUT
        timeout = _get_timeout(setting)
        if paused and not silent:
            timeout = min(timeout, _PAUSE_TIMEOUT_SECONDS)
        if time.monotonic() - self._active_at > timeout:
            raise ClusterError(
                f"The cluster made no progress for {timeout:g} seconds ({setting[0]}). "
                + self._describe_stall(silent, paused)
            )

    def _describe_stall(self, silent: list[str], paused: list[str]) -> str:
        if silent:
            return (
                f"The worker at {silent[0]} has stopped sending heartbeats: it is suspended, "
                "unreachable, or inside a native call that holds the GIL. Restart that worker."
            )
        if paused:
            info = self._worker_infos[paused[0]]
            memory, managed = info["metrics"]["memory"], info["metrics"]["managed_bytes"]
            return (
                f"The worker at {paused[0]} is paused at {format_bytes(memory)} of memory_limit="
                f"{format_bytes(info['memory_limit'] or 0)}, of which Dask manages "
                f"{format_bytes(managed)}. Restart it (client.restart()), or raise memory_limit."
            )
        if not self._worker_infos:
            return "The cluster has no workers. Start one, or check why they do not connect."
        return (
            f"Tasks are pending, but the workers ({', '.join(self._worker_infos)}) are idle. "
            "Check that they can reach each other, and any resources or workers annotation."
        )

    def _find_silent(self) -> list[str]:
        # The scheduler asks for less frequent heartbeats as the cluster grows.
        timeout = _MISSED_HEARTBEAT_SECONDS + len(self._worker_infos) / 10
        polled_at = self.get_scheduler_time() - (time.monotonic() - self._polled_at)
        infos = self._worker_infos.items()
        return [address for address, info in infos if polled_at - info["last_seen"] > timeout]

    def _poll_workers(self) -> None:
        self.check_connected()
        if time.monotonic() - self._polled_at < POLL_SECONDS:
            return
        identity = self._call_scheduler(self._client.scheduler.identity, n_workers=-1)
        running = _get_running_addresses(identity["workers"])
        if self._polled_at > -math.inf and running - _get_running_addresses(self._worker_infos):
            # A task that became ready while no worker was running waits for its preferred workers
            # forever: Dask ignores `allow_other_workers` when a new worker joins.
            reschedule = partial(self._client.run_on_scheduler, _create_rescheduler())
            _start_request(self._client, reschedule)
        self._worker_infos, self._polled_at = identity["workers"], time.monotonic()
        if self._worker_infos:
            self._demand_task = None
        elif self._demand_task is None:
            log.warning("Waiting for a worker to join the cluster.")
            # An adaptive cluster scales up from zero only when the scheduler has a task.
            self._demand_task = self._client.submit(time.sleep, 0, pure=False)

    def _call_scheduler(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        started, timeout = time.monotonic(), _get_timeout(_STALL_TIMEOUT)

        def check_timeout() -> None:
            self.check_connected()
            if time.monotonic() - started > timeout:
                raise ClusterError(
                    f"The scheduler at {self._client.scheduler.address} did not respond for "
                    f"{timeout:g} seconds ({_STALL_TIMEOUT[0]}). Restart it."
                )

        return self.wait_for_request(partial(method, *arguments, **options), check_timeout)

    def wait_for_request(
        self, request: Callable[[], Awaitable[Any]], check_health: Callable[[], None]
    ) -> Any:
        self.check_connected()
        future = _start_request(self._client, request)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                check_health()
            return future.result()
        finally:
            future.cancel()


def _get_timeout(setting: tuple[str, str]) -> float:
    return parse_timedelta(dask.config.get(*setting))
