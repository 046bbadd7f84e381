"""One partition of the input, separated into its features and its target, groups and weights."""

from __future__ import annotations

import datetime
import json
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.hashing import compute_checksum, hash_integers, hash_rows
from daskstack.data.metadata import METADATA_PREFIX, MetadataColumns
from daskstack.data.schema import ColumnName, Schema
from daskstack.data.tables import Table, concat_rows, get_table_bytes, take_rows
from daskstack.data.values import infer_kind
from daskstack.errors import DataError, InputTypeError, format_suggestion
from daskstack.limits import MAX_COLUMNS

# The column names of a target, groups and weights that are passed as values.
TARGET_COLUMN, GROUP_COLUMN, WEIGHT_COLUMN = "<target>", "<group>", "<weight>"
ROLE_DESCRIPTIONS = {TARGET_COLUMN: "target", GROUP_COLUMN: "group", WEIGHT_COLUMN: "weight"}
_TARGET_PREFIX = "<target "
_PARAMETER_NAMES = {TARGET_COLUMN: "y", GROUP_COLUMN: "groups", WEIGHT_COLUMN: "sample_weight"}
_MULTI_COLUMN_ADVICE = {
    TARGET_COLUMN: "For several targets, y has one column for each.",
    GROUP_COLUMN: "To group by several columns, join them into one.",
    WEIGHT_COLUMN: "Give one column of weights.",
}


@register_dataclass("roles")
@dataclass(frozen=True)
class ColumnRoles:
    """The column of each role. `key_columns` are read by a fold rule or by ``evaluate(by=)``."""

    target: ColumnName
    group: ColumnName | None = None
    weight: ColumnName | None = None
    key_columns: tuple[ColumnName, ...] = ()
    other_targets: tuple[ColumnName, ...] = ()
    metadata: MetadataColumns = ()

    @property
    def metadata_columns(self) -> list[ColumnName]:
        return [name for _, names in self.metadata for name in names if name != self.group]

    @property
    def targets(self) -> list[ColumnName]:
        return [self.target, *self.other_targets]

    @property
    def target_label(self) -> str:
        """The targets' names for display; empty if they were passed as values."""
        return "" if is_value_column(self.target) else ", ".join(map(str, self.targets))

    @property
    def columns(self) -> list[ColumnName]:
        names = (*self.targets, self.group, self.weight, *self.key_columns, *self.metadata_columns)
        return list(dict.fromkeys(name for name in names if name is not None))


def format_target_column(label: ColumnName) -> str:
    """Return the role column for one column of a 2-D ``y``. `get_target_label` inverts it."""
    return f"{_TARGET_PREFIX}{json.dumps(label, ensure_ascii=False)}>"


def get_target_label(column: ColumnName) -> ColumnName:
    is_formatted = str(column).startswith(_TARGET_PREFIX)
    return json.loads(str(column)[len(_TARGET_PREFIX) : -1]) if is_formatted else column


def is_value_column(column: ColumnName) -> bool:
    """Return whether `column` holds values that were passed separately from ``X``."""
    return column in ROLE_DESCRIPTIONS or str(column).startswith(_TARGET_PREFIX)


def describe_role(column: str) -> str:
    is_metadata = column.startswith(METADATA_PREFIX)
    return column[1:-1] if is_metadata else ROLE_DESCRIPTIONS.get(column, "target")


def require_columns(names: Iterable[ColumnName], columns: Sequence[ColumnName]) -> None:
    for name in names:
        if name not in columns:
            preview = ", ".join(map(repr, columns[:12])) + (", ..." if len(columns) > 12 else "")
            raise DataError(
                f"There is no column {name!r}.{format_suggestion(name, columns)} The "
                f"columns are {preview}."
            )


def check_feature_count(feature_count: int) -> None:
    if feature_count > MAX_COLUMNS:
        raise DataError(
            f"The table has {feature_count:,} features; the limit is {MAX_COLUMNS:,}. "
            "Select fewer with --feature, or pass a sparse matrix."
        )


def check_feature_names(names: Sequence[ColumnName]) -> None:
    if not names:
        raise DataError("No feature columns are left. Give at least one besides the target.")
    check_feature_count(len(names))
    if len(set(names)) < len(names):
        duplicate = pd.Index(names)[pd.Index(names).duplicated()][0]
        raise DataError(f"Column {duplicate!r} appears twice. Rename or drop one of them.")


def make_unsupported_column_error(name: ColumnName, contents: str) -> InputTypeError:
    return InputTypeError(
        f"Column {name!r} holds {contents}, which no model can use: each argument must be a string "
        f"or a number. Leave it out with --drop {name} (in Python, drop the column)."
    )


@dataclass(frozen=True)
class Partition:
    features: Table
    role_columns: pd.DataFrame
    container: str = "frame"
    # Columns that the reader dictionary-encoded, but that are not categoricals in the input.
    plain_text_columns: frozenset[ColumnName] = frozenset()
    checksum: int = 0
    # Each row's original index, after `sort_by_content`.
    read_order: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.role_columns)

    def __sizeof__(self) -> int:
        features = 0 if self.features is None else get_table_bytes(self.features)
        return features + get_table_bytes(self.role_columns)

    def take(self, rows: np.ndarray) -> Partition:
        features, role_columns = take_rows(self.features, rows), self.role_columns.iloc[rows]
        return Partition(features, role_columns, self.container, self.plain_text_columns)

    def drop_features(self) -> Partition:
        # Copy, or the role columns would keep alive a buffer that they share with the features.
        return replace(self, features=None, role_columns=self.role_columns.copy())

    def with_checksum(self) -> Partition:
        return replace(self, checksum=compute_checksum(self._hash_rows()))

    def sort_by_content(self) -> Partition:
        """Sort by row hash, which makes the output of a shuffle deterministic."""
        order = np.argsort(self._hash_rows(), kind="stable")
        return replace(self.take(order), read_order=order)

    @staticmethod
    def concat(parts: Sequence[Partition]) -> Partition:
        features = concat_rows([part.features for part in parts])
        role_columns = concat_rows([part.role_columns for part in parts])
        starts = zip(parts, np.cumsum([0, *map(len, parts[:-1])]), strict=True)
        orders = [part.read_order + start for part, start in starts if part.read_order is not None]
        order = np.concatenate(orders) if orders else None
        return replace(parts[0], features=features, role_columns=role_columns, read_order=order)

    def _hash_rows(self) -> np.ndarray:
        for frame in (self.features, self.role_columns):
            dtypes = frame.dtypes if isinstance(frame, pd.DataFrame) else {}
            for name, dtype in dtypes.items():
                if dtype.kind not in "biuf" and infer_kind(frame[name]) == "unusable":
                    raise make_unsupported_column_error(name, "nested, binary or complex values")
        return hash_rows(self.features) + hash_integers(hash_rows(self.role_columns))


def find_labelled_rows(partition: Partition, roles: ColumnRoles) -> np.ndarray:
    """Return the indices of the rows that have any target."""
    masks = [partition.role_columns[name].notna().to_numpy() for name in roles.targets]
    return np.flatnonzero(np.logical_or.reduce(masks))


@dataclass(frozen=True)
class ColumnRequirements:
    """The columns and types that a job needs, apart from the target, groups and weights."""

    key_columns: tuple[ColumnName, ...] = ()
    excluded_columns: tuple[ColumnName, ...] = ()  # key columns that are not features
    groups_are_features: bool = False
    categorical: Collection[ColumnName] = ()
    schema: Schema | None = None  # of a fitted model; determines the features and their types
    types: Mapping[ColumnName, str] = field(default_factory=dict)


def select_feature_names(
    columns: Sequence[ColumnName], roles: ColumnRoles, requirements: ColumnRequirements
) -> list[ColumnName]:
    require_columns(roles.columns, columns)
    if requirements.schema is not None:
        requirements.schema.require_columns(columns)
        return requirements.schema.names
    require_columns(requirements.categorical, columns)
    excluded = {*roles.targets, roles.weight, GROUP_COLUMN, *requirements.excluded_columns}
    excluded.update(roles.metadata_columns)
    if not requirements.groups_are_features:
        excluded.add(roles.group)
    features = [name for name in columns if name not in excluded]
    check_feature_names(features)
    return features


def extract_role_columns(
    table: Table,
    container: str,
    role_arrays: Mapping[str, Any],
    roles: ColumnRoles,
    requirements: ColumnRequirements,
) -> tuple[Table, pd.DataFrame]:
    """Return the features, and the role columns from both `table` and `role_arrays`."""
    schema, role_columns = requirements.schema, pd.DataFrame(role_arrays)
    names = [name for name in roles.columns if name not in role_arrays]
    if container == "frame":
        require_columns(names, list(table.columns))
        if names:
            role_columns = pd.concat([role_columns, table[names].reset_index(drop=True)], axis=1)
        if schema is None or schema.container == "frame":
            features = select_feature_names([*table.columns, *role_arrays], roles, requirements)
            return table[features], role_columns
        table = table.drop(columns=names)
    else:
        for name in names:
            if not (isinstance(name, int) and name in roles.key_columns):
                raise InputTypeError(
                    f"X is an array and has no column {name!r}. Pass a DataFrame, or the values."
                )
            role_columns[name] = np.asarray(table)[:, name]
    if schema is not None:
        return schema.validate_input(table), role_columns
    if not table.shape[1]:
        raise DataError(
            f"Found array with 0 feature(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    require_columns(requirements.categorical, range(table.shape[1]))
    if container != "sparse":
        check_feature_names(range(table.shape[1]))
    return table, role_columns


def is_column_name(value: Any, X: Any = None) -> bool:
    if isinstance(value, tuple | float | datetime.date):
        return value in list(getattr(X, "columns", ()))
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def reject_column_name_list(role: str, values: Any, X: Any) -> None:
    """Raise if `values` is a list of column names, which would be mistaken for row values."""
    if not (isinstance(values, list | tuple) and values):
        return
    if isinstance(X, pd.DataFrame) and len(X) == len(values):
        return
    columns = getattr(X, "columns", ())
    are_names = all(isinstance(name, str) and name in columns for name in values)
    if are_names and len(set(values)) == len(values):
        parameter, advice = _PARAMETER_NAMES[role], _MULTI_COLUMN_ADVICE[role]
        raise InputTypeError(
            f"{parameter} takes one column's name or a value for each row, not the list of names "
            f"{list(values)}. {f'Write {parameter}={values[0]!r}.' if len(values) == 1 else advice}"
        )


def to_role_series(role: str, values: Any) -> pd.Series:
    if hasattr(values, "to_pandas"):
        values = values.to_pandas()
    if isinstance(values, pd.Series):
        return values
    array = values if isinstance(values, pd.DataFrame) else np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        # Imported here so that data-parallel rank processes start without scikit-learn.
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
        return array.iloc[:, 0] if isinstance(array, pd.DataFrame) else pd.Series(array[:, 0])
    if array.ndim != 1:
        raise DataError(
            f"The {ROLE_DESCRIPTIONS[role]} should be a 1d array, with one value per row, but its "
            f"shape is {array.shape}. {_MULTI_COLUMN_ADVICE[role]}"
        )
    return pd.Series(values if isinstance(values, list) else array)
