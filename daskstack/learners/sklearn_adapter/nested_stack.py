"""A daskstack stack as a member of another. Each of its fits runs inside one task."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskstack.data.block import BlockStream
from daskstack.learners.base import FitOptions, Learner, Model, TaskSpec
from daskstack.learners.sklearn_adapter.inputs import ClassEncoder
from daskstack.learners.sklearn_adapter.learner import EstimatorModel, SklearnLearner

# Five folds of 80% of the rows, and the refit.
_FIT_COUNT = 5


@dataclass(frozen=True, eq=False)
class NestedStackLearner(SklearnLearner):
    members: tuple[Learner, ...] = ()  # for the cost estimates

    def create_estimator(self, task: TaskSpec, y: np.ndarray) -> tuple[Any, ClassEncoder | None]:
        stack, encoder = super().create_estimator(task, y)
        if getattr(stack, "categorical", ()) is None:
            # The outer stack's `categorical` columns arrive as numbers or dates.
            columns = [column for column in task.schema.columns if column.is_categorical]
            stack.categorical = [c.name for c in columns if not c.is_stored_as_text] or None
        return stack, encoder

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        model = super().fit(rows, options)
        assert isinstance(model, EstimatorModel)
        # A copy omits the out-of-fold arrays, which reference the training rows.
        return replace(model, estimator=copy.copy(model.estimator))

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        task = replace(task, row_count=row_count)
        fit_bytes = max(m.estimate_memory(task, row_count, m.strategies[0]) for m in self.members)
        oof_bytes = 24 * row_count * task.n_outputs * len(self.members)
        return super().estimate_memory(task, row_count, strategy) + fit_bytes + oof_bytes

    def estimate_model_memory(self, task: TaskSpec, row_count: int) -> int:
        return sum(member.estimate_model_memory(task, row_count) for member in self.members)

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        return _FIT_COUNT * sum(member.estimate_seconds(task, row_count) for member in self.members)
