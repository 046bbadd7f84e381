"""Exact path-dependent TreeSHAP, by Gauss-Legendre quadrature.

A feature's Shapley value is the integral over t in [0, 1] of the derivative of the tree's expected
value in that feature, when each feature is known with probability t. The integrand is a polynomial
of lower degree than the count of distinct features on a path, so half as many points are exact.

At one t, a row takes a split's left branch with probability ``fraction + known * deviation``:

- ``fraction`` is the left branch's share of the training rows.
- ``known = t / (t + prior * (1 - t))`` is the probability that the feature is known, given that
  the row got here. ``prior`` is the product of the fractions at the feature's earlier splits.
- ``deviation`` is the row's own decision (1 or 0) minus ``fraction``, or 0 if the row's value
  would have left the path at one of those earlier splits.

A depth-first traversal carries the probability of reaching a split down, and the expected value of
its subtree up. The split contributes ``reach * d(known)/dt * deviation * (left - right)``.
"""

from typing import Any

import numpy as np

from daskstack.trees.forest import ZERO_THRESHOLD, Forest
from daskstack.trees.kernels.jit import jit_entry_point, jit_subroutine
from daskstack.trees.kernels.simd import BLOCK, allocate_aligned
from daskstack.trees.kernels.tiles import (
    TILE_ROWS,
    fill_tile,
    load_tile,
    select_at_most,
    select_equal,
    select_greater,
    store_tile,
)

# The tables of one tree are computed once for this many tiles.
_BLOCK_TILES = 32
# Keeps `deviation` nonzero at a branch without training rows.
_MIN_FRACTION = 1e-15
# How a split reads its feature. Each pair of feature and mode is one input of the kernel.
_PLAIN, _ZERO_AS_MISSING, _CATEGORICAL = _MODES = range(3)
# A side is 1 for a left child and -1 for a right child. "previous" is the nearest ancestor that
# splits on the same feature. A slot is scratch memory, shared by the splits of one depth and side.
_SPLIT = np.dtype(
    [(name, "f8") for name in ("threshold", "fraction", "prior")]
    + [(name, "f8") for name in ("side", "parent_fraction", "previous_side")]
    + [(name, "i4") for name in ("left", "right", "parent", "input", "feature", "missing_right")]
    + [(name, "i4") for name in ("first_code", "end_code", "slot", "parent_slot", "previous_slot")],
    align=True,
)
_TREE = np.dtype([(name, "i8") for name in ("root", "split_count", "output", "point_count")])


class TreeShapKernel:
    """Computes the contributions of `Forest.used_features` to ``start + leaves``."""

    def __init__(self, forest: Forest) -> None:
        assert forest.cover is not None
        self._forest, self._values = forest, np.array(forest.values, float, order="C")
        self._codes = forest.categories.astype(float)
        modes = np.where(np.diff(forest.category_bounds), _CATEGORICAL, forest.zero_is_missing)
        features = forest.used_features.searchsorted(forest.feature)
        self._splits = splits = np.zeros(len(features), _SPLIT)
        self._inputs, splits["input"] = np.unique(
            features * len(_MODES) + modes, return_inverse=True
        )
        splits["left"], splits["right"] = forest.children.T
        splits["feature"], splits["threshold"] = features, forest.threshold
        splits["missing_right"] = forest.missing_right
        splits["first_code"] = forest.category_bounds[:-1]
        splits["end_code"] = forest.category_bounds[1:]
        self._trees = trees = np.zeros(len(forest.n_leaves), _TREE)
        trees["root"], trees["output"] = forest.roots, forest.output
        trees["split_count"] = forest.n_leaves - 1
        self._steps = np.empty(2 * len(splits), np.int32)
        leaf_weights = np.ones(len(forest.cover))
        _plan_traversals(trees, splits, forest.cover.astype(float), self._steps, leaf_weights)
        self.base = forest.start.astype(float)
        outputs = np.repeat(forest.output, forest.n_leaves)
        for offset, values in enumerate(self._values.T):
            self.base += np.bincount(outputs + offset, leaf_weights * values, forest.n_outputs)
        self._rules = _compute_quadrature_rules(trees["point_count"])
        self._slot_count = int(splits["slot"].max(initial=0)) + 5

    def compute_contributions(self, matrix: np.ndarray) -> np.ndarray:
        """Map values of shape (rows, used features) to shape (outputs, rows, used features)."""
        (row_count, feature_count), output_count = matrix.shape, self._forest.n_outputs
        tile_count = -(-row_count // TILE_ROWS)
        inputs = _allocate_tiles(tile_count, len(self._inputs))
        padded = np.zeros(tile_count * TILE_ROWS)
        for index, key in enumerate(self._inputs.tolist()):
            feature, mode = divmod(key, len(_MODES))
            padded[:row_count] = _apply_mode(matrix[:, feature], mode)
            inputs[:, index] = padded.reshape(-1, TILE_ROWS)
        sums = _allocate_tiles(tile_count, output_count * feature_count)
        max_points = self._rules.shape[1]
        scratch = _allocate_tiles(self._slot_count, max_points + 1)
        tables = np.empty((self._trees["split_count"].max(), max_points, 2))
        model = self._trees, self._splits, self._steps, self._codes, self._values, self._rules
        _add_contributions(model, inputs, sums, feature_count, scratch, tables)
        by_output = sums.reshape(tile_count, output_count, feature_count, TILE_ROWS)
        shape = output_count, len(padded), feature_count
        return by_output.transpose(1, 0, 3, 2).reshape(shape)[:, :row_count]


def _apply_mode(values: np.ndarray, mode: int) -> np.ndarray:
    if mode == _ZERO_AS_MISSING:
        return np.where(np.abs(values) <= ZERO_THRESHOLD, np.nan, values)
    return values if mode == _PLAIN else np.trunc(values)


def _allocate_tiles(*shape: int) -> np.ndarray:
    size = int(np.prod(shape)) * TILE_ROWS
    return allocate_aligned("f8", size // BLOCK + 1).ravel()[:size].reshape(*shape, TILE_ROWS)


def _compute_quadrature_rules(point_counts: np.ndarray) -> np.ndarray:
    """Return (point, weight) pairs on [0, 1]. The first index is the number of points."""
    max_count = max(1, point_counts.max())
    rules = np.zeros((max_count + 1, max_count, 2))
    for count in set(point_counts.tolist()) - {0}:
        points, weights = np.polynomial.legendre.leggauss(count)
        rules[count, :count] = np.column_stack([points + 1, weights]) / 2
    return rules


@jit_entry_point
def _plan_traversals(
    trees: Any, splits: Any, cover: np.ndarray, steps: np.ndarray, leaf_weights: np.ndarray
) -> None:
    """Complete ``trees`` and ``splits``. A step is ``s`` to enter split ``s``, ``~s`` to leave."""
    split_cover = np.empty(len(splits))
    sizes, entry_steps = np.empty(len(splits), np.int64), np.empty(len(splits), np.int64)
    distinct_counts = np.empty(len(splits), np.int64)
    for s in range(len(splits) - 1, -1, -1):
        left, right = splits[s].left, splits[s].right
        left_cover = cover[~left] if left < 0 else split_cover[left]
        split_cover[s] = left_cover + (cover[~right] if right < 0 else split_cover[right])
        fraction = left_cover / split_cover[s] if split_cover[s] > 0 else 0.5
        splits[s].fraction = min(max(fraction, _MIN_FRACTION), 1 - _MIN_FRACTION)
        sizes[s] = 1 + (0 if left < 0 else sizes[left]) + (0 if right < 0 else sizes[right])
    reach = split_cover
    for t in range(len(trees)):
        root = trees[t].root
        if root < 0:
            continue
        # Slot 0 stands for the root's parent, and for a missing previous split.
        splits[root].parent, splits[root].slot, splits[root].parent_fraction = -1, 1, 1.0
        entry_steps[root], distinct_counts[root], reach[root] = 2 * root, 0, 1.0
        for s in range(root, root + trees[t].split_count):
            split, branch = splits[s], s
            while branch != root and splits[splits[branch].parent].feature != split.feature:
                branch = splits[branch].parent
            if branch == root:
                split.prior, split.previous_side = 1.0, 1.0
                distinct_counts[s] += 1
            else:
                previous = splits[splits[branch].parent]
                split.prior = previous.prior * splits[branch].parent_fraction
                split.previous_slot, split.previous_side = previous.slot, splits[branch].side
            trees[t].point_count = max(trees[t].point_count, (distinct_counts[s] + 1) // 2)
            step = entry_steps[s] + 1
            steps[step - 1], steps[step + 2 * sizes[s] - 2] = s, ~s
            for is_right in range(2):
                c = split.right if is_right else split.left
                fraction = 1 - split.fraction if is_right else split.fraction
                if c < 0:
                    leaf_weights[~c] = reach[s] * fraction
                    continue
                child = splits[c]
                child.parent, child.parent_slot, child.parent_fraction = s, split.slot, fraction
                child.slot, child.side = (split.slot | 1) + 1 + is_right, 1.0 - 2 * is_right
                entry_steps[c], distinct_counts[c] = step, distinct_counts[s]
                reach[c] = reach[s] * fraction
                step += 2 * sizes[c]


@jit_entry_point
def _add_contributions(
    model: Any, inputs: Any, sums: Any, feature_count: int, scratch: Any, tables: Any
) -> None:
    trees, splits, steps, codes, values, rules = model
    for index in range(scratch.shape[1]):
        store_tile(scratch, index, fill_tile(1.0))
    for start in range(0, len(inputs), _BLOCK_TILES):
        for t in range(len(trees)):
            tree = trees[t]
            if tree.root < 0:
                continue
            for s in range(tree.split_count):
                prior = splits[tree.root + s].prior
                for q in range(tree.point_count):
                    point, weight = rules[tree.point_count, q, 0], rules[tree.point_count, q, 1]
                    inverse = 1 / (point + prior * (1 - point))
                    tables[s, q, 0] = point * inverse
                    tables[s, q, 1] = weight * prior * inverse * inverse
            for tile in range(start, min(start + _BLOCK_TILES, len(inputs))):
                for k in range(values.shape[1]):
                    first_sum = tile * sums.shape[1] + (tree.output + k) * feature_count
                    offsets = tile * inputs.shape[1], first_sum, k
                    _traverse_tree(
                        tree, splits, steps, codes, values, inputs, sums, scratch, tables, offsets
                    )


@jit_subroutine
def _traverse_tree(
    tree: Any,
    splits: Any,
    steps: Any,
    codes: Any,
    values: Any,
    inputs: Any,
    sums: Any,
    scratch: Any,
    tables: Any,
    offsets: Any,
) -> None:
    """A slot holds `deviation`, then per point the reach, later replaced by the expected value."""
    first_input, first_sum, k = offsets
    root, point_count, slot_size = tree.root, np.uint64(tree.point_count), scratch.shape[1]
    zero = fill_tile(0.0)
    for step_index in range(2 * root, 2 * (root + tree.split_count)):
        step = steps[np.uint64(step_index)]
        s = step if step >= 0 else ~step
        split = splits[np.uint64(s)]
        slot = split.slot * slot_size
        if step >= 0:
            x = load_tile(inputs, first_input + split.input)
            if_left, if_right = fill_tile(1 - split.fraction), fill_tile(-split.fraction)
            if split.first_code < split.end_code:
                deviation = if_right
                for index in range(split.first_code, split.end_code):
                    deviation = select_equal(x, fill_tile(codes[index]), if_left, deviation)
            elif split.missing_right:
                deviation = select_at_most(x, fill_tile(split.threshold), if_left, if_right)
            else:
                deviation = select_greater(x, fill_tile(split.threshold), if_right, if_left)
            previous = load_tile(scratch, split.previous_slot * slot_size)
            is_on_path = previous * fill_tile(split.previous_side)
            store_tile(scratch, slot, select_greater(is_on_path, zero, deviation, zero))
            parent_slot, table = split.parent_slot * slot_size, max(split.parent - root, 0)
            deviation = load_tile(scratch, parent_slot) * fill_tile(split.side)
            fraction = fill_tile(split.parent_fraction)
            for q in range(point_count):
                branch = fraction + fill_tile(tables[np.uint64(table), q, 0]) * deviation
                row = np.int64(q) + 1
                store_tile(scratch, slot + row, load_tile(scratch, parent_slot + row) * branch)
            continue
        left = ((split.slot | 1) + 1) * slot_size + 1
        right, left_stride, right_stride = left + slot_size, 1, 1
        if split.left < 0:
            store_tile(scratch, left, fill_tile(values[np.uint64(~split.left), np.uint64(k)]))
            left_stride = 0
        if split.right < 0:
            store_tile(scratch, right, fill_tile(values[np.uint64(~split.right), np.uint64(k)]))
            right_stride = 0
        deviation, fraction, integral = load_tile(scratch, slot), fill_tile(split.fraction), zero
        for q in range(point_count):
            slot += 1
            right_value = load_tile(scratch, right)
            difference = load_tile(scratch, left) - right_value
            weight = fill_tile(tables[np.uint64(s - root), q, 1])
            integral = integral + weight * load_tile(scratch, slot) * difference
            branch = fraction + fill_tile(tables[np.uint64(s - root), q, 0]) * deviation
            store_tile(scratch, slot, right_value + branch * difference)
            left, right = left + left_stride, right + right_stride
        index = first_sum + split.feature
        store_tile(sums, index, load_tile(sums, index) + deviation * integral)
