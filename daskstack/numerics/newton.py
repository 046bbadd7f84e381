"""Newton's method with lower bounds, for objectives that cost a pass over the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import lsq_linear

from daskstack.numerics.additive import Additive

_MAX_ITERATIONS = 80
# Regularizes a singular Hessian, such as that of two identical models.
_DAMPING = 1e-11


@dataclass(frozen=True)
class Quadratic(Additive):
    """An objective's value, gradient and Hessian at one point."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray

    def shift_to(self, start: np.ndarray, end: np.ndarray) -> Self:
        """Move the expansion point from `start` to `end`, exactly for a quadratic objective."""
        gradient_change = self.hessian @ (end - start)
        value = self.value + float((self.gradient + gradient_change / 2) @ (end - start))
        return type(self)(value, self.gradient + gradient_change, self.hessian)


def minimize_bounded(
    objective: Callable[[np.ndarray], Quadratic],
    start: np.ndarray,
    lower: np.ndarray,
    is_free: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, Quadratic]:
    """Optimize the free parameters until the relative decrease is predicted below `tolerance`."""
    point, current = start, objective(start)
    step = _solve_step(current, lower - point, is_free)
    for _ in range(_MAX_ITERATIONS):
        if not -current.gradient @ step > tolerance * abs(current.value):
            break
        trial_point = np.maximum(point + step, lower)
        trial = objective(trial_point)
        if trial.value <= current.value:
            point, current = trial_point, trial
            step = _solve_step(current, lower - point, is_free)
        else:
            step = step / 4
    return point, current


def invert_hessian(hessian: np.ndarray) -> np.ndarray:
    scale, conditioned = _precondition_hessian(hessian)
    return np.linalg.inv(conditioned) * np.outer(scale, scale)


def _precondition_hessian(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = 1 / np.sqrt(np.where(hessian.diagonal() > 1e-300, hessian.diagonal(), 1))
    return scale, hessian * np.outer(scale, scale) + _DAMPING * np.eye(len(scale))


def _solve_step(current: Quadratic, min_step: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Solve for the Newton step as a bounded least-squares problem."""
    scale, conditioned = _precondition_hessian(current.hessian[np.ix_(is_free, is_free)])
    eigenvalues, eigenvectors = np.linalg.eigh(conditioned)
    root = np.sqrt(np.maximum(eigenvalues, _DAMPING))
    # Normalized by the loss, so that the solver's tolerance is independent of the target's scale.
    unit = np.sqrt(abs(current.value)) or 1.0
    rhs = -eigenvectors.T @ (scale * current.gradient[is_free]) / root / unit
    bounds = min_step[is_free] / scale / unit, np.inf
    solution = lsq_linear(root[:, None] * eigenvectors.T, rhs, bounds, method="bvls", tol=1e-14)
    step = np.zeros_like(min_step)
    step[is_free] = np.where(solution.active_mask < 0, min_step[is_free], solution.x * scale * unit)
    return step
