"""Metrics of a stack with several outputs, from one prediction pass over each partition."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from daskstack.data.features import StoredFeatures
from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.evaluation import Evaluation, MetricAccumulator
from daskstack.folds.block_builder import read_weights
from daskstack.formatting import escape_text
from daskstack.model.multi_output import MultiOutputStack
from daskstack.model.output_tables import concat_outputs
from daskstack.model.summary import Verdict
from daskstack.model.task import OutputKey, Task
from daskstack.numerics.metrics import RegressionMetrics


@dataclass(frozen=True)
class MultiOutputEvaluation:
    """The result of ``evaluate`` for several targets or quantiles.

    Attributes
    ----------
    outputs : dict
        The ``Evaluation`` of each output.
    measures, segments, confidence_intervals : DataFrame
        The outputs' tables, with the output as the outer index level.
    verdict : dict
        The ``Verdict`` of each output.
    """

    task: Task
    outputs: dict[OutputKey, Evaluation]

    @property
    def measures(self) -> pd.DataFrame:
        return self._concat_tables("measures")

    @property
    def segments(self) -> pd.DataFrame | None:
        return self._concat_tables("segments")

    @property
    def confidence_intervals(self) -> pd.DataFrame | None:
        return self._concat_tables("confidence_intervals")

    @property
    def verdict(self) -> dict[OutputKey, Verdict]:
        return {key: result.verdict for key, result in self.outputs.items()}

    def __repr__(self) -> str:
        pairs = zip(self.task.output_titles, self.outputs.values(), strict=True)
        return "\n\n".join(f"{escape_text(title)}\n{result!r}" for title, result in pairs)

    def to_dict(self) -> dict[str, Any]:
        pairs = zip(self.task.output_names, self.outputs.values(), strict=True)
        return {"outputs": {name: result.to_dict() for name, result in pairs}}

    def _concat_tables(self, name: str) -> Any:
        tables = [getattr(result, name) for result in self.outputs.values()]
        return None if tables[0] is None else concat_outputs(self.task, tables)


class OutputSums(list[Any]):
    """One additive summary per output."""

    def __add__(self, other: Any) -> "OutputSums":
        return OutputSums(left + right for left, right in zip(self, other, strict=True))


def accumulate_outputs(
    stack: MultiOutputStack, roles: ColumnRoles, partition: Partition, interval: float | None
) -> OutputSums:
    rows = find_labelled_rows(partition, roles)
    predictions = stack.predict_members(StoredFeatures(stack.schema, partition.take(rows).features))
    sums = OutputSums()
    for output, each_roles, by_model in zip(
        stack.outputs, _split_roles(stack, roles), predictions, strict=True
    ):
        indices = np.searchsorted(rows, find_labelled_rows(partition, each_roles))
        by_model = {name: values[indices] for name, values in by_model.items()}
        sums.append(
            MetricAccumulator.from_partition(output, each_roles, partition, interval, by_model)
        )
    return sums


def build_evaluation(
    stack: MultiOutputStack, roles: ColumnRoles, sums: OutputSums
) -> MultiOutputEvaluation:
    results = map(MetricAccumulator.to_evaluation, sums, stack.outputs, _split_roles(stack, roles))
    return MultiOutputEvaluation(
        stack.task, dict(zip(stack.task.output_keys, results, strict=True))
    )


def compute_score_metrics(
    stack: MultiOutputStack, roles: ColumnRoles, partition: Partition
) -> OutputSums:
    """For multilabel there is one summary, in which a row is correct if all its labels are."""
    rows = partition.take(find_labelled_rows(partition, roles))
    weights = read_weights(rows.role_columns, roles)
    weights = np.ones(len(rows)) if weights is None else weights
    predictions = stack.call_method("predict", StoredFeatures(stack.schema, rows.features))
    sums, is_correct = OutputSums(), np.ones(len(rows), bool)
    for output, each_roles, values in zip(
        stack.outputs, _split_roles(stack, roles), predictions.T, strict=True
    ):
        known = find_labelled_rows(rows, each_roles)
        y = output.target.encode_values(rows.role_columns[each_roles.target].iloc[known])
        if (classes := output.target.classes) is None:
            sums.append(RegressionMetrics.from_predictions(y, values[known], weights[known]))
        else:
            is_correct[known] &= (y >= 0) & (classes[y] == values[known])
    return sums or OutputSums(
        [RegressionMetrics.from_predictions(np.ones(len(rows)), is_correct, weights)]
    )


def _split_roles(stack: MultiOutputStack, roles: ColumnRoles) -> list[ColumnRoles]:
    names = [roles.targets[index] for index in stack.task.target_indices]
    return [replace(roles, target=name, other_targets=()) for name in names]
