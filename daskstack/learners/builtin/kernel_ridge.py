"""The ``smooth`` model: the GAM plus a Nyström RBF kernel with a learned distance metric.

It approximates a Gaussian process. On noisy data it fits smooth interactions with less variance
than trees or MLPs, because the marginal likelihood sets its penalties.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskstack.data.block import BlockStream
from daskstack.data.hashing import hash_to_uniform
from daskstack.features.spline_basis import estimate_max_width
from daskstack.learners.base import FitOptions, Model, TaskSpec
from daskstack.learners.builtin import feature_discovery, gam
from daskstack.learners.builtin.configurable import Parameter, create_integer_domain
from daskstack.learners.builtin.dense_model import DenseModel, RbfFeatures
from daskstack.learners.builtin.feature_discovery import BASIS_WIDTH, DesignSample

_SEGMENT_COUNT = 8
# (center count, bandwidth, maximum number of components)
_PILOT_KERNEL = 300, 1.0, 32
# (bandwidth, maximum number of components). A third of the centers go to the wide kernel.
_NARROW_KERNEL = 0.7, 32
_WIDE_KERNEL = 1.0, 16
_CENTER_COUNT = 600
_PILOT_ROWS = 30_000
_METRIC_ROWS = 5_000
_MAX_GRADIENT_OUTPUTS = 8
# A feature's weight in the metric is the standard deviation of its additive effect to this power.
_EFFECT_EXPONENT = 0.55
# Rows are sampled to keep the design matrix at about this many values.
_MAX_DESIGN_VALUES = 40_000_000
_BATCH_ROWS = 2_048
# Keeps the kernel matrix of near-duplicate centers positive definite in float32.
_JITTER = 1e-4


@dataclass(frozen=True)
class KernelRidgeLearner(gam.GamLearner):
    parameters = gam.SPLINE_PARAMETERS | {
        "n_components": Parameter(create_integer_domain(3, _METRIC_ROWS))
    }

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        task, segment_count = options.task_spec, self._get_segment_count(_SEGMENT_COUNT)
        sample = DesignSample.from_rows(rows, options, self._get_max_rows(task), segment_count)
        order = np.argsort(hash_to_uniform(sample.labels.position, "centres", task.seed))
        order = order[sample.weight[order] > 0]
        design = sample.basis.to_design_matrix(sample.compact[order[:_METRIC_ROWS]])
        # An additive pilot model and then a kernel pilot model each provide a distance metric.
        model = _fit_ridge(sample, order[:_PILOT_ROWS], [], options)
        effect_metric = _compute_effect_projection(model, design)
        if not effect_metric.any() or options.should_stop():
            return model
        kernels = [_build_kernel(effect_metric, design, *_PILOT_KERNEL)]
        model = _fit_ridge(sample, order[:_PILOT_ROWS], kernels, options)
        if options.should_stop():
            return model
        wide_count = self._center_count // 3
        narrow_count = self._center_count - wide_count
        kernels = [_build_kernel(effect_metric, design, narrow_count, *_NARROW_KERNEL)]
        if (gradient_metric := _compute_gradient_metric(model.rbf_features[0], design)).any():
            kernels.append(
                _build_kernel(gradient_metric, design[:, ::-1], wide_count, *_WIDE_KERNEL)
            )
        return _fit_ridge(sample, order, kernels, options)

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        width, sample_rows = self._estimate_width(task), min(row_count, self._get_max_rows(task))
        row_bytes = DesignSample.estimate_row_bytes(task) + 4 * width + 40 * task.n_outputs
        fit_bytes = sample_rows * row_bytes + gam.estimate_solver_bytes(width, task.n_outputs)
        return feature_discovery.estimate_peak_bytes(task, row_count, int(fit_bytes))

    @property
    def _center_count(self) -> int:
        return self.overrides.get("n_components", _CENTER_COUNT)

    def _estimate_width(self, task: TaskSpec) -> int:
        segment_count = self._get_segment_count(_SEGMENT_COUNT)
        return estimate_max_width(task.schema, segment_count, BASIS_WIDTH) + self._center_count

    def _get_max_rows(self, task: TaskSpec) -> int:
        max_rows = _MAX_DESIGN_VALUES // (self._estimate_width(task) + 10 * task.n_outputs)
        max_rows = min(max_rows, feature_discovery.get_max_sample_rows(task))
        return self.overrides.get("max_samples", max_rows)


def _fit_ridge(
    sample: DesignSample, rows: np.ndarray, kernels: Sequence[RbfFeatures], options: FitOptions
) -> DenseModel:
    """Jointly fit the coefficients of the spline basis and of the kernels."""
    basis, sizes = sample.basis, [len(kernel.centers) for kernel in kernels]
    ends = np.cumsum([basis.width, *sizes])
    # On whitened kernel features, a ridge penalty equals the Gaussian process prior (Nyström).
    whiteners = {kernel: _compute_whitening_matrix(kernel) for kernel in kernels}
    design = np.empty((ends[-1], len(rows)), np.float32)
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = slice(start, start + _BATCH_ROWS)
        terms = basis.to_design_matrix(sample.compact[rows[batch]])
        whitened = (whiteners[kernel].T @ kernel.transform(terms) for kernel in kernels)
        np.concatenate([terms, *whitened], out=design[:, batch])
    kernel_groups = sample.compact.shape[1] + np.repeat(np.arange(len(sizes)), sizes)
    groups = np.append(basis.compact_indices, kernel_groups)
    solver = gam.GroupedRidge(design, sample.labels.y[rows], sample.weight[rows], sample.link)
    coefficients, intercepts = solver.fit(groups, options.should_stop)
    basis_coefficients, *kernel_coefficients = np.split(coefficients, ends[:-1])
    fitted = tuple(
        replace(kernel, coefficients=whiteners[kernel] @ values)
        for kernel, values in zip(kernels, kernel_coefficients, strict=True)
    )
    return replace(solver.build_model(basis, basis_coefficients, intercepts), rbf_features=fitted)


def _compute_whitening_matrix(kernel: RbfFeatures) -> np.ndarray:
    gram = kernel.compute_kernel(kernel.centers.T.astype(float))
    return gam.invert_cholesky(gram + _JITTER * np.eye(len(gram))).astype(np.float32)


def _build_kernel(
    metric: np.ndarray, design: np.ndarray, center_count: int, bandwidth: float, rank: int
) -> RbfFeatures:
    """Center the kernel on the first rows, in the top ``rank`` principal components of ``metric``.

    With ``bandwidth=1``, the mean squared distance between two rows is 1.
    """
    points = (metric / np.abs(metric).max()).astype(np.float32) @ design
    variances, components = np.linalg.eigh(np.atleast_2d(np.cov(points, bias=True)))
    scale = bandwidth * np.abs(metric).max() * np.sqrt(2 * variances[-rank:].sum()) or 1.0
    projection = (components[:, -rank:].T @ metric / scale).astype(np.float32)
    origin = projection @ design.mean(axis=1)
    centers = (projection @ design[:, :center_count]).T - origin
    return RbfFeatures(projection, origin, centers, np.empty((0, 0)))


def _compute_effect_projection(model: DenseModel, design: np.ndarray) -> np.ndarray:
    """Stack each feature's coordinates and additive effect, weighted by the effect's size."""
    basis, coefficients = model.basis, model.weights[0][0]
    coordinates, input_indices = basis.get_coordinates().T, basis.input_indices
    blocks = [np.zeros((1, basis.width))]
    for index in range(len(basis.inputs)):
        mask = input_indices == index
        if effect_std := float(np.sqrt((coefficients[:, mask] @ design[mask]).var(axis=1).sum())):
            axes = coordinates[coordinates[:, mask].any(axis=1)].astype(float)
            is_numeric = (axes.sum(axis=1) > 1) | (axes[:, : len(basis.splines)].any(axis=1))
            stds = (axes[is_numeric][:, mask] @ design[mask]).std(axis=1, keepdims=True)
            axes[is_numeric] /= np.maximum(stds, 0.05)
            blocks.append(effect_std**_EFFECT_EXPONENT * axes)
            blocks.append(effect_std ** (_EFFECT_EXPONENT - 1) * coefficients * mask)
    # R preserves the distances, and has at most one row per term for any number of classes.
    return np.linalg.qr(np.concatenate(blocks)).R


def _compute_gradient_metric(kernel: RbfFeatures, design: np.ndarray) -> np.ndarray:
    """Derive a metric from the gradient covariance, as in a recursive feature machine."""
    points = kernel.project_design(design)
    values, covariance = kernel.compute_kernel(points), np.zeros((len(points),) * 2)
    for coefficients in kernel.coefficients.T[:_MAX_GRADIENT_OUTPUTS]:
        gradients = (kernel.centers.T * coefficients) @ values - points * (coefficients @ values)
        covariance += np.cov(gradients, bias=True)
    variances, components = np.linalg.eigh(covariance)
    return (components * np.maximum(variances, 0) ** 0.25).T @ kernel.projection
