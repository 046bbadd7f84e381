"""Conformal quantiles of normalized residuals, for each range of the prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from daskstack.class_registry import register_dataclass

# The tail probabilities at which quantiles are stored. The others are interpolated.
_TAILS = np.union1d(np.geomspace(1e-5, 0.02, 40), np.arange(4, 101) / 200)
_MAX_BINS, _MIN_BIN_ROWS = 10, 1_000
# If more of a bin's targets than this are zero, a positive lower bound would exclude them all.
_MIN_ZERO_FRACTION = 0.1


@register_dataclass("residual_quantiles")
@dataclass(frozen=True, eq=False)
class ResidualQuantiles:
    """Each bin of predictions is calibrated separately (Mondrian conformal prediction)."""

    edges: np.ndarray  # between the bins
    tails: np.ndarray
    # Shape (bins + 1, 2, tails): the lower and the upper quantiles. The last row pools all bins.
    quantiles: np.ndarray
    row_counts: np.ndarray  # the effective sample size of each row of `quantiles`
    is_one_sided: np.ndarray  # for each bin: whether the lower bound is always zero

    @classmethod
    def fit(
        cls, prediction: np.ndarray, scores: np.ndarray, weight: np.ndarray, is_zero: np.ndarray
    ) -> Self:
        """`is_zero` marks the targets at the lower end of the loss's range."""
        bin_count = int(np.clip(_count_effective_rows(weight) // _MIN_BIN_ROWS, 1, _MAX_BINS))
        edges = _find_edges(prediction, bin_count)
        bins = np.searchsorted(edges, prediction, "right")
        masks = [*(bins == index for index in range(len(edges) + 1)), np.ones(len(bins), bool)]
        quantiles = np.array([_compute_quantiles(scores[mask], weight[mask]) for mask in masks])
        row_counts = np.array([_count_effective_rows(weight[mask]) for mask in masks])
        zero_fractions = np.bincount(bins, weight * is_zero) / np.bincount(bins, weight)
        return cls(edges, _TAILS, quantiles, row_counts, zero_fractions > _MIN_ZERO_FRACTION)

    @property
    def max_coverage(self) -> float:
        """A new residual is outside the range of n others with probability 2 / (n + 1)."""
        return 1 - 2 / (float(self.row_counts[-1]) + 1)

    def get_bounds(self, prediction: np.ndarray, coverage: float) -> np.ndarray:
        """Return the lower and upper quantile for each row."""
        bounds = np.empty((len(self.is_one_sided), 2))
        for index, is_one_sided in enumerate(self.is_one_sided):
            tail = (1 - coverage) / (1 if is_one_sided else 2)
            low, high = self._interpolate(index, tail)
            if tail < 1 / (self.row_counts[index] + 1):  # beyond this bin's extreme residuals
                pooled_low, pooled_high = self._interpolate(-1, tail)
                low, high = min(low, pooled_low), max(high, pooled_high)
            bounds[index] = -np.inf if is_one_sided else low, high
        return bounds[np.searchsorted(self.edges, prediction, "right")]

    def _interpolate(self, index: int, tail: float) -> tuple[float, float]:
        low, high = (np.interp(tail, self.tails, values) for values in self.quantiles[index])
        return float(low), float(high)


def _find_edges(prediction: np.ndarray, bin_count: int) -> np.ndarray:
    """Return edges of bins of about equal size. Tied predictions stay in one bin."""
    ordered, edges, start = np.sort(prediction), [], 0
    min_size = len(ordered) // (2 * bin_count)
    for edge in ordered[len(ordered) * np.arange(1, bin_count) // bin_count]:
        if (position := int(np.searchsorted(ordered, edge))) - start >= min_size:
            edges.append(edge)
            start = position
    return np.array(edges, float)


def _count_effective_rows(weight: np.ndarray) -> float:
    return float(weight.sum() ** 2 / (weight @ weight))


def _compute_quantiles(scores: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """With equal weights, the k-th of n scores is the quantile k / (n + 1)."""
    order, count = np.argsort(scores, kind="stable"), _count_effective_rows(weight)
    midpoints = (np.cumsum(weight[order]) - weight[order] / 2) / weight.sum()
    return np.interp([_TAILS, 1 - _TAILS], (midpoints * count + 0.5) / (count + 1), scores[order])
