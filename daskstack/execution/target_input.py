"""Recognizing a ``y`` with several targets: a list of column names, or a matrix of values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.data.partition import format_target_column, is_column_name
from daskstack.data.schema import ColumnName
from daskstack.data.tables import normalize_name
from daskstack.errors import DataError
from daskstack.execution.dask_input import is_dask_collection, is_dask_frame
from daskstack.execution.file_input import Files
from daskstack.limits import MAX_TARGETS


class TargetNames(list[ColumnName]):
    """A ``y`` that is known to hold column names, whatever the number of rows."""


def split_targets(X: Any, y: Any) -> tuple[list[ColumnName], dict[str, Any]] | None:
    """Return the targets' columns, and the values of those that are not in `X`.

    Return None if `y` is one column's name or values.
    """
    if isinstance(y, TargetNames) or _is_name_list(X, y):
        names = list(map(normalize_name, y))
        _check_labels(names)
        return names, {}
    if sparse.issparse(y):
        _check_labels(range(y.shape[1]))
        y = y.toarray()
    elif isinstance(y, list | tuple) and y and np.ndim(y[0]):
        y = np.asarray(y)
    elif hasattr(y, "to_pandas"):
        y = y.to_pandas()
    elif not hasattr(y, "ndim") and hasattr(y, "__array__"):
        y = np.asarray(y)
    if getattr(y, "ndim", 1) != 2 or len(labels := _get_labels(y)) < 2:
        return None
    _check_labels(labels)
    if isinstance(y, pd.DataFrame) or is_dask_frame(y):
        columns = [y[name] for name in y.columns]
    else:
        y = y if is_dask_collection(y) else np.asarray(y)
        columns = [y[:, index] for index in range(len(labels))]
    values = dict(zip(map(format_target_column, labels), columns, strict=True))
    return list(values), values


def _get_labels(y: Any) -> list[ColumnName]:
    return list(map(normalize_name, y.columns if hasattr(y, "columns") else range(y.shape[1])))


def _is_name_list(X: Any, y: Any) -> bool:
    """A list with one item per row of `X` holds values, even if they are also column names."""
    if not isinstance(y, list | tuple | pd.Index) or not len(y) or is_column_name(y, X):
        return False
    if Files.from_input(X) is not None:
        return all(isinstance(name, str) for name in y)
    if not hasattr(X, "columns") or (not is_dask_collection(X) and len(y) == len(X)):
        return False
    if len(y) > len(X.columns) + 1 or not all(is_column_name(name, X) for name in y):
        return False
    columns = set(X.columns)
    if all(isinstance(name, str) for name in y):  # a misspelt name gets a suggestion later
        return not columns.isdisjoint(y) and (not is_dask_collection(X) or len(set(y)) == len(y))
    return columns.issuperset(y) and len(set(y)) == len(y)


def _check_labels(labels: Sequence[ColumnName]) -> None:
    if len(labels) > MAX_TARGETS:
        raise DataError(
            f"y has {len(labels):,} targets; the limit is {MAX_TARGETS:,}. Split them among "
            "several stacks."
        )
    if (names := pd.Index(map(str, labels))).has_duplicates:
        duplicate = names[names.duplicated()][0]
        raise DataError(f"The target {duplicate!r} appears twice in y (--target). Keep one.")
