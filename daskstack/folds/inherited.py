"""The folds of a stack that trains as a member of another."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskstack.data.block import Labels
from daskstack.folds.base import BucketAssignment, FoldRule, Folds, SplitContext, SplitKeys
from daskstack.folds.inner import IndexPairs
from daskstack.folds.sklearn_splitter import SplitterFolds
from daskstack.folds.time import compute_meta_fold_starts


@dataclass(frozen=True, eq=False)
class InheritedFolds(FoldRule):
    """Splits by the outer stack's groups or times, and passes them on to this stack's members."""

    labels: Labels  # the outer stack's, for each row of this stack's input
    index_pairs: IndexPairs
    gap: float
    may_stop_early: bool

    def assign_folds(self, context: SplitContext) -> Folds:
        folds, times = SplitterFolds(self.index_pairs).assign_folds(context), self.labels.time
        starts = None
        if times is not None:
            fold_starts = np.array([times[test].min() for _, test in self.index_pairs])
            starts = compute_meta_fold_starts(np.sort(times[~np.isnan(times)]), fold_starts)
        return replace(
            folds,
            description=f"{folds.n_splits} folds by the outer stack's rule",
            generalizes_to="new groups" if times is None else "later times",
            assign_buckets=partial(_inherit_labels, folds, self.labels),
            may_stop_early=self.may_stop_early and times is None,
            meta_fold_starts=starts,
            gap=self.gap,
        )


def _inherit_labels(folds: Folds, labels: Labels, keys: SplitKeys) -> BucketAssignment:
    outer, bucket = labels.take(keys.input_row), folds.assign_buckets(keys).fold_bucket
    return BucketAssignment(bucket, outer.inner_group_id, outer.time, outer.cluster_id)
