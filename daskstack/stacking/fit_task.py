"""The task that trains one model on one fold, or on all rows."""

from __future__ import annotations

import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import cloudpickle

from daskstack.data.block import Block, BlockStream, RowFilter
from daskstack.data.memory import collect_garbage, release_free_memory
from daskstack.execution.dataset import BlockReadError, LazyBlock, iter_blocks
from daskstack.execution.executor import LostWorkError
from daskstack.execution.long_task import TaskContext, is_on_dask_worker
from daskstack.folds.block_builder import BlockBuilder
from daskstack.folds.target_view import TargetView
from daskstack.learners.base import FitOptions, JobCache, Learner, Model, TaskSpec
from daskstack.learners.sharded import AveragedModel
from daskstack.learners.sklearn_adapter.learner import EstimatorModel
from daskstack.planning.strategies import STRATEGIES

_SMOKE_TEST_ROWS = 8
# From this size, a fit's garbage is worth a full collection.
LARGE_FIT_BYTES = 200_000_000
# State that a job's fits share in this process, such as LightGBM's bins. A killed client never
# releases its entry, so the least recently used one is evicted.
_caches: dict[str, JobCache] = {}
_caches_lock = threading.Lock()
_MAX_CACHED_JOBS = 3  # one cache for each of two concurrent outputs, plus their shared cache
# Dask frees a job's blocks asynchronously, after the job has returned.
_TRIM_DELAYS_SECONDS = (0, 1, 5)


class ModelFitError(Exception):
    """Wraps the exception that a model raised, to tell it apart from input and cluster errors."""


@dataclass(frozen=True)
class FitSpec:
    """Which learner to train, on which rows, with which strategy."""

    learner: Learner
    task_spec: TaskSpec
    row_filter: RowFilter
    row_count: int
    refit_row_count: int
    strategy: str
    rounds: int | None = None
    shard_count: int = 1
    shard_indices: Sequence[int] = (0,)
    validation_filter: RowFilter | None = None  # None for the refit
    # Predict the whole validation fold inside the task, not only `_SMOKE_TEST_ROWS` rows.
    validate_all_rows: bool = False
    table_id: str | None = None  # see `Dataset.table_id`


class FitDeadlines(NamedTuple):
    start_by: float = math.inf  # a fit that has not started by this time is skipped
    stop_at: float = math.inf  # an iterative learner returns its current model at this time


@dataclass(frozen=True)
class FitSummary:
    """What the client needs to know of a fit. The tuples have one entry per shard."""

    seconds: float = 0.0
    is_truncated: bool = False
    refit_rounds: Sequence[int | None] = ()
    scoring_costs: Sequence[float] = ()

    def __add__(self, other: FitSummary) -> FitSummary:
        return FitSummary(
            self.seconds + other.seconds,
            self.is_truncated or other.is_truncated,
            (*self.refit_rounds, *other.refit_rounds),
            (*self.scoring_costs, *other.scoring_costs),
        )


@dataclass
class StopCondition:
    """A learner's `should_stop` callback, which records whether it truncated the fit."""

    has_expired: Callable[[], bool]
    check_cancelled: Callable[[], None] = lambda: None
    was_triggered: bool = False

    def __call__(self) -> bool:
        self.check_cancelled()
        self.was_triggered = self.was_triggered or self.has_expired()
        return self.was_triggered


def run_fit(
    spec: FitSpec,
    job_id: str,
    thread_count: int,
    deadlines: FitDeadlines,
    context: TaskContext,
    labeler: BlockBuilder,
    blocks: list[Block | LazyBlock],
) -> list[Model] | Model | None:
    """Return the model, one model per shard if sharded, or None if the fit is skipped."""
    started, strategy = time.perf_counter(), STRATEGIES[spec.strategy]
    if previous := context.record.get("summary"):
        # Dask is recomputing a lost model, which must equal the one that it replaces.
        if previous["is_truncated"]:
            raise LostWorkError("A model that time_limit truncated was lost with its worker.")
        deadlines = FitDeadlines()
    if context.get_time() > deadlines.start_by:
        return None
    should_stop = StopCondition(
        lambda: context.get_time() > deadlines.stop_at, context.check_cancelled
    )
    read_blocks, is_resident = partial(iter_blocks, blocks, labeler), isinstance(blocks[0], Block)
    rows = BlockStream(read_blocks, spec.row_filter, spec.row_count, is_resident)
    if isinstance(labeler, TargetView) and not labeler.has_separate_folds:
        read_shared, row_count = (
            partial(iter_blocks, blocks, labeler.shared),
            labeler.shared_row_count,
        )
        rows = replace(
            rows, shared_rows=BlockStream(read_shared, RowFilter(), row_count, is_resident)
        )
    thread_count = min(thread_count, context.max_threads)
    cache = _get_cache(job_id, _get_cache(spec.table_id) if spec.table_id else None)
    options = FitOptions(
        spec.task_spec, thread_count, spec.rounds, should_stop, cache, context.scratch_directory
    )
    try:
        models = strategy.train_models(
            spec.learner, rows, options, spec.shard_count, spec.shard_indices
        )
        _validate_models(models, spec, rows)
    except BlockReadError as error:
        raise error.args[0] from None
    except (Exception, SystemExit) as error:
        raise ModelFitError(make_serializable(error)) from None
    finally:
        if spec.row_count * spec.task_spec.row_bytes > LARGE_FIT_BYTES:
            collect_garbage()
    summary = summarize_fit(models, spec, time.perf_counter() - started, should_stop.was_triggered)
    context.record["summary"] = asdict(summary)
    return models if strategy.is_sharded else models[0]


def summarize_fit(
    models: list[Model], spec: FitSpec, seconds: float, is_truncated: bool
) -> FitSummary:
    learner = spec.learner
    if spec.validation_filter is None or not (learner.stops_early or learner.is_builtin):
        return FitSummary(seconds, is_truncated)
    rounds = [model.get_refit_rounds(spec.refit_row_count // spec.shard_count) for model in models]
    costs = [float(model.scoring_cost or 0) for model in models if learner.is_builtin]
    return FitSummary(seconds, is_truncated, [count and int(count) for count in rounds], costs)


def merge_shards(spec: FitSpec, task_results: list[list[Model]]) -> Model:
    # Shards were assigned to tasks round-robin; the order must not depend on the task count.
    turns = range(max(map(len, task_results)))
    models = [shards[turn] for turn in turns for shards in task_results if turn < len(shards)]
    # A regressor among a classifier's members predicts numbers, which are averaged.
    is_classifier = getattr(models[0], "class_codes", None) is not None
    is_voting = is_classifier and spec.learner.method == "predict"
    return AveragedModel(tuple(models), spec.task_spec.n_classes if is_voting else 0)


def release_cache(job_id: str, should_trim: bool) -> None:
    with _caches_lock:
        _caches.pop(job_id, None)
    for delay in _TRIM_DELAYS_SECONDS if should_trim else ():
        timer = threading.Timer(delay, release_free_memory)
        timer.daemon = True
        timer.start()


def _get_cache(job_id: str, shared: JobCache | None = None) -> JobCache:
    with _caches_lock:
        cache = _caches[job_id] = _caches.pop(job_id, JobCache(shared))
        if len(_caches) > _MAX_CACHED_JOBS:
            del _caches[next(iter(_caches))]
        return cache


def make_serializable(error: BaseException) -> BaseException:
    """Return `error` if it survives pickling, and otherwise a RuntimeError with its message."""
    if not is_on_dask_worker() and isinstance(error, Exception):
        return error
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    return copy if isinstance(copy, Exception) else RuntimeError(f"{type(error).__name__}: {error}")


def _validate_models(models: Sequence[Model], spec: FitSpec, rows: BlockStream) -> None:
    """Pickle and predict inside the fit task, so that a failure is attributed to this model."""
    user_models = [model for model in models if isinstance(model, EstimatorModel)]
    if not user_models or not is_on_dask_worker():
        return
    # Dask retries forever to transfer a result that cannot be pickled. Buffers are not copied.
    with open(os.devnull, "wb") as null_file:
        cloudpickle.dump(user_models, null_file, protocol=5, buffer_callback=lambda _: None)
    if spec.validation_filter is not None:
        max_blocks, max_rows = (None, None) if spec.validate_all_rows else (1, _SMOKE_TEST_ROWS)
        for block in islice(replace(rows, row_filter=spec.validation_filter), max_blocks):
            for model in user_models:
                model.predict(block.features.take(slice(max_rows)))
