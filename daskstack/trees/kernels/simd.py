"""A thin wrapper for emitting LLVM vector code over blocks of rows."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskstack.trees.kernels.jit import CPU_FEATURES

# Rows scored together. A plane holds one byte for each.
BLOCK = 1024
# Bytes in one of this CPU's vector registers.
LANES = 64 if "avx512bw" in CPU_FEATURES else 32 if "avx2" in CPU_FEATURES else 16

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
BYTES = ir.VectorType(I8, LANES)


def allocate_aligned(dtype: str, count: int) -> np.ndarray:
    """Return zeros of shape (count, BLOCK), aligned because loads across cache lines are slow."""
    buffer = np.zeros(count * BLOCK * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + len(buffer) - 64].view(dtype).reshape(count, BLOCK)


class SimdEmitter:
    """Emits the body of an intrinsic. Array arguments are converted to byte pointers."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = list(arguments)
        for i, value_type in enumerate(signature.args):
            if isinstance(value_type, types.Array):
                data = context.make_array(value_type)(context, builder, arguments[i]).data
                self.arguments[i] = builder.bitcast(data, I8.as_pointer())

    def loop_tiles(self, n: Any, size: int) -> Any:
        """Loop over tiles of ``size`` rows. The last may run past ``n``, but not the block."""
        count = self.builder.udiv(self.builder.add(n, I64(size - 1)), I64(size))
        return cgutils.for_range(self.builder, count)

    def get_element(self, pointer: Any, index: Any, size: int) -> Any:
        if index.type != I64:
            index = self.builder.zext(index, I64)
        return self.builder.gep(pointer, [self.builder.mul(index, I64(size))])

    def load(self, pointer: Any, offset: int, value_type: Any) -> Any:
        return self.builder.load(self._cast_pointer(pointer, offset, value_type), align=1)

    def store(self, pointer: Any, offset: int, value: Any) -> None:
        self.builder.store(value, self._cast_pointer(pointer, offset, value.type), align=1)

    def call_intrinsic(self, name: str, *vectors: Any) -> Any:
        """Call an LLVM intrinsic whose result has the type of its first operand."""
        value_type = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
        function = cgutils.get_or_insert_function(self.builder.module, value_type, name)
        return self.builder.call(function, vectors)

    def shuffle_lanes(self, first: Any, second: Any, lanes: Iterable[int]) -> Any:
        order = [int(lane) for lane in lanes]
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))

    def broadcast_scalar(self, value: Any, count: int) -> Any:
        vector = self.builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
        return self.shuffle_lanes(vector, vector, [0] * count)

    def deinterleave_lanes(self, vectors: list[Any], ways: int) -> list[Any]:
        """Split the lanes round-robin into ``ways`` streams, and return them concatenated."""
        count = vectors[0].type.count
        for _ in range(int(math.log2(ways))):
            vectors = [
                self.shuffle_lanes(vectors[k], vectors[k + 1], range(odd, 2 * count, 2))
                for odd in (0, 1)
                for k in range(0, len(vectors), 2)
            ]
        return vectors

    def _cast_pointer(self, pointer: Any, offset: int, value_type: Any) -> Any:
        return self.builder.bitcast(
            self.builder.gep(pointer, [I64(offset)]), value_type.as_pointer()
        )
