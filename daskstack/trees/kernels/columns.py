"""Reads the caller's columns without copying, for any stride and precision.

A column is a row of (address, stride, item size). Typed arrays would need one compilation for each
combination of layouts, or a copy under the GIL.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from daskstack.trees.kernels.jit import jit_intrinsic, jit_subroutine


def describe_columns(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Describe float arrays for `read_column`. The caller must keep them alive."""
    layouts = [(array.ctypes.data, array.strides[0], array.itemsize) for array in arrays]
    return np.array(layouts, np.int64).reshape(-1, 3)


@jit_intrinsic
def _load_value(typing_context: Any, address: Any, offset: Any, dtype: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte_pointer = context.get_value_type(types.voidptr)
        pointer = builder.gep(builder.inttoptr(arguments[0], byte_pointer), [arguments[1]])
        item = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(pointer, item.as_pointer()), align=1)

    return dtype.instance_type(types.intp, types.intp, dtype), generate_code


@jit_subroutine
def read_column(columns: np.ndarray, column: int, start: int, n: int, out: np.ndarray) -> None:
    """Copy ``n`` values from row ``start`` on into the float64 array ``out``."""
    stride = columns[column, 1]
    address = columns[column, 0] + start * stride
    if columns[column, 2] == 4:
        for i in range(n):
            out[i] = _load_value(address, i * stride, np.float32)
    elif stride == 8:
        for i in range(n):
            out[i] = _load_value(address, i * 8, np.float64)
    else:
        for i in range(n):
            out[i] = _load_value(address, i * stride, np.float64)
