"""Files as one dataset: list them, prune by Hive keys, unify the schema and partition the rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from daskstack.errors import SettingError, format_suggestion
from daskstack.io import csv_scan, parquet_scan
from daskstack.io.column_types import KINDS, FileColumn
from daskstack.io.filters import Filter, parse_filter
from daskstack.io.hive import describe_key_column, prune_files
from daskstack.io.lakehouse import scan as table_scan
from daskstack.io.lakehouse.detection import open_snapshot
from daskstack.io.lakehouse.snapshot import Snapshot
from daskstack.io.listing import list_files, select_data_files
from daskstack.io.partition import FilePartition, ScanOptions, ScanPlan
from daskstack.io.storage import InputFile, map_concurrently

DataPath: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class FileDataset:
    """Parquet or CSV files, or a snapshot of a Delta or Iceberg table, as one table.

    Attributes
    ----------
    columns : tuple of str
        All column names, including those that were not requested.
    partitions : tuple of FilePartition
        In row order. A dataset without rows has one empty partition.
    row_count : int or None
        The rows in the files and row groups that remain after pruning, before row filtering.
    file_columns : mapping
        The type of each requested column in every partition, or the reason why it is unreadable.
    csv_formats : tuple of str
        The decimal mark and date order that the CSV files use.
    snapshot : dict or None
        The ``format`` of a Delta or Iceberg table, and the ``id`` of the version that is read.
    table_urls : tuple of str
        The root directory of that table, which a catalog's URL does not show.
    """

    columns: tuple[str, ...]
    partitions: tuple[FilePartition, ...] = field(repr=False)
    row_count: int | None
    file_columns: Mapping[str, FileColumn] = field(repr=False)
    csv_formats: tuple[str, ...]
    _files: Sequence[InputFile] = field(repr=False)
    snapshot: dict[str, Any] | None = None
    table_urls: tuple[str, ...] = field(default=(), repr=False)

    @property
    def files(self) -> tuple[str, ...]:
        """The URLs of the scanned files, which can contain credentials."""
        return tuple(file.unredacted_url for file in self._files)

    def check_unchanged(self) -> None:
        """Raise `DataError` if a file has changed since the dataset was opened."""
        is_remote = any(file.is_remote for file in self._files)
        map_concurrently(InputFile.check_unchanged, self._files, remote=is_remote)


def open_dataset(
    path: DataPath,
    *,
    storage_options: dict[str, Any] | None = None,
    filters: Sequence[str] = (),
    types: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    **scan_options: Any,
) -> FileDataset:
    """Open Parquet or CSV files, or the current snapshot of a table, as one dataset.

    Parameters
    ----------
    path, storage_options, filters
        As in `daskstack.Files`.
    types : mapping, optional
        How to parse CSV fields and Hive keys, by column: "number", "text", "boolean" or "date".
    columns : sequence of str, optional
        The only columns that will be read. Unknown names are ignored.
    partition_bytes : int
        The approximate size of a decoded partition.
    min_partitions : int
        The minimum partition count, as far as files and row groups allow it.
    targets : sequence of str
        CSV columns in which markers such as ``NA`` are missing values even among text.
    csv_formats : sequence of str
        The formats of an earlier dataset, which resolve ambiguous numbers and dates.
    check_header : callable
        Can refuse a CSV file's column names before its rows are scanned.
    map_tasks : callable
        Runs the tasks that scan CSV files, by default on the calling thread.
    """
    types = types or {}
    for name, kind in types.items():
        if kind not in KINDS:
            raise SettingError(
                f"The type {kind!r} of column {name!r} is not one of {', '.join(KINDS)}."
                + format_suggestion(kind, KINDS)
            )
    conditions = [parse_filter(f) for f in ([filters] if isinstance(filters, str) else filters)]
    urls = os.fspath(path) if isinstance(path, str | os.PathLike) else [os.fspath(p) for p in path]
    options = ScanOptions(columns, (), types, conditions, **scan_options)
    if isinstance(urls, str) and (snapshot := open_snapshot(urls, storage_options)):
        return _open_table(snapshot, options)
    return _open_files(list_files(urls, storage_options), options)


def _open_table(snapshot: Snapshot, options: ScanOptions) -> FileDataset:
    plan, files = table_scan.plan_scan(snapshot, _add_filter_columns(options))
    dataset = _build_dataset(plan, files, {}, options.filters, options.columns)
    # Iceberg's IDs have 63 bits, which many JSON readers would round.
    snapshot_id = None if snapshot.snapshot_id is None else str(snapshot.snapshot_id)
    description = {"format": snapshot.location.format_name, "id": snapshot_id}
    return replace(dataset, snapshot=description, table_urls=(snapshot.location.unredacted_url,))


def _open_files(listed_files: list[InputFile], options: ScanOptions) -> FileDataset:
    types, conditions = options.types, options.filters
    all_files, is_parquet = select_data_files(listed_files)
    scanner = parquet_scan if is_parquet else csv_scan

    key_names = dict.fromkeys(name for file in all_files for name in file.hive_keys)
    # Some writers also store a key in the files, where it has its original type.
    stored_names = scanner.read_column_names(all_files[0]) if key_names else ()
    keys = {
        name: describe_key_column(name, all_files, types.get(name))
        for name in key_names
        if name not in stored_names
    }
    files, row_filters = all_files, [f for f in conditions if f.column not in keys]
    for condition in conditions:
        if condition.column in keys and files:
            files = prune_files(files, condition, keys[condition.column])

    file_options = _add_filter_columns(replace(options, hive_keys=set(keys), filters=row_filters))
    # If all files are pruned, the first one still provides the schema.
    plan: ScanPlan = scanner.plan_scan(files or all_files[:1], file_options)
    return _build_dataset(plan, files, keys, row_filters, options.columns)


def _add_filter_columns(options: ScanOptions) -> ScanOptions:
    if options.columns is None:
        return options
    return replace(options, columns={*options.columns, *(f.column for f in options.filters)})


def _build_dataset(
    plan: ScanPlan,
    files: Sequence[InputFile],
    keys: Mapping[str, FileColumn],
    row_filters: Sequence[Filter],
    columns: Collection[str] | None,
) -> FileDataset:
    all_names = tuple(dict.fromkeys([*plan.names, *keys]))
    for condition in row_filters:
        if condition.column not in all_names:
            raise SettingError(
                f"The filter {condition.text!r} refers to an unknown column "
                f"{condition.column!r}.{format_suggestion(condition.column, all_names)}"
            )
    requested = set(all_names if columns is None else columns)
    names = tuple(name for name in all_names if name in requested)
    file_columns = {**plan.columns, **{name: keys[name] for name in keys if name in requested}}
    bound = tuple(f.bind_column(file_columns[f.column]) for f in row_filters)
    planned = plan.partitions if files and plan.partitions else [((), 0)]
    partitions = tuple(
        FilePartition(None if bound and group else count, tuple(group), file_columns, names, bound)
        for group, count in planned
    )
    row_count = sum(count for _, count in planned)
    return FileDataset(all_names, partitions, row_count, file_columns, plan.csv_formats, files)
