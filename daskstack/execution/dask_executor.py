"""The executor for a Dask cluster, with the worker side of its long tasks."""

import itertools
import re
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import distributed
from dask.delayed import Delayed
from dask.task_spec import Task
from distributed.utils import sync

from daskstack import clock
from daskstack.errors import ClusterError, SettingError
from daskstack.execution.cluster_monitor import ClusterMonitor
from daskstack.execution.dask_arrays import to_graph_node
from daskstack.execution.executor import Executor, Future, WorkerCrashedError, WorkerTooSmallError
from daskstack.execution.long_task import (
    AdmissionController,
    LongTask,
    TaskCancelled,
    TaskContext,
    run_abandonable,
)
from daskstack.planning import WorkerSpec
from daskstack.system import get_memory_limit

_CLEANUP_TIMEOUT_SECONDS = 2
# A task that is not admitted within this time returns to the scheduler's queue.
_ADMISSION_TIMEOUT_SECONDS = 1.0
_CLOSING_STATUSES = (distributed.Status.closing, distributed.Status.closed)
_controllers = weakref.WeakKeyDictionary[distributed.Worker, AdmissionController]()


class DaskExecutor(Executor):
    transient_errors = (*Executor.transient_errors, distributed.KilledWorker, CancelledError)

    def __init__(self, client: distributed.Client) -> None:
        super().__init__()
        if client.asynchronous:
            raise SettingError(
                "The Dask client has asynchronous=True, and daskstack's calls block. Pass "
                "client=Client(address) with asynchronous=False, and make the call from a thread "
                "(asyncio.to_thread)."
            )
        if client.status != "running":
            raise ClusterError("The Dask client is closed. Open a new one, or pass client=None.")
        self.client = client
        self._monitor = ClusterMonitor(client)
        # The leading digit keeps Dask from parsing the token as part of a task's prefix.
        self._token = "0" + uuid.uuid4().hex[:11]
        self._records_key = ["daskstack-tasks", self._token]
        self._key_counter = itertools.count()
        self._submitted: list[weakref.ref[distributed.Future]] = []

    def get_workers(self) -> list[WorkerSpec]:
        return self._monitor.get_workers()

    def wait_for_workers(self) -> list[WorkerSpec]:
        return self._monitor.wait_for_workers(self.check_progress)

    def check_progress(self) -> None:
        self._monitor.check_progress(is_past_deadline=clock.now() > self.deadline)

    def to_task_time(self, timestamp: float) -> float:
        return self._monitor.get_scheduler_time() + timestamp - clock.now()

    @contextmanager
    def open_session(self) -> Iterator[None]:
        # A LocalCluster permanently removes a worker that is absent 15 seconds after a death,
        # which happens when a model crashes it again during its restart.
        is_local = isinstance(self.client.cluster, distributed.LocalCluster)
        with dask.config.set({"distributed.deploy.lost-worker-timeout": "24h"} if is_local else {}):
            try:
                yield
            except (OSError, *self.transient_errors):  # type: ignore[misc]
                self._monitor.check_connected()
                raise
            finally:
                self._run_cleanup(partial(self.client.set_metadata, self._records_key, {}))

    def open_span(self, name: str) -> AbstractContextManager[Any]:
        return distributed.span(f"daskstack {name}")

    def map(self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]) -> list[Future]:
        prefix = self._create_key_prefix(name)
        keys = [(prefix, index) for index in range(len(inputs[0]))]
        return self._submit_with(
            self.client.map, partial(self._run_task, function), *inputs, key=keys
        )

    def map_evenly(
        self, name: str, function: Callable[..., Any], *inputs: Sequence[Any]
    ) -> list[Future]:
        responsive = self._monitor.get_responsive_subset()
        workers = [w for w in self.get_workers() if not responsive or w.address in responsive]
        # One entry per thread, ordered so that every worker gets a task before any gets two.
        threads = sorted((index, w.address) for w in workers for index in range(w.thread_count))
        if not threads:
            return self.map(name, function, *inputs)
        prefix, task = self._create_key_prefix(name), partial(self._run_task, function)
        futures: list[Any] = [None] * len(inputs[0])
        for start, (_, address) in enumerate(threads[: len(futures)]):
            turns = slice(start, None, len(threads))
            keys = [(prefix, index) for index in range(len(futures))[turns]]
            columns = (column[turns] for column in inputs)
            futures[turns] = self._submit_with(
                self.client.map, task, *columns, key=keys, workers=[address]
            )
        return futures

    def compute(self, delayed_values: Sequence[Delayed]) -> list[Future]:
        return self._submit_with(self.client.compute, list(delayed_values), optimize_graph=False)

    def submit_long_task(self, task: LongTask) -> Future:
        key = self._create_key_prefix(task.name), task.label
        default_memory = min((worker.memory_limit for worker in self.get_workers()), default=0)
        bare_task = replace(task, function=partial(self._run_task, task.function), inputs=())
        function = partial(run_long_task, bare_task, self._records_key, default_memory)
        # Dask queues data producers on the scheduler and assigns them by priority as threads
        # become free. Other tasks are assigned at once, on a guess of 0.5 seconds each.
        node = Task(key, function, *map(to_graph_node, task.inputs), _data_producer=True)
        workers = task.preferred_workers or self._monitor.select_workers(task, self.check_progress)
        priority = dask.get_annotations().get("priority", 0)
        with dask.annotate(priority=priority if callable(priority) else priority + task.priority):
            delayed = [Delayed(key, {key: node})]
            [future] = self._submit_with(
                self.client.compute, delayed, workers=workers, optimize_graph=False
            )
        finished = self._long_task_finished
        future.add_done_callback(lambda _: finished.set())
        return future

    def get_task_records(self, futures: Sequence[Any]) -> dict[Future, dict[str, Any]]:
        request = partial(self.client.scheduler.get_metadata, keys=self._records_key, default={})
        records = self._monitor.wait_for_request(request, self.check_progress)
        return {
            future: records[str(future.key)] for future in futures if str(future.key) in records
        }

    def get_error(self, future: Any) -> BaseException | None:
        if future.cancelled():
            return CancelledError(future.key)
        return future.exception() if future.status == "error" else None

    def run_on_workers(self, function: Callable[[], object]) -> None:
        self._run_cleanup(partial(self.client.run, function, on_error="ignore"))

    def gather(self, futures: Sequence[Future]) -> list[Any]:
        request = partial(self.client.gather, list(futures), asynchronous=True)
        return self._monitor.wait_for_request(request, self.check_progress)

    def cancel(self, futures: Sequence[Any]) -> None:
        # `Client.cancel` raises in the scheduler if a dependent was already released.
        for future in futures:
            future.release()

    def cancel_all(self) -> None:
        # A cluster failure here must not hide the error that led to the cancellation.
        with suppress(Exception):
            self.cancel([future for ref in self._submitted if (future := ref()) is not None])

    def _run_cleanup(self, request: Callable[[], Any]) -> None:
        # Cleanup must neither delay nor replace the job's result or error.
        with suppress(Exception):
            self._monitor.check_connected()
            self.client.sync(request, callback_timeout=_CLEANUP_TIMEOUT_SECONDS)

    def _create_key_prefix(self, name: str) -> str:
        # The dashboard groups tasks by the text before the first hyphen.
        return f"{re.sub(r'[^0-9A-Za-z_]', '_', name)}-{self._token}{next(self._key_counter):x}"

    def _submit_with(
        self,
        method: Callable[..., Any],
        *arguments: Any,
        workers: Sequence[str] = (),
        **options: Any,
    ) -> list[Future]:
        self._monitor.check_connected()
        if addresses := list(workers) or self._monitor.get_responsive_subset():
            # With a strict restriction, a task would wait forever for a worker that has died.
            options |= {"workers": addresses, "allow_other_workers": True}
        with warnings.catch_warnings():
            # Data and models are embedded in the graph because scattered data is not recomputable.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = method(*arguments, **options)
        self._submitted += map(weakref.ref, futures)
        return futures


def run_long_task(task: LongTask, records_key: list[str], default_memory: int, *inputs: Any) -> Any:
    """`default_memory` is the limit of a worker that was started with memory_limit=0."""
    worker = distributed.get_worker()
    state, thread_count = worker.state.tasks[worker.get_current_task()], worker.state.nthreads
    memory_limit = worker.memory_manager.memory_limit or default_memory or get_memory_limit()
    available_memory = WorkerSpec(worker.address, thread_count, memory_limit).available_memory
    controller = _controllers.setdefault(
        worker, AdmissionController(thread_count, available_memory)
    )
    context = TaskContext(
        lambda: state.state == "cancelled" or worker.status in _CLOSING_STATUSES,
        lambda: time.time() + worker.scheduler_delay,
        thread_count,
        worker.local_directory,
    )
    # The record is on the scheduler, so that it outlives a crash of this worker.
    call_scheduler = partial(sync, worker.loop, keys=[*records_key, str(state.key)])

    def run_admitted() -> Any:
        if task.resources is None:
            return task.function(context, *inputs)
        context.record.update(call_scheduler(worker.scheduler.get_metadata, default={}))
        if context.record.get("is_running"):
            # Dask's retry would count the crash against concurrent tasks too.
            raise WorkerCrashedError(f"A worker died while it ran {task.name}.")
        if not task.resources.fits_in(available_memory):
            raise WorkerTooSmallError(
                f"The worker at {worker.address} is too small for {task.name}."
            )
        reservation = task.resources, context.is_cancelled, _ADMISSION_TIMEOUT_SECONDS
        with controller.reserve_resources(*reservation) as is_admitted:
            if not is_admitted:
                raise distributed.Reschedule
            call_scheduler(
                worker.scheduler.set_metadata, value=context.record | {"is_running": True}
            )
            try:
                return task.function(context, *inputs)
            finally:
                if worker.status not in _CLOSING_STATUSES:
                    call_scheduler(worker.scheduler.set_metadata, value=context.record)

    try:
        if task.is_abandonable:
            return run_abandonable(run_admitted, context, f"daskstack-{task.name}")
        return run_admitted()
    except TaskCancelled:
        # Dask discards the task if it is still cancelled, and otherwise runs it again.
        raise distributed.Reschedule from None
