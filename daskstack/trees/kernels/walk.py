"""The kernel for small batches: moves one row through many trees, level by level.

A step reads one cache line and has no unpredictable branch, so that cache misses overlap.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskstack.trees.forest import ZERO_THRESHOLD, ForestEntry, MergedForests
from daskstack.trees.kernels.jit import jit_entry_point, jit_subroutine

_BLOCK = 1024
_TREES_PER_GROUP = 256
_MASK_BITS = 64
# A row goes left if its value is at most `threshold`, or if its category is in `mask`. A numeric
# split has an empty mask, and a categorical split has NaN as its threshold.
_NODE = np.dtype(
    [
        ("threshold", np.float64),
        ("mask", np.uint64),
        ("children", np.int32, 2),
        ("slot", np.uint32),
        ("has_large_codes", np.uint32),  # some of its categories do not fit in the mask
    ]
)
# A column has a slot for each treatment of missing values: -inf goes left, and NaN goes right.
_MISSING_RIGHT, _ZERO_IS_MISSING, _SLOTS = 1, 2, 4


class WalkKernel:
    def __init__(self, entries: Sequence[ForestEntry]) -> None:
        forests = MergedForests(entries)
        bounds, codes = forests.category_bounds, forests.categories.astype(np.int64)
        set_sizes = np.diff(bounds)
        nodes = np.zeros(len(set_sizes), _NODE)
        nodes["threshold"] = np.where(set_sizes > 0, np.nan, forests.threshold)
        nodes["children"] = forests.children
        variant = (
            _MISSING_RIGHT * forests.missing_right | _ZERO_IS_MISSING * forests.zero_is_missing
        )
        nodes["slot"] = _SLOTS * forests.column + np.where(set_sizes > 0, _MISSING_RIGHT, variant)
        splits, is_large = np.repeat(np.arange(len(nodes)), set_sizes), codes >= _MASK_BITS
        is_small = (codes >= 0) & ~is_large
        bits = np.uint64(1) << codes[is_small].astype(np.uint64)
        np.bitwise_or.at(nodes["mask"], splits[is_small], bits)
        nodes["has_large_codes"][splits[is_large]] = 1
        self._tables = forests.trees, nodes, forests.values, bounds, codes

    def add_sums(self, arrays: Sequence[np.ndarray], sums: np.ndarray) -> None:
        slots, bits = np.empty(_SLOTS * len(arrays)), np.empty(len(arrays), np.uint64)
        scratch = slots, bits, np.empty((3, _TREES_PER_GROUP), np.int32)
        for start in range(0, sums.shape[1], _BLOCK):
            n = min(_BLOCK, sums.shape[1] - start)
            block = arrays if n == sums.shape[1] else [a[start : start + n] for a in arrays]
            x = np.array(block, np.float64).reshape(-1, n)
            _walk_trees(*self._tables, *scratch, x, sums, start)


@jit_subroutine
def _to_code(value: float) -> np.int64:
    return np.int64(value if -1 < value < 2.0**31 else -1.0)


@jit_subroutine
def _fill_slots(x: np.ndarray, row: int, slots: np.ndarray, bits: np.ndarray) -> None:
    for column in range(len(x)):
        value = x[column, row]
        code = _to_code(value)
        bits[column] = np.uint64(0 <= code < _MASK_BITS) << np.uint64(code % _MASK_BITS)
        for variant in range(_SLOTS):
            is_zero = variant & _ZERO_IS_MISSING != 0 and abs(value) <= ZERO_THRESHOLD
            missing = np.nan if variant & _MISSING_RIGHT else -np.inf
            slots[_SLOTS * column + variant] = missing if value != value or is_zero else value


@jit_subroutine
def _contains_code(codes: np.ndarray, low: int, high: int, code: int) -> bool:
    size = high - low
    while size > 1:
        half = size >> 1
        low += half * (codes[low + half] <= code)
        size -= half
    return codes[low] == code


@jit_entry_point
def _walk_trees(
    trees: Any,
    nodes: Any,
    values: np.ndarray,
    bounds: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    bits: np.ndarray,
    cursors: np.ndarray,
    x: np.ndarray,
    sums: np.ndarray,
    start: int,
) -> None:
    current, positions, leaves = cursors[0], cursors[1], cursors[2]
    for row in range(x.shape[1]):
        _fill_slots(x, row, slots, bits)
        for first in range(0, len(trees), _TREES_PER_GROUP):
            count, n = min(_TREES_PER_GROUP, len(trees) - first), 0
            for i in range(count):
                root = trees[first + i].root
                current[n], positions[n], leaves[i] = root, i, ~root
                n += root >= 0
            while n:
                for i in range(n):
                    split = np.uint32(current[i])
                    node = nodes[split]
                    value, bit = slots[node.slot], bits[node.slot // np.uint32(_SLOTS)]
                    is_left = (value <= node.threshold) | (bit & node.mask != 0)
                    if node.has_large_codes:
                        low, high = np.int64(bounds[split]), np.int64(bounds[split + 1])
                        is_left = _contains_code(codes, low, high, _to_code(value))
                    current[i] = node.children[np.uint32(not is_left)]
                # A separate loop, so that the loads above do not depend on the store addresses.
                active_count = np.uint64(0)
                for i in range(n):
                    reference, position = current[i], positions[i]
                    leaves[np.uint32(position)] = ~reference
                    current[active_count], positions[active_count] = reference, position
                    active_count += np.uint64(reference >= 0)
                n = np.int64(active_count).item()
            # In tree order, so that the sums round as in the other kernels.
            for i in range(count):
                tree = trees[first + i]
                origin = tree.origin + leaves[i] * tree.width
                for k in range(tree.width):
                    sums[np.uint64(tree.output + k), start + row] += values[np.uint64(origin + k)]
