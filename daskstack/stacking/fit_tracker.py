"""Submitting the fits of a job as delayed tasks, and tracking their status and results."""

import logging
import math
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from daskstack import clock
from daskstack.errors import ClusterError, DaskStackError, StorageError
from daskstack.execution.executor import (
    POLL_SECONDS,
    Future,
    WorkerCrashedError,
    WorkerTooSmallError,
)
from daskstack.execution.long_task import LongTask, TaskResources
from daskstack.formatting import format_bytes
from daskstack.learners.base import FitOptions, JobCache, Model
from daskstack.planning.strategies import STAGED_REFIT_COST, STRATEGIES
from daskstack.progress import REFIT, FitStatus, ModelProgress, Progress
from daskstack.stacking import fit_task
from daskstack.stacking.fit_checkpoint import FitCheckpoint, FitKey
from daskstack.stacking.fit_task import FitDeadlines, FitSpec, FitSummary, ModelFitError
from daskstack.stacking.preparation import FitContext
from daskstack.stacking.strategies import get_distributed_fit

if TYPE_CHECKING:
    from daskstack.stacking.strategies.staged import StagedTrainer

log = logging.getLogger("daskstack")
fit_log = log.getChild("fits")  # one line per fit; the command line shows it with --verbose

# On fewer rows, starting threads costs more than they save.
_MIN_ROWS_FOR_THREADS = 100_000
# Preemption rarely interrupts the same task this often; a model that crashes always does.
_MAX_CRASHES = 5


@dataclass
class FailureLog:
    """The failures of a job. It is kept across restarts, so that they are not repeated."""

    errors: dict[str, BaseException] = field(default_factory=dict)  # by model name
    crash_counts: Counter[Hashable] = field(default_factory=Counter)  # by fit and task index
    # Set after a crash while predicting a fold, which does not identify the model.
    validate_all_rows: bool = False


@dataclass
class Fit:
    spec: FitSpec
    deadlines: FitDeadlines
    priority: int
    # A speculative refit uses an idle thread before the combiner has selected the model.
    is_speculative: bool = False
    status: FitStatus = FitStatus.WAITING
    thread_count: int = 1  # of each task
    futures: dict[int, Future] = field(default_factory=dict)  # of its tasks, while it is pending
    model: Future | None = None
    summary: FitSummary = field(default_factory=FitSummary)
    finished_at: float = -math.inf


class FitTracker:
    """Submits every requested fit at once; Dask decides where and when each one runs."""

    def __init__(
        self, context: FitContext, failures: FailureLog, progress: Progress, priority: int = -2
    ) -> None:
        """`priority` is that of the first fit, and each later one has a lower priority."""
        self._priority = priority
        self.context, self.failures, self.progress = context, failures, progress
        self.fits: dict[FitKey, Fit] = {}
        dataset, plan = context.dataset, context.plan
        self._executor, self._job_id = dataset.executor, uuid.uuid4().hex
        self._checkpoint = FitCheckpoint(context.settings.checkpoint, dataset, len(plan.workers))
        self._client_cache = JobCache()
        self._staged: StagedTrainer | None = None
        self._planned_threads = sum(worker.thread_count for worker in plan.workers)
        for line in repr(plan).splitlines():
            log.info("%s", line)
        progress.row_count, progress.metric = dataset.row_count, context.task_spec.loss.metric
        progress.models = {name: ModelProgress(p.strategy) for name, p in plan.by_model.items()}

    def submit(
        self,
        keys: Sequence[FitKey],
        rounds: Mapping[str, int | None] | None = None,
        deadlines: Mapping[str, FitDeadlines] | None = None,
        is_speculative: bool = False,
    ) -> None:
        """Start these fits, with priorities in the order of `keys`."""
        new_keys = [key for key in keys if self.get_status(key) == FitStatus.SKIPPED]
        for name, fold in new_keys:
            spec = self.context.create_fit_spec(name, fold, (rounds or {}).get(name))
            spec = replace(spec, validate_all_rows=self.failures.validate_all_rows)
            fit_deadlines = (deadlines or {}).get(name, FitDeadlines())
            self.fits[name, fold] = Fit(
                spec, fit_deadlines, priority=self._priority - len(self.fits)
            )
        for key in self.get_pending(keys):
            self.fits[key].is_speculative = is_speculative
            self._set_status(key, self.fits[key].status)
        # These fits block the client, so they start after the others' tasks.
        dask_keys = [key for key in new_keys if self.fits[key].spec.strategy == "dask"]
        staged_keys = [key for key in new_keys if self.fits[key].spec.learner.is_staged]
        self._start_fits([k for k in new_keys if k not in dask_keys + staged_keys], is_speculative)
        self._run_staged_fits(staged_keys)
        self._start_fits(dask_keys, is_speculative)

    def _run_staged_fits(self, keys: list[FitKey]) -> None:
        if not keys:
            return
        # Imported here, because it loads Numba.
        from daskstack.stacking.strategies.staged import StagedTrainer

        self._staged = self._staged or StagedTrainer(self.context.dataset, self._checkpoint)
        keys = self._staged.sort_fits({key: self.fits[key].spec for key in keys})
        for index, key in enumerate(keys):
            fit, now = self.fits[key], clock.now()
            # Under a time limit, the models that are left share the remaining time equally.
            seconds = (fit.deadlines.stop_at - now) / (len(keys) - index)
            if seconds < 0:
                self.cancel([key])
            else:
                train = partial(self._staged.fit_model, *key, fit.spec)
                self._fit_from_client(key, train, now + seconds, is_checkpointed=False)

    def _start_fits(self, new_keys: list[FitKey], is_speculative: bool) -> None:
        for key in new_keys:
            self._restore_or_fit_from_client(key)
        tasks = [
            (k, index) for k in self.get_pending(new_keys) for index in range(self._count_tasks(k))
        ]
        thread_count = (
            1 if is_speculative else self._get_threads_per_task([key for key, _ in tasks])
        )
        for key, index in tasks:
            self.fits[key].thread_count = thread_count
            self._submit_task(key, index)

    def wait(self, keys: list[FitKey], deadline: float = math.inf, for_any: bool = False) -> None:
        """Block until none of these fits is pending or, with `for_any`, until one is done."""
        while True:
            self._collect_results()
            self._checkpoint.write_queued()
            is_any_done = for_any and FitStatus.DONE in map(self.get_status, keys)
            if is_any_done or not self.get_pending(keys) or clock.now() >= deadline:
                return
            self._executor.wait_for_long_task(POLL_SECONDS if deadline == math.inf else 0.05)

    def cancel(self, keys: Iterable[FitKey]) -> None:
        for key in self.get_pending(keys):
            self._end_fit(key, FitStatus.SKIPPED)

    def close(self) -> None:
        self.cancel(self.fits)
        self._staged = None
        should_trim = self.context.dataset.size.byte_count > fit_task.LARGE_FIT_BYTES
        self._executor.run_on_workers(partial(fit_task.release_cache, self._job_id, should_trim))

    def get_pending(self, keys: Iterable[FitKey]) -> list[FitKey]:
        return [key for key in keys if key in self.fits and self.fits[key].status.is_pending]

    def get_status(self, key: FitKey) -> FitStatus:
        if key[0] in self.failures.errors:
            return FitStatus.FAILED
        return self.fits[key].status if key in self.fits else FitStatus.SKIPPED

    def get_fit_seconds(self, name: str) -> list[float]:
        """Return the duration of each finished fit of a model."""
        fits = (fit for key, fit in self.fits.items() if key[0] == name)
        return [fit.summary.seconds for fit in fits if fit.status == FitStatus.DONE]

    def pop_model(self, key: FitKey) -> Future:
        """Return a finished fit's model and drop the reference, so that workers can free it."""
        model, self.fits[key].model = self.fits[key].model, None
        assert model is not None
        return model

    def pop_validation_rows(self, fold: int) -> list[Future]:
        """Return the fold's held-out rows by block, if the staged strategy has kept them."""
        return self._staged.validation_rows.pop(fold, []) if self._staged else []

    def count_idle_threads(self) -> int:
        thread_count = sum(worker.thread_count for worker in self._executor.get_workers())
        return thread_count - sum(len(f.futures) * f.thread_count for f in self.fits.values())

    def record_failure(self, name: str, error: BaseException, discard_checkpoint: bool) -> None:
        if discard_checkpoint:
            self._checkpoint.discard_model(name)
        if self.context.learners[name].is_builtin and not isinstance(error, DaskStackError):
            error.add_note(f"The built-in model {name!r} failed. This is a bug in daskstack.")
            raise error
        if name not in self.failures.errors:
            self.failures.errors[name] = error
            log.info("Model %r failed: %s", name, error)
            self.cancel([key for key in self.fits if key[0] == name])
            self.progress.models[name].remaining_seconds = 0.0

    def _restore_or_fit_from_client(self, key: FitKey) -> None:
        fit, dataset = self.fits[key], self.context.dataset
        if not fit.status.is_pending:
            return
        if restored := self._checkpoint.find_fit(key, fit.spec):
            log.info("Reusing %s from the checkpoint.", _describe_fit(key))
            summary = fit_task.summarize_fit([restored[0]], fit.spec, restored[1], False)
            self._finish_fit(key, self._executor.broadcast("restore", restored[0]), summary, False)
        elif fit_across_cluster := get_distributed_fit(fit.spec.strategy, dataset):

            def train(should_stop: fit_task.StopCondition) -> Model:
                spec, cache = fit.spec, self._client_cache
                options = FitOptions(spec.task_spec, 1, spec.rounds, should_stop, cache)
                return fit_across_cluster(_get_task_name(key), spec, options, dataset)

            self._fit_from_client(key, train, fit.deadlines.stop_at, is_checkpointed=True)

    def _fit_from_client(
        self,
        key: FitKey,
        train: Callable[[fit_task.StopCondition], Model],
        stop_at: float,
        is_checkpointed: bool,
    ) -> None:
        self._set_status(key, FitStatus.RUNNING)
        started = time.perf_counter()
        should_stop = fit_task.StopCondition(lambda: clock.now() > stop_at)
        try:
            model = train(should_stop)
        except Exception as error:
            if isinstance(error, (StorageError, *self._executor.transient_errors)):
                raise
            self._executor.check_progress()  # a stalled cluster is not the model's failure
            # A strategy that has no partial model raises when its time is up.
            return self.cancel([key]) if should_stop.was_triggered else self._fail_fit(key, error)
        seconds, spec = time.perf_counter() - started, self.fits[key].spec
        summary = fit_task.summarize_fit([model], spec, seconds, should_stop.was_triggered)
        fit_log.info("Trained %s in %.1f s.", _describe_fit(key), summary.seconds)
        future = self._executor.broadcast(_get_task_name(key), model)
        self._finish_fit(key, future, summary, is_checkpointed)

    def _count_tasks(self, key: FitKey) -> int:
        """Each task reads the whole table once, so shards are grouped into one task per thread."""
        return min(self.context.plan.by_model[key[0]].model_count, self._planned_threads)

    def _get_threads_per_task(self, task_keys: list[FitKey]) -> int:
        """Divide each worker's threads among the tasks if all of them can use more than one."""
        workers, specs = self._executor.get_workers(), [self.fits[key].spec for key in task_keys]
        is_alone = not any(fit.futures for fit in self.fits.values())
        is_large = all(spec.row_count >= _MIN_ROWS_FOR_THREADS for spec in specs)
        if not (
            specs
            and workers
            and is_alone
            and is_large
            and all(s.learner.is_multithreaded for s in specs)
        ):
            return 1
        tasks_per_worker = math.ceil(len(specs) / len(workers))
        return max(1, min(worker.thread_count for worker in workers) // tasks_per_worker)

    def _submit_task(self, key: FitKey, index: int) -> None:
        fit, dataset, plan = self.fits[key], self.context.dataset, self.context.plan
        model_plan, has_crashed = plan.by_model[key[0]], self.failures.crash_counts[key, index] > 0
        shard_indices = range(index, model_plan.model_count, self._count_tasks(key))
        deadlines = FitDeadlines(*map(self._executor.to_task_time, fit.deadlines))
        spec = replace(fit.spec, shard_indices=shard_indices)
        task = LongTask(
            name=_get_task_name(key),
            label="all" if key[1] is None else key[1],
            function=partial(fit_task.run_fit, spec, self._job_id, fit.thread_count, deadlines),
            inputs=[dataset.labeler_future, list(dataset.blocks)],
            resources=TaskResources(
                fit.thread_count, model_plan.memory, plan.resident_memory, has_crashed
            ),
            priority=-1 if has_crashed else fit.priority,
            is_abandonable=self.context.settings.time_limit is not None,
        )
        fit.futures[index] = self._executor.submit_long_task(task)

    def _collect_results(self) -> None:
        futures = [future for fit in self.fits.values() for future in fit.futures.values()]
        # Completion is sampled first, because a task writes its record before it completes.
        completed = {future for future in futures if future.done()}
        records = self._executor.get_task_records(futures) if futures else {}
        for key, fit in self.fits.items():
            for index, future in list(fit.futures.items()):
                if (
                    fit.futures
                    and future in completed
                    and (error := self._executor.get_error(future))
                ):
                    self._handle_error(key, index, error)
            futures = list(fit.futures.values())
            if futures and completed.issuperset(futures):
                self._merge_results(key, [records.get(f, {}).get("summary") for f in futures])
            elif fit.status == FitStatus.WAITING and records.keys() & futures:
                self._set_status(key, FitStatus.RUNNING)

    def _handle_error(self, key: FitKey, index: int, error: BaseException) -> None:
        """Fail the fit, or resubmit it if its worker died or had insufficient memory."""
        future, crash_counts = self.fits[key].futures[index], self.failures.crash_counts
        if isinstance(error, ModelFitError):
            return self._fail_fit(key, error.args[0])
        # `KilledWorker.task` is the key that Dask gave up on, which may be that of an input.
        if isinstance(error, WorkerCrashedError) or getattr(error, "task", None) == getattr(
            future, "key", ()
        ):
            log.warning("A worker died while training %r.", key[0])
            crash_counts[key, index] += 1
            self._executor.crash_count += 1
        elif not isinstance(error, WorkerTooSmallError):
            raise error
        if crash_counts[key, index] >= _MAX_CRASHES:
            memory_limit = format_bytes(max(w.memory_limit for w in self.context.plan.workers))
            message = f"Training {_describe_fit(key)} crashed its worker {_MAX_CRASHES} times"
            return self._fail_fit(key, ClusterError(f"{message} (memory_limit={memory_limit})."))
        self._executor.cancel([future])
        self._submit_task(key, index)

    def _merge_results(self, key: FitKey, summaries: list[dict | None]) -> None:
        fit = self.fits[key]
        if None in summaries:  # a task started after its deadline
            return self.cancel([key])
        model = fit.futures[0]
        if STRATEGIES[fit.spec.strategy].is_sharded:
            merge = partial(fit_task.merge_shards, fit.spec)
            model = self._executor.submit("merge_shards", merge, list(fit.futures.values()))
        summary = sum((FitSummary(**s) for s in summaries if s), FitSummary())
        fit_log.info("Trained %s in %.1f s.", _describe_fit(key), summary.seconds)
        self._finish_fit(key, model, summary)

    def _finish_fit(
        self, key: FitKey, model: Future, summary: FitSummary, is_checkpointed: bool = True
    ) -> None:
        if is_checkpointed and not summary.is_truncated:
            self._checkpoint.queue_fit(key, model, summary.seconds)
        fit = self.fits[key]
        fit.model, fit.summary, fit.futures, fit.finished_at = model, summary, {}, clock.now()
        self._set_status(key, FitStatus.DONE)

    def _fail_fit(self, key: FitKey, error: BaseException) -> None:
        fit = self.fits[key]
        # Whether a speculative fit runs depends on timing, so its failure must not count.
        self._end_fit(key, FitStatus.SKIPPED if fit.is_speculative else FitStatus.FAILED)
        if not fit.is_speculative:
            self.record_failure(key[0], error, discard_checkpoint=fit.spec.validate_all_rows)

    def _end_fit(self, key: FitKey, status: FitStatus) -> None:
        self._executor.cancel(list(self.fits[key].futures.values()))
        self.fits[key].futures = {}
        self._set_status(key, status)

    def _set_status(self, key: FitKey, status: FitStatus) -> None:
        """Also publish the status and the estimated remaining time to the progress views."""
        (name, fold), progress = key, self.progress
        model = progress.models[name]
        self.fits[key].status = model.fit_states[REFIT if fold is None else str(fold)] = status
        # A staged fit occupies every thread for its duration.
        is_staged = self.fits[key].spec.learner.is_staged
        thread_count, refit_cost = (
            (self._planned_threads, STAGED_REFIT_COST) if is_staged else (1, 1)
        )
        durations = [seconds * thread_count for seconds in self.get_fit_seconds(name)]
        durations = durations or [self.context.plan.by_model[name].seconds]
        pending = [label for label, state in model.fit_states.items() if state.is_pending]
        pending += [REFIT] * (REFIT not in model.fit_states and progress.stage != REFIT)
        pending_count = sum(refit_cost if label == REFIT else 1 for label in pending)
        model.remaining_seconds = statistics.fmean(durations) * pending_count
        total_seconds = sum(other.remaining_seconds or 0.0 for other in progress.models.values())
        progress.remaining_seconds = total_seconds / self._planned_threads
        progress.notify_listeners()


def _get_task_name(key: FitKey) -> str:
    return f"{'refit' if key[1] is None else 'fit'}_{key[0]}"


def _describe_fit(key: FitKey) -> str:
    return f"{key[0]} on all rows" if key[1] is None else f"{key[0]} for fold {key[1]}"
