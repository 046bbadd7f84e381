"""The fitted form of the GAM, kernel ridge and MLP models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import ColumnName, Schema
from daskstack.features.base import FeatureCache, FeatureTransform, aggregate_importances
from daskstack.features.spline_basis import SplineBasis
from daskstack.learners.base import TransformModel
from daskstack.learners.builtin.link import Link

# Beyond this the kernel is negligible, and subnormal results would be slow.
_MAX_SQUARED_DISTANCE = 30.0
_ENCODE_BATCH_ROWS = 32_768
_SCORE_BATCH_ROWS = 512


@register_dataclass("bumps")
@dataclass(frozen=True, eq=False)
class RbfFeatures:
    """Gaussian radial basis functions in a linear projection of the design matrix."""

    projection: np.ndarray  # (components, terms)
    origin: np.ndarray  # (components,)
    centers: np.ndarray  # (centers, components)
    coefficients: np.ndarray  # (centers, outputs)

    @property
    def cost(self) -> float:
        return 0.05 * (self.projection.size + self.centers.size) + 3.0 * len(self.centers)

    def transform(self, design: np.ndarray) -> np.ndarray:
        """Return the kernel matrix, of shape (centers, rows), in the dtype of ``design``."""
        return self.compute_kernel(self.project_design(design))

    def project_design(self, design: np.ndarray) -> np.ndarray:
        return self.projection @ design - self.origin[:, None]

    def compute_kernel(self, points: np.ndarray) -> np.ndarray:
        doubled_centers, squared_norms = self._get_center_terms(points.dtype)
        exponent = doubled_centers @ points
        exponent -= (points**2).sum(axis=0)
        exponent -= squared_norms
        return np.exp(np.maximum(exponent, -_MAX_SQUARED_DISTANCE, out=exponent), out=exponent)

    def _get_center_terms(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        if dtype not in self._center_terms:
            centers = self.centers.astype(dtype)
            self._center_terms[dtype] = 2 * centers, (centers**2).sum(axis=1)[:, None]
        return self._center_terms[dtype]

    @cached_property
    def _center_terms(self) -> dict[np.dtype, tuple[np.ndarray, np.ndarray]]:
        return {}


@register_dataclass("layers")
@dataclass(frozen=True, eq=False)
class DenseModel(TransformModel):
    """An averaged ensemble of ReLU networks on a spline basis. One layer is a linear model."""

    basis: SplineBasis
    weights: tuple[np.ndarray, ...]  # per layer: (ensemble size, outputs, inputs)
    biases: tuple[np.ndarray, ...]
    link: Link
    term_importances: np.ndarray
    rounds: int = 0  # epochs
    early_stopping_row_count: int | None = None  # training rows, if early stopping chose `rounds`
    rbf_features: tuple[RbfFeatures, ...] = ()  # added to the scores

    def predict_cached(self, cache: FeatureCache) -> np.ndarray:
        row_count, scores = len(cache.features), [np.empty((0, self.biases[-1].shape[1]))]
        for start in range(0, row_count, _ENCODE_BATCH_ROWS):
            rows = slice(start, start + _ENCODE_BATCH_ROWS)
            batch = cache if row_count <= _ENCODE_BATCH_ROWS else cache.take(rows)
            compact = self.basis.encode_compact(batch)
            for offset in range(0, len(compact), _SCORE_BATCH_ROWS):
                scores.append(self._compute_scores(compact[offset : offset + _SCORE_BATCH_ROWS]))
        return self.link.to_meta_features(np.concatenate(scores))

    def _compute_scores(self, compact: np.ndarray) -> np.ndarray:
        # In float32, a row's score would depend on its position in the batch.
        design = self.basis.to_design_matrix(compact).astype(float)
        weights, biases, rbf_features = self._float64_parameters
        scores = compute_activations(weights, biases, design)[-1].sum(axis=0).T / len(biases[-1])
        return scores + sum(rbf.transform(design).T @ rbf.coefficients for rbf in rbf_features)

    @cached_property
    def _float64_parameters(self) -> tuple[list[np.ndarray], list[np.ndarray], list[RbfFeatures]]:
        """For one row, converting the parameters takes longer than applying them."""
        weights = [weight.astype(float) for weight in self.weights]
        biases = [bias.astype(float) for bias in self.biases]
        rbfs = [replace(rbf, projection=rbf.projection.astype(float)) for rbf in self.rbf_features]
        return weights, biases, rbfs

    @property
    def transforms(self) -> list[FeatureTransform]:
        return self.basis.inputs

    @property
    def scoring_cost(self) -> float:
        basis_cost = sum(25 + item.cost for item in self.basis.inputs) + 1.5 * self.basis.width
        layer_cost = 0.05 * sum(weight.size for weight in self.weights)
        return basis_cost + layer_cost + sum(rbf.cost for rbf in self.rbf_features)

    def get_refit_rounds(self, row_count: int) -> int | None:
        return None if self.early_stopping_row_count is None else self.rounds

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        inputs = self.basis.inputs
        term_inputs = [inputs[index] for index in self.basis.input_indices]
        return aggregate_importances(term_inputs, self.term_importances)


def compute_activations(
    weights: Sequence[np.ndarray], biases: Sequence[np.ndarray], inputs: np.ndarray
) -> list[np.ndarray]:
    """Return each layer's input, then the scores, of shape (ensemble size, outputs, rows)."""
    activations = [inputs]
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        if layer:
            np.maximum(activations[-1], 0, out=activations[-1])
        activations.append(weight @ activations[-1])
        activations[-1] += bias[:, :, None]
    return activations
