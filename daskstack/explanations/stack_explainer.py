"""Combines the members' contributions into contributions to the stack's output."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np
import pandas as pd
import sklearn

from daskstack.combiners.base import CALIBRATION_FLOOR, FittedCombiner, WeightedCombiner
from daskstack.data.features import Features, StoredFeatures
from daskstack.data.schema import Column, Schema
from daskstack.explanations.attribution import Attribution
from daskstack.explanations.members import (
    FunctionExplainer,
    References,
    TreeExplainer,
    create_member_explainer,
)
from daskstack.explanations.permutation import compute_permutation_shap
from daskstack.explanations.source_columns import SourceMapper
from daskstack.model.stack import FittedStack
from daskstack.numerics.losses import Loss, to_prediction

# Per row, for each model on the general path.
MAX_EVALUATIONS = 512
_DERIVED_FEATURE_REFERENCES = 8
_COMBINER_PERMUTATIONS = 8
_MAX_BATCH_ROWS, _MAX_BATCH_VALUES = 4_096, 2_000_000
# A smaller difference between a row's sum and the stack's output is rounding error.
_TOLERANCE = 1e-7


class StackExplainer:
    """The outputs are the prediction, the log-odds, or each class's log-probability."""

    def __init__(self, stack: FittedStack, max_evaluations: int = MAX_EVALUATIONS) -> None:
        # A copy without cached properties, so that `get_explainer` creates no reference cycle.
        self._stack = replace(stack)
        references = References(stack.schema, stack.background)
        self._derived_references = self._whole_stack = None
        if stack.background is not None:
            self._derived_references = references.get_rows(_DERIVED_FEATURE_REFERENCES, "")
        if stack.passthrough and not isinstance(stack.combiner, WeightedCombiner):
            subject = "a stack with passthrough=True"
            self._whole_stack = FunctionExplainer(None, references, subject, max_evaluations)
            self.evaluations_per_row = self._whole_stack.evaluations_per_row
            return
        self._members = {
            name: create_member_explainer(name, stack.members[name], references, max_evaluations)
            for name in stack.combiner.members
        }
        counts = [member.evaluations_per_row for member in self._members.values()]
        self.evaluations_per_row = max(counts, default=0)

    def iter_attributions(self, features: Features) -> Iterator[tuple[slice, Attribution]]:
        """Yield one batch of rows at a time, because each has an array per class."""
        row_values = len(features.schema.columns) * max(1, self._stack.target.n_classes)
        size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // row_values))
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            with sklearn.config_context(**self._stack.sklearn_config):
                attribution = self._attribute_batch(features.take(rows))
            yield rows, attribution

    def _attribute_batch(self, features: Features) -> Attribution:
        stack, batch = self._stack, SourceMapper(features, self._derived_references)
        if self._whole_stack is not None:
            return self._whole_stack.attribute(partial(compute_outputs, stack), features)
        if not isinstance(stack.combiner, WeightedCombiner):
            parts = {
                name: each.attribute(batch, np.asarray) for name, each in self._members.items()
            }
            return _apply_combiner(stack.combiner, stack.loss, parts)
        if stack.combiner.intercept is None:
            return self._attribute_mixture(stack.combiner, batch)
        score = Attribution.from_constant(
            stack.combiner.intercept, len(features), len(stack.schema.columns)
        )
        for name, weight in _get_weights(stack.combiner).items():
            score += self._attribute_link_scores(name, batch).apply_affine(weight)
        if stack.combiner.calibration is not None:
            score = _apply_calibration(score, stack.combiner.calibration)
        if stack.loss.n_classes:
            return score.apply_log_softmax() if stack.loss.n_classes > 2 else score
        return score.apply_elementwise(stack.loss.apply_inverse_link)

    def _attribute_link_scores(self, name: str, batch: SourceMapper) -> Attribution:
        explainer, loss = self._members[name], self._stack.loss
        if (
            len(self._members) == 1
            and loss.n_classes == 2
            and isinstance(explainer, TreeExplainer)
            and explainer.forest.inverse_link == "sigmoid"
        ):
            # Exactly the library's TreeSHAP. The effect of the combiner's probability floor then
            # goes to the base value, and not into a factor on the contributions.
            return explainer.attribute_raw_scores(batch)
        return explainer.attribute(batch, lambda meta: loss.apply_link(self._convert(name, meta)))

    def _attribute_mixture(self, combiner: WeightedCombiner, batch: SourceMapper) -> Attribution:
        weights, class_count = _get_weights(combiner), combiner.loss.n_classes
        terms = (
            self._members[name].attribute(batch, partial(self._convert, name)).apply_affine(weight)
            for name, weight in weights.items()
        )
        mixture = reduce(add, terms)
        if not class_count:
            return mixture
        logs = mixture.apply_affine(1 / sum(weights.values())).apply_elementwise(_compute_log)
        return logs.apply_matrix(np.array([[-1.0, 1.0]])) if class_count == 2 else logs

    def _convert(self, name: str, meta: np.ndarray) -> np.ndarray:
        loss = self._stack.loss
        return loss.clip_prediction(to_prediction(meta, self._stack.methods[name], loss.n_classes))


def get_explainer(stack: FittedStack) -> StackExplainer:
    """Return the stack's explainer, which is built once per process and never pickled."""
    if "_explainer" not in vars(stack):
        vars(stack)["_explainer"] = StackExplainer(stack)
    return vars(stack)["_explainer"]


def explain_rows(stack: FittedStack, features: Features, class_index: int | None) -> np.ndarray:
    """Return one column per feature, then the base value. None selects the predicted class."""
    # Predicting first rejects the rows that `predict` rejects, with the same errors.
    outputs, indices = compute_outputs(stack, features), np.zeros(len(features), np.intp)
    if stack.target.n_classes > 2:
        indices += get_predicted_classes(stack, features) if class_index is None else class_index
    result = np.empty((len(features), len(stack.schema.columns) + 1), order="F")
    for rows, attribution in get_explainer(stack).iter_attributions(features):
        result[rows, :-1] = attribution.values[indices[rows], np.arange(len(indices[rows]))]
        result[rows, -1] = attribution.base[indices[rows]]
    # The contributions miss only rounding, and the floors that keep logarithms finite.
    residuals = outputs[np.arange(len(features)), indices] - result.sum(axis=1)
    result[:, -1] += np.where(np.abs(residuals) > _TOLERANCE, residuals, 0)
    result *= -1 if stack.target.n_classes == 2 and class_index == 0 else 1
    return np.add(result, 0.0, out=result)  # turns -0.0 into 0.0


def compute_outputs(stack: FittedStack, features: Features) -> np.ndarray:
    if not stack.target.n_classes:
        return stack.call_method("predict", features)[:, None]
    return _to_outputs(stack.call_method("predict_proba", features))


def get_predicted_classes(stack: FittedStack, features: Features) -> np.ndarray:
    return pd.Index(stack.target.classes).get_indexer(stack.call_method("predict", features))


def _to_outputs(probabilities: np.ndarray) -> np.ndarray:
    logs = _compute_log(probabilities)
    return np.diff(logs) if logs.shape[1] == 2 else logs


def _compute_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, 1e-300))


def _get_weights(combiner: WeightedCombiner) -> dict[str, float]:
    weights = dict(zip(combiner.methods, combiner.weights.tolist(), strict=True))
    return {name: weights[name] for name in combiner.members}


def _apply_calibration(score: Attribution, calibration: np.ndarray) -> Attribution:
    """Mirrors `to_calibration_features`, whose last feature is a constant."""
    probabilities = score.apply_softmax()
    logs = probabilities.apply_elementwise(lambda p: np.log(p + CALIBRATION_FLOOR))
    correction = Attribution.concat_outputs([logs, probabilities]).apply_matrix(calibration[:-1].T)
    return score + correction.apply_affine(1.0, calibration[-1])


def _apply_combiner(
    combiner: FittedCombiner, loss: Loss, members: dict[str, Attribution]
) -> Attribution:
    """Chain any combiner: each meta-feature's Shapley value is divided among its contributions.

    The reference is the members' base values. A linear combiner multiplies by its coefficients.
    """
    meta = Attribution.concat_outputs(list(members.values()))
    bounds = np.cumsum([len(member.base) for member in members.values()])[:-1]
    schema = Schema(tuple(Column(i, "number", "float64") for i in range(len(meta.base))), "array")

    def predict(rows: Features) -> np.ndarray:
        by_member = dict(zip(members, np.split(rows.to_table(), bounds, axis=1), strict=True))
        combined = combiner.predict(by_member, None, len(rows))
        return _to_outputs(combined) if loss.n_classes else combined

    ends, references = meta.get_secant_ends(), np.tile(meta.base, (_COMBINER_PERMUTATIONS, 1))
    outer = compute_permutation_shap(
        predict, StoredFeatures(schema, ends), StoredFeatures(schema, references)
    )
    slopes = outer.values / (ends - meta.base)
    return Attribution(outer.base, np.einsum("krm,mrf->krf", slopes, meta.values))
