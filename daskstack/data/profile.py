"""Schema inference: a profile of each partition, and the schema that fits all of them."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.data.schema import Column, ColumnName, Schema
from daskstack.data.tables import Table, get_table_bytes
from daskstack.data.target import TargetProfile
from daskstack.data.type_inference import TextProfile
from daskstack.data.value_formats import TEXT
from daskstack.data.values import (
    create_mixed_zone_error,
    format_category,
    get_numpy_dtype,
    get_time_zone,
    infer_kind,
    normalize_text,
    profile_date_text,
)
from daskstack.errors import DataError
from daskstack.limits import MAX_CATEGORIES


@dataclass(frozen=True)
class ColumnProfile:
    kind: str
    dtype: str
    missing_count: int = 0
    zone: str | None = None
    categories: tuple[Any, ...] = ()
    ordered: bool = False
    date_profile: TextProfile | None = None  # for text
    exceeds_float_precision: bool = False  # for integers


@dataclass(frozen=True)
class PartitionProfile:
    row_count: int
    byte_count: int
    converted_bytes: int  # of the float arrays that built-in models derive from other dtypes
    checksum: int
    container: str
    columns: dict[ColumnName, ColumnProfile]
    targets: tuple[TargetProfile, ...]
    labelled_count: int  # the number of rows with at least one non-missing target

    @classmethod
    def from_partition(cls, partition: Partition, roles: ColumnRoles, classes: bool | None) -> Self:
        table = partition.features
        columns: dict[ColumnName, ColumnProfile]
        if isinstance(table, pd.DataFrame):
            columns = {
                name: _profile_column(values, name in partition.plain_text_columns)
                for name, values in table.items()
            }
        elif isinstance(table, np.ndarray):
            counts, dtype = np.isnan(table).sum(axis=0).tolist(), table.dtype.name
            columns = {i: ColumnProfile("number", dtype, count) for i, count in enumerate(counts)}
        else:
            columns = dict.fromkeys(range(table.shape[1]), ColumnProfile("number", "float64"))
        labels = (partition.role_columns[name] for name in roles.targets)
        targets = tuple(TargetProfile.from_values(values, classes) for values in labels)
        byte_count, converted_bytes = partition.__sizeof__(), _count_converted_bytes(table)
        contents = partition.container, columns, targets, len(find_labelled_rows(partition, roles))
        return cls(len(partition), byte_count, converted_bytes, partition.checksum, *contents)


def infer_schema(
    profiles: Sequence[PartitionProfile], categorical: Collection[ColumnName]
) -> Schema:
    """Return the schema of the whole table, without the vocabularies of text columns."""
    profiles = [profile for profile in profiles if profile.row_count]
    row_count = sum(profile.row_count for profile in profiles)
    columns = []
    for name in profiles[0].columns:
        column_profiles = [profile.columns[name] for profile in profiles]
        missing_fraction = sum(p.missing_count for p in column_profiles) / row_count
        nonempty = [profile for profile in column_profiles if profile.kind != "empty"]
        column = _merge_profiles(name, nonempty, missing_fraction)
        if name in categorical and column.kind in ("number", "boolean"):
            column = replace(column, kind="text")
        elif name not in categorical and column.is_stored_as_text:
            column = _detect_date_text(column, nonempty)
        columns.append(column)
    return Schema(tuple(columns), profiles[0].container)


def _count_converted_bytes(table: Table) -> int:
    if sparse.issparse(table):
        return get_table_bytes(table)
    dtypes = table.dtypes if isinstance(table, pd.DataFrame) else [table.dtype] * table.shape[1]
    return 8 * len(table) * sum(dtype not in (np.float64, np.float32) for dtype in dtypes)


def _profile_column(values: pd.Series, is_plain_text: bool) -> ColumnProfile:
    missing_count = int(pd.isna(values.array).sum())
    kind, dtype = infer_kind(values), values.dtype
    is_declared_categorical = isinstance(dtype, pd.CategoricalDtype) and not is_plain_text
    if is_declared_categorical and 0 < len(dtype.categories) <= MAX_CATEGORIES:
        categories = tuple(dtype.categories.tolist())
        if dtype.categories.dtype.kind not in "biuf":
            categories = tuple(map(format_category, categories))
        ordered = bool(dtype.ordered)
        return ColumnProfile("text", "category", missing_count, None, categories, ordered)
    if missing_count == len(values):
        return ColumnProfile("empty", "float64", missing_count)
    if kind == "text":
        dtype_name, dates = "object" if dtype == "object" else "str", profile_date_text(values)
        return ColumnProfile(kind, dtype_name, missing_count, date_profile=dates)
    if kind == "date":
        return ColumnProfile(kind, "datetime64[us]", missing_count, get_time_zone(values))
    if kind == "duration":
        return ColumnProfile(kind, "timedelta64[us]", missing_count)
    numpy_dtype = np.dtype(get_numpy_dtype(values))
    if numpy_dtype.kind not in "biuf":
        numpy_dtype = np.dtype("bool" if kind == "boolean" else "float64")
    is_64_bit_integer = numpy_dtype.name.endswith("int64")
    is_large = is_64_bit_integer and not -(2**53) <= values.min() <= values.max() <= 2**53
    return ColumnProfile(kind, numpy_dtype.name, missing_count, exceeds_float_precision=is_large)


def _merge_profiles(
    name: ColumnName, profiles: list[ColumnProfile], missing_fraction: float
) -> Column:
    kinds, dtypes = {p.kind for p in profiles}, {p.dtype for p in profiles}
    if kinds <= {"number", "boolean"}:
        dtype = np.result_type(*dtypes or ["float64"]).name
        if missing_fraction and not dtype.startswith("float"):
            is_large = any(profile.exceeds_float_precision for profile in profiles)
            dtype = {"int64": "Int64", "uint64": "UInt64"}[dtype] if is_large else "float64"
        kind = "boolean" if kinds == {"boolean"} else "number"
        return Column(name, kind, dtype, missing_fraction)
    if len(kinds) > 1:
        raise DataError(
            f"Column {name!r} is {' in some partitions and '.join(sorted(kinds))} in others. "
            f"Give it one type, or leave it out with --drop {name}."
        )
    if kinds != {"text"}:
        zones = {profile.zone for profile in profiles}
        if len(zones) > 1 and None in zones:
            raise create_mixed_zone_error(name)
        zone = "UTC" if len(zones) > 1 else zones.pop()
        dtype = f"datetime64[us, {zone}]" if zone else dtypes.pop()
        return Column(name, kinds.pop(), dtype, missing_fraction, zone)
    category_lists = list(dict.fromkeys(profile.categories for profile in profiles))
    categories = _merge_categories(category_lists, profiles[0].ordered)
    if dtypes != {"category"} or len(categories) > MAX_CATEGORIES:
        return Column(name, "text", "object" if dtypes == {"object"} else "str", missing_fraction)
    ordered = all(profile.ordered for profile in profiles) and categories in category_lists
    is_duplicate = normalize_text(list(map(format_category, categories))).duplicated()
    categories = tuple(itertools.compress(categories, ~is_duplicate))
    vocabulary = tuple(map(format_category, categories))
    return Column(name, "text", "category", missing_fraction, None, vocabulary, categories, ordered)


def _merge_categories(category_lists: list[tuple[Any, ...]], ordered: bool) -> tuple[Any, ...]:
    union, longest = set().union(*category_lists), max(category_lists, key=len)
    if len(category_lists) == 1 or (ordered and len(longest) == len(union)):
        return longest
    return tuple(sorted(union, key=lambda value: (isinstance(value, str), value)))


def _detect_date_text(column: Column, profiles: list[ColumnProfile]) -> Column:
    """As categories, all later dates would be unseen. A user's estimator still gets the text."""
    date_profiles = [profile.date_profile for profile in profiles if profile.date_profile]
    total = sum(date_profiles, TextProfile("date"))
    if len(date_profiles) < len(profiles) or not total.value_count:
        return column
    if (value_format := total.resolve_format(column.name, allow_text=True)) is TEXT:
        return column
    zone = getattr(value_format.type, "tz", None)
    return replace(column, kind="date", zone=zone, date_order=total.proven_convention or "")
