"""Feature selection: univariate screening, and interaction search on a pilot model's residuals."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskstack.data.block import Block
from daskstack.data.hashing import hash_to_uniform
from daskstack.features.base import FeatureCache, FeatureTransform, QuantileBin, Ratio, WeightedSum

_SCREENING_ROWS = 20_000
_MIN_TREND_CORRELATION = 0.995
InteractionKey = tuple[int, ...]  # indices into a list of integer-coded features
MAX_INTERACTIONS = 16
_MAX_ORDER = 3
# Pseudo-counts: the mean of a category with this many rows is shrunk by half.
_SHRINKAGES = np.array([1.0, 3.0, 8.0, 20.0, 50.0, 150.0])
# Minimum loss reduction, in units of the residual variance. Noise rarely reaches it.
_MIN_GAIN = 15.0
_MIN_GAIN_PER_ROW = 5e-4
MAX_PAIRS = 36
_MAX_PAIRED_FEATURES = 8
_PAIR_BINS = 12
# In units of the residual variance. It is low because trees ignore a useless feature.
_MIN_PAIR_GAIN = 3.0
_LOW_CARDINALITY = 4


def subsample_block(block: Block, max_rows: int) -> Block:
    return block.take(subsample_indices(block, max_rows))


def subsample_indices(block: Block, max_rows: float) -> np.ndarray:
    """Draw about ``max_rows`` rows by hash, because a stride could alias with periodic data."""
    return np.flatnonzero(hash_to_uniform(block.labels.position, "thin") < max_rows / len(block))


def screen_features(
    features: tuple[FeatureTransform, ...], sample: Block, max_features: int
) -> tuple[FeatureTransform, ...]:
    """Keep the ``max_features`` features whose binned values depend most on the target."""
    if len(features) <= max_features:
        return features
    sample = subsample_block(sample, _SCREENING_ROWS)
    cache, schema, y = FeatureCache(sample.features), sample.features.schema, sample.labels.y
    target_bins = _bin_values(y, is_categorical=y.dtype.kind != "f")
    bins = (_bin_values(item.compute(cache), item.is_categorical(schema)) for item in features)
    scores = [_compute_chi2_score(feature_bins, target_bins) for feature_bins in bins]
    best = np.argsort(scores, kind="stable")[-max_features:]
    return tuple(features[index] for index in np.sort(best))


def find_trend_features(
    features: Sequence[FeatureTransform], cache: FeatureCache, time: np.ndarray | None
) -> set[FeatureTransform]:
    """Return the features that follow the folds' `time`, whose future values are all unseen."""
    if time is None:
        return set()
    times = pd.Series(time).rank()
    with np.errstate(all="ignore"):  # a constant feature has no correlation
        correlations = (
            times.corr(pd.Series(cache(item)).rank(), min_periods=3) for item in features
        )
        pairs = list(zip(features, correlations, strict=True))
    return {feature for feature, correlation in pairs if abs(correlation) > _MIN_TREND_CORRELATION}


def _bin_values(values: np.ndarray, is_categorical: bool) -> np.ndarray:
    if is_categorical:
        return np.unique(values, return_inverse=True)[1]
    edges = np.unique(np.sort(values)[len(values) * np.arange(1, 6) // 6])
    # Values equal to an edge get a separate bin, which isolates the zeros of a sparse column.
    return np.searchsorted(edges, values) + np.searchsorted(edges, values, side="right")


def _compute_chi2_score(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's chi-squared statistic as a z-score under independence."""
    width = second.max() + 1
    table = np.bincount(first * width + second, minlength=(first.max() + 1) * width)
    table = table.reshape(-1, width)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(first)
    dof = (table.shape[0] - 1) * (table.shape[1] - 1)
    chi2 = ((table - expected) ** 2 / expected).sum()
    return float((chi2 - dof) / np.sqrt(2 * dof)) if dof else -np.inf


class Residuals(NamedTuple):
    """Weighted per-row derivatives of the loss for one output."""

    negative_gradient: np.ndarray
    hessian: np.ndarray

    def take(self, rows: np.ndarray) -> Residuals:
        return Residuals(self.negative_gradient[rows], self.hessian[rows])

    def sum_by_code(self, codes: np.ndarray, code_count: int) -> Residuals:
        return Residuals(*(np.bincount(codes, values, code_count) for values in self))


@dataclass(frozen=True)
class Interaction:
    key: InteractionKey
    output: int
    shrinkage: float
    gain: float


@dataclass(frozen=True)
class SearchSpace:
    singles: list[int]  # features evaluated individually
    combinable: list[int]  # features tried in combinations
    next_resolution: dict[int, int]  # a binned feature -> the same feature with more bins

    def expand_key(self, key: InteractionKey) -> Iterator[InteractionKey]:
        """Yield the candidates to try after ``key`` has been selected."""
        yield tuple(sorted({self.next_resolution.get(index, index) for index in key}))
        if len(key) < _MAX_ORDER:
            yield from (tuple(sorted({*key, index})) for index in self.combinable)


def get_min_gain(residuals: Sequence[Residuals]) -> float:
    """Return the loss reduction that a feature needs in order to be selected."""
    row_count = len(residuals[0].hessian)
    return _estimate_variance(residuals) * max(_MIN_GAIN, _MIN_GAIN_PER_ROW * row_count)


def _estimate_variance(residuals: Sequence[Residuals]) -> float:
    squares = sum(float(gradient @ gradient) for gradient, _ in residuals)
    return squares / sum(float(hessian.sum()) for _, hessian in residuals) or 1.0


class InteractionSearch:
    """Scores a key by 2-fold cross-validation of its shrunken means, with folds ``half_ids``."""

    def __init__(
        self, codes: Sequence[np.ndarray], residuals: Sequence[Residuals], half_ids: np.ndarray
    ) -> None:
        self._codes, self._residuals, self._half_ids = codes, list(residuals), half_ids
        self._cardinalities = [int(feature_codes.max()) + 1 for feature_codes in codes]
        self._mean_hessians = [float(hessian.mean()) for _, hessian in residuals]
        self._variance, self._min_gain = _estimate_variance(residuals), get_min_gain(residuals)
        self._visited: set[InteractionKey] = set()
        self._heap: list[tuple[float, InteractionKey, int]] = []

    def run(self, space: SearchSpace, should_stop: Callable[[], bool]) -> list[Interaction]:
        """Lazy greedy selection: gains only decrease, so only the best candidate is rescored."""
        selected: list[Interaction] = []
        pending = [*combinations(space.singles, 1), *combinations(space.combinable, 2)]
        while (pending or self._heap) and len(selected) < MAX_INTERACTIONS and not should_stop():
            if pending:
                self._add_candidate(pending.pop())
            elif (interaction := self._pop_best_interaction()) is not None:
                selected.append(interaction)
                pending += space.expand_key(interaction.key)
        return selected

    def compute_gain(self, key: InteractionKey) -> float:
        """Return the loss reduction over all outputs, in units of the residual variance."""
        return sum(max(0, item.gain) for item in self._score_key(key)) / self._variance

    def _add_candidate(self, key: InteractionKey) -> None:
        if key not in self._visited:
            self._visited.add(key)
            for interaction in self._score_key(key):
                self._push_candidate(interaction)

    def _push_candidate(self, interaction: Interaction) -> None:
        if interaction.gain > self._min_gain:
            heapq.heappush(self._heap, (-interaction.gain, interaction.key, interaction.output))

    def _pop_best_interaction(self) -> Interaction | None:
        """Rescore the top candidate. If it is still the best, subtract it from the residuals."""
        _, key, output = heapq.heappop(self._heap)
        groups = self._assign_groups(key)
        best = self._score_output(key, output, groups)
        if best.gain <= self._min_gain or (self._heap and best.gain < -self._heap[0][0]):
            self._push_candidate(best)
            return None
        gradient_sums, hessian_sums = self._sum_halves(output, groups)
        predictions = (gradient_sums / (hessian_sums + best.shrinkage))[:, ::-1].ravel()[groups]
        negative_gradient, hessian = self._residuals[output]
        self._residuals[output] = Residuals(negative_gradient - predictions * hessian, hessian)
        return best

    def _assign_groups(self, key: InteractionKey) -> np.ndarray:
        """Return a group id per row: 2 * (id of its combination of codes) + its half."""
        groups, group_count = self._codes[key[0]].astype(np.int64), self._cardinalities[key[0]]
        for index in key[1:]:
            groups = groups * self._cardinalities[index] + self._codes[index]
            group_count *= self._cardinalities[index]
        if group_count > len(groups):
            groups = pd.factorize(groups)[0]
        return 2 * groups + self._half_ids

    def _score_key(self, key: InteractionKey) -> list[Interaction]:
        groups = self._assign_groups(key)
        return [self._score_output(key, output, groups) for output in range(len(self._residuals))]

    def _score_output(self, key: InteractionKey, output: int, groups: np.ndarray) -> Interaction:
        sums = self._sum_halves(output, groups)
        gradients, hessians = sums.take(np.flatnonzero(sums.hessian[:, 0] * sums.hessian[:, 1]))
        shrinkages = _SHRINKAGES * self._mean_hessians[output]
        means = ((gradients / (hessians + shrinkage))[:, ::-1] for shrinkage in shrinkages)
        gains = [float((mean * (2 * gradients - mean * hessians)).sum()) for mean in means]
        return Interaction(key, output, float(shrinkages[np.argmax(gains)]), max(gains))

    def _sum_halves(self, output: int, groups: np.ndarray) -> Residuals:
        """Return sums of shape (combinations of codes, 2)."""
        sums = self._residuals[output].sum_by_code(groups, (int(groups.max()) | 1) + 1)
        return Residuals(*(values.reshape(-1, 2) for values in sums))


def select_pairwise_features(
    ranked: Sequence[FeatureTransform],
    cache: FeatureCache,
    residuals: Sequence[Residuals],
    half_ids: np.ndarray,
    should_stop: Callable[[], bool],
) -> tuple[FeatureTransform, ...]:
    pairs = list(_generate_candidates(ranked, cache))
    codes = [_bin_by_quantile(pair.compute(cache)) for pair in pairs if not should_stop()]
    search = InteractionSearch(codes, residuals, half_ids)
    gains = np.array([search.compute_gain((index,)) for index in range(len(codes))])
    best = np.argsort(-gains, kind="stable")[:MAX_PAIRS]
    return tuple(pairs[index] for index in best if gains[index] > _MIN_PAIR_GAIN)


def get_max_indicators(
    ranked: Sequence[FeatureTransform], cache: FeatureCache
) -> Iterator[FeatureTransform]:
    """Indicate the maximum of low-cardinality features, which ``extra_trees`` never splits off."""
    for feature, values in _iter_finite_values(ranked, cache):
        distinct = np.unique(values[:2_000]).tolist()
        if 1 < len(distinct) <= _LOW_CARDINALITY and distinct != [0, 1]:
            yield QuantileBin(feature, (distinct[-2],))


def _generate_candidates(
    ranked: Sequence[FeatureTransform], cache: FeatureCache
) -> Iterator[FeatureTransform]:
    half_ranges: dict[FeatureTransform, float] = {}
    for feature, values in _iter_finite_values(ranked, cache):
        if len(np.unique(values)) > _LOW_CARDINALITY:
            half_ranges[feature] = float(np.ptp(np.quantile(values / 2, [0.02, 0.98]))) or 0.5
        if len(half_ranges) == _MAX_PAIRED_FEATURES:
            break
    for first, second in combinations(half_ranges, 2):
        # Features with similar ranges probably share a unit. Others are rescaled.
        ratio = half_ranges[first] / half_ranges[second]
        weight = 1.0 if 1 / 8 < ratio < 8 else ratio
        yield WeightedSum((first, second), (1.0, weight))
        yield WeightedSum((first, second), (1.0, -weight))
        yield Ratio(first, second)


def _iter_finite_values(
    features: Sequence[FeatureTransform], cache: FeatureCache
) -> Iterator[tuple[FeatureTransform, np.ndarray]]:
    for feature in features:
        if not feature.is_categorical(cache.features.schema):
            yield feature, cache(feature)[np.isfinite(cache(feature))]


def _bin_by_quantile(values: np.ndarray) -> np.ndarray:
    edges = np.sort(values)[len(values) * np.arange(1, _PAIR_BINS) // _PAIR_BINS]
    return np.searchsorted(edges, values).astype(np.int8)
