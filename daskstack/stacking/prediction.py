"""`predict` and related methods: eager on data in memory, lazy on Dask collections."""

import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Self

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from daskstack.data.features import Features, StoredFeatures
from daskstack.data.records import RecordFeatures, is_records
from daskstack.data.schema import ColumnName
from daskstack.data.tables import concat_rows, normalize_columns, take_rows
from daskstack.execution.dask_input import is_dask_frame
from daskstack.execution.executor import Executor, Future
from daskstack.execution.factory import is_inside_task, open_executor
from daskstack.execution.thread_limits import limit_threads
from daskstack.model.multi_output import AnyStack

_load_lock = threading.Lock()
_BATCH_ROWS = 100_000
_MAX_INLINE_STACK_BYTES = 8_000_000


class RowFunction(ABC):
    """A function of a stack and its rows, which runs wherever a method of the stack can."""

    name: ClassVar[str]  # of its tasks
    batch_rows: ClassVar[int] = _BATCH_ROWS  # a larger table in memory is divided among threads

    @abstractmethod
    def __call__(self, stack: Any, features: Features) -> np.ndarray: ...


Method = str | RowFunction


@dataclass(frozen=True)
class SerializedStack:
    identity: str
    uncompressed_size: int = field(compare=False)
    payload: bytes = field(compare=False, repr=False)

    @classmethod
    def from_stack(cls, stack: AnyStack) -> Self:
        pickled = cloudpickle.dumps(stack, protocol=5)
        return cls(stack.identity, len(pickled), pa.compress(pickled, "lz4", asbytes=True))

    def __sizeof__(self) -> int:
        return len(self.payload)

    def __dask_tokenize__(self) -> str:
        return self.identity

    def load(self) -> AnyStack:
        with _load_lock:
            return _unpickle_stack(self)


def broadcast_stack(stack: AnyStack, executor: Executor) -> Future:
    """Return the stack as an input of many tasks. Only a cluster needs it serialized."""
    is_distributed = hasattr(executor, "client")
    value = SerializedStack.from_stack(stack) if is_distributed else stack
    return executor.broadcast("stack", value)


def load_stack(stack: AnyStack | SerializedStack) -> AnyStack:
    return stack.load() if isinstance(stack, SerializedStack) else stack


@lru_cache(maxsize=2)
def _unpickle_stack(stack: SerializedStack) -> AnyStack:
    return pickle.loads(pa.decompress(stack.payload, stack.uncompressed_size, "lz4"))


def _run_method(stack: AnyStack, method: Method, features: Features, **options: Any) -> Any:
    if isinstance(method, str):
        return stack.call_method(method, features, **options)
    return method(stack, features)


def predict_in_memory(
    stack: AnyStack,
    method: Method,
    X: Any,
    estimator_name: str,
    n_jobs: int | None,
    **options: Any,
) -> Any:
    batch_rows = _BATCH_ROWS if isinstance(method, str) else method.batch_rows
    if is_records(X):
        if len(features := RecordFeatures(stack.schema, X)) <= batch_rows:
            return _run_method(stack, method, features, **options)
        X = features.frame
    table = stack.schema.validate_input(X, estimator_name)

    def predict_batch(start: int) -> Any:
        batch = take_rows(table, slice(start, start + batch_rows))
        with limit_threads():
            return _run_method(stack, method, StoredFeatures(stack.schema, batch))

    if table.shape[0] <= batch_rows or options:
        result = _run_method(stack, method, StoredFeatures(stack.schema, table), **options)
    else:
        thread_count = 1 if is_inside_task() else joblib.effective_n_jobs(n_jobs or -1)
        starts = range(0, table.shape[0], batch_rows)
        with ThreadPoolExecutor(thread_count) as pool:
            result = concat_rows(list(pool.map(predict_batch, starts)))
    return result.asformat(X.format) if sparse.issparse(result) and sparse.issparse(X) else result


def predict_lazily(stack: AnyStack, method: Method, X: Any, columns: Sequence[Any] | None) -> Any:
    """`columns` names the columns of the result, and is None for a one-dimensional result."""
    stack_node = _create_graph_node(stack)
    dtype = stack.task.prediction_dtype if method == "predict" else np.dtype(float)
    empty = np.empty((0,) if columns is None else (0, len(columns)), dtype)
    token = method if isinstance(method, str) else method.name
    if is_dask_frame(X):
        X = normalize_columns(X.to_frame() if X.ndim == 1 else X)
        if stack.schema.container == "frame":
            stack.schema.require_columns(X.columns)
            every_member = method == "transform" or isinstance(method, RowFunction)
            X = X[select_input_columns(stack, every_member)]
        meta = _convert_to_pandas(empty, X._meta.index, columns)
        options = {"meta": meta, "enforce_metadata": False, "token": token}
        return X.map_partitions(predict_partition, stack_node, method, columns, **options)
    stack.schema.validate_input(np.empty((0, *X.shape[1:])))
    X = X.rechunk({1: -1})
    shape = {"drop_axis": 1} if columns is None else {"chunks": (X.chunks[0], (len(columns),))}
    return X.map_blocks(predict_partition, stack_node, method, meta=empty, token=token, **shape)


def select_input_columns(stack: AnyStack, every_member: bool = False) -> list[ColumnName]:
    """A stack that reads no feature still needs one column, for the row count."""
    return stack.get_required_columns(every_member) or stack.schema.names[:1]


def predict_partition(
    partition: Any,
    serialized: SerializedStack,
    method: Method,
    columns: Sequence[Any] | None = None,
) -> Any:
    stack, is_frame = serialized.load(), isinstance(partition, pd.DataFrame)
    is_validated = is_frame and stack.schema.container == "frame"
    table = partition if is_validated else stack.schema.validate_input(partition)
    with limit_threads():
        values = _run_method(stack, method, StoredFeatures(stack.schema, table))
    return _convert_to_pandas(values, partition.index, columns) if is_frame else values


def _create_graph_node(stack: AnyStack) -> Any:
    """Return one node for all tasks to depend on, so that the stack is not copied into each."""
    import dask

    serialized = SerializedStack.from_stack(stack)
    if len(serialized.payload) > _MAX_INLINE_STACK_BYTES:
        # Otherwise every `compute` would send it again, with a warning about the graph size.
        with open_executor(None) as executor:
            if hasattr(executor, "client"):
                return dask.delayed(executor.broadcast("stack", serialized))
    return dask.delayed(serialized, name=f"stack-{stack.identity}", traverse=False)


def _convert_to_pandas(values: np.ndarray, index: pd.Index, columns: Sequence[Any] | None) -> Any:
    if columns is None:
        return pd.Series(values, index, values.dtype, "prediction")
    return pd.DataFrame(values, index, columns)
