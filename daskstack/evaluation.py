"""Metrics of a fitted stack and its members on labelled rows, from per-partition summaries."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from daskstack.data.features import StoredFeatures
from daskstack.data.hashing import hash_integers, hash_rows, hash_to_bucket, to_canonical_keys
from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.data.values import factorize_as_text
from daskstack.errors import DataError
from daskstack.folds.base import CLUSTER_COUNT
from daskstack.folds.block_builder import read_weights
from daskstack.limits import MAX_SEGMENTS
from daskstack.model.stack import FittedStack
from daskstack.model.summary import Verdict
from daskstack.numerics.additive import Additive, ClusterSums
from daskstack.numerics.losses import Loss
from daskstack.numerics.metrics import ClassificationMetrics, RegressionMetrics, decide_classes
from daskstack.numerics.ratios import RatioSums

MISSING_SEGMENT = "(missing)"


@dataclass(frozen=True)
class Evaluation:
    """The result of ``evaluate``.

    Attributes
    ----------
    measures : DataFrame
        The metrics of each member, of their ``"average"`` and of the ``"stack"``.
    segments : DataFrame or None
        The stack's metrics for each value, or combination of values, of the ``by`` columns.
    confidence_intervals : DataFrame or None
        For each segment, the 95% bounds (``_low``, ``_high``) of its loss, its decision rates and
        its interval coverage. They treat each group, or else each row, as one sample.
    verdict : Verdict
    rows, unlabelled_rows, unknown_class_rows : int
        The number of rows that were evaluated, and the numbers that were excluded.
    """

    measures: pd.DataFrame
    segments: pd.DataFrame | None
    verdict: Verdict
    rows: int
    unlabelled_rows: int
    unknown_class_rows: int
    confidence_intervals: pd.DataFrame | None = None

    def __repr__(self) -> str:
        tables = [table for table in (self.measures, self.segments) if table is not None]
        return "\n\n".join([*(table.to_string() for table in tables), str(self.verdict)])

    def to_dict(self) -> dict[str, Any]:
        tables = {k: _to_dict(v) for k, v in vars(self).items() if isinstance(v, pd.DataFrame)}
        verdict = asdict(self.verdict) | {"outcome": self.verdict.outcome}
        return vars(self) | tables | {"verdict": verdict}


def _to_dict(table: pd.DataFrame) -> dict[str, Any]:
    """JSON keys are strings, so a combination of values becomes a JSON array."""
    rows = table.to_dict("index")
    return {json.dumps(k, ensure_ascii=False) if isinstance(k, tuple) else k: rows[k] for k in rows}


# By name: each row's value and weight, for a metric that is a weighted mean.
_RowValues = dict[str, tuple[np.ndarray, np.ndarray]]
_INTERVAL_METRICS = ("coverage", "width", "interval_score")


@dataclass(frozen=True)
class _MetricSums(Additive):
    metrics: RegressionMetrics | ClassificationMetrics
    means: dict[str, RatioSums]  # of the loss, and of the stack's decisions or intervals

    def to_row(self, loss: Loss) -> dict[str, float]:
        headline = {loss.metric: loss.to_metric(self.means["loss"].ratio)}
        intervals = {
            name: self.means[name].ratio for name in _INTERVAL_METRICS if name in self.means
        }
        return headline | self.metrics.compute_metrics() | intervals

    def to_confidence_intervals(self, loss: Loss) -> dict[str, float]:
        bounds = {
            loss.metric: tuple(map(loss.to_metric, self.means["loss"].compute_mean_interval()))
        }
        for name in ("selection_rate", "false_positive_rate", "recall", "accuracy", "coverage"):
            if name in self.means:
                bounds[name] = self.means[name].compute_rate_interval()
        return {
            f"{name}_{side}": value
            for name in bounds
            for side, value in zip(("low", "high"), bounds[name], strict=True)
        }


def _measure_decisions(
    y: np.ndarray, probabilities: np.ndarray, weight: np.ndarray, threshold: float | None
) -> _RowValues:
    predicted = decide_classes(probabilities, threshold)
    if probabilities.shape[1] > 2:
        return {"accuracy": (predicted == y, weight)}
    return {
        "selection_rate": (predicted, weight),
        "false_positive_rate": (predicted, weight * (y == 0)),
        "recall": (predicted, weight * (y == 1)),
    }


def _measure_intervals(
    y: np.ndarray, bounds: np.ndarray, weight: np.ndarray, coverage: float
) -> _RowValues:
    """The interval score (Winkler's) adds a penalty for the distance of a miss to the width."""
    lower, upper = bounds.T
    distance, width = np.abs(y - y.clip(lower, upper)), upper - lower
    values = distance == 0, width, width + 2 / (1 - coverage) * distance
    return {name: (value, weight) for name, value in zip(_INTERVAL_METRICS, values, strict=True)}


@dataclass(frozen=True)
class MetricAccumulator(Additive):
    by_model: dict[str, _MetricSums]
    by_segment: dict[tuple[str, ...], _MetricSums]
    by_cluster: ClusterSums | None
    unlabelled_count: int
    unknown_class_count: int

    def __post_init__(self) -> None:
        _check_segment_count(len(self.by_segment))

    @classmethod
    def from_partition(
        cls,
        stack: FittedStack,
        roles: ColumnRoles,
        partition: Partition,
        interval: float | None = None,
        predictions: dict[str, np.ndarray] | None = None,
    ) -> Self:
        """`roles.key_columns` are the `by` columns, and `interval` is a nominal coverage.

        `predictions` is `predict_members` of the labelled rows, if the caller already has it.
        """
        labelled = partition.take(find_labelled_rows(partition, roles))
        y = stack.target.encode_values(labelled.role_columns[roles.target])
        known = np.flatnonzero(y >= 0) if stack.target.n_classes else np.arange(len(y))
        excluded_counts = len(partition) - len(y), len(y) - len(known)
        if not len(known):
            return cls({}, {}, None, *excluded_counts)
        rows, y = labelled.take(known), y[known]
        if y.min() < 0:
            stack.loss.check_range(roles.target, y.min(), y.max())
        weight = read_weights(rows.role_columns, roles)
        weight = np.ones(len(y)) if weight is None else weight
        features, clusters = (
            StoredFeatures(stack.schema, rows.features),
            _assign_clusters(rows, roles),
        )
        if predictions is None:
            predictions = stack.predict_members(features)
        else:
            predictions = {name: values[known] for name, values in predictions.items()}
        losses = {name: stack.loss.compute_row_losses(y, p) for name, p in predictions.items()}
        values = {name: {"loss": (losses[name], weight)} for name in losses}
        if stack.target.n_classes:
            values["stack"] |= _measure_decisions(y, predictions["stack"], weight, stack.threshold)
        elif interval is not None:
            model = stack.require_intervals(interval, "interval")
            bounds = model.predict(features, predictions["stack"][:, 0], interval)
            values["stack"] |= _measure_intervals(y, bounds, weight, interval)

        def sum_metrics(name: str, indices: Any = slice(None)) -> _MetricSums:
            arrays = y[indices], predictions[name][indices], weight[indices]
            cluster = None if roles.group is None else clusters[indices]
            means = {
                metric: RatioSums.from_values(value[indices], row_weight[indices], cluster)
                for metric, (value, row_weight) in values[name].items()
            }
            if not stack.target.n_classes:
                return _MetricSums(RegressionMetrics.from_predictions(*arrays), means)
            metrics = ClassificationMetrics.from_predictions(*arrays, stack.threshold)
            return _MetricSums(metrics, means)

        segments = _group_segments([rows.role_columns[name] for name in roles.key_columns])
        return cls(
            {name: sum_metrics(name) for name in predictions},
            {key: sum_metrics("stack", indices) for key, indices in segments.items()},
            ClusterSums.from_losses(losses, weight, clusters, CLUSTER_COUNT),
            *excluded_counts,
        )

    def to_evaluation(self, stack: FittedStack, roles: ColumnRoles) -> Evaluation:
        sums, loss, by_group = self.by_cluster, stack.loss, roles.group is not None
        if sums is None or not sums.weight.any():
            raise DataError(
                f"No row has a positive weight and a value of {roles.target!r} that the model "
                "knows, so there is nothing to evaluate."
            )
        verdict = Verdict.from_losses(sums, loss, list(stack.members), "these rows", by_group)
        rows = {name: row.to_row(loss) for name, row in self.by_model.items()}
        metrics = pd.DataFrame.from_dict(rows, "index").rename_axis("model")
        segments = bounds = None
        if roles.key_columns:
            keys = sorted(self.by_segment, key=lambda key: list(map(_get_natural_order, key)))
            index = pd.DataFrame(keys).set_index(list(range(len(roles.key_columns)))).index
            index = index.set_names(list(roles.key_columns))
            ordered = [self.by_segment[key] for key in keys]
            segments = pd.DataFrame([each.to_row(loss) for each in ordered], index)
            bounds = pd.DataFrame([each.to_confidence_intervals(loss) for each in ordered], index)
        counts = int(rows["stack"]["rows"]), self.unlabelled_count, self.unknown_class_count
        return Evaluation(metrics, segments, verdict, *counts, bounds)


def _assign_clusters(rows: Partition, roles: ColumnRoles) -> np.ndarray:
    if roles.group is not None:
        keys = to_canonical_keys(rows.role_columns[roles.group])
    else:  # any assignment suits independent rows; hashing the target varies it by partition
        keys = hash_integers(np.arange(len(rows))) + hash_rows(rows.role_columns)
    return hash_to_bucket(keys, CLUSTER_COUNT, "cluster")


def _group_segments(columns: list[pd.Series]) -> dict[tuple[str, ...], np.ndarray]:
    """Return the row indices of each combination of the columns' values."""
    if not columns:
        return {}
    # The code of a missing value is -1, which selects the appended label.
    factorized = map(factorize_as_text, columns)
    labels = [np.array([*texts, MISSING_SEGMENT], object)[codes] for codes, texts in factorized]
    groups = pd.Series(labels[0]).groupby(labels).indices
    _check_segment_count(len(groups))
    return {tuple(label[rows[0]] for label in labels): rows for rows in groups.values()}


def _check_segment_count(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise DataError(f"'by' gives more than {MAX_SEGMENTS:,} segments. Use coarser columns.")


def _get_natural_order(label: str) -> tuple[float, str]:
    return float(np.nan_to_num(pd.to_numeric(label, errors="coerce"), nan=np.inf)), label
