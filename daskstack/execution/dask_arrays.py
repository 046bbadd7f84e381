"""Building Dask arrays from the results of an executor's tasks."""

import concurrent.futures
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef


def build_dask_array(
    prefix: str,
    function: Callable[..., Any],
    chunk_inputs: Sequence[Sequence[Any]],
    row_counts: Sequence[float],
    meta: np.ndarray,
    graph: dict[Any, Any] | None = None,
) -> da.Array:
    """Return the array whose chunks are ``function(*inputs)``. `meta` is a chunk of no rows."""
    name, graph = f"{prefix}-{uuid.uuid4().hex}", dict(graph or {})
    for index, inputs in enumerate(chunk_inputs):
        key = (name, index, 0)[: meta.ndim + 1]
        graph[key] = Task(key, function, *map(to_graph_node, inputs))
    return da.Array(graph, name, (tuple(row_counts), *zip(meta.shape[1:])), meta=meta)


def to_graph_node(value: Any) -> Any:
    """Convert a task input: a future of either executor, a list of inputs, or a plain value."""
    if isinstance(value, list):
        return List(*map(to_graph_node, value))
    if isinstance(value, TaskRef):
        return value
    return DataNode(None, value.result() if isinstance(value, concurrent.futures.Future) else value)
