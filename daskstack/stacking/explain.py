"""Explanations as tasks: the training sample behind them, `explain` and reason codes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from daskstack.data.background import Background
from daskstack.data.features import Features
from daskstack.errors import SettingError
from daskstack.execution.dataset import Dataset
from daskstack.execution.row_sample import draw_sample
from daskstack.explanations.stack_explainer import explain_rows, get_explainer
from daskstack.learners.base import TaskSpec
from daskstack.model.stack import FittedStack
from daskstack.stacking.extra_columns import ExtraColumns
from daskstack.stacking.prediction import RowFunction

_REASON_BATCH_VALUES = 2_000_000


def compute_background(dataset: Dataset, task: TaskSpec) -> Background:
    return Background.from_sample(draw_sample(dataset, task.seed))


@dataclass(frozen=True)
class Explain(RowFunction):
    class_index: int | None

    name = "explain"
    batch_rows = 4_096

    def __call__(self, stack: FittedStack, features: Features) -> np.ndarray:
        return explain_rows(stack, features, self.class_index)


@dataclass(frozen=True)
class ReasonColumns(ExtraColumns):
    """The names and contributions of each row's `count` features of largest magnitude."""

    count: int

    @property
    def job_key(self) -> dict[str, Any]:
        return {"reasons": int(self.count)}

    def get_names(self, stack: FittedStack) -> list[str]:
        feature_count = len(stack.schema.columns)
        is_integer = isinstance(self.count, Integral) and not isinstance(self.count, bool)
        if not (is_integer and 0 < self.count <= feature_count):
            raise SettingError(
                f"reasons must be an integer from 0 to {feature_count}, the number of features, "
                f"not {self.count!r}."
            )
        get_explainer(stack)  # raises if the stack cannot be explained
        return [f"{kind}_{i + 1}" for i in range(self.count) for kind in ("reason", "contribution")]

    def compute(
        self, stack: FittedStack, features: Features, prediction: np.ndarray
    ) -> list[np.ndarray]:
        names = np.array(list(map(str, stack.schema.names)), object)
        indices = np.zeros((self.count, len(features)), np.intp)
        contributions = np.zeros(indices.shape)
        valid = np.flatnonzero(stack.predict_with_probabilities(features)[2])
        size = max(1, _REASON_BATCH_VALUES // len(names))
        for rows in np.split(valid, range(size, len(valid), size)):
            values = explain_rows(stack, features.take(rows), None)[:, :-1]
            largest = np.argsort(-np.abs(values), axis=1, kind="stable")[:, : self.count]
            indices[:, rows] = largest.T
            contributions[:, rows] = np.take_along_axis(values, largest, axis=1).T
        return [
            column for pair in zip(names[indices], contributions, strict=True) for column in pair
        ]
