"""Adapters that expose a fitted stack's base models and combiner as scikit-learn estimators."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from daskstack.combiners.base import WeightedCombiner
from daskstack.data.features import StoredFeatures
from daskstack.model.stack import FittedStack
from daskstack.numerics.losses import to_prediction


def _has_classes(component: _FittedComponent) -> bool:
    return bool(component.stack.target.n_classes)


@dataclass(eq=False, repr=False)
class _FittedComponent(BaseEstimator):
    """Predicts classes as codes 0, 1, ..., like the base models of scikit-learn's stack."""

    stack: FittedStack

    def _predict_matrix(self, X: Any) -> np.ndarray:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return True

    @property
    def classes_(self) -> np.ndarray:
        if not _has_classes(self):
            raise AttributeError("A regressor has no classes_.")
        return np.arange(self.stack.target.n_classes)

    def predict(self, X: Any) -> np.ndarray:
        prediction = self._predict_matrix(X)
        return prediction.argmax(axis=1) if _has_classes(self) else prediction[:, 0]

    @available_if(_has_classes)
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._predict_matrix(X)


@dataclass(eq=False, repr=False)
class Member(_FittedComponent):
    """A base model that needs encoded features. It predicts with its library's implementation."""

    name: str

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"Member({self.name!r})"

    @property
    def booster_(self) -> Any:
        return self.stack.members[self.name].booster  # type: ignore[attr-defined]

    @property
    def feature_importances_(self) -> np.ndarray:
        importances = self.stack.members[self.name].get_importances(self.stack.schema)
        return np.array([importances.get(name, 0.0) for name in self.stack.schema.names])

    def _predict_matrix(self, X: Any) -> np.ndarray:
        stack = self.stack
        features = StoredFeatures(stack.schema, stack.schema.validate_input(X))
        with sklearn.config_context(**stack.sklearn_config):
            meta = stack.members[self.name].predict(features)
        return to_prediction(meta, stack.methods[self.name], stack.target.n_classes)


class WeightedSumEstimator(_FittedComponent):
    """The linear combiner. Its input is the result of the stack's ``transform``."""

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"WeightedSum({dict(zip(self.stack.members, self.coef_.tolist(), strict=True))})"

    @property
    def _combiner(self) -> WeightedCombiner:
        assert isinstance(self.stack.combiner, WeightedCombiner)
        return self.stack.combiner

    @property
    def coef_(self) -> np.ndarray:
        weights = dict(zip(self._combiner.methods, self._combiner.weights, strict=True))
        return np.array([weights[name] for name in self.stack.members])

    @property
    def intercept_(self) -> float | np.ndarray:
        n_classes, values = self.stack.target.n_classes, self._combiner.intercept
        intercept = np.zeros(max(1, n_classes))
        if values is not None:
            intercept[-len(values) :] = values
        return intercept if n_classes else float(intercept[0])

    @property
    def calibration_(self) -> pd.DataFrame | None:
        """What each class's log-probability and probability add to every score; None if unused."""
        if self._combiner.calibration is None:
            return None
        classes = np.asarray(self.stack.target.classes).tolist()
        terms = [*product(("log_probability", "probability"), classes), ("intercept", "")]
        index = pd.MultiIndex.from_tuples(terms, names=["term", "class"])
        return pd.DataFrame(self._combiner.calibration, index, classes)

    def _predict_matrix(self, X: Any) -> np.ndarray:
        matrix, counts = np.asarray(X, dtype=float), self.stack.column_counts
        columns = np.split(matrix, np.cumsum(list(counts.values()))[:-1], axis=1)
        return self._combiner.predict(dict(zip(counts, columns, strict=True)), None, len(matrix))
