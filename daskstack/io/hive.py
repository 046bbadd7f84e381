"""Hive partition keys: columns that are stored in directory names, such as ``year=2024/``."""

from collections.abc import Sequence
from itertools import compress

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from daskstack.data.value_formats import TEXT, VALUE_FORMATS, drop_missing, get_value_formats
from daskstack.errors import DataError
from daskstack.io.column_types import FileColumn
from daskstack.io.filters import Filter
from daskstack.io.storage import InputFile


def parse_hive_keys(names: list[str]) -> dict[str, dict[str, str | None]]:
    """Return the keys of each relative path, as text: Arrow's inference reads '007' as 7."""
    # Discovery fails on a key that is always null, so null_fallback is a value that cannot occur.
    discovery = ds.HivePartitioning.discover(null_fallback="/")
    options, local_fs = ds.FileSystemFactoryOptions(partitioning=discovery), LocalFileSystem()
    try:
        # With fragments=0, the factory accesses no file.
        factory = ds.FileSystemDatasetFactory(local_fs, names, ds.ParquetFileFormat(), options)
        key_names = list(filter(None, factory.inspect(fragments=0).names))
    except pa.ArrowInvalid as error:
        raise DataError(f"A directory name is invalid: {error}. Rename it.") from error
    partitioning = ds.HivePartitioning(pa.schema([(key, pa.string()) for key in key_names]))
    parsed = {name: ds.get_partition_keys(partitioning.parse(name)) for name in names}
    return {
        name: {key: keys[key] or None for key in key_names if key in keys}
        for name, keys in parsed.items()
    }


def describe_key_column(name: str, files: Sequence[InputFile], kind: str | None) -> FileColumn:
    """Return the type of a key, which is inferred unless ``kind`` declares it."""
    for file in files:
        if name not in file.hive_keys:
            return FileColumn.as_missing(name, file, is_key=True)
    values = pa.array([file.hive_keys[name] for file in files], pa.string()).unique().drop_null()
    if kind is None:
        candidates = [VALUE_FORMATS["plain integer"], VALUE_FORMATS["year-month-day"], TEXT]
    else:
        candidates, values = get_value_formats(kind), drop_missing(values)
    value_format = next((f for f in candidates if f.find_mismatch(values) is None), None)
    if value_format is None or value_format.conflicts_with:
        value = values[candidates[-1 if kind == "boolean" else 0].find_mismatch(values) or 0]
        error = (
            f"Column {name!r} must contain {kind}s, but there is a directory '{name}={value}'. "
            "Rename that directory, or exclude it with a glob."
        )
        return FileColumn(name, error=error, is_key=True)
    return FileColumn.from_arrow_type(
        name, value_format.type, value_format=value_format.name, is_key=True
    )


def get_key_values(column: FileColumn, files: Sequence[InputFile]) -> pa.Array:
    """Return the key's value for each file."""
    values = pa.array([file.hive_keys[column.name] for file in files], pa.string())
    return VALUE_FORMATS[column.value_format].parse_text(values)


def prune_files(files: list[InputFile], condition: Filter, column: FileColumn) -> list[InputFile]:
    """Return the files whose value of the key ``column`` satisfies ``condition``."""
    values = {file.hive_keys.get(column.name) or "" for file in files} - {""}
    widths = set(map(len, values))
    if column.value_format == "text" and len(widths) == 1 and all(map(str.isdigit, values)):
        condition = condition.pad_literals(widths.pop())
    mask = condition.bind_column(column).compute_mask(get_key_values(column, files))
    return list(compress(files, mask.to_pylist()))
