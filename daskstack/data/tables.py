"""Column names and row operations of frames, arrays and sparse matrices."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.errors import DataError, InputTypeError

Table: TypeAlias = Any  # a DataFrame, a 2-D array of numbers or a CSR matrix
Index: TypeAlias = np.ndarray | slice


def to_table(data: Any) -> tuple[Table, str]:
    """Return an in-memory ``X`` as a table, and the container in which estimators receive it."""
    if isinstance(data, pd.DataFrame):
        return normalize_columns(data), "frame"
    if isinstance(data, pd.Series) and isinstance(data.dtype, pd.StringDtype):
        return data.to_frame(0), "documents"
    if sparse.issparse(data):
        return data.tocsr(), "sparse"
    if hasattr(data, "to_pandas"):
        return to_table(data.to_pandas())
    array = np.asarray(data)
    if array.dtype.kind == "c":
        raise DataError("Complex data not supported: split each column into two real ones.")
    if array.ndim == 0:
        raise InputTypeError(f"X must be a table or an array, not {type(data).__name__}.")
    if array.ndim == 1 and len(array) and isinstance(array[0], str):
        return pd.DataFrame({0: array}), "documents"
    if array.ndim != 2:
        raise DataError(
            f"Expected 2D array, got {array.ndim}D array instead. Reshape your data to one row "
            "per sample and one column per feature."
        )
    if array.dtype.kind in "biuf":
        return array, "array"
    return pd.DataFrame(np.asarray(data, dtype=object)).infer_objects(), "array"


def take_rows(table: Table, rows: Index) -> Table:
    return table.iloc[rows] if isinstance(table, pd.DataFrame | pd.Series) else table[rows]


def concat_rows(tables: Sequence[Table]) -> Table:
    """Concatenate without letting empty tables or differing categories change a dtype."""
    tables = [table for table in tables if table.shape[0]] or tables[:1]
    if sparse.issparse(tables[0]):
        return sparse.vstack(tables, format="csr")
    if isinstance(tables[0], np.ndarray):
        return np.concatenate(tables)
    if isinstance(tables[0], pd.DataFrame) and len(tables) > 1:
        dtypes = tables[0].dtypes
        if not all(dtypes.equals(table.dtypes) for table in tables[1:]):
            return _concat_mixed_dtypes(tables)
        if dtypes.nunique() == 1 and dtypes.iloc[0] in (np.float64, np.float32):
            return _concat_float_frames(tables)
    return pd.concat(tables, ignore_index=True)


def drop_unused_categories(table: Table) -> Table:
    """A few rows of a categorical column would otherwise carry all of its partition's values."""
    if not isinstance(table, pd.DataFrame):
        return table
    table = table.copy(deep=False)
    for name in table.select_dtypes("category"):
        table[name] = table[name].cat.remove_unused_categories()
    return table


def get_table_bytes(table: Table) -> int:
    if sparse.issparse(table):
        return int(table.data.nbytes + table.indices.nbytes + table.indptr.nbytes)
    if isinstance(table, np.ndarray):
        return int(table.nbytes)
    object_bytes = 56 * len(table) * int((table.dtypes == "object").sum())
    return int(table.memory_usage(index=False).sum()) + object_bytes


def _concat_float_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate into one 2-D array, which estimators can use without another copy."""
    shape = sum(map(len, frames)), frames[0].shape[1]
    array, start = np.empty(shape, frames[0].dtypes.iloc[0], order="F"), 0
    for frame in frames:
        array[start : start + len(frame)] = frame.to_numpy()
        start += len(frame)
    return pd.DataFrame(array, columns=frames[0].columns, copy=False)


def _concat_mixed_dtypes(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    columns = {}
    for name in dict.fromkeys(name for frame in frames for name in frame.columns):
        if any(name not in frame for frame in frames):
            raise DataError(f"Column {name!r} is missing from some partitions. Add it or drop it.")
        parts = [frame[name] for frame in frames]
        non_null = [part for part in parts if part.notna().any()] or parts
        if all(isinstance(part.dtype, pd.CategoricalDtype) for part in non_null):
            categories = [part.cat.categories for part in non_null]
            if not all(categories[0].equals(other) for other in categories):
                union = pd.Categorical(categories[0].append(categories[1:])).dtype
                parts = [part.astype(object).astype(union) for part in parts]
        # An all-null part takes the dtype of the others.
        empty = non_null[0].iloc[:0]
        parts = [part if part.notna().any() else empty.reindex(range(len(part))) for part in parts]
        columns[name] = pd.concat(parts, ignore_index=True)
    return pd.DataFrame(columns, copy=False)


def normalize_name(name: Hashable) -> str | int:
    """A name that is no string or integer becomes ``str(name)``, as in pandas' Parquet."""
    if isinstance(name, np.integer):
        return int(name)
    return name if isinstance(name, str | int) else str(name)


def normalize_columns(frame: Any) -> Any:
    """Return a pandas or Dask frame with normalized column names. The data is not copied."""
    if frame.columns.inferred_type in ("string", "integer", "empty"):
        return frame
    frame = frame.copy(deep=False)
    frame.columns = [normalize_name(name) for name in frame.columns]
    return frame
