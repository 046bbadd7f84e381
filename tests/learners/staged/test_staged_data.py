from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack.data.block import Labels, RowFilter
from daskstack.execution.thread_executor import ThreadExecutor
from daskstack.features.base import RawColumn
from daskstack.features.crosses import Discretizer
from daskstack.learners.staged.shards import (
    TRAINING,
    VALIDATION,
    InnerSplit,
    Shard,
    count_shards,
)
from daskstack.stacking.strategies.staged import shuffle_rows

seeded = settings(derandomize=True, deadline=None, max_examples=25)


def make_labels(row_count):
    zeros = np.zeros(row_count, np.uint8)
    return Labels(zeros.astype(float), None, np.arange(row_count), zeros, zeros)


@seeded
@given(st.lists(st.floats(width=32), min_size=1, max_size=60), st.integers(2, 20))
def test_value_takes_the_code_of_its_nearest_level(values, max_levels):
    values = np.array(values)
    discretizer = Discretizer.from_values(RawColumn("x"), values, max_levels)
    codes, levels = discretizer.encode_values(values), discretizer.levels
    assert len(levels) <= max_levels
    assert ((codes == 0) == np.isnan(values)).all()
    finite = np.isfinite(values)
    distances = np.abs(values[finite, None] - levels)
    np.testing.assert_allclose(
        distances[np.arange(finite.sum()), codes[finite] - 1], distances.min(axis=1)
    )
    assert (codes[values == np.inf] == len(levels)).all()


class CountingExecutor(ThreadExecutor):
    task_count = 0

    def map(self, name, function, *inputs):
        self.task_count += len(inputs[0])
        return super().map(name, function, *inputs)


@pytest.mark.parametrize(("table_count", "shard_count"), [(1, 8), (3, 32), (100, 8), (70, 64)])
def test_shuffle_keeps_every_row_in_order_with_few_tasks(table_count, shard_count):
    rng, row_count = np.random.default_rng(0), 2_000
    ids, positions = rng.integers(0, shard_count, row_count), np.arange(row_count)
    rows = Shard(positions, None, ids, *[positions] * 6)
    parts = np.split(positions, np.sort(rng.integers(0, row_count, table_count - 1)))
    executor = CountingExecutor(1)
    shards = executor.gather(shuffle_rows(executor, [rows.take(p) for p in parts], shard_count))
    assert [shard.y.tolist() for shard in shards] == [
        positions[ids == index].tolist() for index in range(shard_count)
    ]
    assert executor.task_count <= 24 * shard_count


def test_shard_count_bounds_the_size_of_a_shard():
    shapes = [(10**6, 4), (8 * 10**6, 28), (10**7, 100), (10**9, 100), (10**7, 2_000)]
    assert [count_shards(*shape) for shape in shapes] == [8, 16, 32, 1_024, 128]


def test_inner_split_keeps_groups_whole():
    groups = np.random.default_rng(0).integers(0, 500, 5_000).astype(np.uint64)
    labels = replace(make_labels(5_000), inner_group_id=groups)
    split = InnerSplit.from_sample(labels, RowFilter(), 5_000, 0, 0.0)
    roles, (folds, sources) = split.assign_roles(labels), split.assign_folds(labels)
    assert len(set(zip(groups, roles, folds, strict=True))) == len(set(groups))
    assert set(roles) == {TRAINING, VALIDATION}
    assert not split.source_mask[folds, sources].any()


def test_inner_split_trains_on_rows_that_all_have_one_time():
    labels = replace(make_labels(100), time=np.zeros(100))
    split = InnerSplit.from_sample(labels, RowFilter(), 100, 0, 0.0)
    assert (split.assign_roles(labels) == TRAINING).all()


@seeded
@given(st.integers(0, 2**31), st.sampled_from([0.0, 3.0, 20.0]))
def test_inner_split_encodes_a_row_only_from_rows_before_the_gap(seed, gap):
    times = np.random.default_rng(seed).integers(0, 300, 600).astype(float)
    labels = replace(make_labels(600), time=times)
    split = InnerSplit.from_sample(labels, RowFilter(), 600, 0, gap)
    roles, (folds, sources) = split.assign_roles(labels), split.assign_folds(labels)
    readers, written = np.nonzero(split.source_mask[folds[:, None], sources])
    assert len(readers)
    assert (times[written] + gap < times[readers]).all()
    assert times[roles == TRAINING].max() + gap < times[roles == VALIDATION].min()
