"""Extending single-output attributes and methods to a stack with several outputs."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from daskstack.errors import SettingError
from daskstack.model.task import OutputKey, Task

Method = TypeVar("Method", bound=Callable[..., Any])


def per_output(merge: Callable[[Task, list[Any]], Any]) -> Callable[[Method], Method]:
    """With several outputs, call the method on each of `outputs_` and `merge` the results."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call_method(stack: Any, *args: Any, **kwargs: Any) -> Any:
            if not stack.task_.is_multi_output:
                return method(stack, *args, **kwargs)
            results = [
                method(output, *args, **kwargs) for output in stack._split_outputs().values()
            ]
            return merge(stack.task_, results)

        return cast(Method, call_method)

    return decorate


def to_dict(task: Task, values: Sequence[Any]) -> dict[OutputKey, Any]:
    return dict(zip(task.output_keys, values, strict=True))


def to_array(_: Task, values: Sequence[Any]) -> np.ndarray:
    """Of a label's two intercepts, the first is always zero."""
    return np.array([np.ravel(value)[-1] for value in values])


def merge_fold_ids(_: Task, arrays: Sequence[Any]) -> Any:
    return np.stack(arrays, axis=1).max(axis=1)


def split_columns(values: Any, output_count: int) -> Any:
    """Reshape a NumPy or Dask array to (rows, outputs, columns). A frame stays as it is."""
    if hasattr(values, "columns"):
        return values
    shape = -1, output_count, values.shape[1] // output_count
    if isinstance(values, np.ndarray):
        return values.reshape(shape)
    chunks = values.chunks[0], *((size,) for size in shape[1:])
    return values.map_blocks(np.reshape, shape, chunks=chunks, new_axis=2, meta=np.empty((0, 0, 0)))


def find_output(task: Task, key: Any) -> int:
    if not task.is_multi_output:
        raise SettingError("output applies only to several targets or quantiles. Omit it.")
    if key not in (keys := task.output_keys):
        raise SettingError(f"output must be one of {keys}, not {key!r}.")
    return keys.index(key)
