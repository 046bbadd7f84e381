"""Maps the contributions of derived features back to their source columns."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from daskstack.data.features import Features
from daskstack.explanations.permutation import compute_permutation_shap
from daskstack.features.base import FeatureCache, FeatureTransform


class SourceMapper:
    """Holds one batch of rows, and what the members of a stack compute from it in common."""

    def __init__(self, features: Features, references: Features | None) -> None:
        """Without `references`, the columns of a derived feature get equal shares."""
        self.cache, self._references = FeatureCache(features), references
        self._indices = {name: index for index, name in enumerate(features.schema.names)}
        self._shares: dict[FeatureTransform, np.ndarray] = {}

    def map_to_columns(self, values: np.ndarray, inputs: Sequence[FeatureTransform]) -> np.ndarray:
        """Convert shape (outputs, rows, inputs) to (outputs, rows, columns of the schema)."""
        by_input = np.ascontiguousarray(values.transpose(2, 0, 1))
        totals = np.zeros((len(self._indices), *values.shape[:2]))
        for transform, contributions in zip(inputs, by_input, strict=True):
            if len(transform.columns) == 1:
                totals[self._indices[transform.columns[0]]] += contributions
                continue
            if transform not in self._shares:
                self._shares[transform] = self._compute_shares(transform)
            for name, share in zip(transform.columns, self._shares[transform].T, strict=True):
                totals[self._indices[name]] += share * contributions
        return totals.transpose(1, 2, 0)

    def _compute_shares(self, transform: FeatureTransform) -> np.ndarray:
        """Weight each column by its Shapley value in `transform`, if that has the total's sign.

        With equal shares, a column would get half of its partner's effect even if it has none.
        """
        features, names = self.cache.features, transform.columns
        effects = np.zeros((len(features), len(names)))
        if self._references is not None:
            function = partial(_compute_finite_values, transform)
            effects = compute_permutation_shap(function, features, self._references, names).values[
                0
            ]
        effects = np.maximum(effects * np.sign(effects.sum(axis=1, keepdims=True)), 0)
        effects[~effects.any(axis=1)] = 1
        return effects / effects.sum(axis=1, keepdims=True)


def _compute_finite_values(transform: FeatureTransform, features: Features) -> np.ndarray:
    values = np.clip(transform.compute(FeatureCache(features)), -1e300, 1e300, dtype=float)
    return np.nan_to_num(values)[:, None]
