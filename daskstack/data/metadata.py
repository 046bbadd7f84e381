"""Fit parameters with a value per row, which are read as role columns and split with the rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from daskstack.data.schema import ColumnName
from daskstack.data.values import decode_categorical

METADATA_PREFIX = "<metadata "
# For each name, its role columns: one per column of its values, or none if it is not per row.
MetadataColumns = tuple[tuple[str, tuple[ColumnName, ...]], ...]


def split_metadata(metadata: Mapping[str, Any]) -> tuple[MetadataColumns, dict[str, Any]]:
    """Return the role columns, and the values of those that are not in ``X``.

    A value of `metadata` is a column's name, a vector, a matrix, or None if it is not per row.
    """
    columns: dict[str, tuple[ColumnName, ...]] = {}
    role_values: dict[str, Any] = {}
    for name, values in metadata.items():
        if values is None or isinstance(values, str | int):
            columns[name] = () if values is None else (values,)
            continue
        if values.ndim == 1:
            vectors = {f"{METADATA_PREFIX}{name}>": values}
        else:
            matrix, indices = getattr(values, "iloc", values), range(values.shape[1])
            vectors = {f"{METADATA_PREFIX}{name}[{i}]>": matrix[:, i] for i in indices}
        columns[name] = tuple(vectors)
        role_values |= vectors
    return tuple(columns.items()), role_values


def read_metadata(role_columns: pd.DataFrame, metadata: MetadataColumns) -> np.ndarray | None:
    """Return a structured array with one field for each name that has a value per row."""
    arrays = {}
    for name, columns in metadata:
        vectors = [decode_categorical(role_columns[column]).to_numpy() for column in columns]
        if vectors:
            is_matrix = str(columns[0]).startswith(f"{METADATA_PREFIX}{name}[")
            arrays[name] = np.column_stack(vectors) if is_matrix else vectors[0]
    if not arrays:
        return None
    records = np.empty(len(role_columns), [(k, v.dtype, v.shape[1:]) for k, v in arrays.items()])
    for name, values in arrays.items():
        records[name] = values
    return records
