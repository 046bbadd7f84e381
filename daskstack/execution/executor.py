"""The interface for running tasks, on a Dask cluster or on threads of the calling process."""

from __future__ import annotations

import logging
import math
import operator
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from daskstack.errors import ChangedDataError, ClusterError
from daskstack.execution.long_task import LongTask
from daskstack.execution.thread_limits import limit_threads
from daskstack.planning import WorkerSpec

if TYPE_CHECKING:
    from dask.delayed import Delayed

log = logging.getLogger("daskstack")

T = TypeVar("T")
POLL_SECONDS = 0.25
_REDUCTION_FAN_IN = 8
_MAX_RESTARTS = 3


class Future(Protocol):
    """The methods that `distributed.Future` and `concurrent.futures.Future` have in common."""

    def done(self) -> bool: ...

    def result(self) -> Any: ...

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class LostWorkError(Exception):
    """A worker died, and Dask cannot recompute the results that it held."""


class WorkerCrashedError(LostWorkError):
    """The previous attempt at a long task was running when its worker died."""


class WorkerTooSmallError(LostWorkError):
    """A long task was assigned to a worker that lacks its planned memory even when idle."""


class Executor(ABC):
    """Runs one job. Futures among a task's inputs, also in lists, resolve to their results."""

    # Errors after which a restart of the job can succeed.
    transient_errors: tuple[type[BaseException], ...] = (LostWorkError, ChangedDataError)

    def __init__(self) -> None:
        # Worker deaths attributed to fit tasks. These do not count against `_MAX_RESTARTS`.
        self.crash_count = 0
        # The `clock` time after which waiting on an unresponsive cluster is an error.
        self.deadline = math.inf
        self._long_task_finished = threading.Event()
        self._run_task = partial(_run_task, _get_modified_sklearn_config())

    @abstractmethod
    def get_workers(self) -> list[WorkerSpec]:
        """Return the workers that are currently connected."""

    @abstractmethod
    def map(self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]) -> list[Future]:
        """Submit one short task for each index of `inputs`."""

    @abstractmethod
    def compute(self, delayed_values: Sequence[Delayed]) -> list[Future]:
        """Submit the graphs of `delayed_values`."""

    @abstractmethod
    def submit_long_task(self, task: LongTask) -> Future: ...

    @abstractmethod
    def get_error(self, future: Future) -> BaseException | None:
        """Return the exception of a finished task, without fetching its result."""

    @abstractmethod
    def run_on_workers(self, function: Callable[[], object]) -> None:
        """Run a cleanup function in every worker process, ignoring unresponsive workers."""

    @abstractmethod
    def get_task_records(self, futures: Sequence[Future]) -> dict[Future, dict[str, Any]]:
        """Return the `TaskContext.record` of each of these long tasks that has started."""

    @abstractmethod
    def gather(self, futures: Sequence[Future]) -> list[Any]: ...

    @abstractmethod
    def cancel(self, futures: Sequence[Future]) -> None: ...

    @abstractmethod
    def cancel_all(self) -> None:
        """Cancel every task of this job."""

    def check_progress(self) -> None:
        """Raise ClusterError if the cluster is disconnected or has stopped making progress."""
        return

    def wait_for_workers(self) -> list[WorkerSpec]:
        return self.get_workers()

    def to_task_time(self, timestamp: float) -> float:
        """Convert a `clock` time to the clock of `TaskContext.get_time`."""
        return timestamp

    def open_session(self) -> AbstractContextManager[Any]:
        """Return a context that spans the job, for client-side settings and cleanup."""
        return nullcontext()

    def open_span(self, name: str) -> AbstractContextManager[Any]:
        """Return a context that groups the tasks submitted in it on the dashboard."""
        return nullcontext()

    def map_evenly(
        self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]
    ) -> list[Future]:
        """Like `map`, but assign the tasks to the workers in turn, wherever their inputs are."""
        return self.map(name, function, *inputs)

    def submit(self, name: str, function: Callable[..., Any], *inputs: Any) -> Future:
        return self.map(name, function, *([value] for value in inputs or [None]))[0]

    def broadcast(self, name: str, value: Any) -> Future:
        """Send `value` to each worker at most once. Unlike scattered data, it is recomputable."""
        return self.submit(name, lambda _: value, None)

    def tree_reduce(self, name: str, futures: Sequence[Future]) -> Future:
        """Sum the results on the workers, in a fixed order so that rounding is reproducible."""
        while len(futures) > 1:
            starts = range(0, len(futures), _REDUCTION_FAN_IN)
            groups = [list(futures[start : start + _REDUCTION_FAN_IN]) for start in starts]
            futures = self.map(name, partial(reduce, operator.add), groups)
        return futures[0]

    def result(self, future: Future) -> Any:
        return self.gather([future])[0]

    def map_and_gather(
        self, name: str, function: Callable[[Any], T], items: Sequence[Any]
    ) -> list[T]:
        return self.gather(self.map(name, function, items))

    def as_completed(self, futures: Sequence[Future]) -> Iterator[Future]:
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        pending_count = len(futures)
        while pending_count:
            try:
                yield finished.get(timeout=POLL_SECONDS)
                pending_count -= 1
            except queue.Empty:
                self.check_progress()

    def wait_for_long_task(self, timeout: float) -> None:
        """Block until a long task has finished since the last call, or for `timeout` seconds."""
        self._long_task_finished.wait(timeout)
        self._long_task_finished.clear()
        self.check_progress()


def run_with_retries(executor: Executor, run_job: Callable[[], T]) -> T:
    """Restart the job after losses that Dask's own recomputation cannot repair."""
    restart_count = 0
    while True:
        crash_count = executor.crash_count
        try:
            return run_job()
        except executor.transient_errors as error:
            executor.check_progress()
            restart_count += executor.crash_count == crash_count
            if restart_count > _MAX_RESTARTS:
                if isinstance(error, ChangedDataError):
                    raise
                raise ClusterError(
                    f"The job lost its workers {restart_count} times, most likely for lack of "
                    "memory. Raise the workers' memory limit (--memory-limit), or use smaller "
                    "partitions. Input that was scattered is lost with its worker, so read it "
                    f"from files instead. Last error: {error}"
                ) from error
            log.warning("Restarting the job after losing results: %s", error)
            executor.cancel_all()


def _run_task(
    sklearn_config: dict[str, Any] | None, function: Callable[..., Any], *inputs: Any
) -> Any:
    config_context: AbstractContextManager[Any] = nullcontext()
    if sklearn_config is not None:
        import sklearn

        config_context = sklearn.config_context(**sklearn_config)
    with config_context, limit_threads():
        return function(*inputs)


def _get_modified_sklearn_config() -> dict[str, Any] | None:
    """The configuration is thread-local. None for the default spares workers the import."""
    if (sklearn := sys.modules.get("sklearn")) is None:
        return None
    config = sklearn.get_config()
    return None if config == _get_default_sklearn_config() else config


@cache
def _get_default_sklearn_config() -> dict[str, Any]:
    with ThreadPoolExecutor(1) as new_thread:
        return new_thread.submit(sys.modules["sklearn"].get_config).result()
