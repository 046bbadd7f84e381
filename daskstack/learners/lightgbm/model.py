"""The configuration of a LightGBM fit and the trained model. LightGBM is imported on first use."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.schema import ColumnName, Schema
from daskstack.features.base import FeatureCache, FeatureTransform, aggregate_importances
from daskstack.learners.base import KernelTrees, TransformModel, scale_rounds
from daskstack.trees import from_lightgbm


@dataclass(frozen=True)
class BoosterConfig:
    inputs: tuple[FeatureTransform, ...]
    parameters: dict[str, Any]  # under LightGBM's main names
    rounds: int
    patience: int | None = None  # None disables early stopping
    estimator: Any = None  # the user's unfitted estimator; None for a built-in model
    max_rounds: int | None = None  # also limits a refit, which can otherwise exceed `rounds`


@cache
def get_parameter_aliases() -> dict[str, str]:
    """Map every parameter name to its main name, in LightGBM's order of precedence."""
    from lightgbm.basic import _ConfigAliases

    aliases = _ConfigAliases._get_all_param_aliases()
    return {alias: main_name for main_name, names in aliases.items() for alias in names}


def resolve_aliases(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return an `LGBMModel`'s parameters under their main names, with the values that it uses."""
    aliases = get_parameter_aliases()
    names = [name for name in aliases if name in parameters]
    # The scikit-learn wrapper lets any alias override these two.
    names.sort(key=lambda name: name in ("n_estimators", "objective"))
    names += [name for name in parameters if name not in aliases]
    return {aliases.get(k, k): parameters[k] for k in reversed(names) if parameters[k] is not None}


def sanitize_names(names: Iterable[Any]) -> list[str]:
    """Return unique feature names without the characters that LightGBM or XGBoost reject."""
    unique: dict[str, None] = {}
    for index, name in enumerate(names):
        name = re.sub(r'[\s\0",:<\[\]{}]', "_", name) if isinstance(name, str) else ""
        while not name or name in unique:
            name = f"{name or 'Column'}_{index}"
        unique[name] = None
    return list(unique)


@register_dataclass("booster")
@dataclass(frozen=True, eq=False)
class BoosterModel(TransformModel):
    text: str
    inputs: tuple[FeatureTransform, ...]
    gains: np.ndarray  # total split gain of each input
    tree_count: int
    rounds: int
    early_stopping_row_count: int | None = None  # training rows, if early stopping set `rounds`
    estimator: Any = None  # the user's unfitted estimator; None for a built-in model

    @cached_property
    def booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text)

    def predict_cached(self, cache: FeatureCache) -> np.ndarray:
        matrix = np.zeros((len(cache.features), len(self.inputs)))
        matrix[:, self._used_indices] = cache.to_matrix(self.transforms)
        return self.booster.predict(matrix, num_threads=1).reshape(len(matrix), -1)

    @property
    def transforms(self) -> list[FeatureTransform]:
        return [self.inputs[index] for index in self._used_indices]

    @property
    def n_trees(self) -> int:
        return self.tree_count

    @cached_property
    def kernel_trees(self) -> KernelTrees | None:
        forest = from_lightgbm(self.text)
        return None if forest is None else KernelTrees(forest, self.inputs)

    @property
    def scoring_cost(self) -> float | None:
        if self.kernel_trees is None:
            return None
        return self.kernel_trees.forest.cost + sum(feature.cost for feature in self.transforms)

    def get_refit_rounds(self, row_count: int) -> int | None:
        return scale_rounds(self.rounds, self.early_stopping_row_count, row_count)

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        return aggregate_importances(self.inputs, self.gains)

    def to_estimator(self, schema: Schema) -> Any:
        if self.estimator is None or not schema.is_numeric:
            return None
        fitted = copy.deepcopy(self.estimator)
        fitted._Booster, fitted.fitted_ = self.booster, True
        fitted._n_features = fitted._n_features_in = len(self.inputs)
        fitted._best_iteration = 0
        fitted._fitted_with_feature_names = all(isinstance(name, str) for name in schema.names)
        # Before LightGBM 4.7, a booster that is loaded from text has no `params`.
        fitted._objective = fitted._objective or re.findall(r"\[objective: (.*)\]", self.text)[-1]
        if hasattr(fitted, "predict_proba"):
            from sklearn.preprocessing import LabelEncoder

            fitted._n_classes = max(2, self.booster.num_model_per_iteration())
            fitted._classes = np.arange(fitted._n_classes)
            fitted._le = LabelEncoder().fit(fitted._classes)
        return fitted

    @cached_property
    def _used_indices(self) -> list[int]:
        """The indices of the inputs that any tree splits on."""
        if self.kernel_trees is None:
            return list(range(len(self.inputs)))
        return self.kernel_trees.forest.used_features.tolist()


@register_dataclass("scaled_booster")
@dataclass(frozen=True, eq=False)
class ScaledBoosterModel(BoosterModel):
    target_offset: float = 0.0
    target_scale: float = 1.0

    def predict_cached(self, cache: FeatureCache) -> np.ndarray:
        return self.target_offset + self.target_scale * super().predict_cached(cache)

    @cached_property
    def kernel_trees(self) -> KernelTrees | None:
        if (forest := from_lightgbm(self.text)) is None:
            return None
        forest = replace(forest, output_offset=self.target_offset, output_scale=self.target_scale)
        return KernelTrees(forest, self.inputs)
