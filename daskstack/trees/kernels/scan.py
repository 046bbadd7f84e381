"""The kernel for boosted trees: evaluates every split on a block of rows, without branches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskstack.trees.forest import ForestEntry, MergedForests
from daskstack.trees.kernels import inner_loops
from daskstack.trees.kernels.columns import describe_columns
from daskstack.trees.kernels.inner_loops import MASKED, SMALL, add_leaves, run_transitions
from daskstack.trees.kernels.jit import jit_entry_point
from daskstack.trees.kernels.planes import (
    bin_columns,
    encode_columns,
    plan_categorical,
    plan_numeric,
    transpose_words,
)
from daskstack.trees.kernels.segments import ALWAYS, build_segments
from daskstack.trees.kernels.simd import BLOCK, allocate_aligned


class ScanKernel:
    def __init__(self, entries: Sequence[ForestEntry]) -> None:
        forests = MergedForests(entries)
        segments, bins = build_segments(forests), plan_numeric(forests)
        sets = plan_categorical(forests, segments, bins.n_planes)

        transitions = np.empty(len(segments.split), inner_loops.TRANSITION)
        transitions["source"], transitions["target"] = segments.source, segments.target
        is_always = segments.split == ALWAYS
        transitions["plane"] = bins.plane[segments.split]
        transitions["mask"] = np.where(is_always, 0, 0xFF)
        transitions["threshold"] = np.where(is_always, -1, bins.threshold[segments.split])
        transitions["plane"][sets.transition] = sets.plane
        transitions["mask"][sets.transition] = 1 << sets.bit
        transitions["threshold"][sets.transition] = np.where(sets.bit == 7, -1, 0)

        # Unconditional transitions use the temporary state, which is outside a 64-entry table.
        is_small = (segments.table["n_states"] <= 64) & ~_has_flag(is_always, segments.table)
        kinds = MASKED * _has_flag(transitions["mask"] != 0xFF, segments.table) + SMALL * is_small

        self._n_planes, self._n_encodings = bins.n_planes + sets.n_planes, len(sets.tables[0])
        values = np.append(segments.values, np.zeros(inner_loops.PAGE))
        self._tables = bins.tables, sets.tables, (segments.table, kinds, transitions, values)

    def add_sums(self, arrays: Sequence[np.ndarray], sums: np.ndarray) -> None:
        vectors = [allocate_aligned(dtype, 1)[0] for dtype in ("f8", "u4", "u8", "u1")]
        row_levels = allocate_aligned("u4", self._n_encodings)
        planes = allocate_aligned("u1", self._n_planes)
        scratch = (*vectors, row_levels, planes, allocate_aligned("f8", len(sums)).ravel())
        _scan_trees(self._tables, scratch, describe_columns(arrays), sums)


def _has_flag(flags: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Return whether each segment has a flagged transition."""
    counts = np.concatenate([[0], np.cumsum(flags)])
    return counts[segments["last"]] > counts[segments["first"]]


@jit_entry_point
def _scan_trees(tables: Any, scratch: Any, columns: np.ndarray, sums: np.ndarray) -> None:
    numeric, categorical, (segments, kinds, transitions, values) = tables
    refills, words = categorical[2:]
    x, bins, bitsets, states, row_levels, planes, block_sums = scratch
    for start in range(0, sums.shape[1], BLOCK):
        n = min(BLOCK, sums.shape[1] - start)
        bin_columns(numeric, columns, start, n, (x, bins), planes)
        encode_columns(categorical, columns, start, n, x, row_levels)
        for k in range(len(sums)):
            for i in range(n):
                block_sums[np.uint64(k * BLOCK + i)] = sums[k, np.uint64(start + i)]
        r = 0
        for p in range(len(segments)):
            while r < len(refills) and refills[r].segment == p:
                encoding, first_word = refills[r].encoding, refills[r].first_word
                for i in range(n):
                    bitsets[i] = words[np.uint64(first_word + row_levels[encoding, i])]
                transpose_words(bitsets, planes, refills[r].plane, n)
                r += 1
            segment = segments[p]
            run_transitions(transitions, segment.first, segment.last, kinds[p], planes, states, n)
            for k in range(segment.width):
                origin, first = segment.origin + k * segment.n_states, (segment.output + k) * BLOCK
                add_leaves(values, origin, segment.n_states, states, block_sums, first, n)
        for k in range(len(sums)):
            for i in range(n):
                sums[k, np.uint64(start + i)] = block_sums[np.uint64(k * BLOCK + i)]
