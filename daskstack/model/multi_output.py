"""A fitted stack with several outputs: one `FittedStack` for each, scored in one pass."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import sklearn

from daskstack.class_registry import register_dataclass
from daskstack.combiners.base import MetaFeatures
from daskstack.combiners.estimator import get_passthrough_features, hstack_features
from daskstack.data.features import Features
from daskstack.data.partition import ColumnRoles
from daskstack.data.schema import ColumnName, Schema
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.model.stack import FittedStack, Scores
from daskstack.model.task import Task

# The derived features of all outputs are in memory together, so their rows are limited.
_BATCH_VALUES = 1 << 24
_MIN_BATCH_ROWS = 4_096


@register_dataclass("multi_output_stack")
@dataclass(frozen=True, eq=False)
class MultiOutputStack:
    task: Task
    roles: ColumnRoles
    outputs: tuple[FittedStack, ...]  # in the order of `task.output_keys`

    def __post_init__(self) -> None:
        # Loading decodes one copy per output, each of which would build its own lookup tables.
        for output in self.outputs:
            object.__setattr__(output, "schema", self.schema)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def identity(self) -> str:
        identities = " ".join(output.identity for output in self.outputs)
        return hashlib.sha256(identities.encode()).hexdigest()[:32]

    @property
    def schema(self) -> Schema:
        return self.outputs[0].schema

    @property
    def passthrough(self) -> bool:
        return self.outputs[0].passthrough

    @property
    def sklearn_config(self) -> dict[str, Any]:
        return self.outputs[0].sklearn_config

    @cached_property
    def meta_feature_order(self) -> list[tuple[str, int]]:
        """The member and output index of each column of `transform`, by member first."""
        names = dict.fromkeys(name for output in self.outputs for name in output.members)
        outputs = list(enumerate(self.outputs))
        return [(name, i) for name in names for i, output in outputs if name in output.members]

    @property
    def column_counts(self) -> dict[str, int]:
        names, order = self.task.output_names, self.meta_feature_order
        return {f"{name}_{names[i]}": self.outputs[i].column_counts[name] for name, i in order}

    @property
    def score_names(self) -> list[str]:
        prefixes = ["prediction", "probability"][: 1 + self._has_probabilities]
        return [f"{prefix}_{name}" for prefix in prefixes for name in self.task.output_names]

    def get_required_columns(self, every_member: bool = False) -> list[ColumnName]:
        used = {name for each in self.outputs for name in each.get_required_columns(every_member)}
        return [name for name in self.schema.names if name in used]

    def call_method(self, method: str, features: Features, **options: Any) -> Any:
        """Like `FittedStack.call_method`, with one column per output."""
        if options:
            raise TypeError(f"With several outputs, {method} takes no {', '.join(options)}.")
        metas = self.predict_meta_features(features, every_member=method == "transform")
        if method == "transform":
            columns = [metas[index][name] for name, index in self.meta_feature_order]
            passthrough = get_passthrough_features(features) if self.passthrough else None
            return hstack_features(columns, passthrough)
        pairs = zip(self.outputs, metas, strict=True)
        columns = [output.call_method(method, features, meta) for output, meta in pairs]
        if method == "predict":
            return np.stack(
                self.task.reorder_by_quantile(columns, columns), 1, dtype=self.task.prediction_dtype
            )
        return np.column_stack([c[:, 1] if method == "predict_proba" else c for c in columns])

    def predict_scores(self, features: Features) -> Scores:
        """A model's NaN or infinity invalidates only the columns of its target."""
        pairs = zip(self.outputs, self.predict_meta_features(features), strict=True)
        results = [output.predict_with_probabilities(features, meta) for output, meta in pairs]
        columns, probabilities, masks = map(list, zip(*results, strict=True))
        if self.task.quantiles:
            columns = self.task.reorder_by_quantile(columns, columns)
            by_target = np.reshape(
                masks, (len(self.task.targets), len(self.task.quantiles), len(features))
            )
            masks = [by_target[index].all(axis=0) for index in self.task.target_indices]
        if self._has_probabilities:
            columns, masks = columns + [values[:, 1].copy() for values in probabilities], masks * 2
        return dict(zip(self.score_names, zip(columns, masks, strict=True), strict=True))

    def predict_unsorted_outputs(self, features: Features) -> list[np.ndarray]:
        """Return each output's own predictions, whose quantiles can cross."""
        pairs = zip(self.outputs, self.predict_meta_features(features), strict=True)
        return [output.predict_with_probabilities(features, meta)[0] for output, meta in pairs]

    def predict_members(self, features: Features) -> list[dict[str, np.ndarray]]:
        """Return `FittedStack.predict_members` of each output, with uncrossed quantiles."""
        pairs = zip(self.outputs, self.predict_meta_features(features, True), strict=True)
        results = [output.predict_members(features, meta) for output, meta in pairs]
        stacks = [result["stack"] for result in results]
        columns = self.task.reorder_by_quantile([values[:, 0] for values in stacks], stacks)
        for result, values in zip(results, columns, strict=True):
            result["stack"] = values
        return results

    def predict_meta_features(
        self, features: Features, every_member: bool = False
    ) -> list[MetaFeatures]:
        """Return each output's meta-features. Shared transforms are computed and binned once."""
        keys, predictor = self._predictors[every_member]
        with sklearn.config_context(**self.sklearn_config):
            batches = [predictor.predict(rows, len(features)) for rows in self._split(features)]
        metas: list[dict[str, np.ndarray]] = [{} for _ in self.outputs]
        for key, (name, index) in keys.items():
            empty = np.empty((0, self.outputs[index].column_counts[name]))
            parts = [batch.pop(key) for batch in batches] or [empty]
            metas[index][name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return list(metas)

    @property
    def _has_probabilities(self) -> bool:
        return self.task.is_classification and self.outputs[0].has_method("predict_proba")

    @cached_property
    def _predictors(self) -> dict[bool, tuple[dict[str, tuple[str, int]], MultiModelPredictor]]:
        """By `every_member`: the member and output index of each key, and the predictor."""
        predictors = {}
        for every_member in (False, True):
            keys = {
                f"{index}:{name}": (name, index)
                for index, output in enumerate(self.outputs)
                for name in (output.members if every_member else output.combiner.members)
            }
            models = {key: self.outputs[index].members[name] for key, (name, index) in keys.items()}
            predictors[every_member] = keys, MultiModelPredictor(models)
        return predictors

    @cached_property
    def _batch_rows(self) -> int:
        models = (model for output in self.outputs for model in output.members.values())
        width = len({transform for model in models for transform in model.transforms})
        return max(_MIN_BATCH_ROWS, _BATCH_VALUES // max(1, width))

    def _split(self, features: Features) -> Iterator[Features]:
        size = self._batch_rows
        for start in range(0, len(features), size):
            yield features if len(features) <= size else features.take(slice(start, start + size))


AnyStack: TypeAlias = FittedStack | MultiOutputStack


def list_outputs(stack: AnyStack) -> tuple[FittedStack, ...]:
    return stack.outputs if isinstance(stack, MultiOutputStack) else (stack,)


def require_intervals(stack: AnyStack, coverage: Any, parameter: str) -> None:
    for output in list_outputs(stack):
        output.require_intervals(coverage, parameter)
