"""The fitted stack. Every prediction goes through it."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import sklearn

from daskstack.class_registry import register_dataclass
from daskstack.combiners.base import Candidates, FittedCombiner, MetaFeatures
from daskstack.combiners.estimator import (
    FittedEstimatorCombiner,
    get_passthrough_features,
    hstack_features,
)
from daskstack.data.background import Background
from daskstack.data.features import Features
from daskstack.data.partition import ColumnRoles
from daskstack.data.schema import ColumnName, Schema
from daskstack.data.tables import Table
from daskstack.data.target import Target
from daskstack.errors import DataError, SettingError
from daskstack.intervals.model import IntervalModel
from daskstack.learners.base import Model
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.learners.sharded import get_required_columns
from daskstack.model.task import Task
from daskstack.numerics.losses import Loss

# The scikit-learn settings that change what an estimator returns, with their defaults.
SKLEARN_DEFAULTS = {
    "transform_output": "default",
    "sparse_interface": "spmatrix",
    "enable_metadata_routing": False,
}
# The arguments of `FittedCombiner.predict`.
_CombinerInputs = tuple[MetaFeatures, Table, int]
# By output column of batch scoring: its values, and a mask of the valid ones.
Scores = dict[str, tuple[np.ndarray, np.ndarray]]


@register_dataclass("stack")
@dataclass(frozen=True, eq=False)
class FittedStack:
    schema: Schema
    roles: ColumnRoles
    target: Target
    loss: Loss
    members: dict[str, Model]  # the combiner's and the best single model, in the user's order
    methods: dict[str, str]
    column_counts: dict[str, int]  # of each member's meta-features
    combiner: FittedCombiner
    passthrough: bool = False
    threshold: float | None = None
    rounds: dict[str, int] = field(default_factory=dict)  # chosen by early stopping
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    sklearn_config: dict[str, Any] = field(default_factory=SKLEARN_DEFAULTS.copy)  # as during fit
    monotone_constraints: dict[ColumnName, int] = field(default_factory=dict)
    intervals: IntervalModel | None = None

    def __post_init__(self) -> None:
        # A stack can come from a later scikit-learn, which has more settings.
        for key in self.sklearn_config.keys() - sklearn.get_config().keys():
            del self.sklearn_config[key]

    background: Background | None = None  # None if an earlier version saved the stack

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def task(self) -> Task:
        return Task((self.target,))

    @property
    def score_names(self) -> list[str]:
        classes = [] if self.target.classes is None else self.target.classes.tolist()
        return ["prediction", *(f"probability_{label}" for label in classes)]

    def get_required_columns(self, every_member: bool = False) -> list[ColumnName]:
        """Return the features that scoring reads. `every_member` includes the interval model."""
        names = self.members if every_member else self.combiner.members
        used = None if self.passthrough else get_required_columns(self.members[n] for n in names)
        if used is not None and every_member and self.intervals is not None:
            used |= self.intervals.columns
        return [name for name in self.schema.names if used is None or name in used]

    def require_intervals(self, coverage: Any, parameter: str) -> IntervalModel:
        """Raise unless the stack has intervals of this `coverage`, the value of `parameter`."""
        if self.target.n_classes:
            raise SettingError(
                f"{parameter}={coverage!r} needs a regression. A classifier's uncertainty is its "
                "predicted probability."
            )
        if self.intervals is None:
            raise SettingError(
                "This stack has no prediction intervals, because it was saved by a version "
                "without them or had too few out-of-fold rows with a weight. Fit it again."
            )
        self.intervals.check_coverage(coverage, parameter)
        return self.intervals

    def with_threshold(self, threshold: float | None) -> Self:
        """Caches and score directories go by `identity`, so it changes, but reproducibly."""
        identity = f"{self.identity.partition('_')[0]}_{threshold}"
        return replace(self, threshold=threshold, identity=identity)

    def has_method(self, method: str) -> bool:
        if isinstance(self.combiner, FittedEstimatorCombiner):
            return hasattr(self.combiner.estimator, method)
        return True

    def call_method(
        self, method: str, features: Features, meta: MetaFeatures | None = None, /, **options: Any
    ) -> Any:
        """Run `predict`, `predict_proba`, `decision_function` or `transform`.

        Here and below, `meta` holds the members' predictions if the caller already has them.
        """
        with sklearn.config_context(**self.sklearn_config):
            inputs = meta, passthrough, _ = self._run_members(features, method == "transform", meta)
            if method == "transform":
                return hstack_features(list(meta.values()), passthrough)
            _require_finite(meta)
            is_delegated = len(features) and (options or method == "decision_function")
            if is_delegated and isinstance(self.combiner, FittedEstimatorCombiner):
                return self.combiner.call_method(method, meta, passthrough, **options)
            if options:
                raise TypeError(f"predict() got unexpected arguments: {', '.join(options)}")
            combined = self._run_combiner(inputs)
            _require_finite({"final_estimator": combined})
            if method == "predict":
                return self._to_labels(inputs, combined)
        if method == "predict_proba":
            return combined
        scores = np.log(np.maximum(combined, 1e-300))
        return scores[:, 1] - scores[:, 0] if self.target.n_classes == 2 else scores

    def predict_scores(self, features: Features) -> Scores:
        prediction, probabilities, is_valid = self.predict_with_probabilities(features)
        columns = [prediction, *(() if probabilities is None else probabilities.T.copy())]
        return {n: (c, is_valid) for n, c in zip(self.score_names, columns, strict=False)}

    def predict_with_probabilities(
        self, features: Features, meta: MetaFeatures | None = None
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Return the prediction, any probabilities, and a mask of the rows with finite outputs."""
        with sklearn.config_context(**self.sklearn_config):
            meta, passthrough, row_count = self._run_members(features, meta=meta)
            is_valid = np.ones(row_count, bool)
            for values in meta.values():
                is_valid &= np.isfinite(values).all(axis=1)
            if not is_valid.all():  # an estimator as combiner may reject NaN
                meta = {name: np.where(is_valid[:, None], meta[name], 0) for name in meta}
            combined = self._run_combiner(inputs := (meta, passthrough, row_count))
            prediction = self._to_labels(inputs, combined)
        is_valid &= np.isfinite(combined).all(axis=1)
        has_probabilities = self.target.n_classes and self.has_method("predict_proba")
        return prediction, combined if has_probabilities else None, is_valid

    def predict_members(
        self, features: Features, meta: MetaFeatures | None = None
    ) -> dict[str, np.ndarray]:
        """Return the predictions of each member, of their average and of the stack."""
        with sklearn.config_context(**self.sklearn_config):
            inputs = meta, _, _ = self._run_members(features, True, meta)
            _require_finite(meta)
            combined = self._run_combiner(inputs)
        _require_finite({"final_estimator": combined})
        predictions = Candidates(self.methods, self.loss).to_predictions(meta, list(meta))
        baselines = {"average": np.mean(predictions, axis=0), "stack": combined}
        return dict(zip(meta, predictions, strict=True)) | baselines

    @cached_property
    def _predictors(self) -> dict[Sequence[str], MultiModelPredictor]:
        """By member names. Each compiles its trees on first use."""
        subsets = tuple(self.members), tuple(self.combiner.members)
        return {s: MultiModelPredictor({name: self.members[name] for name in s}) for s in subsets}

    def _run_members(
        self, features: Features, every_member: bool = False, meta: MetaFeatures | None = None
    ) -> _CombinerInputs:
        names = tuple(self.members if every_member else self.combiner.members)
        passthrough = get_passthrough_features(features) if self.passthrough else None
        if not len(features):
            return {name: np.empty((0, self.column_counts[name])) for name in names}, passthrough, 0
        meta = self._predictors[names].predict(features) if meta is None else meta
        return meta, passthrough, len(features)

    def _run_combiner(self, inputs: _CombinerInputs) -> np.ndarray:
        width = max(1, self.target.n_classes)
        return self.combiner.predict(*inputs) if inputs[2] else np.empty((0, width))

    def _to_labels(self, inputs: _CombinerInputs, combined: np.ndarray) -> np.ndarray:
        combiner, classes = self.combiner, self.target.classes
        if classes is None:
            return combined[:, 0]
        if self.threshold is not None:
            return classes[(combined[:, 1] >= self.threshold).astype(np.intp)]
        if isinstance(combiner, FittedEstimatorCombiner) and len(combined):
            # The estimator's decision rule, which for an SVM is not the most probable class.
            return classes[combiner.class_codes][combiner.predict_class_indices(*inputs[:2])]
        return classes[combined.argmax(axis=1)]


def _require_finite(outputs: dict[str, np.ndarray]) -> None:
    for name, values in outputs.items():
        if not np.isfinite(values).all():
            count = np.count_nonzero(~np.isfinite(values).all(axis=1))
            raise DataError(
                f"Model {name!r} predicted NaN or infinity for {count:,} of {len(values):,} rows. "
                "Check their features, or use predict_to_parquet, which writes nulls for them."
            )
