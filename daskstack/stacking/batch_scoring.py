"""Resumable scoring of files or a DataFrame into a directory of Parquet files."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskstack.data.features import StoredFeatures
from daskstack.data.memory import release_free_memory
from daskstack.data.partition import require_columns
from daskstack.data.schema import ColumnName
from daskstack.data.tables import normalize_columns, normalize_name
from daskstack.drift import build_batch_report, compute_drift_counts
from daskstack.errors import DataError, InputTypeError, SettingError
from daskstack.execution.arrow_input import convert_arrow_input, to_arrow
from daskstack.execution.dask_input import is_dask_frame, split_collection
from daskstack.execution.executor import Executor, run_with_retries
from daskstack.execution.file_input import Files, check_readable, convert_to_frame, get_reader_types
from daskstack.execution.readers import map_readers, read_partition, submit_reads
from daskstack.io import FilePartition
from daskstack.model.multi_output import AnyStack
from daskstack.persistence.directory import Directory
from daskstack.persistence.output_committer import OutputCommitter
from daskstack.progress import Progress, track_job
from daskstack.stacking.extra_columns import ExtraColumns
from daskstack.stacking.prediction import (
    SerializedStack,
    broadcast_stack,
    load_stack,
    select_input_columns,
)

log = logging.getLogger("daskstack")
# Smaller jobs leave too little freed memory in the workers to be worth returning.
_MIN_VALUES_TO_TRIM = 25_000_000

# Independent of the cluster size, so that a rerun on another cluster finds the same parts.
_MIN_PARTITIONS = 8

_FeaturesAndKeptColumns = tuple[pd.DataFrame, dict[str, Any]]


@dataclass(frozen=True, repr=False)
class ScoringJob:
    stack: AnyStack
    data: Any
    output_directory: str | os.PathLike[str]
    keep: Sequence[str]
    overwrite: bool
    allow_empty: bool
    storage_options: dict[str, Any] | None
    extras: Sequence[ExtraColumns] = ()


@dataclass(frozen=True)
class _ScoringInput:
    readers: Sequence[Callable[[], _FeaturesAndKeptColumns]]
    fingerprints: Sequence[str | None]
    paths: Sequence[str] = ()
    row_count: int | None = None
    check_unchanged: Callable[[], None] = lambda: None
    futures: Any = None  # keeps the persisted partitions that the readers refer to
    snapshot: dict[str, Any] | None = None


def score_batch(executor: Executor, job: ScoringJob) -> dict[str, Any]:
    """Score the parts that are not yet in the output directory, publish, and return the report."""
    stack, keep = job.stack, list(map(normalize_name, job.keep))
    extra_names = [name for extra in job.extras for name in extra.get_output_names(stack)]
    for name in {*stack.score_names, *extra_names}.intersection(keep):
        raise SettingError(f"keep has {name!r}, the name of a score column. Rename the input one.")
    feature_names = select_input_columns(stack, every_member=bool(job.extras))
    if files := Files.from_input(job.data, job.storage_options):
        source = _open_files(stack, files, feature_names, list(map(str, keep)), executor)
    else:
        source = _open_frame(stack, job.data, feature_names, keep, executor)
    directory = Directory.from_path(job.output_directory, job.storage_options)
    job_key = {"model": stack.identity, "keep": keep}
    job_key |= {key: value for extra in job.extras for key, value in extra.job_key.items()}
    output = OutputCommitter(directory, job_key, source.fingerprints, job.overwrite, source.paths)
    if output.finished_report is not None:
        log.info("%s already holds these scores.", directory)
        return output.finished_report | {"parts_scored": 0}
    with track_job("predict", stack.roles.target_label) as progress, executor.open_span("score"):
        progress.row_count, progress.partition_count = source.row_count, len(source.readers)
        pending_count = len(output.find_pending_parts())
        run_with_retries(executor, lambda: _score_parts(executor, job, source, output, progress))
        source.check_unchanged()
        try:
            report = build_batch_report(output.read_part_stats(), stack.schema, job.allow_empty)
        except DataError:
            # The batch as a whole is rejected. Any other error leaves the parts for a rerun.
            output.abort_job()
            raise
        if source.snapshot:
            report["snapshot"] = source.snapshot
        output.commit_job(report)
    if null_count := report["rows_without_score"]:
        log.warning(f"{null_count:,} rows have a null score: a model predicted NaN or infinity.")
    return report | {"parts_scored": pending_count}


def _score_parts(
    executor: Executor,
    job: ScoringJob,
    source: _ScoringInput,
    output: OutputCommitter,
    progress: Progress,
) -> None:
    stack, pending = job.stack, output.find_pending_parts()
    progress.completed_partition_count = progress.partition_count - len(pending)
    progress.set_stage("score")
    if not pending:
        return
    executor.wait_for_workers()
    stacks = [broadcast_stack(stack, executor)] * len(pending)
    readers, writers = [source.readers[i] for i in pending], [output.get_writer(i) for i in pending]
    task = partial(_score_partition, job.extras)
    futures = executor.map("score", task, stacks, submit_reads(executor, readers), writers)
    for future in executor.as_completed(futures):
        progress.completed_row_count += executor.result(future)
        # Otherwise Dask would rewrite the part if its worker died, even after the commit.
        executor.cancel([future])
        progress.completed_partition_count += 1
        progress.notify_listeners()
    if progress.completed_row_count * len(stack.schema.names) >= _MIN_VALUES_TO_TRIM:
        executor.run_on_workers(release_free_memory)


def _open_files(
    stack: AnyStack,
    files: Files,
    feature_names: list[ColumnName],
    keep: list[str],
    executor: Executor,
) -> _ScoringInput:
    schema = stack.schema
    if schema.container != "frame":
        raise InputTypeError(
            "This stack was fitted on an array, so it has no column names to find in files. "
            "Fit it on a DataFrame, or call predict on a Dask array."
        )
    dataset = files.open(
        [*feature_names, *keep],
        get_reader_types(schema),
        min_partitions=_MIN_PARTITIONS,
        csv_formats=schema.csv_formats,
        map_tasks=executor.map_and_gather,
    )
    schema.require_columns(dataset.columns, files.urls[0])
    check_readable(dataset, feature_names)
    check_readable(dataset, keep, verbatim=keep)
    names = list(map(str, feature_names))
    readers = [partial(_read_files, partition, names, keep) for partition in dataset.partitions]
    fingerprints = [partition.fingerprint for partition in dataset.partitions]
    paths = list(dict.fromkeys([*files.urls, *dataset.table_urls, *dataset.files]))
    return _ScoringInput(
        readers,
        fingerprints,
        paths,
        dataset.row_count,
        dataset.check_unchanged,
        snapshot=dataset.snapshot,
    )


def _open_frame(
    stack: AnyStack, frame: Any, feature_names: list[ColumnName], keep: list, executor: Executor
) -> _ScoringInput:
    if isinstance(table := to_arrow(frame), pa.Table):
        return _open_arrow_table(stack, table, feature_names, list(map(str, keep)))
    if not (isinstance(frame, pd.DataFrame) or (is_dask_frame(frame) and frame.ndim == 2)):
        raise InputTypeError(f"data must be a path or a DataFrame, not {type(frame).__name__}.")
    frame = normalize_columns(frame)
    stack.schema.require_columns(frame.columns)
    require_columns(keep, list(frame.columns))
    frame = frame[list(dict.fromkeys([*feature_names, *keep]))]
    if isinstance(frame, pd.DataFrame):
        return _ScoringInput([partial(_read_frame, keep, frame)], [None])
    partitions = split_collection(frame, executor)
    readers = [map_readers(partial(_read_frame, keep), read) for read in partitions.readers]
    paths = _find_parquet_paths(frame)
    return _ScoringInput(readers, [None] * len(readers), paths, futures=partitions.futures)


def _open_arrow_table(
    stack: AnyStack, table: pa.Table, feature_names: list[ColumnName], keep: list[str]
) -> _ScoringInput:
    stack.schema.require_columns(table.column_names)
    require_columns(keep, table.column_names)
    features = convert_arrow_input(table.select(feature_names))
    # Kept columns bypass pandas, which would change integers with nulls, dates and lists.
    columns = {name: table[name] for name in keep}
    return _ScoringInput([lambda: (features, dict(columns))], [None])


def _find_parquet_paths(frame: Any) -> list[str]:
    """Return the paths that a Dask frame reads, so that the output cannot overlap them."""
    from dask.dataframe.dask_expr.io.parquet import ReadParquet

    reads = frame.expr.find_operations(ReadParquet)
    return [os.fspath(path) for read in reads for path in np.array(read.path, object, ndmin=1)]


def _read_files(
    partition: FilePartition, feature_names: list[str], keep: list[str]
) -> _FeaturesAndKeptColumns:
    table = partition.read([*feature_names, *keep], verbatim=set(keep).difference(feature_names))
    # Features are converted for the models, so one that is also kept is read again unchanged.
    kept_features = [name for name in keep if name in feature_names]
    kept_table = partition.read(kept_features, verbatim=kept_features) if kept_features else table
    columns = {name: (kept_table if name in kept_features else table)[name] for name in keep}
    return convert_to_frame(table.select(feature_names)), columns


def _read_frame(keep: list[ColumnName], frame: pd.DataFrame) -> _FeaturesAndKeptColumns:
    return frame, {str(name): _convert_to_arrow(frame[name]) for name in keep}


def _convert_to_arrow(values: pd.Series) -> pa.Array:
    # Arrow would truncate Timestamp and Timedelta objects to microseconds.
    if pd.api.types.infer_dtype(values) in ("datetime", "timedelta"):
        values = values.infer_objects()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(
            f"Column {values.name!r} cannot be written to Parquet: {error}. "
            "Cast it to one type, or do not keep it."
        ) from error


def _score_partition(
    extras: Sequence[ExtraColumns],
    stack: AnyStack | SerializedStack,
    source: _FeaturesAndKeptColumns | Callable[[], _FeaturesAndKeptColumns],
    write: Callable[[pa.Table, dict], None],
) -> int:
    stack = load_stack(stack)
    frame, columns = read_partition(source)
    features = StoredFeatures(stack.schema, frame)
    scores = stack.predict_scores(features)
    is_valid = np.logical_and.reduce([mask for _, mask in scores.values()])
    predictions = [array for array, _ in scores.values()][: len(stack.task.output_keys)]
    for extra in extras:
        names, arrays = (
            extra.get_output_names(stack),
            extra.compute_outputs(stack, features, predictions),
        )
        scores |= {name: (array, is_valid) for name, array in zip(names, arrays, strict=True)}
    for name, (array, mask) in scores.items():
        null_mask = None if mask.all() else ~mask
        columns[name] = pa.array(array, pa.string() if array.dtype == object else None, null_mask)
    write(pa.table(columns), compute_drift_counts(features, stack.get_required_columns(), is_valid))
    return len(features)
