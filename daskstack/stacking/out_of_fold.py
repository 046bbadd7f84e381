"""The out-of-fold predictions: computed per block on the workers, and exposed as a Dask array."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from daskstack.combiners.base import Candidates
from daskstack.combiners.estimator import get_passthrough_features
from daskstack.data.block import Block
from daskstack.data.partition import Partition
from daskstack.data.tables import Table, get_table_bytes
from daskstack.execution.executor import Future
from daskstack.folds.block_builder import BlockBuilder, PartitionInfo
from daskstack.intervals.sampling import FoldSample, choose_sample_size
from daskstack.learners.base import Model
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.learners.sharded import AveragedModel
from daskstack.learners.sklearn_adapter.learner import EstimatorModel
from daskstack.stacking.fit_task import make_serializable
from daskstack.stacking.preparation import FitContext

if TYPE_CHECKING:
    import dask.array as da

_LABEL_BYTES_PER_ROW = 20


@dataclass(frozen=True)
class ValidationScore:
    """One model's loss on some validation rows. Scores of disjoint rows add up."""

    column_count: int = 0
    row_count: int = 0
    loss_sum: float = 0.0
    weight_sum: float = 0.0
    seconds_per_row: float = math.inf  # the minimum, because the first call also loads code
    error: BaseException | None = None

    def __add__(self, other: ValidationScore) -> ValidationScore:
        error = self.error or other.error
        if self.column_count and other.column_count and self.column_count != other.column_count:
            error = ValueError(
                f"The model returned {self.column_count} columns in one fold and "
                f"{other.column_count} in another."
            )
        return ValidationScore(
            max(self.column_count, other.column_count),
            self.row_count + other.row_count,
            self.loss_sum + other.loss_sum,
            self.weight_sum + other.weight_sum,
            min(self.seconds_per_row, other.seconds_per_row),
            error,
        )


@dataclass(frozen=True)
class FoldPredictions:
    """The predictions for one block's validation rows of one fold."""

    row_indices: np.ndarray  # within the block
    meta_features: dict[str, np.ndarray]
    passthrough_features: Table
    scores: dict[str, ValidationScore]
    label_models: frozenset[str] = frozenset()  # models that predict a multiclass label
    # For the intervals. Its total size is bounded, so `__sizeof__` omits it.
    sample: FoldSample | None = None

    def __sizeof__(self) -> int:
        tables = [self.row_indices, *self.meta_features.values(), self.passthrough_features]
        return sum(get_table_bytes(table) for table in tables if table is not None)


@dataclass(frozen=True)
class FoldPredictor:
    candidates: Candidates
    is_validation_bucket: np.ndarray
    passthrough: bool
    fold_row_count: int  # decides whether loading the tree kernel pays off
    sample_fraction: float = 0.0

    def __call__(self, block: Block, models: list[Model]) -> FoldPredictions:
        indices = np.flatnonzero(self.is_validation_bucket[block.labels.fold_bucket])
        block = block if len(indices) == len(block) else block.take(indices)
        return self.predict_rows((indices, block), models)

    def predict_rows(self, rows: tuple[np.ndarray, Block], models: list[Model]) -> FoldPredictions:
        """`rows` holds the validation rows' indices within their block, and those rows."""
        names, loss = self.candidates.names, self.candidates.loss
        indices, block = rows[0].astype(np.int32), rows[1]
        if not len(indices):
            return FoldPredictions(indices, {}, None, dict.fromkeys(names, ValidationScore()))
        y, weight = block.labels.y, block.labels.weight
        weight = np.ones(len(y)) if weight is None else weight
        meta_features, scores = {}, {}
        for name, model in zip(names, models, strict=True):
            try:
                started = time.perf_counter()
                values = meta_features[name] = self._predict_checked(model, block)
                seconds_per_row = (time.perf_counter() - started) / len(y)
                losses = loss.compute_row_losses(
                    y, self.candidates.to_predictions(meta_features, [name])[0]
                )
                scores[name] = ValidationScore(
                    values.shape[1], len(y), weight @ losses, weight.sum(), seconds_per_row
                )
            except Exception as error:
                scores[name] = ValidationScore(error=make_serializable(error))
        label_models = frozenset(
            name
            for name, model in zip(names, models, strict=True)
            if loss.n_classes > 2 and _predicts_labels(model)
        )
        features = get_passthrough_features(block.features) if self.passthrough else None
        sample = FoldSample.from_block(block, meta_features, features, self.sample_fraction)
        return FoldPredictions(indices, meta_features, features, scores, label_models, sample)

    def _predict_checked(self, model: Model, block: Block) -> np.ndarray:
        # Cached on the model, so that a worker compiles its trees once for all blocks.
        predictor = vars(model).setdefault("_predictor", MultiModelPredictor({"": model}))
        values = predictor.predict(block.features, self.fold_row_count)[""]
        if len(values) != len(block):
            raise ValueError(f"The model returned {len(values)} predictions for {len(block)} rows.")
        if not np.isfinite(values).all():
            raise ValueError("The model predicted NaN or infinity.")
        return values


def merge_folds(
    names: Sequence[str], column_count: int, folds: Sequence[FoldPredictions]
) -> np.ndarray:
    """Return a block's meta-features in row order. Folds that share a row average, or vote."""
    folds = [fold for fold in folds if len(fold.row_indices)]
    if not folds:
        return np.empty((0, column_count))
    all_indices = np.concatenate([fold.row_indices for fold in folds])
    _, first, inverse, counts = np.unique(all_indices, True, True, True)
    columns = []
    for name in names:
        values = np.concatenate([fold.meta_features[name] for fold in folds])
        if len(first) == len(all_indices):
            columns.append(values[first])
        elif all(name in fold.label_models for fold in folds):
            votes = np.zeros((len(first), int(values.max()) + 1))
            np.add.at(votes, (inverse, values[:, 0].astype(np.intp)), 1)
            columns.append(votes.argmax(axis=1, keepdims=True))
        else:
            columns.append(np.column_stack([np.bincount(inverse, v) / counts for v in values.T]))
    return np.hstack(columns, dtype=np.float64)


def _predicts_labels(model: Model) -> bool:
    if isinstance(model, AveragedModel):
        return bool(model.voting_class_count)
    return (
        isinstance(model, EstimatorModel)
        and model.method == "predict"
        and model.class_codes is not None
    )


class OutOfFold:
    def __init__(self, context: FitContext) -> None:
        self.methods = {name: learner.method for name, learner in context.learners.items()}
        self.scores: dict[str, ValidationScore] = {}
        self.block_bytes = np.zeros(len(context.dataset.blocks), np.int64)
        self.context = context
        self.sample_fraction = 0.0  # of the validation rows, for a regressor's intervals
        self._predictions: dict[int, list[Future]] = {}  # by fold, then by block
        self._pending_scores: dict[int, Future] = {}

    @property
    def folds(self) -> list[int]:
        return list(self._predictions)

    @property
    def fold_count(self) -> int:
        return len(self._predictions)

    @property
    def is_predicted_bucket(self) -> np.ndarray:
        """For each fold bucket, whether its rows have an out-of-fold prediction."""
        return np.logical_or.reduce(self.context.dataset.labeler.folds.test_mask[self.folds])

    def predict(
        self, fold: int, models: Mapping[str, Future], kept_rows: Sequence[Future] = ()
    ) -> None:
        """Submit the tasks that predict and score the validation rows of `fold`.

        `kept_rows` has them by block, if an earlier pass kept them, which saves reading the table.
        """
        dataset, executor = self.context.dataset, self.context.dataset.executor
        if not (task := self.context.task_spec).n_classes:
            # It falls with each fold, because the number of folds that will run is not known.
            row_count = max(1, dataset.audit.test_counts[[*self.folds, fold]].sum())
            sample_size = choose_sample_size(task, self.context.learners.values())
            self.sample_fraction = sample_size / row_count
        predictor = FoldPredictor(
            self.get_candidates(list(models)),
            dataset.labeler.folds.test_mask[fold],
            self.context.settings.passthrough,
            int(dataset.audit.test_counts[fold].sum()),
            self.sample_fraction,
        )
        if kept_rows:
            model_lists = [list(models.values())] * len(kept_rows)
            futures = executor.map("predict_fold", predictor.predict_rows, kept_rows, model_lists)
        else:
            futures = dataset.map_blocks("predict_fold", predictor, list(models.values()))
        self._predictions[fold] = futures
        block_scores = executor.map("fold_loss", _extract_scores, futures)
        self._pending_scores[fold] = executor.tree_reduce("fold_loss", block_scores)

    def collect_scores(self, wait: bool) -> dict[str, ValidationScore]:
        """Add the finished folds to `scores`, and return the totals that changed."""
        updated = {}
        for fold, future in list(self._pending_scores.items()):
            if not (wait or future.done()):
                continue
            sizes, block_scores = zip(*self.context.dataset.executor.result(future), strict=True)
            del self._pending_scores[fold]
            self.block_bytes += sizes
            for name in block_scores[0]:
                total = self.scores.get(name, ValidationScore())
                updated[name] = self.scores[name] = sum((s[name] for s in block_scores), total)
        return updated

    def is_prediction_crash(self, error: BaseException) -> bool:
        """Return whether `error` is Dask's `KilledWorker` for one of the prediction tasks."""
        keys = (getattr(f, "key", ()) for futures in self._predictions.values() for f in futures)
        return getattr(error, "task", None) in keys

    def get_candidates(self, names: Sequence[str]) -> Candidates:
        return Candidates({n: self.methods[n] for n in names}, self.context.task_spec.loss)

    def get_column_count(self, name: str) -> int:
        default = 1 if self.methods[name] == "predict" else self.context.task_spec.n_outputs
        return self.scores.get(name, ValidationScore()).column_count or default

    def get_block_predictions(self, block_index: int) -> list[Future]:
        return [futures[block_index] for futures in self._predictions.values()]

    def to_dask_array(self, names: Sequence[str]) -> da.Array:
        """Return the meta-features of the predicted rows, with one chunk per block."""
        from daskstack.execution.dask_arrays import build_dask_array

        meta = np.empty((0, sum(map(self.get_column_count, names))))
        inputs = [[self.get_block_predictions(index)] for index in range(len(self.block_bytes))]
        merge = partial(merge_folds, list(names), meta.shape[1])
        return build_dask_array("oof_predictions", merge, inputs, [np.nan] * len(inputs), meta)


class OofArrays:
    """`oof_predictions_` and `fold_ids_`: Dask arrays with one row for each input row.

    They reference only predictions and labels, so that the workers can free the features.
    """

    def __init__(self, oof: OutOfFold, active_models: list[str]) -> None:
        from dask.task_spec import TaskRef

        from daskstack.execution.dask_arrays import build_dask_array

        dataset, array = oof.context.dataset, oof.to_dask_array(active_models)
        is_active = [name in active_models for name in oof.methods]
        is_active_column = np.repeat(is_active, list(map(oof.get_column_count, oof.methods)))
        expand = partial(_expand_chunk, oof.is_predicted_bucket, is_active_column)
        partitions = zip(dataset.label_partitions, dataset.locations, strict=True)
        labels: list[list[Any]] = [[dataset.labeler_future, *partition] for partition in partitions]
        inputs = [[*each, TaskRef((array.name, index, 0))] for index, each in enumerate(labels)]
        row_counts, meta = (
            [info.row_count for info in dataset.locations],
            np.empty((0, len(is_active_column))),
        )
        self.predictions = build_dask_array(
            "oof_rows", expand, inputs, row_counts, meta, array.dask
        )
        self.fold_ids = build_dask_array(
            "fold_ids", _get_fold_ids, labels, row_counts, np.empty(0, np.int64)
        )
        self._source_futures = dataset.source.futures  # keeps persisted input recomputable


def _extract_scores(predictions: FoldPredictions) -> list[tuple[int, dict[str, ValidationScore]]]:
    label_bytes = _LABEL_BYTES_PER_ROW * len(predictions.row_indices)
    return [(predictions.__sizeof__() + label_bytes, predictions.scores)]


def _expand_chunk(
    is_predicted_bucket: np.ndarray,
    is_active_column: np.ndarray,
    labeler: BlockBuilder,
    partition: Partition,
    location: PartitionInfo,
    chunk: np.ndarray,
) -> np.ndarray:
    """Insert NaN for the rows that were never predicted and the models that were dropped."""
    labels = labeler.build_labels(partition, location)
    values = np.full((len(labels), len(is_active_column)), np.nan)
    values[np.ix_(is_predicted_bucket[labels.fold_bucket], is_active_column)] = chunk
    return labeler.restore_input_order(partition, values, np.nan)


def _get_fold_ids(
    labeler: BlockBuilder, partition: Partition, location: PartitionInfo
) -> np.ndarray:
    fold_ids = labeler.folds.get_fold_ids(labeler.build_labels(partition, location)).astype(
        np.int64
    )
    return labeler.restore_input_order(partition, fold_ids, -1)
