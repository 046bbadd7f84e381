"""One target's view of the blocks that several targets share."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from daskstack.data.block import Block, Labels
from daskstack.data.partition import Partition
from daskstack.data.target_group import TargetGroup
from daskstack.folds.base import Folds
from daskstack.folds.block_builder import BlockBuilder, PartitionInfo


@dataclass(frozen=True)
class SharedBlock(Block):
    """The rows that have any target. `labels.y` has one column per target, NaN if missing."""

    target_offsets: np.ndarray  # by target, the labelled rows in preceding blocks


@dataclass(frozen=True)
class SharedBlockBuilder(BlockBuilder):
    def build_block(self, partition: Partition, location: PartitionInfo) -> Block:
        block = super().build_block(partition, location)
        return SharedBlock(block.features, block.labels, location.target_offsets)


@dataclass(frozen=True)
class TargetView(BlockBuilder):
    """Yields the blocks of a single-target table.

    Its folds and LightGBM's bins are those of all targets, unless it has its own time periods.
    """

    shared: SharedBlockBuilder
    shared_row_count: int
    index: int
    has_separate_folds: bool

    @classmethod
    def from_shared(
        cls, shared: SharedBlockBuilder, index: int, target_folds: Folds | None, row_count: int
    ) -> Self:
        assert isinstance(shared.target, TargetGroup)
        target = shared.target.targets[index]
        roles = replace(shared.roles, target=target.name, other_targets=())
        folds, has_separate_folds = target_folds or shared.folds, target_folds is not None
        return cls(
            shared.schema, roles, target, folds, shared, row_count, index, has_separate_folds
        )

    def build_labels(self, partition: Partition, location: PartitionInfo) -> Labels:
        labels = self.shared.build_labels(partition, location)
        return self._select_labels(labels, location.target_offsets)[0]

    def select_target(self, block: Block) -> Block:
        assert isinstance(block, SharedBlock)
        labels, rows = self._select_labels(block.labels, block.target_offsets)
        return Block(
            block.features if len(rows) == len(block) else block.features.take(rows), labels
        )

    def _select_labels(self, labels: Labels, offsets: np.ndarray) -> tuple[Labels, np.ndarray]:
        """Return the labels of the rows that have this target, and the indices of those rows."""
        y = labels.y[:, self.index]
        rows = np.flatnonzero(~np.isnan(y))
        labels = replace(labels, y=y, shared_position=labels.position).take(rows)
        if self.has_separate_folds:
            labels = self._assign_periods(labels)
        y = labels.y.astype(np.int16) if self.target.n_classes else labels.y
        return replace(labels, y=y, position=offsets[self.index] + np.arange(len(rows))), rows

    def _assign_periods(self, labels: Labels) -> Labels:
        assert self.folds.assign_times is not None and labels.time is not None
        assigned = self.folds.assign_times(labels.time)
        if self.roles.group is None and assigned.cluster_id is not None:
            labels = replace(labels, cluster_id=assigned.cluster_id.astype(np.uint16))
        bucket = assigned.fold_bucket.astype(np.min_scalar_type(self.folds.n_buckets))
        return replace(labels, fold_bucket=bucket, shared_position=None)
