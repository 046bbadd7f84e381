"""The kernel for deep trees: moves a block of rows level by level, so that cache misses overlap."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskstack.trees.forest import ForestEntry, MergedForests
from daskstack.trees.kernels.columns import describe_columns, read_column
from daskstack.trees.kernels.jit import jit_entry_point, jit_subroutine

_BLOCK = 256
# Bounds the rows that traverse one tree before the next tree is loaded from memory.
_BATCH_BYTES = 8 << 20
# A node is four 32-bit words: its children, then these two.
_THRESHOLD, _FEATURE = 2, 3
_SIGN = 1 << 31


class DescendKernel:
    """For float32 forests. Values map to order-preserving unsigned keys, with NaN the largest.

    A node that sends NaN left adds one to the key, which overflows NaN to zero.
    """

    def __init__(self, entries: Sequence[ForestEntry]) -> None:
        forests = MergedForests(entries)
        is_used = np.bincount(forests.column) > 0
        self._used = np.flatnonzero(is_used)
        feature = (np.cumsum(is_used) - 1).astype(np.uint32)[forests.column]
        wraps = ~forests.missing_right
        with np.errstate(over="ignore"):
            bits = (forests.threshold.astype(np.float32) + np.float32(0)).view(np.uint32)
        nodes = np.empty((len(feature), 4), np.uint32)
        nodes[:, :2] = forests.children.view(np.uint32)
        nodes[:, _THRESHOLD] = np.where(bits >= _SIGN, ~bits, bits | _SIGN) + wraps
        nodes[:, _FEATURE] = feature * 2 + wraps
        self._tables = (forests.trees, nodes.ravel(), forests.values, self._used)

    def add_sums(self, arrays: Sequence[np.ndarray], sums: np.ndarray) -> None:
        batch = min(sums.shape[1], max(_BLOCK, _BATCH_BYTES // (4 * len(self._used))))
        keys = np.empty(batch * len(self._used), np.uint32)
        cursors = tuple(np.empty((3, _BLOCK), np.uint32))
        _descend_trees(
            self._tables, (keys, np.empty(_BLOCK), cursors), describe_columns(arrays), sums
        )


@jit_subroutine
def _to_sort_key(value: float) -> np.uint32:
    # Adding zero turns -0.0 into 0.0.
    bits = np.float32(np.float32(value) + np.float32(0)).view(np.uint32)
    key = ~bits if bits >= _SIGN else bits | _SIGN
    return np.uint32(key if value == value else 0xFFFFFFFF)


@jit_subroutine
def _find_leaves(
    nodes: np.ndarray, keys: np.ndarray, first: int, width: int, n: int, cursors: Any
) -> None:
    """Move ``n`` rows from the nodes in ``current`` to their leaves."""
    current, rows, leaves = cursors
    while n:
        for i in range(n):
            node = np.uint64(current[i]) * np.uint64(4)
            feature = nodes[node + np.uint64(_FEATURE)]
            key_index = np.uint64(first + rows[i] * width + (feature >> 1))
            key = np.uint32(keys[key_index] + (feature & 1))
            current[i] = nodes[node + np.uint64(key > nodes[node + np.uint64(_THRESHOLD)])]
        # A separate loop, so that the loads above do not depend on the store addresses.
        n_active = np.uint64(0)
        for i in range(n):
            reference, row = current[i], rows[i]
            leaves[row] = ~reference
            current[n_active], rows[n_active] = reference, row
            n_active += np.uint64(reference < _SIGN)
        n = np.int64(n_active).item()


@jit_entry_point
def _descend_trees(tables: Any, scratch: Any, columns: np.ndarray, sums: np.ndarray) -> None:
    trees, nodes, values, used = tables
    keys, x, cursors = scratch
    current, rows, leaves = cursors
    n_rows, width = sums.shape[1], len(used)
    batch = len(keys) // width
    for start in range(0, n_rows, batch):
        size = min(batch, n_rows - start)
        for first in range(0, size, _BLOCK):
            n = min(_BLOCK, size - first)
            for feature in range(width):
                read_column(columns, used[feature], start + first, n, x)
                for i in range(n):
                    keys[np.uint64((first + i) * width + feature)] = _to_sort_key(x[i])
        for t in range(len(trees)):
            tree = trees[t]
            for first in range(0, size, _BLOCK):
                n = min(_BLOCK, size - first)
                for i in range(n):
                    current[i], rows[i], leaves[i] = tree.root, i, ~tree.root
                if tree.root >= 0:
                    _find_leaves(nodes, keys, first * width, width, n, cursors)
                for k in range(tree.width):
                    output, origin, stride = tree.output + k, tree.origin + k, tree.width
                    for i in range(n):
                        value = values[np.uint64(origin + leaves[i] * stride)]
                        sums[output, np.uint64(start + first + i)] += value
