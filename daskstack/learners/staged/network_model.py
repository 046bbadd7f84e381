"""The fitted embedding network: an MLP, a linear term, and factorized pairs of fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import ColumnName, Schema
from daskstack.features.base import FeatureCache, FeatureTransform, aggregate_importances
from daskstack.features.crosses import Cross
from daskstack.learners.base import TransformModel
from daskstack.learners.builtin.link import Link

_BATCH_ROWS = 512
_ENCODE_BATCH_ROWS = 16_384
# Standardized values approach this bound smoothly.
_MAX_INPUT = 3.0


@register_dataclass("input_scaler")
@dataclass(frozen=True, eq=False)
class InputScaler:
    """Converts features to bounded inputs, and appends an indicator for some missing values."""

    low: np.ndarray
    high: np.ndarray
    log_unit: np.ndarray  # positive if the feature is replaced by log1p((x - low) / log_unit)
    center: np.ndarray
    scale: np.ndarray
    indicated: np.ndarray  # the indices of the features that have an indicator

    @property
    def columns(self) -> np.ndarray:
        """Each input's feature."""
        return np.append(np.arange(len(self.center)), self.indicated)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """`values` has the shape (features, rows), and so has the result, with its indicators."""
        is_missing = np.isnan(values)
        inputs = np.clip(values, self.low[:, None], self.high[:, None])
        for index in np.flatnonzero(self.log_unit):
            inputs[index] = np.log1p((inputs[index] - self.low[index]) / self.log_unit[index])
        inputs -= self.center[:, None]
        inputs /= self.scale[:, None]
        inputs[is_missing] = 0
        inputs /= np.sqrt(1 + np.square(inputs) / _MAX_INPUT**2)
        return np.vstack([inputs, is_missing[self.indicated]]) if len(self.indicated) else inputs


@register_dataclass("embedding_network")
@dataclass(frozen=True, eq=False)
class EmbeddingNetwork(TransformModel):
    numeric: tuple[FeatureTransform, ...]
    scaler: InputScaler
    lookups: tuple[Cross, ...]  # of one field each: the single fields, then the pairs
    row_maps: tuple[np.ndarray, ...]  # per lookup: each slot's row in `embeddings`
    single_count: int
    embeddings: np.ndarray
    weights: tuple[np.ndarray, ...]  # (inputs, outputs) per layer; the last is the linear term
    biases: tuple[np.ndarray, ...]
    link: Link

    def predict_cached(self, cache: FeatureCache) -> np.ndarray:
        # In float32, a row's score would depend on its position in the batch.
        weights, biases, _ = self._float64_parameters
        scores = [run_layers(weights, biases, inputs)[-1] for inputs in self.iter_inputs(cache)]
        return self.link.to_meta_features(np.vstack([np.empty((0, len(biases[-1]))), *scores]))

    def iter_inputs(self, cache: FeatureCache) -> Iterator[np.ndarray]:
        """Yield batches of the first layer's input, of shape (rows, inputs)."""
        from daskstack.learners.staged.network_kernels import gather_embeddings

        row_count, embeddings = len(cache.features), self._float64_parameters[2]
        columns = [cache(feature) for feature in self.numeric]
        slots = [cache(lookup) for lookup in self.lookups]
        for start in range(0, row_count, _BATCH_ROWS):
            rows, count = slice(start, start + _BATCH_ROWS), min(_BATCH_ROWS, row_count - start)
            values = np.array([column[rows] for column in columns], float).reshape(-1, count)
            inputs, numeric = np.empty((count, len(self.weights[0]))), self.scaler.transform(values)
            inputs[:, : len(numeric)] = numeric.T
            found = np.empty((count, len(slots)), np.int32)
            for index, row_map in enumerate(self.row_maps):
                found[:, index] = row_map[slots[index][rows]]
            gather_embeddings(found, embeddings, self.single_count, len(numeric), inputs)
            yield inputs

    def list_input_sources(self) -> list[tuple[FeatureTransform, ...]]:
        """Return the feature of each of the first layer's inputs, or the two fields of a pair."""
        size, fields = self.embeddings.shape[1], [lookup.parts[0] for lookup in self.lookups]
        sources = [self.numeric[index] for index in self.scaler.columns]
        sources += [field for field in fields[: self.single_count] for _ in range(size)]
        paired = fields[self.single_count :]
        return [*((source,) for source in sources), *zip(paired[::2], paired[1::2], strict=True)]

    @property
    def transforms(self) -> list[FeatureTransform]:
        return [*self.numeric, *dict.fromkeys(lookup.parts[0] for lookup in self.lookups)]

    @property
    def scoring_cost(self) -> float:
        input_cost = sum(15 + feature.cost for feature in self.transforms)
        return input_cost + 0.07 * sum(weight.size for weight in self.weights)

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        """The norm of each input's outgoing weights."""
        norms = np.linalg.norm(np.hstack([self.weights[0], self.weights[-1]]), axis=1)
        sources = self.list_input_sources()
        counts = np.array(list(map(len, sources)), int)
        features = [feature for each in sources for feature in each]
        return aggregate_importances(features, np.repeat(norms / counts, counts))

    @cached_property
    def _float64_parameters(self) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        weights, biases = (
            [a.astype(float) for a in arrays] for arrays in (self.weights, self.biases)
        )
        return weights, biases, self.embeddings.astype(float)


def run_layers(
    weights: Sequence[np.ndarray], biases: Sequence[np.ndarray], inputs: np.ndarray
) -> list[np.ndarray]:
    """Return each layer's input, then the scores, which include the linear term."""
    from daskstack.learners.staged.network_kernels import add_bias_and_rectify

    activations = [inputs]
    for layer, bias in enumerate(biases[:-1]):
        activations.append(activations[-1] @ weights[layer])
        add_bias_and_rectify(activations[-1], bias)
    return [*activations, activations[-1] @ weights[-2] + biases[-1] + inputs @ weights[-1]]
