"""Converting an input partition to the block that models train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from daskstack.data.block import Block, Labels
from daskstack.data.features import StoredFeatures
from daskstack.data.hashing import to_canonical_keys
from daskstack.data.metadata import read_metadata
from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.data.profile import PartitionProfile
from daskstack.data.schema import Schema
from daskstack.data.target import Target
from daskstack.data.values import to_floats
from daskstack.errors import ChangedDataError, DataError
from daskstack.folds.base import Folds, SplitKeys


@dataclass(frozen=True)
class PartitionInfo:
    """A partition's checksum at its first read, and its offsets in the table."""

    checksum: int
    row_count: int
    row_offset: int
    class_offsets: np.ndarray  # preceding labelled rows by class; one entry for regression
    target_offsets: np.ndarray  # preceding labelled rows by target

    def verify_unchanged(self, partition: Partition) -> None:
        if (len(partition), partition.checksum) != (self.row_count, self.checksum):
            raise ChangedDataError(
                f"The rows from {self.row_offset:,} on were different when read again. "
                "Keep the input unchanged during the fit, or write it to Parquet first."
            )


def compute_partition_offsets(
    profiles: Sequence[PartitionProfile], target: Target
) -> tuple[list[PartitionInfo], np.ndarray]:
    """Return each partition's offsets, and the table's labelled row counts by class."""
    locations, offset, totals = [], 0, np.zeros(max(1, target.n_classes), np.int64)
    by_target = np.zeros(len(profiles[0].targets), np.int64)
    for profile in profiles:
        offsets = offset, totals.copy(), by_target.copy()
        locations.append(PartitionInfo(profile.checksum, profile.row_count, *offsets))
        offset += profile.row_count
        by_target += [summary.labelled_count for summary in profile.targets]
        if not target.n_classes:
            totals += profile.labelled_count
        elif counts := profile.targets[0].label_counts:
            np.add.at(totals, target.get_class_codes(counts), list(counts.values()))
    return locations, totals


def read_weights(role_columns: pd.DataFrame, roles: ColumnRoles) -> np.ndarray | None:
    if roles.weight is None:
        return None
    weight = to_floats(role_columns[roles.weight]).astype(np.float64, copy=False)
    if len(invalid := weight[~(np.isfinite(weight) & (weight >= 0))]):
        raise DataError(
            f"The weights in {roles.weight!r} must be finite and not negative, but one is "
            f"{'missing' if np.isnan(invalid[0]) else invalid[0]}. Correct or remove such rows."
        )
    return weight


def read_split_keys(
    roles: ColumnRoles, target: Target, partition: Partition, location: PartitionInfo
) -> SplitKeys:
    location.verify_unchanged(partition)
    rows, columns = find_labelled_rows(partition, roles), partition.role_columns
    columns = columns if len(rows) == len(partition) else columns.iloc[rows]
    y = target.encode_values(columns[roles.targets if roles.other_targets else roles.target])
    position = class_rank = location.class_offsets.sum() + np.arange(len(rows))
    if target.n_classes:
        counts = np.bincount(y, minlength=target.n_classes)
        class_rank = np.empty_like(position)
        shift = location.class_offsets - (np.cumsum(counts) - counts)
        class_rank[np.argsort(y, kind="stable")] = np.arange(len(y)) + np.repeat(shift, counts)
    group = None if roles.group is None else to_canonical_keys(columns[roles.group])
    weight = read_weights(columns, roles)
    return SplitKeys(y, weight, group, columns, position, class_rank, location.row_offset + rows)


@dataclass(frozen=True)
class BlockBuilder:
    """The table-wide state that a worker needs to convert any partition to a block."""

    schema: Schema
    roles: ColumnRoles
    target: Target
    folds: Folds

    def build_labels(self, partition: Partition, location: PartitionInfo) -> Labels:
        keys = read_split_keys(self.roles, self.target, partition, location)
        metadata = read_metadata(keys.role_columns, self.roles.metadata)
        return replace(self.folds.build_labels(keys), metadata=metadata)

    def build_block(self, partition: Partition, location: PartitionInfo) -> Block:
        labels = self.build_labels(partition, location)
        features = StoredFeatures(self.schema, partition.features)
        if len(labels) < len(partition):
            features = features.copy_rows(find_labelled_rows(partition, self.roles))
        return Block(features, labels)

    def select_target(self, block: Block) -> Block:
        """Return a resident block as this builder's target sees it. See `TargetView`."""
        return block

    def restore_input_order(
        self, partition: Partition, values: np.ndarray, fill_value: float
    ) -> np.ndarray:
        """Expand a block's per-row `values` to every input row, including unlabelled ones."""
        rows = find_labelled_rows(partition, self.roles)
        expanded = np.full((len(partition), *values.shape[1:]), fill_value, dtype=values.dtype)
        expanded[rows if partition.read_order is None else partition.read_order[rows]] = values
        return expanded
