"""Ratios of sums over rows, with 95% confidence intervals, from summaries that merge with `+`."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

from daskstack.numerics.additive import Additive
from daskstack.numerics.metrics import divide_or_nan

# Each segment keeps sums for this many clusters, so it is lower than the verdict's count.
_CLUSTER_COUNT = 64


@dataclass(frozen=True)
class RatioSums(Additive):
    """A weighted mean or rate. Its samples are the rows, or else clusters of correlated rows."""

    totals: np.ndarray  # numerator and denominator, with one column per cluster
    products: np.ndarray | None  # for independent rows: the sums of their pairwise products
    row_count: int  # with a positive weight

    @classmethod
    def from_values(
        cls, values: np.ndarray, weight: np.ndarray, cluster: np.ndarray | None
    ) -> Self:
        terms, row_count = np.stack([weight * values, weight]), int(np.count_nonzero(weight))
        if cluster is None:
            return cls(terms.sum(axis=1, keepdims=True), terms @ terms.T, row_count)
        totals = [np.bincount(cluster % _CLUSTER_COUNT, row, _CLUSTER_COUNT) for row in terms]
        return cls(np.array(totals), None, row_count)

    @property
    def ratio(self) -> float:
        return divide_or_nan(*self.totals.sum(axis=1))

    def compute_mean_interval(self) -> tuple[float, float]:
        """Return the t interval of a mean of non-negative values."""
        mean, variance, count = self._estimate_moments()
        margin = stdtrit(count - 1, 0.975) * np.sqrt(variance)
        return float(np.maximum(mean - margin, 0)), float(mean + margin)

    def compute_rate_interval(self) -> tuple[float, float]:
        """Return Wilson's interval, which has a positive width also at rates of 0 and 1."""
        rate, variance, count = self._estimate_moments()
        if np.isnan(variance):
            return np.nan, np.nan
        effective_count = rate * (1 - rate) / variance if variance > 1e-18 else count
        shrinkage = stdtrit(count - 1, 0.975) ** 2 / min(effective_count, self.row_count)
        center = (rate + shrinkage / 2) / (1 + shrinkage)
        margin = np.sqrt(shrinkage * (rate * (1 - rate) + shrinkage / 4)) / (1 + shrinkage)
        return float(np.clip(center - margin, 0, rate)), float(np.clip(center + margin, rate, 1))

    def _estimate_moments(self) -> tuple[float, float, int]:
        """Return the ratio, its variance by the delta method, and the number of samples."""
        products, count = self.products, self.row_count
        if products is None:
            products, count = self.totals @ self.totals.T, int(np.count_nonzero(self.totals[1]))
        if count < 2:
            return np.nan, np.nan, count
        numerator, denominator = self.totals.sum(axis=1)
        gradient = np.array([1, -numerator / denominator]) / denominator
        variance = max(0.0, gradient @ products @ gradient) * count / (count - 1)
        return numerator / denominator, variance, count
