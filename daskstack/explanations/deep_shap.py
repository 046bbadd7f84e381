"""Contributions to a built-in network: exact terms if it is additive, and otherwise DeepSHAP.

DeepSHAP backpropagates from the output, with each nonlinearity's slope between the row and a
reference row in place of its gradient, and averages over the references. The result sums exactly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from daskstack.data.features import Features
from daskstack.explanations.attribution import Attribution
from daskstack.features.base import FeatureCache, FeatureTransform
from daskstack.learners.builtin.dense_model import DenseModel, RbfFeatures, compute_activations
from daskstack.learners.staged.network_model import EmbeddingNetwork

# Keeps the arrays of multipliers in the CPU cache.
_BATCH_VALUES = 2**17
_MIN_EXPONENT_CHANGE = 1e-5
# Takes a design matrix, and returns shape (outputs, rows, references, units).
_Multipliers = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Network:
    """The scores are the sum of a linear term, an ensemble of MLPs, and radial basis functions."""

    inputs: list[FeatureTransform]
    encode: Callable[[FeatureCache], np.ndarray]  # returns the design matrix: (terms, rows)
    term_inputs: np.ndarray  # (terms, inputs): each input's share of each term
    linear: np.ndarray | None  # (outputs, terms)
    # As in `DenseModel`. Without a hidden layer there are no weights, and one bias.
    weights: Sequence[np.ndarray]
    biases: Sequence[np.ndarray]
    rbf_features: Sequence[RbfFeatures] = ()

    @classmethod
    def from_dense_model(cls, model: DenseModel) -> Self:
        basis, is_linear = model.basis, len(model.weights) == 1
        return cls(
            basis.inputs,
            lambda cache: basis.to_design_matrix(basis.encode_compact(cache)),
            np.eye(len(basis.inputs))[basis.input_indices],
            model.weights[0].astype(float).mean(axis=0) if is_linear else None,
            () if is_linear else model.weights,
            model.biases,
            model.rbf_features,
        )

    @classmethod
    def from_embedding_network(cls, model: EmbeddingNetwork) -> Self:
        """The dot product of two embeddings is split equally between their fields."""
        sources = model.list_input_sources()
        inputs = list(dict.fromkeys(feature for each in sources for feature in each))
        indices, shares = (
            {f: i for i, f in enumerate(inputs)},
            np.zeros((len(sources), len(inputs))),
        )
        for term, features in enumerate(sources):
            np.add.at(shares[term], [indices[feature] for feature in features], 1 / len(features))
        return cls(
            inputs,
            lambda cache: np.vstack(list(model.iter_inputs(cache))).T,
            shares,
            model.weights[-1].T.astype(float),
            [weight.T[None] for weight in model.weights[:-1]],
            [bias[None] for bias in model.biases],
        )


class DeepShap:
    """Attributes a network's raw scores to its `inputs`."""

    def __init__(self, network: Network, references: Features) -> None:
        self._network, self._term_inputs = network, network.term_inputs
        self._design = design = network.encode(FeatureCache(references)).astype(float)
        self._weights = [weight.astype(float, order="C") for weight in network.weights]
        self._activations = list(self._compute_preactivations(design))
        self._base = network.biases[-1].astype(float).mean(axis=0)
        # Each nonlinear part is a function of a linear map of the design matrix.
        self._parts: list[tuple[np.ndarray, np.ndarray, _Multipliers]] = []
        if self._weights:
            scores = compute_activations(self._weights, network.biases, design)[-1]
            self._base = scores.mean(axis=(0, 2))
            self._add_part(np.vstack(list(self._weights[0])), self._backpropagate_layers)
        if network.linear is not None:
            self._base += network.linear @ design.mean(axis=1)
        for rbf in network.rbf_features:
            self._add_part(rbf.projection.astype(float), partial(self._backpropagate_rbf, rbf))
            self._base += rbf.transform(design).mean(axis=1) @ rbf.coefficients
        sizes = [weight.shape[0] * weight.shape[1] for weight in self._weights[:-1]]
        sizes += [len(rbf.centers) for rbf in network.rbf_features]
        row_values = max(len(design), len(references) * max(sizes, default=0)) * len(self._base)
        self._batch_size = max(1, _BATCH_VALUES // max(1, row_values))

    def compute_attribution(self, cache: FeatureCache) -> Attribution:
        network, encoded = self._network, self._network.encode(cache)
        values = np.zeros((len(self._base), encoded.shape[1], len(network.inputs)))
        for start in range(0, encoded.shape[1], self._batch_size):
            rows = slice(start, start + self._batch_size)
            design = encoded[:, rows].astype(float)
            if network.linear is not None:
                terms = network.linear[:, None] * (design.T - self._design.mean(axis=1))
                values[:, rows] += terms @ self._term_inputs
            for matrix, reference_effects, backpropagate in self._parts:
                multipliers = backpropagate(design)
                terms = multipliers.mean(axis=2) @ matrix * design.T
                flat = multipliers.reshape(*multipliers.shape[:2], -1)
                values[:, rows] += terms @ self._term_inputs - flat @ reference_effects
        return Attribution(self._base, values)

    def _add_part(self, matrix: np.ndarray, backpropagate: _Multipliers) -> None:
        """Precompute each input's part of each unit's value at each reference."""
        effects = np.vstack(
            [matrix * reference @ self._term_inputs for reference in self._design.T]
        )
        self._parts.append((matrix, effects / self._design.shape[1], backpropagate))

    def _compute_preactivations(self, design: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the input of each ReLU layer, of shape (rows, ensemble size, units)."""
        for weight, bias in zip(self._weights[:-1], self._network.biases, strict=False):
            values = weight @ design + bias[:, :, None]
            yield np.ascontiguousarray(values.transpose(2, 0, 1))
            design = np.maximum(values, 0)

    def _backpropagate_layers(self, design: np.ndarray) -> np.ndarray:
        layers = zip(self._compute_preactivations(design), self._activations, strict=True)
        last = self._weights[-1]
        # Shape (outputs, rows, references, ensemble size, units).
        multipliers = last.transpose(1, 0, 2)[:, None, None] / len(last)
        for layer, (row, reference) in reversed(list(enumerate(layers))):
            # The secant of ReLU, in a form that needs no case for equal inputs.
            slopes = np.maximum(row, 0)[:, None] + np.maximum(reference, 0)
            slopes /= (np.abs(row) + 1e-300)[:, None] + np.abs(reference)
            multipliers = multipliers * slopes
            if layer:
                weight = self._weights[layer]
                flat = multipliers.reshape(-1, *weight.shape[:2])
                result = np.empty((len(flat), len(weight), weight.shape[2]))
                np.matmul(flat.swapaxes(0, 1), weight, out=result.swapaxes(0, 1))
                multipliers = result.reshape(*multipliers.shape[:-1], -1)
        return multipliers.reshape(*multipliers.shape[:3], -1)

    def _backpropagate_rbf(self, rbf: RbfFeatures, design: np.ndarray) -> np.ndarray:
        points, reference_points = rbf.project_design(design), rbf.project_design(self._design)
        row = np.ascontiguousarray(rbf.compute_kernel(points).T)
        reference = np.ascontiguousarray(rbf.compute_kernel(reference_points).T)
        change = np.log(row)[:, None] - np.log(reference)
        slopes = row[:, None] - reference
        is_close = np.abs(change) < _MIN_EXPONENT_CHANGE
        if is_close.any():
            slopes[is_close], change[is_close] = (row[:, None] + reference)[is_close], 2
        slopes /= change
        # The exponent changes by (point - reference) . (2 center - point - reference).
        sums = points.T[:, None] + reference_points.T
        return np.array(
            [
                slopes @ (2 * heights[:, None] * rbf.centers)
                - (slopes @ heights)[:, :, None] * sums
                for heights in rbf.coefficients.T.astype(float)
            ]
        )
