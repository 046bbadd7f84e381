"""Prediction intervals as tasks: their fit, `predict_interval`, and the batch output's columns."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskstack.combiners.cross_fitting import CrossFittedCombiner
from daskstack.data.features import Features
from daskstack.execution.executor import Future
from daskstack.folds.block_builder import BlockBuilder
from daskstack.intervals.model import IntervalModel
from daskstack.intervals.sampling import FoldSample, merge_samples
from daskstack.intervals.training import fit_interval_model
from daskstack.learners.base import TaskSpec
from daskstack.model.stack import FittedStack
from daskstack.stacking.extra_columns import ExtraColumns
from daskstack.stacking.out_of_fold import FoldPredictions, OutOfFold
from daskstack.stacking.prediction import RowFunction

BOUND_NAMES = ["lower", "upper"]
# The model, and the report's tables.
IntervalFit = tuple[IntervalModel | None, dict[str, np.ndarray]]


def submit_interval_fit(oof: OutOfFold, combiner: CrossFittedCombiner) -> Future | None:
    """Return a future of an `IntervalFit`, or None for a classifier. It reads no block."""
    dataset, task = oof.context.dataset, oof.context.task_spec
    if task.n_classes:
        return None
    predictions = [oof.get_block_predictions(index) for index in range(len(dataset.blocks))]
    samples = dataset.executor.map("intervals", _extract_samples, predictions)
    fit = partial(_fit_intervals, combiner, task, oof.sample_fraction, oof.fold_count)
    return dataset.executor.submit("intervals", fit, dataset.labeler_future, samples)


def _extract_samples(folds: list[FoldPredictions]) -> list[FoldSample]:
    return [fold.sample for fold in folds if fold.sample is not None]


def _fit_intervals(
    combiner: CrossFittedCombiner,
    task: TaskSpec,
    fraction: float,
    fold_count: int,
    labeler: BlockBuilder,
    block_samples: list[list[FoldSample]],
) -> IntervalFit:
    if not (samples := [sample for samples in block_samples for sample in samples]):
        return None, {}
    sample = merge_samples(samples, fraction, combiner, labeler.folds, fold_count)
    return fit_interval_model(sample, task)


@dataclass(frozen=True)
class PredictInterval(RowFunction):
    coverage: float

    name = "predict_interval"

    def __call__(self, stack: FittedStack, features: Features) -> np.ndarray:
        model = stack.require_intervals(self.coverage, "coverage")
        return model.predict(features, stack.call_method("predict", features), self.coverage)


@dataclass(frozen=True)
class IntervalColumns(ExtraColumns):
    coverage: float

    @property
    def job_key(self) -> dict[str, Any]:
        return {"interval": float(self.coverage)}

    def get_names(self, stack: FittedStack) -> list[str]:
        stack.require_intervals(self.coverage, "interval")
        return BOUND_NAMES

    def compute(
        self, stack: FittedStack, features: Features, prediction: np.ndarray
    ) -> list[np.ndarray]:
        model = stack.require_intervals(self.coverage, "interval")
        return list(np.ascontiguousarray(model.predict(features, prediction, self.coverage).T))
