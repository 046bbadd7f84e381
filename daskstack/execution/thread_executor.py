"""The executor without a cluster: threads of the calling process."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import joblib

from daskstack import clock
from daskstack.execution.executor import POLL_SECONDS, Executor, Future
from daskstack.execution.long_task import (
    AdmissionController,
    LongTask,
    TaskContext,
    run_abandonable,
)
from daskstack.planning import WorkerSpec
from daskstack.system import get_memory_limit

if TYPE_CHECKING:
    from dask.delayed import Delayed


class ThreadExecutor(Executor):
    """Long tasks start in submission order; `LongTask.priority` is not consulted."""

    def __init__(self, n_jobs: int | None) -> None:
        super().__init__()
        n_jobs = n_jobs or -1
        thread_count = n_jobs if n_jobs > 0 else max(1, joblib.cpu_count() + 1 + n_jobs)
        self._worker = WorkerSpec("inproc://this-process", thread_count, get_memory_limit())
        self._admission = AdmissionController(thread_count, self._worker.available_memory)
        # Tasks are submitted after their inputs, so waiting for an input cannot deadlock.
        self._short_pool = concurrent.futures.ThreadPoolExecutor(thread_count, "daskstack")
        self._long_pool = concurrent.futures.ThreadPoolExecutor(thread_count, "daskstack")
        self._cancellations = weakref.WeakKeyDictionary[Any, threading.Event]()
        self._records = weakref.WeakKeyDictionary[threading.Event, dict[str, Any]]()

    def get_workers(self) -> list[WorkerSpec]:
        return [self._worker]

    def map(self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]) -> list[Future]:
        calls = list(zip(*inputs, strict=True))
        if len(calls) == 1 and _is_resolved(calls[0]):
            # A small table consists of single tasks, for which a thread handoff dominates.
            future: concurrent.futures.Future[Any] = concurrent.futures.Future()
            try:
                future.set_result(self._call_function(function, calls[0]))
            except Exception as error:
                future.set_exception(error)
            return [future]
        futures = [self._short_pool.submit(self._call_function, function, call) for call in calls]
        self._cancellations.update(dict.fromkeys(futures, threading.Event()))
        return list(futures)

    def compute(self, delayed_values: Sequence[Delayed]) -> list[Future]:
        return self.map("compute", _compute_synchronously, delayed_values)

    def submit_long_task(self, task: LongTask) -> Future:
        cancellation, finished = threading.Event(), self._long_task_finished
        future = self._long_pool.submit(self._run_long_task, task, cancellation)
        future.add_done_callback(lambda _: finished.set())
        self._cancellations[future] = cancellation
        return future

    def get_task_records(self, futures: Sequence[Future]) -> dict[Future, dict[str, Any]]:
        records = {future: self._records.get(self._cancellations[future]) for future in futures}
        return {future: record for future, record in records.items() if record is not None}

    def get_error(self, future: Any) -> BaseException | None:
        return future.exception()

    def run_on_workers(self, function: Callable[[], object]) -> None:
        function()

    def gather(self, futures: Sequence[Future]) -> list[Any]:
        return [future.result() for future in futures]

    def cancel(self, futures: Sequence[Any]) -> None:
        for future in futures:
            future.cancel()
            if future in self._cancellations:
                self._cancellations[future].set()

    def cancel_all(self) -> None:
        self.cancel(list(self._cancellations))

    def _call_function(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        return self._run_task(function, *_resolve_inputs(list(inputs)))

    def _run_long_task(self, task: LongTask, cancellation: threading.Event) -> Any:
        context = TaskContext(cancellation.is_set, clock.now, self._worker.thread_count)

        def run_admitted() -> Any:
            assert task.resources is not None
            while True:
                context.check_cancelled()
                reservation = task.resources, context.is_cancelled, POLL_SECONDS
                with self._admission.reserve_resources(*reservation) as is_admitted:
                    if is_admitted:
                        self._records[cancellation] = context.record
                        return self._call_function(partial(task.function, context), task.inputs)

        # Always abandonable, so that Ctrl-C ends the process during a long native call.
        return run_abandonable(run_admitted, context, f"daskstack-{task.name}")


def _compute_synchronously(value: Delayed) -> Any:
    from dask.local import get_sync

    return value.compute(scheduler=get_sync, optimize_graph=False)


def _is_resolved(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_resolved, value))
    return not isinstance(value, concurrent.futures.Future) or value.done()


def _resolve_inputs(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_resolve_inputs, value))
    return value.result() if isinstance(value, concurrent.futures.Future) else value
