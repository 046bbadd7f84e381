"""The table that staged learners train on: shards with cross-fitted encodings of all their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from daskstack.data.block import RowAlignedArrays
from daskstack.features import kernels
from daskstack.features.base import FeatureTransform
from daskstack.features.crosses import Cross, CrossEncoding
from daskstack.learners.builtin.link import Link
from daskstack.learners.staged.cross_search import CrossKey, ScoredCross, build_cross
from daskstack.learners.staged.layout import TableLayout
from daskstack.learners.staged.shards import (
    INNER_FOLD_COUNT,
    TRAINING,
    VALIDATION,
    Handle,
    Shard,
    StageRunner,
)

# One task sums this many shards, so that a small table needs no transfer of dense sums.
_SHARDS_PER_SUM = 16
_MAX_FREQUENCY_ENCODINGS = 8
_MAX_UNSELECTED_FIELDS = 32
# For a column with many categories whose gain was too small to measure in the search's sample.
_DEFAULT_SHRINKAGE_ROWS = 200.0
# An encoding's byte is its signed square root, which keeps small values precise.
_ROOT_LEVELS = (np.arange(256) - 128) / 127
_UNIT_LEVELS = _ROOT_LEVELS * np.abs(_ROOT_LEVELS)


@dataclass(frozen=True)
class TrainingRows(RowAlignedArrays):
    """Rows in random order."""

    y: np.ndarray
    weight: np.ndarray | None
    bins: np.ndarray  # (rows, inputs): indices into `StagedTable.levels`
    codes: np.ndarray  # (rows, fields)

    def sum_weights(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum(dtype=float))

    def sum_losses(self, link: Link, scores: np.ndarray) -> float:
        y = self.y if link.loss.n_classes else self.y.astype(float)
        losses = link.compute_loss_and_gradient(y, scores)[0]
        return float(losses.sum() if self.weight is None else losses @ self.weight)


@dataclass(frozen=True)
class TrainingShard:
    training: TrainingRows
    validation: TrainingRows

    def __sizeof__(self) -> int:
        return self.training.__sizeof__() + self.validation.__sizeof__()


@dataclass(frozen=True)
class StagedTable:
    layout: TableLayout
    crosses: Sequence[ScoredCross]
    inputs: tuple[FeatureTransform, ...]
    levels: np.ndarray  # (inputs, 256): the value that each byte stands for
    shards: list[Handle]  # of `TrainingShard`
    row_count: int  # approximate, of training rows


class _EncodingSpec(NamedTuple):
    key: CrossKey
    output: int | None  # None for a frequency encoding
    shrinkage: float | None = None  # None: `_DEFAULT_SHRINKAGE_ROWS` rows


class _FoldTables(NamedTuple):
    codes: np.ndarray  # (slots, inner folds + 1); the last column encodes new rows
    scale: float


def build_table(
    stages: StageRunner,
    layout: TableLayout,
    crosses: Sequence[ScoredCross],
    shards: list[Handle],
    row_count: int,
    is_refit: bool,
) -> StagedTable:
    """Sum the residuals by slot and inner fold, and encode each row from the other folds."""
    specs, tasks = _list_encodings(layout, crosses), stages.tasks
    spec_crosses = [(spec, build_cross(layout.bare_fields, spec.key)) for spec in specs]
    tables = []
    for spec, cross in spec_crosses:
        rows = stages.map_shards("slots", partial(_list_slots, spec, cross, is_refit), shards)
        starts = range(0, len(rows), _SHARDS_PER_SUM)
        groups = [rows[start : start + _SHARDS_PER_SUM] for start in starts]
        sum_rows = partial(_sum_by_slot, cross.slot_count)
        finish = partial(_build_fold_tables, spec, layout.split.source_mask)
        if len(groups) == 1:
            tables.append(tasks.submit("encodings", partial(_compose, finish, sum_rows), rows))
        else:
            sums = tasks.tree_reduce("encodings", tasks.map("encodings", sum_rows, groups))
            tables.append(tasks.submit("encodings", finish, sums))
    encode = partial(_encode_shard, spec_crosses, is_refit)
    training_shards = stages.map_shards(
        "encode", encode, shards, [tables] * len(shards), is_even=True
    )
    final_tables = tasks.gather(tasks.map("encodings", _get_final_table, tables)) if tables else []
    encodings = [
        CrossEncoding(build_cross(layout.fields, spec.key), codes, scale * _UNIT_LEVELS)
        for spec, (codes, scale) in zip(specs, final_tables, strict=True)
    ]
    inputs = (*(item.input for item in layout.binned), *encodings)
    levels = [*(item.byte_levels for item in layout.binned), *(item.levels for item in encodings)]
    return StagedTable(layout, crosses, inputs, np.array(levels), training_shards, row_count)


def _list_encodings(layout: TableLayout, crosses: Sequence[ScoredCross]) -> list[_EncodingSpec]:
    specs = [_EncodingSpec(cross.key, cross.output, cross.shrinkage) for cross in crosses]
    binned = {item.input for item in layout.binned}
    keys = [
        ((i, 0),) for i, f in enumerate(layout.fields) if f.levels is None and f.input not in binned
    ]
    unselected = [key for key in keys if key not in {cross.key for cross in crosses}]
    specs += [_EncodingSpec(key, 0) for key in unselected[:_MAX_UNSELECTED_FIELDS]]
    return specs + [_EncodingSpec(key, None) for key in keys[:_MAX_FREQUENCY_ENCODINGS]]


def _find_slots(key: CrossKey, cross: Cross, codes: np.ndarray) -> np.ndarray:
    return cross.find_slots([codes[:, index] for index, _ in key])


def _list_slots(
    spec: _EncodingSpec, cross: Cross, is_refit: bool, shard: Shard
) -> tuple[np.ndarray, ...]:
    rows = slice(None) if is_refit else np.flatnonzero(shard.role == TRAINING)
    slots = _find_slots(spec.key, cross, shard.codes)[rows].astype(np.int32)
    if spec.output is None:
        return slots, shard.source_fold[rows], np.ones((len(slots), 2), np.float32)
    residuals = shard.residuals[:, spec.output]
    residuals = residuals if isinstance(rows, slice) else residuals.take(rows, axis=0)
    return slots, shard.source_fold[rows], np.ascontiguousarray(residuals)


def _sum_by_slot(slot_count: int, parts: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    """Return sums of shape (slots + 1, inner folds, 2). The last slot counts the rows."""
    sums = np.zeros((slot_count + 1, INNER_FOLD_COUNT, 2), np.float32)
    for slots, folds, residuals in parts:
        # A float32 sum stops growing at 2**24 rows, which is more than one task adds.
        kernels.add_residuals(sums, slots.astype(np.int64), folds, residuals)
        sums[-1, :, 0] += np.bincount(folds, minlength=INNER_FOLD_COUNT)
        sums[-1, 0, 1] += residuals[:, 1].sum()
    return sums


def _compose(outer: partial, inner: partial, value: object) -> object:
    return outer(inner(value))


def _build_fold_tables(
    spec: _EncodingSpec, source_mask: np.ndarray, sums: np.ndarray
) -> _FoldTables:
    sums, row_counts, hessian_sum = sums[:-1], sums[-1, :, 0], float(sums[-1, 0, 1])
    mask = source_mask.astype(np.float32)
    if spec.output is None:
        values = sums[:, :, 0] @ mask.T / np.maximum(1, mask @ row_counts)
        np.sqrt(values, out=values)
    else:
        mean_hessian = hessian_sum / max(1.0, row_counts.sum()) or 1.0
        shrinkage = spec.shrinkage or _DEFAULT_SHRINKAGE_ROWS * mean_hessian
        values = np.empty((len(sums), len(mask)), np.float32)
        kernels.compute_fold_means(sums, mask, shrinkage, values)
    scale = float(max(values.max(), -values.min())) or 1.0
    codes = np.empty(values.shape, np.uint8)
    kernels.quantize_roots(values.ravel(), scale, codes.ravel())
    return _FoldTables(codes, scale)


def _get_final_table(tables: _FoldTables) -> _FoldTables:
    return _FoldTables(np.ascontiguousarray(tables.codes[:, -1]), tables.scale)


def _encode_shard(
    specs: Sequence[tuple[_EncodingSpec, Cross]],
    is_refit: bool,
    shard: Shard,
    tables: Sequence[_FoldTables],
) -> TrainingShard:
    is_training = np.ones(len(shard), bool) if is_refit else shard.role == TRAINING
    folds = np.where(is_training, shard.inner_fold, INNER_FOLD_COUNT)
    encoded = np.empty((len(specs), len(shard)), np.uint8)
    for index, ((spec, cross), table) in enumerate(zip(specs, tables, strict=True)):
        slots = _find_slots(spec.key, cross, shard.codes)
        encoded[index] = table.codes.ravel()[slots * (INNER_FOLD_COUNT + 1) + folds]
    rows = TrainingRows(shard.y, shard.weight, np.hstack([shard.bins, encoded.T]), shard.codes)
    masks = is_training, ~is_training & (shard.role == VALIDATION)
    shuffle = np.random.default_rng(len(shard)).permutation
    return TrainingShard(*(rows.take(shuffle(np.flatnonzero(mask))) for mask in masks))
