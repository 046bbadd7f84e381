"""Converts columns to byte planes, on which every split is a single byte comparison.

Numeric columns are binned at the trees' thresholds, which is lossless. A plane covers up to 255
consecutive thresholds and one rule for missing values.

For a categorical column, one lookup gives a word with one bit for each of its next 64 splits. Just
before use, the word is transposed into eight planes of the column's ring buffer.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from daskstack.trees.forest import ZERO_THRESHOLD, MergedForests
from daskstack.trees.kernels.columns import read_column
from daskstack.trees.kernels.jit import jit_intrinsic, jit_subroutine
from daskstack.trees.kernels.segments import ALWAYS, TreeSegments
from daskstack.trees.kernels.simd import BLOCK, BYTES, LANES, SimdEmitter

# A value's cell in a uniform grid gives its lowest possible bin; a binary search refines it.
_GRID = np.dtype(
    [
        *((name, np.float64) for name in ("low", "scale", "last_cell")),
        *((name, np.int64) for name in ("column", "first_cell", "stride", "last_plane")),
    ]
)
_PLANE = np.dtype([("first_edge", np.int32), ("missing", np.int32), ("zero_limit", np.float64)])
_ENCODING = np.dtype([(name, np.int64) for name in ("column", "first", "n_codes")])
_REFILL = np.dtype([(name, np.int64) for name in ("segment", "encoding", "first_word", "plane")])


class NumericPlan(NamedTuple):
    """Tables for `bin_columns`, and the plane and threshold of each numeric split."""

    tables: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
    n_planes: int
    plane: np.ndarray
    threshold: np.ndarray


def plan_numeric(forests: MergedForests) -> NumericPlan:
    plane, threshold = np.zeros((2, len(forests.column)), np.int64)
    rule = forests.missing_right + 2 * forests.zero_is_missing
    grids, cells, edges = [], [np.empty(0, np.uint32)], [np.empty(0)]
    planes: list[tuple[int, int, float]] = []
    n_cells = n_edges = 0
    numeric = np.flatnonzero(np.diff(forests.category_bounds) == 0)
    for group in group_by_column(forests.column[numeric]):
        distinct, rank = np.unique(forests.threshold[numeric[group]], return_inverse=True)
        plane_key = rank // 255 * 4 + rule[numeric[group]]
        is_used = np.bincount(plane_key) > 0
        plane[numeric[group]] = len(planes) + np.cumsum(is_used)[plane_key] - 1
        threshold[numeric[group]] = rank % 255 - 128
        planes += [
            (n_edges + k // 4 * 255, 255 * (k & 1), ZERO_THRESHOLD if k & 2 else -1.0)
            for k in np.flatnonzero(is_used).tolist()
        ]
        low, scale, counts = _build_grid(distinct)
        stride = 1 << int(counts.max()).bit_length() >> 1
        column = forests.column[numeric[group[0]]]
        grids.append((low, scale, len(counts) - 1, column, n_cells, stride, len(planes)))
        cells.append((n_edges + np.cumsum(counts) - counts).astype(np.uint32))
        # The padding lets the search overshoot without a bounds check.
        edges += [distinct, np.full(2 * stride, np.inf)]
        n_cells, n_edges = n_cells + len(counts), n_edges + len(distinct) + 2 * stride
    search_tables = np.array(grids, _GRID), np.concatenate(cells), np.concatenate(edges)
    return NumericPlan((*search_tables, np.array(planes, _PLANE)), len(planes), plane, threshold)


def group_by_column(column: np.ndarray) -> list[np.ndarray]:
    """Return the ascending indices of each distinct value of ``column``."""
    if not len(column):
        return []
    # NumPy sorts narrow integers by radix.
    order = np.argsort(column.astype(np.min_scalar_type(column.max())), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(column[order])) + 1)


def _build_grid(edges: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Return the grid's origin and scale, and the number of edges in each cell."""
    n_cells = min(4 * len(edges), 8192)
    # LightGBM separates NaN from all numbers at 1e300 or infinity, which must not stretch the grid.
    finite = edges[np.abs(edges) < 1e299]
    low, span = (finite[0], finite[-1] - finite[0]) if len(finite) else (0.0, 0.0)
    scale = (n_cells - 2) / span if span > 1e-299 else 1.0
    with np.errstate(over="ignore"):
        cell = np.clip((edges - low) * scale, 0, n_cells - 1).astype(np.intp)
    return low, scale, np.bincount(cell, minlength=n_cells)


@jit_subroutine
def bin_columns(
    tables: Any, columns: np.ndarray, start: int, n: int, scratch: Any, planes: np.ndarray
) -> None:
    """Fill the numeric planes for ``n`` rows from ``start``."""
    x, bins = scratch
    grids, cells, edges, rules = tables
    plane = 0
    for g in range(len(grids)):
        grid = grids[g]
        read_column(columns, grid.column, start, n, x)
        low, scale, last_cell, first_cell = grid.low, grid.scale, grid.last_cell, grid.first_cell
        for i in range(n):
            cell = (x[i] - low) * scale
            cell = cell if cell > 0 else 0.0
            bins[i] = np.int32(cell if cell < last_cell else last_cell)
        for i in range(n):
            bins[i] = cells[np.uint64(first_cell + bins[i])]
        stride = grid.stride
        while stride:
            for i in range(n):
                bins[i] += stride * (x[i] > edges[np.uint64(bins[i] + stride - 1)])
            stride >>= 1
        while plane < grid.last_plane:
            rule = rules[plane]
            first_edge, missing, zero_limit = rule.first_edge, rule.missing, rule.zero_limit
            for i in range(n):
                level = np.int32(bins[i] - first_edge)
                level = np.int32(0) if level < 0 else np.int32(255) if level > 255 else level
                planes[plane, i] = (level if abs(x[i]) > zero_limit else missing) - 128
            plane += 1


class CategoricalPlan(NamedTuple):
    """Lookup tables, and the plane and bit that hold the result of each categorical transition."""

    tables: tuple[np.ndarray, ...]  # encodings, levels, refills, words
    n_planes: int
    transition: np.ndarray
    plane: np.ndarray
    bit: np.ndarray


def plan_categorical(
    forests: MergedForests, segments: TreeSegments, first_plane: int
) -> CategoricalPlan:
    set_size = np.diff(forests.category_bounds)
    transition = np.flatnonzero((segments.split != ALWAYS) & (set_size[segments.split] > 0))
    split = segments.split[transition]
    segment = segments.table["last"].searchsorted(transition, side="right")
    plane, bit = np.zeros((2, len(transition)), np.int64)
    encodings: list[tuple[int, int, int]] = []
    refills: list[tuple[int, int, int, int]] = []
    levels, words = [np.empty(0, np.uint32)], [np.empty(0, np.uint64)]
    n_levels = n_words = n_planes = 0
    for group in group_by_column(forests.column[split]):
        level, table = _build_bitsets(forests, split[group], set_size[split[group]])
        ring_size = 1 + -(-int(np.bincount(segment[group]).max()) // 64)
        rank = np.arange(len(group))
        plane[group], bit[group] = first_plane + n_planes + rank // 8 % (8 * ring_size), rank % 8
        refills += [
            (segment[first], len(encodings), n_words + word * table.shape[1], plane[first])
            for word, first in enumerate(group[::64])
        ]
        encodings.append((forests.column[split[group[0]]], n_levels, len(level) - 1))
        levels.append(level)
        words.append(table.ravel())
        n_levels, n_words = n_levels + len(level), n_words + table.size
        n_planes += 8 * min(ring_size, len(table))
    encoding_tables = np.array(encodings, _ENCODING), np.concatenate(levels)
    bitset_tables = np.array(sorted(refills), _REFILL), np.concatenate(words)
    return CategoricalPlan(encoding_tables + bitset_tables, n_planes, transition, plane, bit)


def _build_bitsets(
    forests: MergedForests, split: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each code's level (0 if unused), and words of shape (splits / 64, levels)."""
    rank = np.repeat(np.arange(len(split)), size)
    offset = forests.category_bounds[split] - (np.cumsum(size) - size)
    codes = forests.categories[np.arange(len(rank)) + offset[rank]]
    level = np.zeros(int(codes.max()) + 2, np.uint32)
    level[codes] = 1
    used = np.flatnonzero(level)
    level[used] = np.arange(1, len(used) + 1)
    left = np.zeros((-(-len(split) // 64), len(used) + 1, 8), np.uint8)
    np.add.at(left, (rank // 64, level[codes], rank // 8 % 8), (1 << rank % 8).astype(np.uint8))
    # Going right must compare greater: a set bit does, except for the sign bit.
    return level, (left ^ np.uint8(0x7F)).view(np.uint64)[:, :, 0]


@jit_subroutine
def encode_columns(
    tables: Any, columns: np.ndarray, start: int, n: int, x: np.ndarray, out: np.ndarray
) -> None:
    """Write each categorical column's levels for ``n`` rows from ``start``. ``x`` is scratch."""
    encodings, levels = tables[:2]
    for c in range(len(encodings)):
        first, size = encodings[c].first, encodings[c].n_codes
        read_column(columns, encodings[c].column, start, n, x)
        for i in range(n):
            # LightGBM truncates, so -0.5 is code 0.
            code = np.int64(x[i] if (x[i] > -1) & (x[i] < size) else size)
            out[c, i] = levels[np.uint64(first + code)]


@jit_intrinsic
def transpose_words(typing: Any, words: Any, planes: Any, first: Any, n: Any) -> Any:
    """Copy byte ``b`` of each of ``n`` words to plane ``first + b``."""

    def generate_code(*arguments: Any) -> None:
        code = SimdEmitter(*arguments)
        words, planes, first, n = code.arguments
        with code.loop_tiles(n, LANES) as tile:
            source = code.get_element(words, tile.index, 8 * LANES)
            target = code.get_element(code.get_element(planes, first, BLOCK), tile.index, LANES)
            vectors = [code.load(source, k * LANES, BYTES) for k in range(8)]
            for k, vector in enumerate(code.deinterleave_lanes(vectors, 8)):
                code.store(target, k * BLOCK, vector)

    return types.void(words, planes, types.int64, types.int64), generate_code
