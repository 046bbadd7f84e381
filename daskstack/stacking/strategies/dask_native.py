"""The strategy "dask": the estimator's `fit` runs in the client, on Dask collections."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from operator import itemgetter
from typing import Any
from uuid import uuid4

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import sklearn
from dask.delayed import Delayed
from dask.task_spec import Task
from sklearn.pipeline import Pipeline

from daskstack.data.block import Block, Labels, RowFilter
from daskstack.data.tables import concat_rows, take_rows
from daskstack.errors import ClusterError
from daskstack.execution.dask_arrays import build_dask_array, to_graph_node
from daskstack.execution.dataset import Dataset
from daskstack.execution.executor import Executor, Future
from daskstack.execution.long_task import TaskContext, run_abandonable
from daskstack.learners.base import FitOptions, Model
from daskstack.learners.sklearn_adapter import wrappers
from daskstack.learners.sklearn_adapter.inner_splits import apply_fold_rule, find_cv_estimators
from daskstack.learners.sklearn_adapter.inputs import ClassEncoder, prepare_table
from daskstack.learners.sklearn_adapter.learner import SklearnLearner
from daskstack.stacking.fit_task import FitSpec

Chunk = tuple[Future, int]  # (X, y, weight) and its row count
_MAX_MIXED_BLOCKS = 32


def fit_on_collections(name: str, spec: FitSpec, options: FitOptions, dataset: Dataset) -> Model:
    learner, task, executor = spec.learner, spec.task_spec, dataset.executor
    assert isinstance(learner, SklearnLearner)
    count_rows = partial(_count_rows, spec.row_filter, task.n_classes)
    counts = np.array(executor.gather(dataset.map_labels(name, count_rows)))
    estimator, encoder = learner.create_estimator(task, np.flatnonzero(counts.sum(axis=0)))
    wrappers.set_thread_count(estimator)
    # A pipeline may select columns by name. Most of dask-ml accepts only arrays.
    nested = wrappers.list_nested_estimators(estimator)
    needs_names = wrappers.is_dask_ml(estimator) and any(isinstance(e, Pipeline) for e in nested)
    takes_array = task.schema.is_numeric and (not needs_names or task.schema.container == "array")
    convert = partial(_convert_block, spec.row_filter, None if takes_array else estimator, encoder)
    with ExitStack() as stack:
        blocks = dataset.map_blocks(name, convert)
        chunks = _create_chunks(executor, name, blocks, counts.sum(axis=1).tolist(), estimator)
        # Releasing the rows also ends a fit that was abandoned.
        stack.callback(executor.cancel, [*blocks, *(chunk for chunk, _ in chunks)])
        X, y, weight = _create_collections(executor, name, chunks)
        if find_cv_estimators(estimator):
            label_futures = dataset.map_labels(name, spec.row_filter.filter_labels)
            labels = Labels.concat(executor.gather(label_futures))
            values = encoder.encode_target(labels.y) if encoder else labels.y
            target = stack.enter_context(apply_fold_rule(estimator, values, labels, task))
            y = y if target is values else target
        classes = encoder.labels if encoder else None
        _run_fit(executor, name, estimator, (X, y, weight), classes, options.should_stop)
    return learner.create_model(estimator, encoder, task, takes_array=takes_array)


def fit_final_estimator(
    executor: Executor,
    partitions: list[Future],
    estimator: Any,
    to_arrays: Callable[..., tuple],
    classes: np.ndarray | None,
) -> None:
    """Fit on Dask arrays of the (X, y, weight) that `to_arrays` makes of each partition."""
    name = "combine"
    blocks = executor.map(name, to_arrays, partitions)
    row_counts = executor.map_and_gather(name, lambda block: len(block[1]), blocks)
    chunks = _create_chunks(executor, name, blocks, row_counts, estimator)
    _run_fit(executor, name, estimator, _create_collections(executor, name, chunks), classes)


def _count_rows(row_filter: RowFilter, n_classes: int, labels: Labels) -> np.ndarray:
    y = row_filter.filter_labels(labels).y
    return np.bincount(y, minlength=n_classes) if n_classes else np.array([len(y)])


def _convert_block(
    row_filter: RowFilter, estimator: Any, encoder: ClassEncoder | None, block: Block
) -> tuple[Any, ...]:
    block = row_filter.filter_block(block)
    features, labels = block.features, block.labels
    table = features.to_matrix() if estimator is None else prepare_table(estimator, features)
    return table, encoder.encode_target(labels.y) if encoder else labels.y, labels.weight


def _slice_chunk(rows: slice, chunk: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(None if values is None else take_rows(values, rows) for values in chunk)


def _concat_chunks(chunks: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    fields = zip(*chunks, strict=True)
    return tuple(None if parts[0] is None else concat_rows(list(parts)) for parts in fields)


def _interleave_chunks(executor: Executor, name: str, chunks: list[Chunk]) -> list[Chunk]:
    """Mix rows from all over the table into each chunk, so that sorted input causes no bias."""
    group_count, mixed = math.ceil(len(chunks) / _MAX_MIXED_BLOCKS), []
    for group in (chunks[start::group_count] for start in range(group_count)):
        blocks, row_counts = zip(*group, strict=True)
        for rows in (slice(start, None, len(group)) for start in range(len(group))):
            if row_count := sum(len(range(count)[rows]) for count in row_counts):
                parts = executor.map(name, partial(_slice_chunk, rows), blocks)
                mixed.append((executor.submit(name, _concat_chunks, parts), row_count))
    return mixed


def _create_chunks(
    executor: Executor, name: str, blocks: list[Future], row_counts: list[int], estimator: Any
) -> list[Chunk]:
    """Return nonempty chunks: one or more per worker, unless they determine the model."""
    chunks = [(block, count) for block, count in zip(blocks, row_counts, strict=True) if count]
    addresses = [worker.address for worker in executor.get_workers()]
    if wrappers.is_dask_incremental(estimator):
        keeps_order = find_cv_estimators(estimator)  # an inner `cv` refers to rows by position
        return chunks if keeps_order else _interleave_chunks(executor, name, chunks)
    if len(chunks) >= len(addresses):
        return chunks
    submit = partial(executor.client.submit, allow_other_workers=True)  # type: ignore[attr-defined]
    split_count, targets, parts = math.ceil(len(addresses) / len(chunks)), cycle(addresses), []
    for block, row_count in chunks:
        size = math.ceil(row_count / split_count)
        for start in range(0, row_count, size):
            rows = slice(start, start + size)
            part = submit(_slice_chunk, rows, block, workers=next(targets))
            parts.append((part, min(size, row_count - start)))
    return parts


def _create_collections(executor: Executor, name: str, chunks: list[Chunk]) -> tuple[Any, ...]:
    """Return X, y and weight, each as a Dask array or DataFrame, or None."""
    metas = executor.result(executor.submit(name, partial(_slice_chunk, slice(0)), chunks[0][0]))
    return tuple(_create_collection(name, chunks, field, meta) for field, meta in enumerate(metas))


def _create_collection(name: str, chunks: list[Chunk], field: int, meta: Any) -> Any:
    if meta is None:
        return None
    futures, row_counts = zip(*chunks, strict=True)
    if not isinstance(meta, pd.DataFrame):
        return build_dask_array(name, itemgetter(field), [[f] for f in futures], row_counts, meta)
    tasks = [Task(f"{name}-{uuid4().hex}", itemgetter(field), to_graph_node(f)) for f in futures]
    return dd.from_delayed([Delayed(t.key, {t.key: t}) for t in tasks], meta, verify_meta=False)


def _run_fit(
    executor: Executor,
    name: str,
    estimator: Any,
    collections: tuple[Any, ...],
    classes: np.ndarray | None,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """dask-ml waits without a timeout, so `fit` runs on a thread while this one checks progress."""

    def check_progress() -> bool:
        executor.check_progress()
        if should_stop():
            raise ClusterError(f"time_limit expired before the task {name} finished.")
        return False

    X, y, weight = collections
    arguments = wrappers.get_weight_arguments(estimator, weight)
    if classes is not None and wrappers.is_dask_incremental(estimator):
        arguments["classes"] = classes
    # scikit-learn's configuration is thread-local.
    fit = sklearn.config_context(**sklearn.get_config())(partial(estimator.fit, X, y, **arguments))
    # Direct the estimator's computations to the job's client, which need not be the default.
    with ExitStack() as stack:
        if (client := getattr(executor, "client", None)) is not None:
            stack.enter_context(client.as_current())
            # Incremental searches persist in the event loop, where Dask's client lookup raises.
            is_overridden = dask.config.get("scheduler", None) not in (None, "dask.distributed")
            if is_overridden or wrappers.is_dask_ml(estimator, "BaseIncrementalSearchCV"):
                stack.enter_context(dask.config.set(scheduler=client.get))
        if wrappers.is_dask_ml(estimator, "DaskBaseSearchCV"):
            stack.callback(estimator.set_params, scheduler=estimator.scheduler)
            # Given a Client's own method, a search retries a failing candidate forever.
            estimator.set_params(scheduler="threads" if client is None else partial(client.get))
        run_abandonable(fit, TaskContext(check_progress, time.monotonic, 1), f"daskstack-{name}")
    vars(estimator).pop("dask_graph_", None)  # a search's graph references the training rows
