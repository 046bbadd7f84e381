"""Blocks of labelled rows, and the filtered stream of blocks on which one model trains."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from typing import Any, Self, TypeVar

import numpy as np

from daskstack.data.features import Features, StoredFeatures
from daskstack.data.hashing import hash_to_bucket, hash_to_uniform
from daskstack.data.tables import Index

T = TypeVar("T")


@dataclass(frozen=True)
class RowAlignedArrays:
    """A dataclass whose fields are arrays with one entry per row, or None."""

    def _get_arrays(self) -> dict[str, np.ndarray | None]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self._get_arrays().values() if array is not None)

    def take(self, rows: Index) -> Self:
        arrays = self._get_arrays().items()
        return type(self)(**{name: _take_rows(array, rows) for name, array in arrays})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        arrays = {
            name: None if first is None else np.concatenate([getattr(p, name) for p in parts])
            for name, first in parts[0]._get_arrays().items()
        }
        return cls(**arrays)


def _take_rows(array: np.ndarray | None, rows: Index) -> np.ndarray | None:
    if array is None:
        return None
    if array.ndim == 1 or isinstance(rows, slice) or rows.dtype == bool:
        return array[rows]
    return array.take(rows, axis=0)  # several times as fast as indexing


@dataclass(frozen=True)
class Labels(RowAlignedArrays):
    y: np.ndarray  # floats, or class codes
    weight: np.ndarray | None
    # Index among the table's labelled rows. Random sampling hashes it.
    position: np.ndarray
    # Rows of one bucket are on the same side of every split. See `Folds.train_mask`.
    fold_bucket: np.ndarray
    # Errors within a cluster can be correlated, so confidence intervals count it as one sample.
    cluster_id: np.ndarray
    # Inner splits keep each inner group whole, and never train on a later time.
    inner_group_id: np.ndarray | None = None
    time: np.ndarray | None = None
    # With several targets: the index among the rows that have any of them.
    shared_position: np.ndarray | None = None
    metadata: np.ndarray | None = None  # a structured array of the per-row fit parameters


@dataclass(frozen=True)
class Block:
    features: Features
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def __sizeof__(self) -> int:
        return self.features.__sizeof__() + self.labels.__sizeof__()

    def take(self, rows: Index) -> Block:
        return Block(self.features.take(rows), self.labels.take(rows))

    def iter_batches(self, size: int) -> Iterator[Block]:
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def copy_rows(self, rows: np.ndarray) -> Block:
        """Like `take`, but keeps no reference to this block's memory."""
        return Block(self.features.copy_rows(rows), self.labels.take(rows))

    def materialize_features(self) -> Block:
        """Return the rows as one table in the training dtypes, with no unused categories."""
        return Block(StoredFeatures(self.features.schema, self.features.to_table()), self.labels)

    @staticmethod
    def concat(blocks: Sequence[Block]) -> Block:
        features = Features.concat([block.features for block in blocks])
        return Block(features, Labels.concat([block.labels for block in blocks]))


@dataclass(frozen=True)
class RowFilter:
    """Selects rows by fold bucket, sampling rate and shard. The default selects all rows."""

    bucket_mask: np.ndarray | None = None
    # One rate for all rows, or one per class, in which case rows are weighted by its inverse.
    sampling_rates: np.ndarray | None = None
    shard_index: int = 0
    shard_count: int = 1
    seed: int = 0

    def select_indices(self, labels: Labels, fraction: float = 1.0) -> np.ndarray:
        mask = np.ones(len(labels), bool)
        if self.bucket_mask is not None:
            mask = self.bucket_mask[labels.fold_bucket]
        if (rates := self.sampling_rates) is not None:
            rate = rates[labels.y] if len(rates) > 1 else rates[0]
            mask &= hash_to_uniform(labels.position, "sample", self.seed) < rate
        if self.shard_count > 1:
            mask &= self.assign_shards(labels) == self.shard_index
        if fraction < 1:
            mask &= hash_to_uniform(labels.position, "share", self.seed) < fraction
        return np.flatnonzero(mask)

    def assign_shards(self, labels: Labels) -> np.ndarray:
        return hash_to_bucket(labels.position, self.shard_count, "shard", self.seed)

    def filter_block(self, block: Block, copy: bool = False, fraction: float = 1.0) -> Block:
        """Return the selected rows, or a random `fraction` of them."""
        rows = self.select_indices(block.labels, fraction)
        if len(rows) < len(block):
            block = block.copy_rows(rows) if copy else block.take(rows)
        return Block(block.features, self._reweight_labels(block.labels))

    def filter_labels(self, labels: Labels, fraction: float = 1.0) -> Labels:
        return self._reweight_labels(labels.take(self.select_indices(labels, fraction)))

    def _reweight_labels(self, labels: Labels) -> Labels:
        if self.sampling_rates is None or len(self.sampling_rates) == 1:
            return labels
        weight = (1.0 if labels.weight is None else labels.weight) / self.sampling_rates[labels.y]
        return replace(labels, weight=weight)


def compute_sampling_rates(class_counts: np.ndarray, max_rows: int | None) -> np.ndarray | None:
    """Return rates that leave about `max_rows` rows by capping every class at one size."""
    if max_rows is None or class_counts.sum() <= max_rows:
        return None
    remaining_rows = float(max_rows)
    for index, count in enumerate(np.sort(class_counts)):
        cap = remaining_rows / (len(class_counts) - index)
        if count > cap:
            break
        remaining_rows -= count
    return np.minimum(1.0, cap / class_counts)


@dataclass(frozen=True)
class BlockStream:
    iter_blocks: Callable[[], Iterable[Block]]  # yields the whole table, unfiltered
    row_filter: RowFilter
    expected_row_count: int  # approximate, after filtering
    is_in_memory: bool = True
    # Sums a function of each block on the workers, if the blocks are distributed.
    distributed_sum: Callable[[Callable[[Block], Any]], Any] | None = None
    # With several targets: the unfiltered rows that `Labels.shared_position` indexes.
    shared_rows: BlockStream | None = None

    @classmethod
    def from_block(cls, block: Block) -> Self:
        return cls(lambda: [block], RowFilter(), len(block))

    def __iter__(self) -> Iterator[Block]:
        return filter(len, map(self.row_filter.filter_block, self.iter_blocks()))

    def gather_labels(self) -> Labels:
        return Labels.concat([block.labels for block in self])

    def gather(self) -> Block:
        return self.sample_rows(None)

    def sample_rows(self, size: int | None) -> Block:
        """Return at most about `size` random rows, in table order."""
        fraction = 1.0 if size is None else size / self.expected_row_count
        copy = not self.is_in_memory
        sample = partial(self.row_filter.filter_block, copy=copy, fraction=fraction)
        return Block.concat(list(map(sample, self.iter_blocks())))

    def sum_blocks(self, function: Callable[[Block], T]) -> T:
        """Return the sum of `function` over the filtered blocks, some of which can be empty."""
        filter_block = self.row_filter.filter_block  # the task must not capture `self`
        if self.distributed_sum is not None:
            return self.distributed_sum(lambda block: function(filter_block(block)))
        return reduce(operator.add, map(function, map(filter_block, self.iter_blocks())))
