"""Mergeable statistics of a matrix [X, y], and the ridge regressions that they determine."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# The normal equations lose about 1e-16 / eigenvalue in relative precision.
_MIN_SCALED_EIGENVALUE = 1e-10


@dataclass(frozen=True)
class Moments:
    """Weighted mean and scatter matrix. Centering keeps large offsets from costing precision."""

    weight: float
    mean: np.ndarray
    scatter: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, weight: np.ndarray | None) -> Self:
        width = matrix.shape[1]
        total = float(len(matrix) if weight is None else weight.sum())
        if not total:
            return cls(0.0, np.zeros(width), np.zeros((width, width)))
        mean = matrix.mean(axis=0) if weight is None else weight @ matrix / total
        centered = _center_rows(matrix, weight, mean)
        return cls(total, mean, centered.T @ centered)

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight, delta = self.weight + other.weight, other.mean - self.mean
        between = np.outer(delta, delta) * (self.weight * other.weight / weight)
        mean = self.mean + delta * (other.weight / weight)
        return Moments(weight, mean, self.scatter + other.scatter + between)

    def to_uncentered(self) -> "Moments":
        """Return the moments about zero, for a fit without an intercept."""
        scatter = self.scatter + self.weight * np.outer(self.mean, self.mean)
        return Moments(self.weight, np.zeros_like(self.mean), scatter)

    def get_column_scales(self, alpha: float) -> np.ndarray:
        """Return 1 / norm of each penalized feature, or 0 if it varies only by rounding error."""
        squares = self.scatter.diagonal()[:-1] + alpha
        varies = squares > self.weight * (1e-14 * self.mean[:-1]) ** 2
        return varies / np.sqrt(np.where(varies, squares, 1))

    def solve_ridge(self, alpha: float) -> np.ndarray | None:
        """Return the coefficients, or None if the normal equations are ill-conditioned."""
        scales = self.get_column_scales(alpha)
        correlation = self.scatter[:-1, :-1] * np.outer(scales, scales)
        np.fill_diagonal(correlation, 1.0)
        if np.linalg.eigvalsh(correlation)[0] < _MIN_SCALED_EIGENVALUE:
            return None
        return scales * np.linalg.solve(correlation, scales * self.scatter[:-1, -1])

    def factorize_scatter(self) -> "ScatterFactor":
        norms = np.sqrt(self.scatter.diagonal())
        norms[norms == 0] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(self.scatter / np.outer(norms, norms))
        return ScatterFactor((eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T * norms)


@dataclass(frozen=True)
class ScatterFactor:
    """A matrix R with R.T @ R == scatter. Computed by QR, it keeps twice as many digits."""

    matrix: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, weight: np.ndarray | None, mean: np.ndarray) -> Self:
        return cls(np.asarray(np.linalg.qr(_center_rows(matrix, weight, mean), mode="r")))

    def __add__(self, other: "ScatterFactor") -> "ScatterFactor":
        return ScatterFactor(np.asarray(np.linalg.qr(np.vstack([self.matrix, other.matrix]), "r")))

    def solve_ridge(self, alpha: float, moments: Moments) -> np.ndarray:
        """Return the coefficients; the minimum-norm solution if the features are collinear."""
        scales = moments.get_column_scales(alpha)
        design = np.vstack([self.matrix[:, :-1] * scales, np.diag(np.sqrt(alpha) * scales)])
        left, singular_values, right = np.linalg.svd(design, full_matrices=False)
        # A feature's rounding error is relative to its magnitude before centering.
        magnitudes = 1 + np.abs(moments.mean[:-1]) * np.sqrt(moments.weight) * scales
        is_resolved = singular_values > 1e-14 * np.abs(right) @ magnitudes
        projected = (self.matrix[:, -1] @ left[: len(self.matrix)])[is_resolved]
        coef = scales * (projected / singular_values[is_resolved] @ right[is_resolved])
        if is_resolved.sum() < np.count_nonzero(scales):
            null_space = (right[~is_resolved] * np.where(scales, scales, scales.max())).T
            coef -= null_space @ np.linalg.lstsq(null_space, coef)[0]
        return coef


class LeaveOneOut:
    """Closed-form leave-one-out errors of ridge regression, for several penalties at once."""

    def __init__(
        self, moments: Moments, factor: ScatterFactor, alphas: np.ndarray, fit_intercept: bool
    ) -> None:
        left, singular_values, right = np.linalg.svd(factor.matrix[:, :-1], full_matrices=False)
        self._mean, self._axes = moments.mean, right.T
        self._shrinkage = 1 / (singular_values[:, None] ** 2 + alphas)  # shape (axes, alphas)
        self._coef = self._shrinkage * (singular_values * (factor.matrix[:, -1] @ left))[:, None]
        self._intercept_leverage = fit_intercept / moments.weight

    def compute_squared_errors(self, matrix: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        weight = np.ones(len(matrix)) if weight is None else weight
        centered = matrix - self._mean
        rotated = centered[:, :-1] @ self._axes
        residual = centered[:, -1:] - rotated @ self._coef
        rotated *= rotated
        leverage = weight[:, None] * (rotated @ self._shrinkage + self._intercept_leverage)
        return weight @ (residual / (1 - leverage)) ** 2


def _center_rows(matrix: np.ndarray, weight: np.ndarray | None, mean: np.ndarray) -> np.ndarray:
    centered = matrix - mean
    if weight is not None:
        centered *= np.sqrt(weight)[:, None]
    return centered
