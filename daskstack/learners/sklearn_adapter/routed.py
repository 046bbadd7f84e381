"""A user's estimator that gets the fit parameters which it requests through metadata routing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskstack.data.block import Labels
from daskstack.learners.sklearn_adapter.learner import SklearnLearner


@dataclass(frozen=True)
class RowValues:
    """Stands for the values of the metadata `name` in the rows of one fit."""

    name: str


SAMPLE_WEIGHT = RowValues("sample_weight")


@dataclass(frozen=True)
class RoutedArguments:
    values: Mapping[str, Any]  # by keyword of the estimator's `fit`
    # False if the user passed no weights. Those of `max_train_rows` then need no request.
    routes_weights: bool

    def resolve_values(self, labels: Labels) -> dict[str, Any]:
        weight = None if self.routes_weights else labels.weight
        arguments = {} if weight is None else {"sample_weight": weight}
        return arguments | {key: _resolve(value, labels) for key, value in self.values.items()}


def _resolve(value: Any, labels: Labels) -> Any:
    if not isinstance(value, RowValues):
        return value
    if value == SAMPLE_WEIGHT:
        return labels.weight
    assert labels.metadata is not None
    return np.ascontiguousarray(labels.metadata[value.name])


@dataclass(frozen=True, eq=False)
class RoutedLearner(SklearnLearner):
    arguments: RoutedArguments = field(kw_only=True)

    strategies = ("whole", "sharded")

    def get_fit_arguments(self, estimator: Any, labels: Labels) -> dict[str, Any]:
        if type(estimator) is not type(self.estimator):  # the stand-in for a single class
            return {}
        return self.arguments.resolve_values(labels)
