"""Additive contributions, and the rules that carry them through a function and keep their sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import exprel, log_softmax

# Maps an array of shape (rows, inputs) to shape (rows, outputs).
OutputFunction = Callable[[np.ndarray], np.ndarray]
# The shortest secant, relative to the values. It balances rounding against truncation.
_MIN_STEP = 1e-7


@dataclass(frozen=True)
class Attribution:
    """Output ``k`` of row ``r`` is ``base[k] + values[k, r].sum()``."""

    base: np.ndarray  # (outputs,)
    values: np.ndarray  # (outputs, rows, features)

    @classmethod
    def from_constant(cls, base: np.ndarray, row_count: int, feature_count: int) -> Self:
        return cls(base, np.zeros((len(base), row_count, feature_count)))

    @classmethod
    def concat_outputs(cls, parts: list[Self]) -> Self:
        return cls(np.concatenate([p.base for p in parts]), np.vstack([p.values for p in parts]))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.base + other.base, self.values + other.values)

    def center(self, means: np.ndarray) -> Self:
        """Move `means`, of shape (outputs, features), from every row into the base."""
        return type(self)(self.base + means.sum(axis=1), self.values - means[:, None])

    def apply_affine(self, scale: float, offset: float | np.ndarray = 0.0) -> Self:
        return type(self)(offset + scale * self.base, scale * self.values)

    def apply_matrix(self, matrix: np.ndarray) -> Self:
        """`matrix` has shape (new outputs, outputs)."""
        return type(self)(matrix @ self.base, np.tensordot(matrix, self.values, 1))

    def get_secant_ends(self) -> np.ndarray:
        """Return the rows' outputs, moved away from `base` where a slope would be 0 / 0."""
        change = self.values.sum(axis=2).T
        min_step = _MIN_STEP * (np.abs(self.base) + np.abs(self.values).sum(axis=2).T) + 1e-200
        return self.base + np.where(
            np.abs(change) < min_step, np.copysign(min_step, change), change
        )

    def apply_elementwise(self, function: OutputFunction) -> Self:
        """Multiply each row by the slope of `function` between the base and the row's output.

        Output ``k`` of `function` may depend only on input ``k``, or on the only input.
        """
        ends, base = self.get_secant_ends(), function(self.base[None])
        slopes = (function(ends) - base) / (ends - self.base)
        return type(self)(base[0], slopes.T[:, :, None] * self.values)

    def apply_log_softmax(self) -> Self:
        """Subtract from each class's contributions a weighted mean over the classes.

        The weights are the logarithmic means of the probabilities at the base and at the row (a
        Sato-Vartia index), under which that mean is exactly the change in the normalizer.
        """
        base = log_softmax(self.base)[:, None]
        ends = log_softmax(self.base[:, None] + self.values.sum(axis=2), axis=0)
        weights = np.exp(np.maximum(base, ends)) * exprel(-np.abs(ends - base))
        normalizer = np.einsum("kr,krf->rf", weights / weights.sum(axis=0), self.values)
        return type(self)(base[:, 0], self.values - normalizer)

    def apply_softmax(self) -> Self:
        return self.apply_log_softmax().apply_elementwise(np.exp)
