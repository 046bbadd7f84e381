"""The ``linear`` model: a generalized additive model with one learned penalty per feature."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import Bounds, minimize

from daskstack.data.block import BlockStream
from daskstack.features.base import FeatureCache, get_date_parts, get_raw_columns
from daskstack.features.selection import screen_features
from daskstack.features.spline_basis import SplineBasis, estimate_max_width
from daskstack.learners.base import FitOptions, Model, TaskSpec
from daskstack.learners.builtin.configurable import (
    POSITIVE,
    ConfigurableLearner,
    Parameter,
    create_integer_domain,
)
from daskstack.learners.builtin.dense_model import DenseModel
from daskstack.learners.builtin.link import Link, get_unit_weights

_EVIDENCE_ITERATIONS = 6
_BATCH_ROWS = 2_048
_LBFGS_OPTIONS = {"method": "L-BFGS-B", "jac": True, "options": {"maxiter": 50, "ftol": 1e-6}}
_BOUNDED_OPTIONS = {"maxiter": 200, "ftol": 1e-8}
_MAX_FEATURES = 260
_BASIS_WIDTH = 800
_MAX_SEGMENTS = 12
# Rows are sampled to keep the design matrix at about this many values.
_MAX_DESIGN_VALUES = 16_000_000
SPLINE_PARAMETERS = {
    "n_knots": Parameter(create_integer_domain(2, 100)),
    "max_samples": Parameter(create_integer_domain(20)),
}


@dataclass(frozen=True)
class GroupedRidge:
    """Ridge regression under any loss, with an empirical-Bayes penalty per group of terms."""

    design: np.ndarray  # (terms, rows); `fit` centers it in place
    target: np.ndarray
    weight: np.ndarray
    link: Link
    penalty: float | None = None  # of every term, instead of the learned ones

    def fit(
        self, groups: np.ndarray, should_stop: Callable[[], bool], signs: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients, of shape (terms, outputs), and the intercepts.

        With one output, `signs` can give the required sign of each coefficient, or 0 for any.
        """
        design, output_count = self.design, len(self.link.offset)
        if not len(design):
            return np.zeros((0, output_count)), np.zeros(output_count)
        means = np.einsum("tr,r->t", design, self.weight) / self.weight.sum()
        design -= means[:, None].astype(np.float32)
        gram, hessian = self._compute_gram(), self._estimate_mean_hessian()
        if self.penalty is None:
            penalties = self._fit_penalties(gram, groups, should_stop)
        else:  # the lower bound keeps collinear terms positive definite in float32
            penalties = np.full(len(gram), max(self.penalty, 1e-6 * len(self.target)))
        # Preconditioning brings the Hessian near the identity, so L-BFGS needs few iterations.
        curvature, options = gram + np.diag(penalties), _LBFGS_OPTIONS
        if signs is None or not signs.any():
            preconditioner = invert_cholesky(curvature) / np.sqrt(hessian)
        else:
            preconditioner = _build_constrained_preconditioner(curvature, signs) / np.sqrt(hessian)
            lower_bounds = np.where(np.append(0, signs), 0, -np.inf)
            options = options | {"bounds": Bounds(lower_bounds), "options": _BOUNDED_OPTIONS}
        intercept_scale = 1 / np.sqrt(len(self.target) * hessian)

        def unpack_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            parameters = parameters.reshape(-1, output_count)
            return preconditioner @ parameters[1:], intercept_scale * parameters[0]

        def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients, intercepts = unpack_parameters(parameters)
            scores = (coefficients.T.astype(np.float32) @ design).T + intercepts
            losses, gradients = self.link.compute_loss_and_gradient(self.target, scores)
            gradients *= self.weight[:, None]
            penalty_gradient = hessian * penalties[:, None] * coefficients
            gradient = preconditioner.T @ (design @ gradients.astype(np.float32) + penalty_gradient)
            objective = (losses * self.weight).sum() + (penalty_gradient * coefficients).sum() / 2
            return objective, np.append(intercept_scale * gradients.sum(axis=0), gradient)

        def check_stop(_: np.ndarray) -> None:
            if should_stop():
                raise StopIteration

        initial = np.zeros((len(gram) + 1) * output_count)
        result = minimize(compute_objective, initial, callback=check_stop, **options)
        coefficients, intercepts = unpack_parameters(result.x)
        return coefficients, intercepts - means @ coefficients

    def build_model(
        self, basis: SplineBasis, coefficients: np.ndarray, intercepts: np.ndarray
    ) -> DenseModel:
        """Build the linear model of ``basis``, whose terms are the first rows of the design."""
        design = self.design[: basis.width]
        importances = np.sqrt(np.einsum("tr,tr->t", design, design) * (coefficients**2).sum(axis=1))
        weights, biases = coefficients.T[None].copy(), intercepts[None]
        return DenseModel(basis, (weights,), (biases,), self.link, importances)

    def _compute_gram(self) -> np.ndarray:
        gram = np.zeros((len(self.design),) * 2)
        for start in range(0, len(self.target), _BATCH_ROWS):
            rows = slice(start, start + _BATCH_ROWS)
            batch = self.design[:, rows] * np.sqrt(self.weight[rows])
            gram += batch @ batch.T
        return gram

    def _compute_gradients(self, scores: np.ndarray) -> np.ndarray:
        """Return the loss gradient per row if every row has these ``scores``."""
        all_scores = np.tile(scores, (len(self.target), 1))
        return self.link.compute_loss_and_gradient(self.target, all_scores)[1]

    def _estimate_mean_hessian(self) -> float:
        """Take a central difference of the gradient around the best constant prediction."""
        output, output_count = np.argmax(self.link.offset), len(self.link.offset)
        step = 0.25 * (np.arange(output_count) == output)
        difference = (self._compute_gradients(step) - self._compute_gradients(-step))[:, output]
        return max(float(np.average(difference, weights=self.weight)) / 0.5, 1e-3) / output_count

    def _fit_penalties(
        self, gram: np.ndarray, groups: np.ndarray, should_stop: Callable[[], bool]
    ) -> np.ndarray:
        """Return a penalty per term, by MacKay's evidence updates on a least-squares surrogate."""
        gradients = self._compute_gradients(np.zeros(len(self.link.offset)))
        weighted = gradients * self.weight[:, None]
        moments = (self.design @ weighted.astype(np.float32)).astype(float)
        total_squares = float((weighted * gradients).sum()) or 1.0
        penalties = np.full(len(gram), 5.0)
        for _ in range(_EVIDENCE_ITERATIONS):
            if should_stop():
                break
            factor = invert_cholesky(gram + np.diag(penalties))
            coefficients = factor @ (factor.T @ moments)
            dof = np.maximum(1 - penalties * (factor**2).sum(axis=1), 0)
            norms = (coefficients**2).sum(axis=1)
            rss = total_squares - (coefficients * moments).sum() - (penalties * norms).sum()
            noise = max(rss, 1e-7 * total_squares) / max(1.0, len(gradients) - 1 - dof.sum())
            # The constants are a weak Gamma prior, which keeps every penalty finite.
            updated = (np.bincount(groups, dof) + 0.2) / (np.bincount(groups, norms) / noise + 4e-4)
            penalties = np.maximum(updated, 1e-8 * len(gradients))[groups]
        return penalties


def invert_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular R such that ``R @ R.T`` is the inverse of ``matrix``."""
    return lapack.dtrtri(cholesky(matrix, check_finite=False))[0]


def _build_constrained_preconditioner(curvature: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Only rescale the constrained terms, so that their signs remain bounds on the parameters."""
    free, bounded = np.flatnonzero(signs == 0), np.flatnonzero(signs)
    factor = invert_cholesky(curvature[np.ix_(free, free)]) if len(free) else np.empty((0, 0))
    coupling = factor.T @ curvature[np.ix_(free, bounded)]
    # The diagonal of the Schur complement: the curvature once the free terms have adjusted.
    scale = signs[bounded] / np.sqrt(curvature.diagonal()[bounded] - (coupling**2).sum(axis=0))
    preconditioner = np.zeros_like(curvature)
    preconditioner[np.ix_(free, free)] = factor
    preconditioner[np.ix_(free, bounded)] = -factor @ coupling * scale
    preconditioner[bounded, bounded] = scale
    return preconditioner


def estimate_solver_bytes(width: int, output_count: int) -> int:
    """Excludes the design matrix. L-BFGS keeps about 40 vectors of all the parameters."""
    return 8 * width * (5 * width + 2 * _BATCH_ROWS + 40 * output_count)


@dataclass(frozen=True)
class GamLearner(ConfigurableLearner):
    method: str = "predict"

    parameters = SPLINE_PARAMETERS | {"alpha": Parameter(POSITIVE)}

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        task = options.task_spec
        sample = rows.sample_rows(self._get_max_rows(task))
        features = (*get_raw_columns(task.schema), *get_date_parts(task.schema))
        constraints = task.monotone_constraints
        features = tuple(item for item in features if item.get_direction(constraints) is not None)
        features = screen_features(features, sample, _MAX_FEATURES)
        cache = FeatureCache(sample.features)
        segment_count = self._get_segment_count(min(_MAX_SEGMENTS, 1 + len(sample) // 25))
        basis = SplineBasis.fit(features, cache, segment_count, _BASIS_WIDTH, sample.labels.time)
        design = basis.to_design_matrix(basis.encode_compact(cache))
        y, weight = sample.labels.y, get_unit_weights(sample.labels)
        link = Link.from_target(task.loss, y, weight)
        penalty = self.overrides.get("alpha")
        solver = GroupedRidge(design, link.transform_target(y), weight, link, penalty)
        signs = basis.get_term_signs(constraints)
        solution = solver.fit(basis.compact_indices, options.should_stop, signs)
        return solver.build_model(basis, *solution)

    def enforces_constraints(self, task: TaskSpec) -> bool:
        return type(self) is GamLearner  # a subclass adds terms that are not monotone

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        width, row_count = self._estimate_width(task), min(row_count, self._get_max_rows(task))
        row_bytes = task.row_bytes + 6 * width + 40 * task.n_outputs + 100
        return int(row_count * row_bytes + estimate_solver_bytes(width, task.n_outputs))

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        width, row_count = self._estimate_width(task), min(row_count, self._get_max_rows(task))
        return 0.01 + 1e-9 * width * (row_count * (30 + width / 30) + width**2 / 5)

    def _estimate_width(self, task: TaskSpec) -> int:
        return estimate_max_width(task.schema, self._get_segment_count(_MAX_SEGMENTS), _BASIS_WIDTH)

    def _get_segment_count(self, default: int) -> int:
        return self.overrides.get("n_knots", default + 1) - 1

    def _get_max_rows(self, task: TaskSpec) -> int:
        values_per_row = self._estimate_width(task) + 2 * task.n_features + 10 * task.n_outputs
        return self.overrides.get("max_samples", max(2_000, _MAX_DESIGN_VALUES // values_per_row))
