"""Compiled row loops of the discrete features. Importing this module loads Numba."""

import numpy as np

from daskstack.trees.kernels.jit import jit_entry_point

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@jit_entry_point
def find_bins(values: np.ndarray, edges: np.ndarray, bins: np.ndarray) -> None:
    """Write 0 for NaN, and otherwise 1 plus the number of `edges` below the value.

    `len(edges)` is a power of two, and the last edge is infinite. The loops have no branches and
    search for many rows at once, which is several times as fast as `np.searchsorted`.
    """
    for start in range(0, len(values), 256):
        batch, indices = values[start : start + 256], bins[start : start + 256]
        indices[:] = 0
        step = len(edges) // 2
        while step:
            for row in range(len(batch)):
                indices[row] += step * (edges[np.uint64(indices[row] + step - 1)] < batch[row])
            step //= 2
        for row in range(len(batch)):
            indices[row] = (indices[row] + 1) * (batch[row] == batch[row])


@jit_entry_point
def append_key_part(keys: np.ndarray, codes: np.ndarray, shift: int, radix: int) -> None:
    """Append a mixed-radix digit. `shift` merges adjacent codes, but not code 0 (missing)."""
    rounding = (1 << shift) - 1
    for row in range(len(keys)):
        keys[row] = keys[row] * radix + ((codes[row] + rounding) >> shift)


@jit_entry_point
def hash_keys(keys: np.ndarray, bit_count: int) -> None:
    """Replace each key by a hash of `bit_count` bits. Saved tables depend on this function."""
    for row in range(len(keys)):
        mixed = np.uint64(keys[row]) * _HASH_MULTIPLIER
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _HASH_MULTIPLIER
        keys[row] = mixed >> np.uint64(64 - bit_count)


@jit_entry_point
def add_residuals(
    sums: np.ndarray, slots: np.ndarray, folds: np.ndarray, residuals: np.ndarray
) -> None:
    """Add each row's negative gradient and Hessian to `sums`, of shape (slots, folds, 2)."""
    for row in range(len(slots)):
        slot, fold = np.uint64(slots[row]), np.uint64(folds[row])
        sums[slot, fold, 0] += residuals[row, 0]
        sums[slot, fold, 1] += residuals[row, 1]


@jit_entry_point
def subtract_means(
    residuals: np.ndarray, slots: np.ndarray, half_ids: np.ndarray, means: np.ndarray
) -> None:
    """Update each row's gradient for a prediction by its slot's mean in its half."""
    for row in range(len(slots)):
        mean = means[np.uint64(slots[row]), np.uint64(half_ids[row])]
        residuals[row, 0] -= residuals[row, 1] * mean


@jit_entry_point
def compute_gains(sums: np.ndarray, shrinkages: np.ndarray, direction_count: int) -> np.ndarray:
    """Return, by shrinkage, the loss reduction if fold 0 predicts fold 1, and the reverse."""
    gains = np.zeros(len(shrinkages))
    for slot in range(len(sums)):
        if sums[slot, 0, 1] > 0 and sums[slot, 1, 1] > 0:
            for fold in range(direction_count):
                gradient, hessian = sums[slot, 1 - fold, 0], sums[slot, 1 - fold, 1]
                for index in range(len(shrinkages)):
                    mean = sums[slot, fold, 0] / (sums[slot, fold, 1] + shrinkages[index])
                    gains[index] += mean * (2 * gradient - mean * hessian)
    return gains


@jit_entry_point
def compute_fold_means(
    sums: np.ndarray, source_mask: np.ndarray, shrinkage: float, means: np.ndarray
) -> None:
    """For each row of `source_mask`, write each slot's shrunken mean over those source folds."""
    for slot in range(len(sums)):
        for table in range(len(source_mask)):
            gradient = hessian = np.float32(0)
            for fold in range(source_mask.shape[1]):
                gradient += source_mask[table, fold] * sums[slot, fold, 0]
                hessian += source_mask[table, fold] * sums[slot, fold, 1]
            means[slot, table] = gradient / (hessian + shrinkage)


@jit_entry_point
def quantize_roots(values: np.ndarray, scale: float, codes: np.ndarray) -> None:
    """Write 128 plus 127 times the signed square root of ``values / scale``, rounded."""
    factor = np.float32(127**2 / scale)
    for index in range(len(values)):
        root = np.sqrt(abs(values[index]) * factor)
        codes[index] = np.int32(np.float32(128.5) + (root if values[index] > 0 else -root))
