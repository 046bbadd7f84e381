"""A small, shuffled sample of a dataset's features, drawn without reading the source again."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from daskstack.data.block import Block
from daskstack.data.features import Features, StoredFeatures
from daskstack.data.hashing import hash_integers, hash_to_uniform
from daskstack.data.partition import ColumnRoles, Partition, find_labelled_rows
from daskstack.data.tables import Table, concat_rows, drop_unused_categories, take_rows
from daskstack.execution.dataset import Dataset

_MIN_ROWS, _MAX_ROWS, _MAX_VALUES = 100, 2_000, 1_000_000
# The scan does not know the partitions' sizes yet, so it keeps this multiple of an equal share.
_OVERSAMPLING = 2


def draw_sample(dataset: Dataset, seed: int) -> Features:
    """The sample of a cached dataset does not depend on its partitioning."""
    size = _get_sample_size(len(dataset.labeler.schema.columns))
    if dataset.cached_blocks:
        futures = dataset.map_blocks(
            "sample", partial(_sample_block, size / dataset.row_count, seed)
        )
        keys, tables = zip(*dataset.executor.gather(futures), strict=True)
        table, order = concat_rows(tables), np.concatenate(keys).argsort()
    else:
        table = _merge_scan_samples(dataset.scan_samples, size)
        order = hash_integers(np.arange(table.shape[0]), "sample", seed).argsort()
    return StoredFeatures(dataset.labeler.schema, take_rows(table, order))


def sample_partition(partition: Partition, roles: ColumnRoles, share: float) -> tuple[int, Table]:
    """Return the labelled row count and some of those rows. `share` is of all the partitions."""
    rows = find_labelled_rows(partition, roles)
    size = math.ceil(_OVERSAMPLING * share * _get_sample_size(partition.features.shape[1]))
    keys = hash_integers(rows, "sample", partition.checksum)
    smallest = np.argpartition(keys, size)[:size] if size < len(rows) else np.arange(len(rows))
    sample = take_rows(partition.features, rows[smallest[keys[smallest].argsort()]])
    return len(rows), drop_unused_categories(sample)


def _get_sample_size(feature_count: int) -> int:
    return int(np.clip(_MAX_VALUES // max(1, feature_count), _MIN_ROWS, _MAX_ROWS))


def _sample_block(fraction: float, seed: int, block: Block) -> tuple[np.ndarray, Table]:
    keys = hash_to_uniform(block.labels.position, "background", seed)
    rows = np.flatnonzero(keys < fraction)
    features = block.copy_rows(rows).features
    assert isinstance(features, StoredFeatures)
    return keys[rows], drop_unused_categories(features.data)


def _merge_scan_samples(samples: Sequence[tuple[int, Table]], size: int) -> Table:
    """Take rows from each partition's sample in proportion to the partition's row count."""
    ends = np.cumsum([0, *(row_count for row_count, _ in samples)])
    counts = np.diff(np.round(size * ends / ends[-1])).astype(int)
    pairs = zip(samples, counts.tolist(), strict=True)
    return concat_rows([take_rows(table, slice(count)) for (_, table), count in pairs])
