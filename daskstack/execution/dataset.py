"""The training table as blocks on the workers: resident in memory, or read again on each pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskstack.data.block import Block, Labels
from daskstack.data.memory import release_free_memory
from daskstack.data.partition import Partition
from daskstack.data.tables import Table
from daskstack.errors import DaskStackError, DataError
from daskstack.execution.executor import Executor, Future, LostWorkError
from daskstack.execution.inputs import PartitionedInput, PartitionReader
from daskstack.execution.readers import read_partition, submit_reads
from daskstack.folds.audit import FoldAudit
from daskstack.folds.block_builder import BlockBuilder, PartitionInfo
from daskstack.planning.plan import LARGE_BLOCK_BYTES, DatasetSize

# On fewer rows, returning memory to the operating system takes longer than the fit.
_MIN_ROWS_TO_TRIM = 50_000


class BlockReadError(BaseException):
    """Wraps a read error. Not an `Exception`, so that it is not reported as a model failure."""


@dataclass(frozen=True)
class LazyBlock:
    """A block that is read from its source on each access."""

    read: PartitionReader
    location: PartitionInfo


def iter_blocks(blocks: Sequence[Block | LazyBlock], labeler: BlockBuilder) -> Iterator[Block]:
    """Yield the blocks one at a time, in slices if they exceed `LARGE_BLOCK_BYTES`."""
    should_trim = len(blocks) > 1 and sum(map(_count_rows, blocks)) >= _MIN_ROWS_TO_TRIM
    if should_trim:
        release_free_memory()
    for source_block in blocks:
        try:
            block = source_block
            if isinstance(block, LazyBlock):
                block = labeler.build_block(block.read(), block.location)
            else:
                block = labeler.select_target(block)
        except (DaskStackError, LostWorkError) as error:
            raise BlockReadError(error) from error
        except Exception as error:
            raise BlockReadError(DataError(f"Reading the data again failed: {error}")) from error
        if isinstance(source_block, Block) or (size := block.__sizeof__()) <= LARGE_BLOCK_BYTES:
            yield block
        else:
            release_free_memory()
            slices = np.array_split(np.arange(len(block)), 1 + 3 * size // LARGE_BLOCK_BYTES)
            yield from map(block.copy_rows, slices)
        del block
    if should_trim:
        release_free_memory()


def _count_rows(block: Block | LazyBlock) -> int:
    return len(block) if isinstance(block, Block) else block.location.row_count


@dataclass(frozen=True)
class Dataset:
    executor: Executor
    source: PartitionedInput
    labeler: BlockBuilder
    labeler_future: Future
    readers: list[PartitionReader]
    locations: list[PartitionInfo]
    blocks: Sequence[Future | LazyBlock]  # shared by all targets, so read them through `labeler`
    cached_blocks: Sequence[Future]  # empty unless the dataset is resident or spread
    label_partitions: list[Future]  # each partition without its features
    audit: FoldAudit
    size: DatasetSize
    checksum: int
    scan_samples: Sequence[tuple[int, Table]]  # if not resident: see `sample_partition`
    table_id: str | None = None  # equal in the outputs that share LightGBM's bins

    @property
    def row_count(self) -> int:
        """The number of rows that have a target value."""
        return int(self.audit.class_counts.sum())

    @property
    def input_row_count(self) -> int:
        return sum(location.row_count for location in self.locations)

    def drop_spread_blocks(self) -> "Dataset":
        """Free them for fits whose tasks each iterate over the whole table, and read it again."""
        if not self.size.is_spread:
            return self
        return replace(self, cached_blocks=(), size=replace(self.size, is_spread=False))

    def map_blocks(self, name: str, function: Callable[..., Any], *arguments: Any) -> list[Future]:
        """Submit ``function(block, *arguments)`` for each block."""
        repeated = ([value] * len(self.blocks) for value in (self.labeler_future, *arguments))
        blocks = self.cached_blocks or submit_reads(self.executor, self.readers)
        task = partial(_apply_to_block, function)
        return self.executor.map(name, task, blocks, self.locations, *repeated)

    def map_labels(self, name: str, function: Callable[[Labels], Any]) -> list[Future]:
        """Submit ``function(labels)`` for each block, without reading its features."""
        labelers = [self.labeler_future] * len(self.locations)
        inputs = labelers, self.label_partitions, self.locations
        return self.executor.map(name, lambda *a: function(BlockBuilder.build_labels(*a)), *inputs)

    def reduce_blocks(self, name: str, function: Callable[[Block], Any]) -> Any:
        """Return the sum of ``function(block)`` over the blocks."""
        futures = self.map_blocks(name, function)
        return self.executor.result(self.executor.tree_reduce(name, futures))


def _apply_to_block(
    function: Callable[..., Any],
    block: Block | Partition | PartitionReader,
    location: PartitionInfo,
    labeler: BlockBuilder,
    *arguments: Any,
) -> Any:
    if isinstance(block, Block):
        return function(labeler.select_target(block), *arguments)
    return function(labeler.build_block(read_partition(block), location), *arguments)
