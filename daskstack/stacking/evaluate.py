"""Evaluation of a fitted stack on labelled rows, as a map and a tree reduction on the workers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from daskstack.data.features import StoredFeatures
from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.errors import DataError
from daskstack.evaluation import Evaluation, MetricAccumulator
from daskstack.execution.executor import Executor, run_with_retries
from daskstack.execution.inputs import PartitionedInput, PartitionReader
from daskstack.execution.readers import read_partition, submit_reads
from daskstack.folds.block_builder import read_weights
from daskstack.model.multi_output import AnyStack, MultiOutputStack
from daskstack.model.stack import FittedStack
from daskstack.numerics.metrics import RegressionMetrics
from daskstack.progress import track_job
from daskstack.stacking import evaluate_outputs
from daskstack.stacking.evaluate_outputs import MultiOutputEvaluation
from daskstack.stacking.prediction import SerializedStack, broadcast_stack, load_stack

# Computes the mergeable metrics of one partition.
_MetricFunction = Callable[[Any, ColumnRoles, Partition], Any]


def evaluate_stack(
    executor: Executor, stack: AnyStack, source: PartitionedInput, interval: float | None = None
) -> Evaluation | MultiOutputEvaluation:
    measure = partial(MetricAccumulator.from_partition, interval=interval)
    with track_job("evaluate", source.roles.target_label) as progress:
        progress.set_stage("score")
        if isinstance(stack, MultiOutputStack):
            accumulate = partial(evaluate_outputs.accumulate_outputs, interval=interval)
            sums = _reduce_metrics(executor, stack, source, accumulate)
            return evaluate_outputs.build_evaluation(stack, source.roles, sums)
        accumulator = _reduce_metrics(executor, stack, source, measure)
        return accumulator.to_evaluation(stack, source.roles)


def compute_default_score(executor: Executor, stack: AnyStack, source: PartitionedInput) -> float:
    """Return R² for regression and accuracy for classification, as scikit-learn does."""
    if isinstance(stack, MultiOutputStack):
        sums = _reduce_metrics(executor, stack, source, evaluate_outputs.compute_score_metrics)
    else:
        sums = [_reduce_metrics(executor, stack, source, _compute_score_metrics)]
    if not all(accumulator.weight for accumulator in sums):
        raise DataError("No row has a target and a weight, so there is nothing to score.")
    metrics = [accumulator.compute_metrics() for accumulator in sums]
    if stack.task.is_classification:
        return 1 - metrics[0]["mae"]
    return sum(each["r2"] for each in metrics) / len(metrics)


def _reduce_metrics(
    executor: Executor, stack: AnyStack, source: PartitionedInput, function: _MetricFunction
) -> Any:
    def run_attempt() -> Any:
        stacks = [broadcast_stack(stack, executor)] * len(source.readers)
        task = partial(_evaluate_partition, function, source.roles)
        futures = executor.map("evaluate", task, stacks, submit_reads(executor, source.readers))
        return executor.result(executor.tree_reduce("evaluate", futures))

    with executor.open_span("evaluate"):
        return run_with_retries(executor, run_attempt)


def _evaluate_partition(
    function: _MetricFunction,
    roles: ColumnRoles,
    stack: AnyStack | SerializedStack,
    source: Partition | PartitionReader,
) -> Any:
    return function(load_stack(stack), roles, read_partition(source))


def _compute_score_metrics(
    stack: FittedStack, roles: ColumnRoles, partition: Partition
) -> RegressionMetrics:
    """For classification, the mean absolute error of the result is the error rate."""
    rows = partition.take(find_labelled_rows(partition, roles))
    y = stack.target.encode_values(rows.role_columns[roles.target])
    weights = read_weights(rows.role_columns, roles)
    prediction = stack.call_method("predict", StoredFeatures(stack.schema, rows.features))
    if stack.target.classes is None:
        return RegressionMetrics.from_predictions(y, prediction, weights)
    is_correct = (y >= 0) & (stack.target.classes[y] == prediction)
    return RegressionMetrics.from_predictions(np.ones(len(y)), is_correct, weights)
