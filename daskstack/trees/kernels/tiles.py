"""A Numba type for one float64 per row of a tile, which LLVM keeps in vector registers.

Every lane runs the same instructions, so a row's result does not depend on its position.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from daskstack.trees.kernels.jit import jit_intrinsic
from daskstack.trees.kernels.simd import SimdEmitter

TILE_ROWS = 16
_VECTOR = ir.VectorType(ir.DoubleType(), TILE_ROWS)


class _TileType(types.Type):
    def __init__(self) -> None:
        super().__init__("daskstack_tile")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_TILE = _TileType()


@jit_intrinsic
def load_tile(typing_context: Any, array: Any, index: Any) -> Any:
    """Return tile number ``index`` of a contiguous float64 array."""

    def generate_code(*arguments: Any) -> Any:
        emitter = SimdEmitter(*arguments)
        pointer, offset = emitter.arguments
        return emitter.load(emitter.get_element(pointer, offset, 8 * TILE_ROWS), 0, _VECTOR)

    return _TILE(array, types.int64), generate_code


@jit_intrinsic
def store_tile(typing_context: Any, array: Any, index: Any, tile: Any) -> Any:
    def generate_code(*arguments: Any) -> None:
        emitter = SimdEmitter(*arguments)
        pointer, offset, value = emitter.arguments
        emitter.store(emitter.get_element(pointer, offset, 8 * TILE_ROWS), 0, value)

    return types.none(array, types.int64, _TILE), generate_code


@jit_intrinsic
def fill_tile(typing_context: Any, value: Any) -> Any:
    def generate_code(*arguments: Any) -> Any:
        emitter = SimdEmitter(*arguments)
        return emitter.broadcast_scalar(emitter.arguments[0], TILE_ROWS)

    return _TILE(types.float64), generate_code


def _define_select(comparison: str) -> Any:
    """Define ``select(a, b, if_true, if_false)``. A comparison with NaN is false."""

    @jit_intrinsic
    def select(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *values[:2]), *values[2:])

        return _TILE(_TILE, _TILE, _TILE, _TILE), generate_code

    return select


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer_type(context: Any) -> Any:
        return lambda a, b: _TILE if a == b == _TILE else None

    @lower_builtin(function, _TileType, _TileType)
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values, flags=("contract",))


select_greater, select_at_most, select_equal = map(_define_select, (">", "<=", "=="))
_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
