"""The SIMD inner loops of the scan kernel: state transitions and leaf lookups.

Numba's auto-vectorized loop loads and stores every row's state at every split. Here the states stay
in registers for a whole tree. With AVX-512, a page of 64 leaf values also fits in registers as four
16-bit planes, and one permutation of each looks up 32 rows, several times faster than loads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskstack.trees.kernels.jit import CPU_FEATURES, jit_intrinsic, jit_subroutine
from daskstack.trees.kernels.simd import BLOCK, BYTES, I8, I16, I32, I64, LANES, SimdEmitter

# Rows in state ``source`` move to ``target`` if ``plane & mask > threshold``, as signed bytes.
TRANSITION = np.dtype(
    [("plane", "u4"), ("mask", "u1"), ("threshold", "i1"), ("source", "u1"), ("target", "u1")]
)
_REGISTERS = 16 if LANES == 64 else 8
_HAS_BYTE_PERMUTE = LANES == 64 and "avx512vbmi" in CPU_FEATURES

# Bit flags of a segment's kind: some transition has a mask; all states are below 64.
MASKED, SMALL = 1, 2 if _HAS_BYTE_PERMUTE else 0
# Pages are read whole, so the values must be padded with this many entries.
PAGE = 64
_HAS_PERMUTE = LANES == 64
_PERMUTE = "llvm.x86.avx512.vpermi2var.hi.512"
_SHORTS, _DOUBLES = ir.VectorType(I16, 32), ir.VectorType(ir.DoubleType(), 8)
_INTS = ir.VectorType(I32, 16)


@jit_intrinsic
def run_transitions(
    typing: Any, table: Any, first: Any, last: Any, kind: Any, planes: Any, out: Any, n: Any
) -> Any:
    """Start ``n`` rows in state 0, apply ``table[first:last]``, and write the states to ``out``."""

    def generate_code(*arguments: Any) -> None:
        code = SimdEmitter(*arguments)
        for kind in range(MASKED + SMALL + 1):
            with code.builder.if_then(code.builder.icmp_signed("==", code.arguments[3], I64(kind))):
                _emit_loop(code, kind)

    index = types.int64
    return types.void(table, index, index, index, planes, out, index), generate_code


def _emit_loop(code: SimdEmitter, kind: int) -> None:
    builder = code.builder
    transitions, first, last, _, planes, out, n = code.arguments
    states = [cgutils.alloca_once(builder, BYTES) for _ in range(_REGISTERS)]
    size, identity = LANES * _REGISTERS, BYTES(list(range(LANES)))
    with code.loop_tiles(n, size) as tile:
        for state in states:
            builder.store(BYTES(None), state)
        tile_planes, tile_out = (
            code.get_element(array, tile.index, size) for array in (planes, out)
        )
        with cgutils.for_range(builder, last, start=first) as loop:
            entry = code.get_element(transitions, loop.index, TRANSITION.itemsize)
            plane = code.get_element(tile_planes, code.load(entry, 0, I32), BLOCK)
            mask, threshold, source, target = (
                code.broadcast_scalar(code.load(entry, field, I8), LANES) for field in range(4, 8)
            )
            # Comparisons are the bottleneck. A table of next states, where it fits, halves them.
            table = builder.select(builder.icmp_signed("==", identity, source), target, identity)
            for k, state in enumerate(states):
                x, current = code.load(plane, k * LANES, BYTES), builder.load(state)
                if kind & MASKED:
                    x = builder.and_(x, mask)
                right = builder.icmp_signed(">", x, threshold)
                if kind & SMALL:
                    moved = code.call_intrinsic("llvm.x86.avx512.permvar.qi.512", table, current)
                    builder.store(builder.select(right, moved, current), state)
                else:
                    moves = builder.and_(builder.icmp_signed("==", current, source), right)
                    builder.store(builder.select(moves, target, current), state)
        for k, state in enumerate(states):
            code.store(tile_out, k * LANES, builder.load(state))


@jit_subroutine
def add_leaves(
    values: Any, origin: int, n_states: int, states: Any, sums: Any, first: int, n: int
) -> None:
    """``sums[first + i] += values[origin + states[i]]`` for ``n`` rows."""
    if _HAS_PERMUTE and n_states <= 3 * PAGE:
        for low in range(0, n_states, PAGE):
            _add_page(values, origin, low, states, sums, first, n)
    else:
        for i in range(n):
            sums[np.uint64(first + i)] += values[np.uint64(origin + states[i])]


def _zip_lanes(count: int, half: int) -> np.ndarray:
    """Interleave two vectors' lanes within each 128 bits, the cheapest kind of shuffle."""
    lanes = np.arange(count).reshape(4, 2, -1)[:, half].ravel()
    return np.column_stack([lanes, lanes + count]).ravel()


@jit_intrinsic
def _add_page(
    typing: Any, values: Any, origin: Any, low: Any, states: Any, sums: Any, first: Any, n: Any
) -> Any:
    """Add the values of the states in ``[low, low + PAGE)``, and zero for all other rows."""

    def generate_code(*arguments: Any) -> None:
        if _HAS_PERMUTE:
            _emit_page_lookup(SimdEmitter(*arguments))

    index = types.int64
    return types.void(values, index, index, states, sums, index, index), generate_code


def _emit_page_lookup(code: SimdEmitter) -> None:
    builder = code.builder
    values, origin, low, states, sums, first, n = code.arguments
    page = code.get_element(values, builder.add(origin, low), 8)
    planes = code.deinterleave_lanes([code.load(page, 64 * k, _SHORTS) for k in range(8)], 4)
    low = code.broadcast_scalar(builder.trunc(low, I16), 32)
    with code.loop_tiles(n, 32) as tile:
        state = code.load(code.get_element(states, tile.index, 32), 0, ir.VectorType(I8, 32))
        index = builder.sub(builder.zext(state, _SHORTS), low)
        # Interleaving permutes the rows, so apply the inverse permutation first.
        index = code.shuffle_lanes(
            index, index, np.arange(32).reshape(4, 4, 2).swapaxes(0, 1).ravel()
        )
        on_page = builder.icmp_unsigned("<", index, _SHORTS([PAGE] * 32))
        words = [
            code.call_intrinsic(_PERMUTE, planes[k], index, planes[k + 1]) for k in (0, 2, 4, 6)
        ]
        words = [builder.select(on_page, plane, _SHORTS(None)) for plane in words]
        out = code.get_element(code.get_element(sums, first, 8), tile.index, 32 * 8)
        for half in (0, 1):
            lower, upper = (
                builder.bitcast(
                    code.shuffle_lanes(words[k], words[k + 1], _zip_lanes(32, half)), _INTS
                )
                for k in (0, 2)
            )
            for quarter in (0, 1):
                value = code.shuffle_lanes(lower, upper, _zip_lanes(16, quarter))
                offset = 64 * (2 * half + quarter)
                total = code.load(out, offset, _DOUBLES)
                code.store(out, offset, builder.fadd(total, builder.bitcast(value, _DOUBLES)))
