"""Building LightGBM datasets from a block stream, with only one batch at a time as floats."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np

from daskstack.data.block import Block, BlockStream, Labels, RowFilter
from daskstack.data.schema import Schema
from daskstack.features.base import FeatureCache, FeatureTransform
from daskstack.learners.base import FitOptions
from daskstack.learners.lightgbm.model import BoosterConfig
from daskstack.trees.forest import ZERO_THRESHOLD

BlockEncoder = Callable[[Block], FeatureCache]
_BATCH_VALUES = 2**18


def get_binning_parameters(parameters: dict[str, Any], thread_count: int = 1) -> dict[str, Any]:
    """Return the parameters that a dataset fixes at construction."""
    overrides = {"feature_pre_filter": False, "verbosity": -1, "num_threads": thread_count}
    dataset_parameters = lgb.Dataset(None, params=parameters).get_params()
    return {"bin_construct_sample_cnt": 200_000} | dataset_parameters | overrides


class DatasetBuilder:
    """Fits with equal inputs and binning parameters share their bins through `options.cache`."""

    def __init__(
        self, rows: BlockStream, config: BoosterConfig, options: FitOptions, encode: BlockEncoder
    ) -> None:
        self._rows, self._inputs, self._options, self._encode = rows, config.inputs, options, encode
        self._parameters = get_binning_parameters(config.parameters, options.thread_count)
        self._key = config.inputs, repr(sorted(get_binning_parameters(config.parameters).items()))
        no_filter, row_count = RowFilter(seed=rows.row_filter.seed), options.task_spec.row_count
        all_rows = rows.shared_rows or replace(rows, expected_row_count=row_count)
        self._all_rows = replace(all_rows, row_filter=no_filter)
        self._cache = options.cache and options.cache.shared

    def build_dataset(self, labels: Labels, indices: np.ndarray | None = None) -> lgb.Dataset:
        """Bin the rows at the ascending `indices`, or all rows. `labels` covers all rows."""
        labels = labels if indices is None else labels.take(indices)
        cache, key = self._cache, ("bins", self._key)
        if cache is None or not self._rows.is_in_memory:
            blocks = self._rows if indices is None else _select_rows(self._rows, indices)
            return self._bin_blocks(blocks, labels.y).set_weight(labels.weight)
        no_labels = np.zeros(self._all_rows.expected_row_count, np.float32)
        positions = labels.position if labels.shared_position is None else labels.shared_position
        full_dataset = cache.get(key, lambda: self._bin_blocks(self._all_rows, no_labels))
        with cache.get_lock(key):
            dataset = full_dataset.subset([], dict(self._parameters))
            # `subset` would sort the indices as a Python list.
            dataset.used_indices = positions.astype(np.int32)  # type: ignore[assignment]
            dataset.construct()
        dataset.used_indices = None
        return dataset.set_label(labels.y).set_weight(labels.weight)

    @cached_property
    def _reference(self) -> lgb.Dataset:
        """The dataset that defines the bin edges."""
        if (cache := self._cache) is None:
            return self._build_reference(self._rows)
        return cache.get(("edges", self._key), lambda: self._build_reference(self._all_rows))

    def _build_reference(self, rows: BlockStream) -> lgb.Dataset:
        parameters, schema = dict(self._parameters), self._options.task_spec.schema
        sample = rows.sample_rows(parameters["bin_construct_sample_cnt"])
        matrix = self._encode(sample).to_matrix(self._inputs)
        del sample
        return build_reference_dataset(matrix, self._inputs, schema, parameters)

    def _bin_blocks(self, blocks: Iterable[Block], y: np.ndarray) -> lgb.Dataset:
        def iter_matrices() -> Iterator[np.ndarray]:
            for block in blocks:
                self._options.should_stop()  # raises on cancellation
                for batch in block.iter_batches(get_batch_size(len(self._inputs))):
                    yield self._encode(batch).to_matrix(self._inputs)

        return stream_into_bins(iter_matrices(), y, self._reference)


def build_reference_dataset(
    sample: np.ndarray, inputs: Iterable[FeatureTransform], schema: Schema, params: dict[str, Any]
) -> lgb.Dataset:
    """Return a dataset that only defines bin edges. This reorders the values in `sample`."""
    for column in sample.T if sample.flags.writeable else ():
        _presort_column(column)
    categorical = [index for index, feature in enumerate(inputs) if feature.is_categorical(schema)]
    label = np.zeros(len(sample), np.float32)
    return lgb.Dataset(sample, label, categorical_feature=categorical, params=params).construct()


def stream_into_bins(
    matrices: Iterable[np.ndarray], y: np.ndarray, reference: lgb.Dataset
) -> lgb.Dataset:
    sequence = _MatrixSequence(iter(matrices), len(y), get_batch_size(reference.num_feature()))
    return lgb.Dataset(sequence, y, reference=reference, params=reference.params).construct()


class PicklableDataset:
    """Lets Dask spill or move a dataset. Loading its bins is much faster than binning again."""

    def __init__(self, dataset: lgb.Dataset) -> None:
        self.dataset = dataset

    def __sizeof__(self) -> int:
        return self.dataset.num_data() * (self.dataset.num_feature() + 16)

    def __getstate__(self) -> tuple[bytes, dict[str, Any]]:
        # LightGBM's log level is per thread, and only a call that takes parameters sets it.
        lgb.Dataset(np.zeros((1, 1)), params={"verbosity": -1}).construct()
        with tempfile.TemporaryDirectory(prefix="daskstack-") as directory:
            self.dataset.save_binary(path := Path(directory, "bins"))
            return path.read_bytes(), dict(self.dataset.params or {})

    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        with tempfile.TemporaryDirectory(prefix="daskstack-") as directory:
            (path := Path(directory, "bins")).write_bytes(state[0])
            self.dataset = lgb.Dataset(path, params=state[1]).construct()


def get_batch_size(feature_count: int) -> int:
    return max(256, _BATCH_VALUES // feature_count)


def _presort_column(column: np.ndarray) -> None:
    """LightGBM finds the same bin edges four times faster in sorted values."""
    # Feature bundling depends on the rows of zeros and of a dominant value, so those do not move.
    nonzero = np.flatnonzero(np.abs(np.nan_to_num(column, nan=1.0)) > ZERO_THRESHOLD)
    values = np.sort(column[nonzero])
    if len(values) and values[len(values) * 4 // 10] < values[len(values) * 6 // 10]:
        column[nonzero] = values


def _select_rows(rows: BlockStream, indices: np.ndarray) -> Iterator[Block]:
    start = 0
    for block in rows:
        first, last = np.searchsorted(indices, [start, start + len(block)])
        yield block.take(indices[first:last] - start)
        start += len(block)


class _MatrixSequence(lgb.Sequence):
    """With a reference dataset, LightGBM requests consecutive slices, each once."""

    def __init__(self, matrices: Iterator[np.ndarray], row_count: int, batch_size: int) -> None:
        self._matrices, self._row_count, self.batch_size = matrices, row_count, batch_size
        self._buffer: np.ndarray = np.empty((0, 0))

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, rows: Any) -> np.ndarray:
        remaining, parts = rows.stop - rows.start, []
        while remaining:
            if not len(self._buffer):
                self._buffer = next(self._matrices)
            parts.append(self._buffer[:remaining])
            self._buffer = self._buffer[remaining:]
            remaining -= len(parts[-1])
        return np.concatenate(parts, out=np.empty((rows.stop - rows.start, parts[0].shape[1])))
