"""Converting any ``X``, ``y``, groups and weights to one reader per partition."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from daskstack.data.metadata import split_metadata
from daskstack.data.partition import (
    ROLE_DESCRIPTIONS,
    ColumnRequirements,
    ColumnRoles,
    Partition,
    check_feature_count,
    check_feature_names,
    describe_role,
    extract_role_columns,
    is_column_name,
    reject_column_name_list,
    require_columns,
    select_feature_names,
    to_role_series,
)
from daskstack.data.schema import ColumnName
from daskstack.data.tables import (
    get_table_bytes,
    normalize_columns,
    normalize_name,
    take_rows,
    to_table,
)
from daskstack.errors import DataError, InputTypeError
from daskstack.execution.dask_input import (
    align_role_values,
    check_aligned,
    compute_role_values,
    have_same_rows,
    is_dask_collection,
    is_dask_frame,
    split_with_original_types,
)
from daskstack.execution.executor import Executor
from daskstack.execution.file_input import Files, check_readable, convert_to_frame, get_reader_types
from daskstack.execution.readers import map_readers
from daskstack.execution.target_input import split_targets
from daskstack.io import FilePartition

PartitionReader = Callable[[], Partition]

BLOCK_BYTES = 64 << 20
_MIN_BLOCK_ROWS = 25_000


@dataclass(frozen=True)
class FitInputs:
    """The user's arguments. The target, groups and weights are column names, values or None."""

    X: Any
    y: Any
    groups: Any = None
    sample_weight: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  # see `split_metadata`


@dataclass(frozen=True)
class PartitionedInput:
    readers: list[PartitionReader]
    roles: ColumnRoles
    is_unordered: bool = False  # the row order can differ between reads of a partition
    is_mergeable: bool = False  # partitions can be too small for a task each
    futures: Any = None  # keeps alive the persisted results that the readers refer to
    csv_formats: tuple[str, ...] = ()


def open_input(
    inputs: FitInputs, requirements: ColumnRequirements, executor: Executor
) -> PartitionedInput:
    if inputs.y is None:
        raise DataError("This estimator requires y to be passed, but the target y is None.")
    X, names, role_values = inputs.X, [], dict[str, Any]()
    arguments = [inputs.y, inputs.groups, inputs.sample_weight]
    if (files := Files.from_input(X, y=inputs.y)) is not None:
        X = files
    other_targets: list[ColumnName] = []
    if targets := split_targets(X, inputs.y):
        (arguments[0], *other_targets), role_values = targets
    for role, value in zip(ROLE_DESCRIPTIONS, arguments, strict=True):
        if value is None or is_column_name(value, X):
            names.append(None if value is None else normalize_name(value))
        else:
            names.append(role)
            role_values[role] = value
    metadata, metadata_values = split_metadata(inputs.metadata)
    role_values |= metadata_values
    roles = ColumnRoles(*names, requirements.key_columns, tuple(other_targets), metadata)  # type: ignore[arg-type,call-arg]
    if files is not None:
        if role_values:
            raise InputTypeError(
                "With files as X, give y, groups and weights as column names, not as values. "
                "Only y can be a list of names."
            )
        return _open_files(files, roles, requirements, executor)
    for role, values in role_values.items():
        if not is_dask_collection(values):
            reject_column_name_list(role, values, X)
            role_values[role] = to_role_series(role, values)
        elif not is_dask_collection(X):
            role_values[role] = to_role_series(role, compute_role_values(role, values, executor))
    if is_dask_collection(X):
        return _open_collection(X, role_values, roles, requirements, executor)
    return _open_in_memory(X, role_values, roles, requirements, executor)


def _get_min_partitions(executor: Executor) -> int:
    return 2 * sum(worker.thread_count for worker in executor.wait_for_workers())


def _open_files(
    files: Files, roles: ColumnRoles, requirements: ColumnRequirements, executor: Executor
) -> PartitionedInput:
    schema = requirements.schema
    types: dict[ColumnName, str] = dict.fromkeys(requirements.categorical, "text")
    columns = None if files.features is None else [*files.features, *roles.columns]
    if schema is not None:
        types, columns = get_reader_types(schema), [*schema.names, *roles.columns]
    memory = min(w.available_memory // w.thread_count for w in executor.wait_for_workers())

    def check_header(names: Sequence[str]) -> None:
        non_features = {*files.drop, *roles.columns, *requirements.excluded_columns}
        check_feature_count(len(set(names).intersection(columns or names) - non_features))

    dataset = files.open(
        columns,
        types | dict(requirements.types),
        min_partitions=_get_min_partitions(executor),
        check_header=check_header,
        map_tasks=executor.map_and_gather,
        partition_bytes=int(np.clip(memory // 24, 4 << 20, BLOCK_BYTES)),
        targets=[name for name in roles.targets if name not in requirements.categorical],
        csv_formats=() if schema is None else schema.csv_formats,
    )
    require_columns([*files.drop, *(files.features or ()), *roles.columns], dataset.columns)
    features = select_feature_names(dataset.columns, roles, requirements)
    features = _select_file_features(files, features, roles, requirements)
    names = list(map(str, dict.fromkeys([*features, *roles.columns])))
    check_readable(dataset, names)
    keys = set(names).difference(features) & {roles.group, *requirements.excluded_columns}
    text_columns = frozenset(name for name in names if not dataset.file_columns[name].categorical)

    def read_file_partition(partition: FilePartition) -> Partition:
        frame = convert_to_frame(partition.read(names), keys)
        return Partition(frame[features], frame[roles.columns], "frame", text_columns)

    readers: list[PartitionReader] = [partial(read_file_partition, p) for p in dataset.partitions]
    return PartitionedInput(readers, roles, csv_formats=dataset.csv_formats)


def _select_file_features(
    files: Files, candidates: list[ColumnName], roles: ColumnRoles, requirements: ColumnRequirements
) -> list[ColumnName]:
    """Apply ``files.features``, whose order estimators can depend on, and ``files.drop``."""
    allowed = set(candidates).difference(files.drop)
    requested = candidates if files.features is None else files.features
    features = [name for name in requested if name in allowed]
    if requirements.schema is not None:
        requirements.schema.require_columns(features, "the columns that Files selects")
        return candidates
    for name in files.features or ():
        if name not in allowed and name not in roles.targets:
            raise DataError(
                f"Column {name!r} is listed in features (--feature), but it is also dropped or "
                "is the group, weight or fold column. Remove it from one of the two."
            )
    check_feature_names(features)
    return features


def _open_in_memory(
    X: Any,
    role_values: dict[str, pd.Series],
    roles: ColumnRoles,
    requirements: ColumnRequirements,
    executor: Executor,
) -> PartitionedInput:
    table, container = to_table(X)
    row_count = table.shape[0]
    for role, values in role_values.items():
        if len(values) != row_count:
            raise DataError(
                f"Found input variables with inconsistent numbers of samples: X has {row_count:,} "
                f"rows and the {describe_role(role)} has {len(values):,}."
            )
    arrays = {role: values.array for role, values in role_values.items()}
    table, role_columns = extract_role_columns(table, container, arrays, roles, requirements)
    count_by_size = math.ceil(get_table_bytes(table) / BLOCK_BYTES)
    count = max(1, min(_get_min_partitions(executor), row_count // _MIN_BLOCK_ROWS), count_by_size)
    slices = [slice(*rows) for rows in pairwise(np.linspace(0, row_count, count + 1).astype(int))]
    parts = [(take_rows(table, rows), role_columns.iloc[rows]) for rows in slices]
    return PartitionedInput([partial(Partition, *part, container) for part in parts], roles)


def _open_collection(
    X: Any,
    role_values: dict[str, Any],
    roles: ColumnRoles,
    requirements: ColumnRequirements,
    executor: Executor,
) -> PartitionedInput:
    container = None if requirements.schema is None else requirements.schema.container
    is_documents = False
    if is_dask_frame(X):
        is_text_series = X.ndim == 1 and pd.api.types.is_string_dtype(X.dtype)
        is_documents = is_text_series and container != "frame"
        X = normalize_columns(X.to_frame() if X.ndim == 1 else X)
        for role, values in list(role_values.items()):
            if is_dask_frame(values) and values.ndim == 1 and have_same_rows(X, values):
                # As separate expressions, the optimizer could partition the two differently.
                X = X.assign(**{role: role_values.pop(role)})
        if container in (None, "frame"):
            features = select_feature_names([*X.columns, *role_values], roles, requirements)
            selected = {*features, *roles.columns}
            X = X[[name for name in X.columns if name in selected]]
    elif X.ndim != 2:
        raise DataError(f"Expected 2D array, got {X.ndim}D array instead. Reshape your data.")
    partitions = split_with_original_types(X, executor)
    sources = [partitions, *align_role_values(partitions, role_values, executor)]
    role_names = list(role_values)

    def build_partition(data: Any, *values: Any) -> Partition:
        table, container = to_table(data)
        arrays = {r: check_aligned(r, v, table) for r, v in zip(role_names, values, strict=True)}
        table, role_columns = extract_role_columns(table, container, arrays, roles, requirements)
        if is_documents:
            table, container = table.set_axis([0], axis=1), "documents"
        return Partition(table, role_columns, container)

    by_partition = zip(*(source.readers for source in sources), strict=True)
    readers = [map_readers(build_partition, *inputs) for inputs in by_partition]
    futures = [source.futures for source in sources]
    return PartitionedInput(readers, roles, partitions.is_unordered, True, futures)
