"""Planning of a snapshot's scan: its columns, and partitions of the rows that are not deleted."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskstack.io.column_types import DROP, FileColumn
from daskstack.io.lakehouse.snapshot import DataFile, Snapshot
from daskstack.io.parquet_reader import ParquetFragment
from daskstack.io.parquet_scan import Footer, FooterReader, plan_partitions
from daskstack.io.partition import ScanOptions, ScanPlan
from daskstack.io.storage import InputFile, map_concurrently, run_storage_operation, stat_file
from daskstack.io.table_fragment import TableFragment


def plan_scan(snapshot: Snapshot, options: ScanOptions) -> tuple[ScanPlan, list[InputFile]]:
    """Return the plan, and the data files that remain after pruning."""
    location = snapshot.location
    columns = {
        field.name: FileColumn.from_arrow_type(field.name, field.type)
        for field in snapshot.schema
        if options.includes_column(field.name)
    }
    if not columns:  # the caller needs only the names, which spares listing the files
        return ScanPlan(snapshot.schema.names, columns, []), []
    filters = [f.bind_column(columns[f.column]) for f in options.filters if f.column in columns]
    # The order of the log's entries changes with each checkpoint.
    data_files = location.run_operation(partial(snapshot.list_data_files, filters))
    by_path = {file.path: file for file in sorted(data_files, key=lambda file: file.path)}
    footer_reader, fs = FooterReader(options, snapshot.map_columns), location.fs

    def read_footer(path: str) -> Footer:
        url = path if fs is None else fs.unstrip_protocol(path)
        size, version = run_storage_operation(partial(stat_file, path, fs), url, fs)
        return footer_reader.read(InputFile(path, path.rpartition("/")[2], size, version, fs))

    footers = map_concurrently(read_footer, list(by_path), remote=fs is not None)
    columns = {name: _refine_column(column, footers) for name, column in columns.items()}
    footers_by_path = {footer.file.path: footer for footer in footers}
    partitions = []
    for sources, _ in plan_partitions(footers, columns, options):
        fragments = [
            _create_fragment(s, footers_by_path[s.file.path], by_path[s.file.path], columns)
            for s in sources
        ]
        if fragments := [fragment for fragment in fragments if fragment.row_count]:
            partitions.append((fragments, sum(fragment.row_count for fragment in fragments)))
    return ScanPlan(snapshot.schema.names, columns, partitions), [f.file for f in footers]


def _refine_column(column: FileColumn, footers: Sequence[Footer]) -> FileColumn:
    """Apply what only the data files tell about a column."""
    name, type_ = column.name, column.storage_type
    if pa.types.is_decimal(type_) and type_.scale == 0:  # type: ignore[union-attr]
        is_stored = all(name in footer.schema.types for footer in footers)
        if is_stored and not any(name in footer.int64_overflows for footer in footers):
            return replace(column, type=pa.int64())
    elif pa.types.is_nested(type_):
        # Arrow casts structs by field name, and would replace a renamed field with nulls.
        for footer in footers:
            if _list_struct_fields(footer.schema.types.get(name, type_)) != _list_struct_fields(
                type_
            ):
                error = (
                    f"The nested fields of column {name!r} have other names in {footer.file.url} "
                    f"than in the table's schema. Do not keep it, or {DROP}."
                )
                return FileColumn(name, error=error)
    return column


def _list_struct_fields(type_: pa.DataType) -> list[Any]:
    if pa.types.is_map(type_):
        return [_list_struct_fields(type_.key_type), _list_struct_fields(type_.item_type)]
    fields = map(type_.field, range(type_.num_fields))
    is_struct = pa.types.is_struct(type_)
    return [(field.name if is_struct else "", _list_struct_fields(field.type)) for field in fields]


def _create_fragment(
    source: ParquetFragment, footer: Footer, file: DataFile, names: Collection[str]
) -> TableFragment:
    stored_names = {n: stored for n, stored in footer.schema.stored_names.items() if n in names}
    constants = {n: v for n, v in file.constants.items() if n in names and n not in stored_names}
    bitmap, row_count = None, source.row_count
    if file.deleted_rows is not None:
        is_live = _compute_live_mask(source, footer, file.deleted_rows)
        if (row_count := int(is_live.sum())) < source.row_count:
            bitmap = np.packbits(is_live, bitorder="little").tobytes()
    source = replace(
        source, int96_columns=frozenset(map(stored_names.__getitem__, source.int96_columns))
    )
    return TableFragment(source, stored_names, constants, bitmap, row_count)


def _compute_live_mask(
    source: ParquetFragment, footer: Footer, deleted_rows: np.ndarray
) -> np.ndarray:
    """Pruning can leave gaps between the row groups of ``source``."""
    masks, group_start = [], 0
    for group, _ in footer.row_groups:
        if group.row_groups[0] in source.row_groups:
            start = group_start + (source.start or 0)
            mask = np.ones(group.row_count if source.start is None else source.row_count, bool)
            first, last = np.searchsorted(deleted_rows, [start, start + len(mask)])
            mask[deleted_rows[first:last] - start] = False
            masks.append(mask)
        group_start += group.row_count
    return np.concatenate(masks)
