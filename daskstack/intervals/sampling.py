"""The bounded sample of out-of-fold rows behind the intervals, kept while folds are predicted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from daskstack.combiners.base import OofLabels, OofPartition
from daskstack.combiners.cross_fitting import CrossFittedCombiner
from daskstack.data.block import Block, Labels
from daskstack.data.hashing import hash_to_uniform
from daskstack.data.tables import Table
from daskstack.features.base import FeatureCache
from daskstack.folds import Folds
from daskstack.intervals.training import ResidualSample, get_scale_inputs
from daskstack.learners.base import Learner, TaskSpec

_MIN_ROWS, _MAX_ROWS = 8_000, 40_000
_MIN_WIDE_ROWS, _MAX_VALUES = 2_000, 1_000_000
# Per estimated second of one fit of every member. It keeps the intervals a small part of a fit.
_ROWS_PER_SECOND = 10_000


def choose_sample_size(task: TaskSpec, learners: Iterable[Learner]) -> int:
    """The size depends on neither the cluster nor measured times, so a fit is reproducible."""
    seconds = sum(learner.estimate_seconds(task, task.row_count) for learner in learners)
    max_rows = max(_MIN_WIDE_ROWS, _MAX_VALUES // (1 + len(get_scale_inputs(task.schema))))
    return int(min(max_rows, np.clip(_ROWS_PER_SECOND * seconds, _MIN_ROWS, _MAX_ROWS)))


def select_sample_rows(labels: Labels, fraction: float) -> np.ndarray:
    """The rows of a smaller `fraction` are among those of a larger one."""
    is_selected = hash_to_uniform(labels.position, "intervals") < fraction
    return np.flatnonzero(is_selected & (labels.weight is None or labels.weight > 0))


@dataclass(frozen=True)
class FoldSample:
    """Some of one block's validation rows of one fold."""

    labels: Labels
    inputs: np.ndarray
    meta_features: dict[str, np.ndarray]
    passthrough_features: Table

    @classmethod
    def from_block(
        cls, block: Block, meta: dict[str, np.ndarray], passthrough: Table, fraction: float
    ) -> Self | None:
        if not fraction or not len(rows := select_sample_rows(block.labels, fraction)):
            return None
        # Without the copy, whole columns of the resident block would be converted and cached.
        features = block.features.copy_rows(rows)
        inputs = FeatureCache(features).to_matrix(get_scale_inputs(features.schema))
        meta = {name: values[rows] for name, values in meta.items()}
        passthrough = None if passthrough is None else passthrough[rows]
        return cls(block.labels.take(rows), inputs, meta, passthrough)


def merge_samples(
    samples: Sequence[FoldSample],
    fraction: float,
    combiner: CrossFittedCombiner,
    folds: Folds,
    fold_count: int,
) -> ResidualSample:
    """Thin the samples to one `fraction`, and predict each row with its meta fold's combiner."""
    labels = Labels.concat([sample.labels for sample in samples])
    inputs = np.concatenate([sample.inputs for sample in samples])
    parts = []
    for sample in samples:
        part, meta = sample.labels, {n: sample.meta_features[n] for n in combiner.members}
        fold_ids = folds.get_fold_ids(part), folds.get_meta_fold_ids(part, fold_count)
        oof_labels = OofLabels(part.y, part.weight, *fold_ids, part.cluster_id)
        parts.append(OofPartition(oof_labels, meta, sample.passthrough_features))
    rows = select_sample_rows(labels, fraction)
    rows = rows if len(rows) else np.arange(len(labels))
    # In table order, so that the result does not depend on the partitioning.
    rows = rows[np.argsort(labels.position[rows], kind="stable")]
    prediction = combiner.predict_partition(OofPartition.concat(*parts).take(rows))[:, 0]
    return ResidualSample(labels.take(rows), inputs[rows], prediction)
