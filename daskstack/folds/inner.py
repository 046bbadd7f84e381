"""Splits of one model's training rows, which respect the groups or times of the outer folds."""

import numpy as np

from daskstack.data.block import Labels
from daskstack.data.hashing import hash_integers, hash_to_uniform

IndexPair = tuple[np.ndarray, np.ndarray]
IndexPairs = list[IndexPair]
# The fraction of a model's training rows that is held out for early stopping.
VALIDATION_FRACTION = 0.1


def is_constrained(labels: Labels) -> bool:
    """Return whether a shuffled split would violate the outer fold rule."""
    return labels.inner_group_id is not None or labels.time is not None


def assign_inner_folds(labels: Labels, n_folds: int, seed: int) -> np.ndarray:
    """Return each row's fold. Folds are whole groups, or periods in chronological order."""
    return np.minimum((_compute_quantiles(labels, seed) * n_folds).astype(np.intp), n_folds - 1)


def make_inner_kfold(labels: Labels, n_folds: int, seed: int) -> IndexPairs:
    """Return splits that hold out every row once, or none if the rows cannot be split."""
    fold = assign_inner_folds(labels, n_folds, seed)
    pairs = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold)]
    return pairs if len(pairs) > 1 else []


def make_inner_splits(labels: Labels, n_splits: int, seed: int, gap: float = 0.0) -> IndexPairs:
    """Return splits for tuning: fewer than `n_splits` if there are too few groups or times."""
    first = int(labels.time is not None)  # the first period only trains
    fold = assign_inner_folds(labels, first + n_splits, seed)
    pairs = [_split_indices(labels, fold == k, gap) for k in range(first, first + n_splits)]
    pairs = [(train, test) for train, test in pairs if len(train) and len(test)]
    return pairs or (make_inner_splits(labels, n_splits, seed) if gap else [])


def make_inner_holdout(
    labels: Labels, fraction: float, seed: int, gap: float = 0.0
) -> IndexPair | None:
    """Return training and validation indices, or None if the rows cannot be split."""
    quantiles = _compute_quantiles(labels, seed)
    test_mask = quantiles >= min(1 - fraction, quantiles.max())
    train, test = _split_indices(labels, test_mask, gap)
    if labels.time is not None and gap and len(earlier := _split_indices(labels, test_mask, 0)[0]):
        # The final model trains on these rows only, so `gap` may remove at most half of them.
        times = labels.time[earlier]
        train = np.union1d(train, earlier[times <= np.median(times)])
    return (train, test) if len(train) and len(test) else None


def _compute_quantiles(labels: Labels, seed: int) -> np.ndarray:
    """Return each row's sort position in [0, 1). Rows of one group or time share a value."""
    if labels.time is not None:
        key = np.nan_to_num(labels.time, nan=-np.inf)
    elif labels.inner_group_id is not None:
        key = hash_integers(labels.inner_group_id, "inner", seed)
    else:
        random = hash_to_uniform(labels.position, "inner", seed)
        return random if labels.y.dtype.kind == "f" else _rank_within_class(labels.y, random)
    _, index, counts = np.unique(key, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(key))[index]


def _rank_within_class(y: np.ndarray, random: np.ndarray) -> np.ndarray:
    counts = np.bincount(y)
    rank = np.arange(len(y)) - np.repeat(np.cumsum(counts) - counts, counts)
    quantiles = np.empty(len(y))
    quantiles[np.argsort(y + random)] = (rank + 0.5) / np.repeat(counts, counts)
    return quantiles


def _split_indices(labels: Labels, test_mask: np.ndarray, gap: float) -> IndexPair:
    train_mask = ~test_mask
    if labels.time is not None and test_mask.any():
        train_mask = labels.time < labels.time[test_mask].min() - gap
    return np.flatnonzero(train_mask), np.flatnonzero(test_mask)
