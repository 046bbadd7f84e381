"""Compiles trees to transitions between one-byte states.

Leaves are ranked left to right, and a row's state is the leftmost leaf below its node. Going left
then changes nothing, and going right is one transition. A tree with more than 256 leaves is split
into segments: each covers a range of leaves, and adds zero for rows that end outside it.
"""

from typing import Any, NamedTuple

import numpy as np

from daskstack.trees.forest import MergedForests
from daskstack.trees.kernels.jit import jit_entry_point

ALWAYS = -1
# A segment of a split tree needs three more states: before its range, after it, and a temporary.
_MAX_SEGMENT_LEAVES, _TEMPORARY_STATE = 253, 255

_SEGMENT = np.dtype(
    [(name, np.int64) for name in ("first", "last", "output", "width", "origin", "n_states")]
)


class TreeSegments(NamedTuple):
    """A segment runs transitions ``first`` to ``last``, each with a ``split`` or `ALWAYS`.

    For its output ``k``, state ``s`` has the value ``values[origin + k * n_states + s]``.
    """

    table: np.ndarray
    split: np.ndarray
    source: np.ndarray
    target: np.ndarray
    values: np.ndarray


def build_segments(forests: MergedForests) -> TreeSegments:
    trees = forests.trees
    sizes = trees["n_leaves"].astype(np.int64)
    first_leaf = np.cumsum(sizes) - sizes
    spans = np.zeros((3, len(forests.children)), np.int64)
    leaf_ids = np.arange(sizes.sum())
    _rank_leaves(trees, forests.children, tuple(spans), leaf_ids)

    capacity = np.where(sizes > 256, _MAX_SEGMENT_LEAVES, 256)
    n_segments = -(-sizes // capacity)
    tree, part = _expand_counts(n_segments)
    low = part * capacity[tree]
    length = np.minimum(capacity[tree], sizes[tree] - low)
    has_before, has_after = part > 0, part < n_segments[tree] - 1

    # A split belongs to every segment that has a leaf below it.
    split_tree = np.repeat(np.arange(len(trees)), sizes - 1)
    first_part = spans[0] // capacity[split_tree]
    split, extra = _expand_counts((spans[2] - 1) // capacity[split_tree] - first_part + 1)
    segment = ((np.cumsum(n_segments) - n_segments)[split_tree] + first_part)[split] + extra
    order = np.argsort(segment, kind="stable")
    split, segment = split[order], segment[order]
    source, target = (
        np.clip(rank[split] - low[segment], -1, length[segment]) + has_before[segment]
        for rank in spans[:2]
    )

    # Where both sides start before the range, rows that go left must vacate state 0.
    index, stage = _expand_counts(np.where(source == target, 3, 1))
    split, segment, source, target = split[index], segment[index], source[index], target[index]
    target[source == target] = _TEMPORARY_STATE
    split[stage > 0] = ALWAYS
    target[stage == 1] = (length + has_before)[segment[stage == 1]]
    source[stage == 2], target[stage == 2] = _TEMPORARY_STATE, 0

    table = np.empty(len(tree), _SEGMENT)
    counts = np.bincount(segment, minlength=len(tree))
    table["last"] = np.cumsum(counts)
    table["first"] = table["last"] - counts
    table["output"], table["width"] = trees["output"][tree], trees["width"][tree]
    table["n_states"] = length + has_before + (has_before | has_after)
    extent = table["n_states"] * table["width"]
    table["origin"] = np.cumsum(extent) - extent

    segment, cell = _expand_counts(length * table["width"])
    k, rank = np.divmod(cell, length[segment])
    leaf = leaf_ids[(first_leaf[tree] + low)[segment] + rank]
    values = np.zeros(extent.sum())
    value_indices = trees["origin"][tree][segment] + leaf * table["width"][segment] + k
    states = (table["origin"] + has_before)[segment] + k * table["n_states"][segment] + rank
    values[states] = forests.values[value_indices]
    return TreeSegments(table, split, source, target, values)


def _expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every pair (i, j) with ``j < counts[i]``."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


@jit_entry_point
def _rank_leaves(trees: np.ndarray, children: np.ndarray, spans: Any, leaf_ids: np.ndarray) -> None:
    """Find the ranks below each split: ``low`` to ``middle`` on its left, then to ``high``."""
    low, middle, high = spans
    first_leaf = 0
    for t in range(len(trees)):
        first = first_leaf - t
        last = first + trees[t].n_leaves - 1
        for split in range(last - 1, first - 1, -1):
            left, right = children[split, 0], children[split, 1]
            middle[split] = high[left] if left >= 0 else 1
            high[split] = middle[split] + (high[right] if right >= 0 else 1)
        for split in range(first, last):
            middle[split] += low[split]
            high[split] += low[split]
            for side in range(2):
                child, rank = children[split, side], middle[split] if side else low[split]
                if child >= 0:
                    low[child] = rank
                else:
                    leaf_ids[first_leaf + rank] = ~child
        first_leaf += trees[t].n_leaves
