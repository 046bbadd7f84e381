"""Splitting Dask collections into partition readers, with original types and aligned rows."""

import datetime
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from daskstack.data.partition import describe_role
from daskstack.data.tables import concat_rows
from daskstack.data.values import infer_kind
from daskstack.errors import DataError
from daskstack.execution.executor import Executor
from daskstack.execution.readers import GraphReader, gather_reads, map_readers, read_partition

# Partitions are persisted if their separate graphs exceed this multiple of the whole graph.
_MAX_TASK_DUPLICATION = 3
# Maps `infer_dtype` results to parsers, in order of precedence across partitions.
_PARSERS: dict[str, Callable[[str], object]] = {
    "decimal": Decimal,
    "mixed-integer-float": float,
    "floating": float,
    "integer": int,
    "boolean": "True".__eq__,
    "datetime": pd.Timestamp,
    "date": datetime.date.fromisoformat,
    "timedelta": pd.Timedelta,
}
_ALIGNMENT_ADVICE = "Put it in X as a column and pass that column's name."


@dataclass(frozen=True)
class DaskPartitions:
    readers: list[Callable[[], Any]]
    futures: Any = None  # keeps alive the persisted results that the readers refer to
    # After a shuffle, merge or sort, the row order can differ from the user's own computation.
    is_shuffled: bool = False
    # After a shuffle or merge, it can also differ each time that a partition is computed.
    is_unordered: bool = False


def is_dask_collection(data: Any) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(data)


def is_dask_frame(data: Any) -> bool:
    return is_dask_collection(data) and hasattr(data, "divisions")


def have_same_rows(frame: Any, other: Any) -> bool:
    """Return whether both derive elementwise from one frame, so that their indexes align."""
    return _find_row_origins(frame.expr) == _find_row_origins(other.expr)


def count_rows(executor: Executor, readers: Sequence[Callable[[], Any]]) -> list[int]:
    return [shape[0] for shape in gather_reads(executor, attrgetter("shape"), readers)]


def split_collection(collection: Any, executor: Executor) -> DaskPartitions:
    import dask
    from dask._task_spec import DataNode, TaskRef, convert_legacy_graph

    client, is_frame = getattr(executor, "client", None), is_dask_frame(collection)
    is_sorted = is_frame and _ends_with_sort(collection.expr)
    # Tuning would merge partitions differently for each selection of columns.
    config: dict[str, Any] = {"optimization.tune.active": False}
    if is_sorted and client is None:
        # The default shuffle without a cluster leaves ties in their order of arrival.
        config["dataframe.shuffle.method"] = "tasks"
    with dask.config.set(config):
        if is_frame:
            collection = collection.optimize(fuse=False)
            delayed = collection.to_delayed()
        else:
            whole_rows = collection.rechunk({1: -1}) if collection.ndim == 2 else collection
            delayed = list(whole_rows.to_delayed().ravel())
    keys = [partition.key for partition in delayed]
    graph = convert_legacy_graph(dict(delayed[0].__dask_graph__()))
    persisted_keys = set(keys).union(*(task.dependencies for task in graph.values())) - set(graph)
    is_shuffled = (is_frame and _has_shuffle(collection.expr)) or _has_barrier(graph.values())
    readers = [] if is_shuffled else _split_graph(graph, keys)
    futures: Any = collection if persisted_keys else None
    if client is None and (not readers or persisted_keys):
        values = dask.compute(*delayed, scheduler=None if persisted_keys else "threads")
        readers = [GraphReader(DataNode(None, value)) for value in values]
    elif client is not None and not readers:
        # Not `executor.compute`, whose futures are released when the job restarts.
        futures = client.compute(delayed, optimize_graph=False)
        readers = [GraphReader(TaskRef(future.key)) for future in futures]
    elif client is not None and persisted_keys:
        count_rows(executor, readers[:1])  # waits until the scheduler knows the persisted tasks
        is_shuffled = client.run_on_scheduler(_is_shuffle_output, persisted_keys)
    return DaskPartitions(readers, futures, is_shuffled, is_shuffled and not is_sorted)


def _split_graph(graph: dict[Any, Any], keys: list[Any]) -> list[Callable[[], Any]]:
    """Return a reader for each key, or no readers if the partitions share too many tasks."""
    from dask._task_spec import TaskRef, cull

    readers: list[Callable[[], Any]] = []
    task_budget = _MAX_TASK_DUPLICATION * len(graph)
    for key in keys:
        subgraph = cull(graph, [key])
        if (task_budget := task_budget - len(subgraph)) < 0:
            return []
        readers.append(GraphReader(TaskRef(key), subgraph))
    return readers


def _find_row_origins(expr: Any) -> set[str]:
    from dask.dataframe.dask_expr import _expr, _shuffle

    reindexes = _expr.ResetIndex, _expr.AssignIndex, _expr.RenameSeries, _shuffle.SetIndexBlockwise
    if not isinstance(expr, _expr.Elemwise | _expr.UFuncElemwise) or isinstance(expr, reindexes):
        return {expr._name}
    operands = (operand for operand in expr.dependencies() if not expr._broadcast_dep(operand))
    return {origin for operand in operands for origin in _find_row_origins(operand)}


def _ends_with_sort(expr: Any) -> bool:
    """Return whether the last operation that moves rows between partitions is a sort."""
    from dask.dataframe.dask_expr._merge import JoinRecursive, Merge
    from dask.dataframe.dask_expr._shuffle import BaseSetIndexSortValues, ShuffleBase

    moves = expr.find_operations((BaseSetIndexSortValues, ShuffleBase, Merge, JoinRecursive))
    return isinstance(next(moves, None), BaseSetIndexSortValues)


def _has_shuffle(lowered_expr: Any) -> bool:
    from dask.dataframe.dask_expr._merge import HashJoinP2P
    from dask.dataframe.dask_expr._shuffle import ShuffleBase

    return any(isinstance(expr, ShuffleBase | HashJoinP2P) for expr in lowered_expr.walk())


def _has_barrier(tasks: Collection[Any]) -> bool:
    """Detect a P2P or disk shuffle whose expression is gone, as after ``to_dask_array``."""
    p2p_type = getattr(sys.modules.get("distributed.shuffle._core"), "P2PBarrierTask", ())
    disk_barrier = getattr(sys.modules.get("dask.dataframe.shuffle"), "barrier", object())
    return any(
        isinstance(task, p2p_type) or getattr(task, "func", None) is disk_barrier for task in tasks
    )


def _is_shuffle_output(keys: set[Any], dask_scheduler: Any) -> bool:
    tasks = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
    return _has_barrier([parent.run_spec for task in tasks for parent in task.dependencies])


def split_with_original_types(collection: Any, executor: Executor) -> DaskPartitions:
    """Like `split_collection`, with the numbers, booleans and dates that Dask made strings."""
    if not is_dask_frame(collection):
        return split_collection(collection, executor)
    frame = collection.to_frame() if collection.ndim == 1 else collection
    partitions = split_collection(frame, executor)
    if not (original_types := _infer_original_types(frame, executor)):
        return partitions
    parse = partial(_parse_columns, original_types)
    return replace(partitions, readers=[map_readers(parse, read) for read in partitions.readers])


def _infer_original_types(frame: Any, executor: Executor) -> dict[Any, str]:
    """Compute the string columns without the conversion, if it affected an object column.

    Only the types are used, because the user's own operations may rely on the conversion.
    """
    from dask.dataframe.dask_expr._expr import ArrowStringConversion
    from dask.dataframe.dask_expr.io import FromPandas

    names = [name for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.StringDtype)]
    if not names:
        return {}
    expr, originals = frame[names].expr, []
    try:
        for step in list(expr.find_operations((ArrowStringConversion, FromPandas))):
            if isinstance(step, FromPandas):
                original = step.substitute_parameters({"pyarrow_strings_enabled": False})
            else:
                original = step.frame
            if (pd.DataFrame(original._meta).dtypes == "object").any():
                expr = expr.substitute(step, original)
                originals.append(original)
        if not originals:
            return {}
        # A filter that compares with strings can leave no rows. Then match the sources by name.
        column_types = _compute_types([expr], executor) or _compute_types(originals, executor)
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot determine the original types of the string columns {names}: {error}. Cast "
            "them with astype, or create the frame with Dask's dataframe.convert-string=False."
        ) from error
    original_types = {}
    for name in names:
        types = {type_name for column, type_name in column_types if column == name}
        if "unusable" in types:
            raise DataError(
                f"Column {name!r} holds nested, binary or complex values, which Dask converted to "
                "strings (dataframe.convert-string). Drop it, or cast it with astype(str)."
            )
        if types and types <= _PARSERS.keys():
            original_types[name] = next(filter(types.__contains__, _PARSERS))
    return original_types


def _compute_types(exprs: list[Any], executor: Executor) -> set[tuple[Any, str]]:
    from dask.dataframe.dask_expr import new_collection

    sources = [split_collection(new_collection(expr), executor) for expr in exprs]
    readers = [reader for source in sources for reader in source.readers]
    return set().union(*gather_reads(executor, _list_types, readers))


def _list_types(partition: Any) -> set[tuple[Any, str]]:
    return {
        (name, "unusable" if infer_kind(values) == "unusable" else pd.api.types.infer_dtype(values))
        for name, values in pd.DataFrame(partition).items()
        if values.notna().any()
    }


def _parse_columns(original_types: dict[Any, str], frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for name, type_name in original_types.items():
        parse = _PARSERS[type_name]
        values = [parse(text) if isinstance(text, str) else None for text in frame[name].tolist()]
        frame[name] = pd.Series(values, frame.index, object)
    return frame


def align_role_values(
    X: DaskPartitions, role_values: Mapping[str, Any], executor: Executor
) -> list[DaskPartitions]:
    """Repartition each role's values by row position to match `X`."""
    from dask.task_spec import DataNode

    aligned = []
    offsets = np.cumsum([0, *count_rows(executor, X.readers)] if role_values else [0])
    for role, values in role_values.items():
        description, futures = describe_role(role), None
        if is_dask_collection(values):
            source = split_with_original_types(values, executor)
            readers, futures, is_shuffled = source.readers, source.futures, source.is_shuffled
            source_offsets = np.cumsum([0, *count_rows(executor, readers)])
        else:
            readers = [GraphReader(DataNode(None, values.iloc[a:b])) for a, b in pairwise(offsets)]
            source_offsets, is_shuffled = np.append(offsets[:-1], len(values)), False
        _reject_shuffled(role, X.is_shuffled or is_shuffled)
        if source_offsets[-1] != offsets[-1]:
            raise DataError(
                f"X has {offsets[-1]:,} rows and the {description} has {source_offsets[-1]:,}."
            )
        concat = partial(_concat_slices, description, is_dask_frame(values))
        sliced = [_slice_rows(concat, readers, source_offsets, *rows) for rows in pairwise(offsets)]
        aligned.append(DaskPartitions(sliced, futures))
    return aligned


def compute_role_values(role: str, collection: Any, executor: Executor) -> Any:
    """Gather a Dask collection that accompanies an in-memory ``X``."""
    source = split_with_original_types(collection, executor)
    _reject_shuffled(role, source.is_shuffled)
    values = concat_rows(gather_reads(executor, read_partition, source.readers))
    return values.iloc[:, 0] if is_dask_frame(collection) and collection.ndim == 1 else values


def check_aligned(role: str, values: Any, table: Any) -> Any:
    """Return `values` without an index, after checking that they belong to the rows of `table`."""
    has_index = isinstance(values, pd.Series) and isinstance(table, pd.DataFrame)
    if len(values) != table.shape[0] or (has_index and not values.index.equals(table.index)):
        raise DataError(
            f"The index of the {describe_role(role)} differs from that of X, so their rows "
            f"may not match. {_ALIGNMENT_ADVICE}"
        )
    return values.array if isinstance(values, pd.Series) else values


def _reject_shuffled(role: str, is_shuffled: bool) -> None:
    if is_shuffled:
        raise DataError(
            "After a shuffle, sort or merge, rows have no fixed order by which to align the "
            f"{describe_role(role)} with X. {_ALIGNMENT_ADVICE}"
        )


def _slice_rows(
    concat: Callable[..., Any], readers: list[Any], offsets: np.ndarray, start: int, stop: int
) -> Callable[[], Any]:
    first = min(int(np.searchsorted(offsets, start, "right")) - 1, len(readers) - 1)
    last = max(int(np.searchsorted(offsets, stop)), first + 1)
    slices = [slice(max(0, start - offset), stop - offset) for offset in offsets[first:last]]
    return map_readers(partial(concat, slices), *readers[first:last])


def _concat_slices(description: str, keep_index: bool, slices: list[slice], *parts: Any) -> Any:
    frames = [pd.DataFrame(part).iloc[rows] for part, rows in zip(parts, slices, strict=True)]
    if frames[0].shape[1] != 1:
        raise DataError(f"The {description} should be a 1d array, with one value per row.")
    values = pd.concat([frame for frame in frames if len(frame)] or frames[:1]).iloc[:, 0]
    return values if keep_index else values.array
