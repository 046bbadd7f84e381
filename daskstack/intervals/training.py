"""Split conformal prediction: half of the residuals train the scale model, and half calibrate."""

from dataclasses import dataclass, replace

import numpy as np

from daskstack.data.block import Labels
from daskstack.data.schema import Schema
from daskstack.features.base import FeatureTransform, RawColumn, get_date_parts
from daskstack.folds.inner import assign_inner_folds
from daskstack.intervals.calibration import ResidualQuantiles
from daskstack.intervals.model import CategoryCode, IntervalModel, StackPrediction
from daskstack.learners.base import FitOptions, TaskSpec
from daskstack.learners.lightgbm.model import BoosterConfig, ScaledBoosterModel
from daskstack.numerics.losses import Loss

_MAX_CATEGORIES = 200
# With more columns, a bounded sample has too few rows for them, so the prediction is the input.
_MAX_INPUTS = 1_000
_MIN_SPLIT_ROWS = 100
_EARLY_STOPPING_ROUNDS = 5
# A smaller sample gains little from more trees, and belongs to a stack that trains quickly.
_SMALL_SAMPLE_ROWS = 10_000
_SCALE_PARAMETERS = {
    "objective": "tweedie",
    "max_bin": 63,
    "lambda_l2": 10.0,
    "cat_smooth": 50.0,
    "min_data_per_group": 20,
    "feature_pre_filter": False,
    "num_threads": 1,
    "verbosity": -1,
}
# Relative to the mean. Keeps the scale positive where the stack is exact.
_MIN_RESIDUAL = 1e-3
_CHECKED_COVERAGES = (0.5, 0.8, 0.9, 0.95)
PLOTTED_COVERAGE = 0.9


@dataclass(frozen=True)
class ResidualSample:
    """Rows with a positive weight, which neither the members nor the combiner trained on."""

    labels: Labels
    inputs: np.ndarray  # the values of `get_scale_inputs`
    prediction: np.ndarray


def get_scale_inputs(schema: Schema) -> tuple[FeatureTransform, ...]:
    """Return the scale model's inputs, apart from the prediction."""
    inputs: list[FeatureTransform] = [
        CategoryCode(column) if column.kind == "text" else RawColumn(column.name)
        for column in schema.columns
        if len(column.vocabulary) <= _MAX_CATEGORIES
    ]
    inputs += get_date_parts(schema)
    return tuple(inputs) if len(inputs) <= _MAX_INPUTS else ()


def fit_interval_model(
    sample: ResidualSample, task: TaskSpec
) -> tuple[IntervalModel, dict[str, np.ndarray]]:
    """Return the model, and the report's tables of its coverage."""
    labels, prediction = sample.labels, sample.prediction
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight / labels.weight.max()
    rows = _CalibrationRows(replace(labels, weight=weight), prediction, np.ones(len(labels)))
    # The halves keep groups whole. With time folds, the later half calibrates.
    is_training = assign_inner_folds(labels, 2, task.seed) == 0
    residuals, scale_model = np.abs(labels.y - prediction), None
    is_balanced = min(is_training.sum(), (~is_training).sum()) >= max(
        _MIN_SPLIT_ROWS, len(labels) / 10
    )
    if is_balanced and residuals[is_training].any():
        matrix = np.column_stack([sample.inputs, prediction])
        scale_model = _train_scale_model(matrix, residuals, weight, is_training, task)
        scale = scale_model.booster.predict(matrix[~is_training], num_threads=1)
        rows = replace(rows.take(~is_training), scale=scale_model.target_scale * scale)
    model = replace(rows.calibrate(task.loss), scale_model=scale_model)
    return model, _measure_coverage(rows, task)


def _train_scale_model(
    matrix: np.ndarray,
    residuals: np.ndarray,
    weight: np.ndarray,
    is_training: np.ndarray,
    task: TaskSpec,
) -> ScaledBoosterModel:
    """Predict the absolute residual. The calibration rows decide only the round count."""
    # Imported here, because loading a saved stack does not need LightGBM.
    from daskstack.learners.lightgbm.binning import build_reference_dataset, stream_into_bins
    from daskstack.learners.lightgbm.training import run_boosting_rounds

    inputs = (*get_scale_inputs(task.schema), StackPrediction())
    is_small = len(matrix) < _SMALL_SAMPLE_ROWS
    rounds, learning_rate, leaf_count = (20, 0.3, 8) if is_small else (60, 0.15, 12)
    parameters = _SCALE_PARAMETERS | {
        "learning_rate": learning_rate,
        "num_leaves": leaf_count,
        "min_data_in_leaf": int(np.clip(is_training.sum() // 10, 10, 40)),
        "feature_fraction": min(1.0, 50 / len(inputs)),
        "seed": task.seed,
    }
    unit = float(residuals[is_training].mean())
    target, weight = np.clip(residuals / unit, _MIN_RESIDUAL, 1e9), weight / weight.mean()
    reference = build_reference_dataset(matrix[is_training], inputs, task.schema, parameters)
    datasets = (
        stream_into_bins([matrix[rows]], target[rows], reference).set_weight(weight[rows])
        for rows in (is_training, ~is_training)
    )
    config = BoosterConfig(inputs, parameters, rounds, _EARLY_STOPPING_ROUNDS)
    model = run_boosting_rounds(config, FitOptions(task), *datasets)
    return ScaledBoosterModel(**model.__getstate__(), target_scale=unit)


@dataclass(frozen=True)
class _CalibrationRows:
    labels: Labels
    prediction: np.ndarray
    scale: np.ndarray

    @property
    def weight(self) -> np.ndarray:
        assert self.labels.weight is not None
        return self.labels.weight

    def take(self, mask: np.ndarray) -> "_CalibrationRows":
        return _CalibrationRows(self.labels.take(mask), self.prediction[mask], self.scale[mask])

    def calibrate(self, loss: Loss) -> IntervalModel:
        y, prediction = self.labels.y, self.prediction
        scores, is_zero = (y - prediction) / self.scale, loss.requires_positive & (y == 0)
        quantiles = ResidualQuantiles.fit(prediction, scores, self.weight, is_zero)
        return IntervalModel(None, quantiles, loss)

    def measure_intervals(self, model: IntervalModel, coverage: float) -> np.ndarray:
        """Return whether each row is covered, and its interval's width."""
        lower, upper = model.compute_bounds(self.prediction, self.scale[:, None], coverage).T
        return np.array([(lower <= self.labels.y) & (self.labels.y <= upper), upper - lower])


def _measure_coverage(rows: _CalibrationRows, task: TaskSpec) -> dict[str, np.ndarray]:
    """Calibrate on one part of the rows and measure on the rest: its own rows always agree."""
    is_first = assign_inner_folds(rows.labels, 2, task.seed + 1) == 0
    if min(is_first.sum(), (~is_first).sum()) < _MIN_SPLIT_ROWS:
        return {}
    model, rows = rows.take(is_first).calibrate(task.loss), rows.take(~is_first)
    measured = {level: rows.measure_intervals(model, level) for level in _CHECKED_COVERAGES}
    totals = [[level, *np.average(measured[level], 1, rows.weight)] for level in measured]
    fifths = np.array_split(np.argsort(rows.prediction, kind="stable"), 5)
    values = measured[PLOTTED_COVERAGE]
    return {
        "interval_coverage": np.array(totals),
        "interval_fifths": np.array([np.average(values[:, i], 1, rows.weight[i]) for i in fifths]),
    }
