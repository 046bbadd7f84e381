"""Tasks that train a model: their resources, memory admission and cooperative cancellation."""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
_CANCELLATION_POLL_SECONDS = 0.05


class TaskCancelled(BaseException):
    """Unwinds a cancelled task. Not an `Exception`, so that model code does not catch it."""


@dataclass(frozen=True)
class TaskResources:
    thread_count: int
    memory: int  # peak bytes of this task
    resident_memory: int  # bytes of the dataset that every worker holds
    # Run with no other fit, so that a worker crash can be attributed to this one.
    is_exclusive: bool = False

    def fits_in(self, available_memory: int) -> bool:
        return self.memory + self.resident_memory <= available_memory


@dataclass(frozen=True)
class LongTask:
    """Runs as ``function(task_context, *inputs)``."""

    name: str
    label: int | str
    function: Callable[..., Any]
    inputs: Sequence[Any]
    resources: TaskResources | None = None  # None skips admission and crash detection
    priority: int = -1  # negative, so that short tasks run first
    preferred_workers: Sequence[str] = ()
    is_abandonable: bool = False  # on cancellation, free the thread even if `function` still runs


@dataclass(frozen=True)
class TaskContext:
    is_cancelled: Callable[[], bool]
    get_time: Callable[[], float]
    max_threads: int
    scratch_directory: str | None = None
    # Plain values that the client reads without fetching the task's result. When Dask
    # recomputes a lost result, this starts as the record of the previous run.
    record: dict[str, Any] = field(default_factory=dict)

    def check_cancelled(self) -> None:
        if self.is_cancelled():
            raise TaskCancelled


class AdmissionController:
    """The reservations of one worker. Dask's `resources` would have to be declared at startup."""

    def __init__(self, thread_count: int, available_memory: int) -> None:
        self.thread_count, self.available_memory = thread_count, available_memory
        self._reservations: dict[Callable[[], bool], TaskResources] = {}  # by cancellation check
        self._changed = threading.Condition()

    @contextmanager
    def reserve_resources(
        self, request: TaskResources, is_cancelled: Callable[[], bool], timeout: float
    ) -> Iterator[bool]:
        """Yield whether the task was admitted within `timeout` seconds."""
        with self._changed:
            if is_admitted := self._changed.wait_for(lambda: self._can_admit(request), timeout):
                self._reservations[is_cancelled] = request
        try:
            yield is_admitted
        finally:
            with self._changed:
                self._reservations.pop(is_cancelled, None)
                self._changed.notify_all()

    def _can_admit(self, request: TaskResources) -> bool:
        # An abandoned task gives up its threads, but holds its memory until it returns.
        reserved_memory = sum(resources.memory for resources in self._reservations.values())
        if self._reservations and not request.fits_in(self.available_memory - reserved_memory):
            return False
        active = [other for is_cancelled, other in self._reservations.items() if not is_cancelled()]
        return not active or (
            not any(resources.is_exclusive for resources in (request, *active))
            # LightGBM's thread count is global to the process, so concurrent fits must agree.
            and active[0].thread_count == request.thread_count
            and (len(active) + 1) * request.thread_count <= self.thread_count
        )


def is_on_dask_worker() -> bool:
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_worker() is not None
    return False


def run_abandonable(function: Callable[[], T], context: TaskContext, thread_name: str) -> T:
    """Run `function` on a daemon thread, and stop waiting for it once the task is cancelled."""
    future: Future[T] = Future()
    # `distributed.get_worker` reads this thread-local state.
    state = (
        sys.modules["distributed"].worker.thread_state if is_on_dask_worker() else threading.local()
    )
    inherited_state = dict(vars(state))

    def run_function() -> None:
        vars(state).update(inherited_state)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    run_in_context = contextvars.copy_context().run
    threading.Thread(None, run_in_context, thread_name, [run_function], daemon=True).start()
    while not wait([future], _CANCELLATION_POLL_SECONDS).done:
        context.check_cancelled()
    return future.result()
