"""Building the training dataset: its schema, target, folds, fold audit and blocks."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import pandas as pd

from daskstack.data import vocabulary
from daskstack.data.features import Features, StoredFeatures
from daskstack.data.hashing import combine_checksums
from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.data.profile import PartitionProfile, infer_schema
from daskstack.data.schema import ColumnName, Schema
from daskstack.data.tables import Table
from daskstack.data.target import Target
from daskstack.data.target_group import TargetGroup, infer_targets
from daskstack.errors import DataError
from daskstack.execution.dataset import Dataset, LazyBlock
from daskstack.execution.executor import Executor, Future
from daskstack.execution.inputs import BLOCK_BYTES, PartitionedInput, PartitionReader
from daskstack.execution.keyed_reduction import reduce_by_key
from daskstack.execution.readers import map_readers, read_partition, submit_reads
from daskstack.execution.row_sample import sample_partition
from daskstack.folds import FoldRule, Folds
from daskstack.folds.audit import FoldAudit, FoldCounts, count_shared_groups, list_group_buckets
from daskstack.folds.base import SplitContext, SplitKeys
from daskstack.folds.block_builder import (
    BlockBuilder,
    PartitionInfo,
    compute_partition_offsets,
    read_split_keys,
)
from daskstack.folds.target_view import SharedBlockBuilder, TargetView
from daskstack.planning import DatasetSize, get_resident_budget

log = logging.getLogger("daskstack")

# Small partitions are merged up to this size, at which the overhead of a task is negligible.
_MERGED_BYTES = BLOCK_BYTES // 4


@dataclass
class _InputScan:
    readers: list[PartitionReader] = field(default_factory=list)
    profiles: list[PartitionProfile] = field(default_factory=list)
    locations: list[PartitionInfo] = field(default_factory=list)
    label_partitions: list[Future] = field(default_factory=list)  # without features
    cached_partitions: list[Future] | None = field(default_factory=list)  # None if too large
    is_resident: bool = False  # every worker could hold all of them
    samples: list[tuple[int, Table]] = field(default_factory=list)


def ingest_datasets(
    executor: Executor,
    source: PartitionedInput,
    rule: FoldRule,
    classify: bool | None,
    categorical: Collection[ColumnName],
    seed: int,
    fitted_targets: Sequence[Target] = (),
) -> list[Dataset]:
    """Return one dataset per target. They share their blocks, schema and folds.

    With ``classify=None``, the targets' values decide the task.
    """
    roles, scan = source.roles, _scan_input(executor, source, classify)
    row_counts = [profile.row_count for profile in scan.profiles]
    if not sum(row_counts):
        raise DataError("The data has no rows (0 sample(s)). Check the path and any filters.")
    by_target = zip(*(profile.targets for profile in scan.profiles), strict=True)
    targets = infer_targets(dict(zip(roles.targets, by_target, strict=True)), classify)
    for target, fitted_target in zip(targets, fitted_targets, strict=False):
        target.require_same_classes(fitted_target)
    target = TargetGroup(roles.target, targets=targets) if roles.other_targets else targets[0]
    locations, class_counts = compute_partition_offsets(scan.profiles, target)
    scan.locations = locations
    if unlabelled_count := sum(row_counts) - int(class_counts.sum()):
        names = "target" if roles.other_targets else repr(roles.target)
        log.info("Leaving out %s rows that have no %s.", f"{unlabelled_count:,}", names)
    schema = _add_vocabularies(executor, scan, infer_schema(scan.profiles, categorical))
    schema = replace(schema, csv_formats=source.csv_formats)
    assign_folds = partial(_assign_folds, executor, rule=rule, schema=schema, seed=seed)
    folds = assign_folds(scan=scan, roles=roles, target=target)
    builder_class = SharedBlockBuilder if roles.other_targets else BlockBuilder
    builder = builder_class(schema, roles, target, folds)
    builder_future = executor.broadcast("schema", builder)
    blocks: Sequence[Future | LazyBlock] = list(map(LazyBlock, scan.readers, locations))
    cached_blocks: list[Future] = []
    if cached := scan.cached_partitions:
        builders = [builder_future] * len(locations)
        cached_blocks = executor.map(
            "block", builder_class.build_block, builders, cached, locations
        )
    resident = scan.is_resident
    blocks = cached_blocks if resident else blocks
    labelers: list[tuple[BlockBuilder, Future]] = [(builder, builder_future)]
    if isinstance(builder, SharedBlockBuilder):
        # The workers derive the views, so that the schema and the folds are sent only once.
        create_view = partial(TargetView.from_shared, row_count=int(class_counts.sum()))
        indices = range(len(targets))
        target_folds = [
            _assign_target_periods(assign_folds, scan, builder, each) for each in targets
        ]
        inputs = [builder_future] * len(targets), indices, target_folds
        futures = executor.map("schema", create_view, *inputs)
        labelers = [(create_view(builder, i, target_folds[i]), futures[i]) for i in indices]
    shared_group_count = _count_shared_groups(executor, scan, builder, builder_future)
    sizes = [profile.byte_count for profile in scan.profiles]
    converted_bytes = sum(profile.converted_bytes for profile in scan.profiles)
    is_spread = bool(cached) and not resident
    size = DatasetSize(len(sizes), sum(sizes), max(sizes), resident, converted_bytes, is_spread)
    checksum = combine_checksums([location.checksum for location in locations], row_counts)
    table = scan.readers, locations, blocks, cached_blocks, scan.label_partitions
    samples = () if resident else scan.samples
    audits = _audit_folds(executor, scan, labelers, shared_group_count)
    return [
        Dataset(executor, source, labeler, future, *table, audit, size, checksum, samples)
        for (labeler, future), audit in zip(labelers, audits, strict=True)
    ]


def _assign_folds(
    executor: Executor,
    scan: _InputScan,
    rule: FoldRule,
    schema: Schema,
    seed: int,
    roles: ColumnRoles,
    target: Target,
) -> Folds:
    locations, class_counts = compute_partition_offsets(scan.profiles, target)
    read_keys = partial(read_split_keys, roles, target)

    def sum_partitions(function: Callable[[SplitKeys], Any]) -> Any:
        inputs = scan.label_partitions, locations
        futures = executor.map("folds", lambda *args: function(read_keys(*args)), *inputs)
        return executor.result(executor.tree_reduce("folds", futures))

    def apply_to_table(function: Callable[[list[SplitKeys], Any], Any]) -> Any:
        def run_task(partitions: list[Partition]) -> Any:
            keys = list(map(read_keys, partitions, locations))
            return function(keys, _concat_features(schema, roles, partitions))

        partitions = (scan.is_resident and scan.cached_partitions) or scan.label_partitions
        return executor.result(executor.submit("folds", run_task, partitions))

    row_count = sum(location.row_count for location in locations)
    context = SplitContext(roles, row_count, class_counts, seed, sum_partitions, apply_to_table)
    return rule.assign_folds(context)


def _assign_target_periods(
    assign_folds: Callable[..., Folds], scan: _InputScan, builder: BlockBuilder, target: Target
) -> Folds | None:
    """Return time folds on the rows of a target with gaps, which may leave shared periods empty."""
    index = builder.roles.targets.index(target.name)
    summaries = [profile.targets[index] for profile in scan.profiles]
    profiles = [
        replace(profile, targets=(summary,), labelled_count=summary.labelled_count)
        for profile, summary in zip(scan.profiles, summaries, strict=True)
    ]
    has_gaps = [p.labelled_count for p in profiles] != [p.labelled_count for p in scan.profiles]
    if builder.folds.assign_times is None or not has_gaps:
        return None
    roles = replace(builder.roles, target=target.name, other_targets=())
    with _name_target(target):
        return assign_folds(scan=replace(scan, profiles=profiles), roles=roles, target=target)


@contextmanager
def _name_target(target: Target) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"For the target {target.name!r}: {error}") from None


def _scan_input(executor: Executor, source: PartitionedInput, classify: bool | None) -> _InputScan:
    """Read in batches of tasks, each sized from the previous ones to stay within memory."""
    workers = executor.wait_for_workers()
    worker_budget = get_resident_budget(workers)
    free_bytes = cluster_budget = worker_budget * len(workers)
    min_tasks = 2 * sum(worker.thread_count for worker in workers)
    merge = partial(_merge_partitions, source.is_unordered)
    scan, pending = _InputScan(), list(source.readers)
    merge_count, task_count, max_bytes = 1, min_tasks, 1.0
    while pending:
        starts = range(0, len(pending), merge_count)[:task_count]
        groups = [pending[start : start + merge_count] for start in starts]
        del pending[: merge_count * task_count]
        readers = [map_readers(merge, *group) for group in groups]
        partitions = submit_reads(executor, readers)
        if scan.cached_partitions is not None:
            partitions = executor.map("read", read_partition, partitions)
            scan.cached_partitions += partitions
        share = merge_count / len(source.readers)
        profile = partial(_profile_partition, source.roles, classify, share)
        results = executor.map("read", profile, partitions)
        del partitions  # lets Dask free each uncached partition once it is profiled
        scan.label_partitions += executor.map("read", itemgetter(1), results)
        summaries = executor.gather(executor.map("read", itemgetter(0, 2), results))
        profiles = [profile for profile, _ in summaries]
        scan.samples += [sample for _, sample in summaries]
        scan.readers += readers
        scan.profiles += profiles
        for group, result in zip(groups, profiles, strict=True):
            free_bytes -= result.byte_count + result.converted_bytes
            max_bytes = max(max_bytes, result.byte_count / len(group))
        if source.is_mergeable:
            # Growth is limited in case the first partitions are unusually small.
            limit = min(32 * merge_count, len(pending) // min_tasks, _MERGED_BYTES // max_bytes)
            merge_count = max(1, int(limit))
        task_count = max(min_tasks, int(free_bytes // (max_bytes * merge_count)))
        if free_bytes < 0:
            scan.cached_partitions, task_count = None, len(pending)
    scan.is_resident = 0 <= cluster_budget - free_bytes <= worker_budget
    return scan


def _merge_partitions(is_unordered: bool, *partitions: Partition) -> Partition:
    parts = [part.sort_by_content() if is_unordered else part for part in partitions]
    return (parts[0] if len(parts) == 1 else Partition.concat(parts)).with_checksum()


def _profile_partition(
    roles: ColumnRoles, classify: bool | None, share: float, source: Partition | PartitionReader
) -> tuple[PartitionProfile, Partition, tuple[int, Table]]:
    partition = read_partition(source)
    profile = PartitionProfile.from_partition(partition, roles, classify)
    return profile, partition.drop_features(), sample_partition(partition, roles, share)


def _add_vocabularies(executor: Executor, scan: _InputScan, schema: Schema) -> Schema:
    """Count every row's categories. `daskstack.data.vocabulary` describes the passes."""

    def map_features(function: Callable[..., Any], argument: Any) -> list[Future]:
        def run_task(source: Partition | PartitionReader, location: PartitionInfo, arg: Any) -> Any:
            location.verify_unchanged(partition := read_partition(source))
            return function(pd.DataFrame(partition.features, copy=False), arg)

        sources = scan.cached_partitions or submit_reads(executor, scan.readers)
        arguments = [argument] * len(sources)
        return executor.map("vocabulary", run_task, sources, scan.locations, arguments)

    def count_categories(selection: Any) -> tuple[Schema, list[ColumnName]]:
        futures = map_features(vocabulary.CategoryCounts.from_table, selection)
        counts = executor.tree_reduce("vocabulary", futures)
        update = vocabulary.CategoryCounts.update_schema
        return executor.result(executor.submit("vocabulary", update, counts, schema))

    if not (names := vocabulary.list_text_columns(schema)):
        return schema
    schema, names = count_categories(dict.fromkeys(names))
    if not names:
        return schema
    max_rows = [len(names) * location.row_count for location in scan.locations]
    tables = map_features(vocabulary.count_hashes, names)
    tables = reduce_by_key(executor, "vocabulary", vocabulary.sum_hash_counts, tables, max_rows)
    tables = executor.map("vocabulary", vocabulary.FrequentHashes.from_counts, tables)
    selection = executor.result(executor.tree_reduce("vocabulary", tables)).group_by_column(names)
    return count_categories(executor.broadcast("vocabulary", selection))[0] if selection else schema


def _count_shared_groups(
    executor: Executor, scan: _InputScan, builder: BlockBuilder, builder_future: Future
) -> int | None:
    if builder.roles.group is None:
        return None
    if not builder.folds.splits_rows or builder.folds.keeps_groups_whole:
        return 0
    inputs = [builder_future] * len(scan.locations), scan.label_partitions, scan.locations
    max_rows = [location.row_count for location in scan.locations]
    tables = executor.map("audit", list_group_buckets, *inputs)
    tables = reduce_by_key(executor, "audit", pd.DataFrame.drop_duplicates, tables, max_rows)
    tables = executor.map("audit", count_shared_groups, [builder_future] * len(tables), tables)
    return sum(executor.gather(tables))


def _audit_folds(
    executor: Executor,
    scan: _InputScan,
    labelers: Sequence[tuple[BlockBuilder, Future]],
    shared_group_count: int | None,
) -> list[FoldAudit]:
    totals, audits = [], []
    for _, future in labelers:
        inputs = [future] * len(scan.locations), scan.label_partitions, scan.locations
        counts = executor.map("audit", FoldCounts.from_partition, *inputs)
        totals.append(executor.tree_reduce("audit", counts))
    for (labeler, _), total in zip(labelers, executor.gather(totals), strict=True):
        audits.append(audit := total.to_audit(labeler.folds, shared_group_count))
        with _name_target(labeler.target) if len(labelers) > 1 else nullcontext():
            audit.validate_folds(labeler.folds)
    return audits


def _concat_features(schema: Schema, roles: ColumnRoles, partitions: list[Partition]) -> Table:
    if partitions[0].features is None:
        return None
    parts = [StoredFeatures(schema, partition.features) for partition in partitions]
    rows = [find_labelled_rows(partition, roles) for partition in partitions]
    return Features.concat(list(map(StoredFeatures.take, parts, rows))).to_table()
