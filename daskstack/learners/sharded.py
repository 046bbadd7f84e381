"""Splitting the rows into random shards, training one model per shard, and averaging them."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from daskstack.class_registry import register_dataclass
from daskstack.data.block import Block, BlockStream, RowFilter
from daskstack.data.features import Features, StoredFeatures
from daskstack.data.memory import release_free_memory
from daskstack.data.schema import ColumnName, Schema
from daskstack.learners.base import FitOptions, Learner, Model


@contextmanager
def open_shards(
    rows: BlockStream, shard_count: int, indices: Sequence[int], options: FitOptions
) -> Iterator[list[BlockStream]]:
    """Yield the shards with these `indices`. Each keeps the dataset's row order.

    The source is read once. A learner's passes then read only its own shard, from the local disk.
    """
    filters = [replace(rows.row_filter, shard_index=i, shard_count=shard_count) for i in indices]
    row_count = max(1, rows.expected_row_count // shard_count)
    if rows.is_in_memory:
        yield [replace(rows, row_filter=each, expected_row_count=row_count) for each in filters]
        return
    with tempfile.TemporaryDirectory(prefix="daskstack-", dir=options.scratch_directory) as root:
        paths = [Path(root, str(index)) for index in indices]
        for block in rows.iter_blocks():
            options.should_stop()  # raises on cancellation
            for path, row_filter in zip(paths, filters, strict=True):
                _append_block(path, row_filter.filter_block(block, copy=True))
        all_rows = RowFilter(seed=rows.row_filter.seed)
        readers = [partial(_read_blocks, path, options.task_spec.schema) for path in paths]
        yield [BlockStream(read, all_rows, row_count, is_in_memory=False) for read in readers]


def _append_block(path: Path, block: Block) -> None:
    assert isinstance(block.features, StoredFeatures)
    data = block.features.data
    # `copy` consolidates columns of one dtype into one array, which saves the estimator a copy.
    data = data.copy() if isinstance(data, pd.DataFrame) else data
    with path.open("ab") as file:
        pickle.dump((data, block.labels), file, protocol=5)


def _read_blocks(path: Path, schema: Schema) -> Iterator[Block]:
    with path.open("rb") as file:
        while file.peek(1):
            data, labels = pickle.load(file)
            yield Block(StoredFeatures(schema, data), labels)


def fit_shards(
    learner: Learner,
    rows: BlockStream,
    options: FitOptions,
    shard_count: int,
    indices: Sequence[int],
) -> list[Model]:
    """Return one model per index, or fewer (at least one) if `should_stop` returns True."""
    models: list[Model] = []
    with open_shards(rows, shard_count, indices, options) as shards:
        for shard in shards:
            if models and options.should_stop():
                break
            release_free_memory()
            models.append(learner.fit(shard, replace(options, cache=None)))
    return models


@register_dataclass("averaged")
@dataclass(frozen=True, eq=False)
class AveragedModel(Model):
    shards: tuple[Model, ...]
    voting_class_count: int = 0  # nonzero if the shards predict class codes: a majority vote

    def predict(self, features: Features) -> np.ndarray:
        return self.merge(shard.predict(features) for shard in self.shards)

    def merge(self, predictions: Iterable[np.ndarray]) -> np.ndarray:
        if not self.voting_class_count:
            return np.divide(sum(predictions), len(self.shards))
        votes = sum(labels == np.arange(self.voting_class_count) for labels in predictions)
        return np.argmax(votes, axis=1, keepdims=True).astype(float)

    @property
    def columns(self) -> frozenset[ColumnName] | None:
        return get_required_columns(self.shards)

    @property
    def scoring_cost(self) -> float | None:
        cost = self.shards[0].scoring_cost
        return None if cost is None else cost * len(self.shards)

    def get_refit_rounds(self, row_count: int) -> int | None:
        return average_rounds(shard.get_refit_rounds(row_count) for shard in self.shards)

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        return average_importances([(shard, 1.0) for shard in self.shards], schema)


def get_required_columns(models: Iterable[Model]) -> frozenset[ColumnName] | None:
    required: set[ColumnName] = set()
    for model in models:
        if model.columns is None:
            return None
        required |= model.columns
    return frozenset(required)


def average_rounds(rounds: Iterable[int | None]) -> int | None:
    counts = [count for count in rounds if count is not None]
    return round(sum(counts) / len(counts)) if counts else None


def average_importances(
    models: Iterable[tuple[Model, float]], schema: Schema
) -> dict[ColumnName, float]:
    totals: dict[ColumnName, float] = {}
    for model, weight in models:
        for name, importance in model.get_importances(schema).items():
            totals[name] = totals.get(name, 0.0) + weight * importance
    total = sum(totals.values())
    return {name: importance / total for name, importance in totals.items()} if total else {}
