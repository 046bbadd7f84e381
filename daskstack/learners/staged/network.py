"""The ``network`` model of large tables: rounds of local steps on each shard, then an average."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskstack.features.crosses import CrossEncoding
from daskstack.learners.base import Model, TaskSpec
from daskstack.learners.builtin.configurable import ConfigurableLearner
from daskstack.learners.builtin.network_parameters import NETWORK_PARAMETERS
from daskstack.learners.staged import network_training
from daskstack.learners.staged.base import (
    PREPARATION_BYTES,
    StagedFit,
    StagedLearner,
    estimate_input_count,
)
from daskstack.learners.staged.cross_search import CrossKey, build_cross
from daskstack.learners.staged.network_model import EmbeddingNetwork, InputScaler
from daskstack.learners.staged.network_training import Architecture, NetworkState, Schedule
from daskstack.learners.staged.shards import StageRunner
from daskstack.learners.staged.table import StagedTable, TrainingShard

_ROUND_COUNT, _REFIT_ROUND_COUNT = 32, 8
_ROUNDS_PER_STAGE = 4  # a checkpoint keeps the state after each stage
# A fold's epochs see about this many rows in all, within the bounds below.
_TOTAL_ROWS = 10_000_000
_MIN_EPOCHS, _MAX_EPOCHS = 1.5, 6.0
_REFIT_RATE_FACTOR = 0.4
_ROWS_PER_WIDTH_STEP = 45_000
_MAX_PAIRS = 12
_MAX_EMBEDDED_FIELDS = 32
_MAX_EMBEDDING_ROWS = 8_192  # per lookup
_NUMERIC_FIELD_BITS = 8
# A rarer code shares one row with the others. Its target encoding still tells it apart.
_MIN_SINGLE_COUNT, _MIN_SINGLE_EVENTS, _MIN_PAIR_COUNT = 100, 30, 30
_EMBEDDING_PENALTY = 4.0
# A feature is on a log scale if its 90th percentile exceeds its median by this many times the
# distance from its minimum to its median.
_MIN_SKEW = 2.0
# The layers learn a weaker interaction of numbers better than embeddings of their merged bins do.
_MIN_NUMERIC_CROSS_GAIN = 2e-3
_STAGED_PARAMETERS = (
    "hidden_layer_sizes",
    "learning_rate_init",
    "weight_decay",
    "batch_size",
    "max_iter",
    "random_state",
)


class _FoldState(NamedTuple):
    architecture: Architecture
    state: NetworkState


@dataclass(frozen=True)
class StagedNetworkLearner(ConfigurableLearner, StagedLearner):
    method: str = "predict"
    hidden_layer_sizes: tuple[int, ...] | None = None  # None: by the table's size
    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    batch_size: int = 256

    parameters = {name: NETWORK_PARAMETERS[name] for name in _STAGED_PARAMETERS}  # noqa: RUF012

    def fit_stages(
        self, stages: StageRunner, table: StagedTable, task: TaskSpec, best_loss: float
    ) -> StagedFit:
        hidden_sizes = self._choose_hidden_sizes(table.layout.row_information * table.row_count)
        model, architecture = _design_network(stages, table, task, hidden_sizes)
        schedule = self._create_schedule(table, task, self._count_epochs(task), _ROUND_COUNT)
        state = NetworkState.initialize(architecture, schedule.seed)
        state = _run_rounds(stages, table, architecture, schedule, state)
        sum_loss, inputs = network_training.sum_validation_loss, (architecture, state)
        loss, weight = stages.sum_shards(
            "loss", sum_loss, *map(stages.broadcast, inputs), table.shards
        )
        model = _set_parameters(model, architecture, state)
        return StagedFit(model, _FoldState(*inputs), loss / weight if weight else math.inf)

    def continue_stages(
        self, stages: StageRunner, table: StagedTable, task: TaskSpec, previous: StagedFit
    ) -> Model:
        assert isinstance(previous.state, _FoldState)
        model = previous.model
        assert isinstance(model, EmbeddingNetwork)
        columns = _list_numeric_columns(table, task)
        # The encodings now include every row, so their levels have changed.
        tables = model.scaler.transform(table.levels[columns]).astype(np.float32)
        architecture, state = previous.state
        architecture = replace(architecture, tables=tables)
        schedule = self._create_schedule(table, task, 1.0, _REFIT_ROUND_COUNT)
        schedule = replace(schedule, seed=schedule.seed + 1, rate_factor=_REFIT_RATE_FACTOR)
        state = _run_rounds(stages, table, architecture, schedule, state)
        model = replace(model, numeric=tuple(table.inputs[index] for index in columns))
        return _set_parameters(model, architecture, state)

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        return max(PREPARATION_BYTES, 24 * row_count + 60 * self._count_weights(task))

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        return row_count * self._count_epochs(task) * (1e-6 + 1.2e-10 * self._count_weights(task))

    def _choose_hidden_sizes(self, row_count: float) -> tuple[int, ...]:
        """The weight count is about proportional to `row_count`, up to a bound on the time."""
        width = 32 * int(np.clip(round((row_count / _ROWS_PER_WIDTH_STEP) ** 0.5), 2, 6))
        return self.hidden_layer_sizes or (width, width // 2)

    def _count_weights(self, task: TaskSpec) -> int:
        hidden_sizes = self._choose_hidden_sizes(0.75 * task.training_row_count)
        sizes = [estimate_input_count(task) + 30, *hidden_sizes, task.n_outputs]
        return int(np.dot(sizes[:-1], sizes[1:]))

    def _count_epochs(self, task: TaskSpec) -> float:
        epochs = float(
            np.clip(_TOTAL_ROWS / (0.75 * task.training_row_count), _MIN_EPOCHS, _MAX_EPOCHS)
        )
        return self.overrides.get("max_iter", epochs)

    def _create_schedule(
        self, table: StagedTable, task: TaskSpec, epochs: float, round_count: int
    ) -> Schedule:
        step_count = math.ceil(epochs * table.row_count / len(table.shards) / self.batch_size)
        round_count, seed = (
            min(round_count, step_count),
            self.overrides.get("random_state", task.seed),
        )
        rates = self.learning_rate, self.weight_decay
        return Schedule(round_count, -(-step_count // round_count), self.batch_size, *rates, seed)


def _run_rounds(
    stages: StageRunner,
    table: StagedTable,
    architecture: Architecture,
    schedule: Schedule,
    state: NetworkState,
) -> NetworkState:
    shared, indices = stages.broadcast(architecture), list(range(len(table.shards)))

    def run_stage(state: NetworkState, first_round: int) -> NetworkState:
        """Within a stage the state stays on the workers, so the client waits only once."""
        current = stages.broadcast(state)
        for index in range(first_round, min(first_round + _ROUNDS_PER_STAGE, schedule.round_count)):
            train = partial(network_training.train_round, schedule, index)
            updates = stages.map_shards("round", train, shared, current, table.shards, indices)
            current = stages.merge_results(NetworkState.apply_update, current, updates)
        return stages.tasks.result(current)

    for first_round in range(0, schedule.round_count, _ROUNDS_PER_STAGE):
        if first_round and stages.should_stop():
            break
        state = stages.run_stage(first_round, partial(run_stage, state, first_round))
    return state


def _list_numeric_columns(table: StagedTable, task: TaskSpec) -> list[int]:
    """Two kinds of input are left to the trees.

    A network extrapolates a trend unpredictably. And it learns a function of numbers more smoothly
    than the encoding of their merged bins, whose noise it would overfit.
    """
    return [
        index
        for index, item in enumerate(table.inputs)
        if not (item.is_categorical(task.schema) or item in table.layout.trends)
        and not (isinstance(item, CrossEncoding) and all(item.cross.shifts))
    ]


def _design_network(
    stages: StageRunner, table: StagedTable, task: TaskSpec, hidden_sizes: tuple[int, ...]
) -> tuple[EmbeddingNetwork, Architecture]:
    """Return a network without parameters, and its form for training."""
    link, (singles, pairs) = table.layout.link, _select_lookups(table)
    keys = [*singles, *(part for pair in pairs for part in pair)]
    lookups = tuple(build_cross(table.layout.fields, (key,)) for key in keys)
    columns, sizes = _list_numeric_columns(table, task), [lookup.slot_count for lookup in lookups]
    sizes_by_key = dict(zip(keys, sizes, strict=True))
    counts = stages.sum_shards(
        "counts", partial(_count_values, columns, sizes_by_key), table.shards
    )
    ends = np.cumsum([256 * len(columns), *sizes_by_key.values()])
    histograms, *slot_counts = np.split(counts, ends[:-1])
    counts_by_key = dict(zip(sizes_by_key, slot_counts, strict=True))
    scaler = _fit_scaler(table.levels[columns], histograms.reshape(-1, 256))

    event_rate = table.layout.event_rate if task.n_classes else 1.0
    min_single_count = max(_MIN_SINGLE_COUNT, _MIN_SINGLE_EVENTS / event_rate)
    row_maps, row_counts = [], list[np.ndarray]()
    for index, key in enumerate(keys):
        min_count = min_single_count if index < len(singles) else _MIN_PAIR_COUNT
        counts = counts_by_key[key]
        frequent = np.argsort(-counts, kind="stable")[:_MAX_EMBEDDING_ROWS]
        frequent = frequent[counts[frequent] >= min_count]
        row_map = np.zeros(len(counts), np.int32)
        row_map[frequent] = 1 + np.arange(len(frequent))
        row_maps.append(row_map + np.int32(sum(map(len, row_counts))))
        row_counts.append(np.bincount(row_map, counts))

    offsets = np.cumsum([0, *sizes])[:-1]
    architecture = Architecture(
        link,
        np.array(columns, np.int64)[scaler.columns],
        scaler.transform(table.levels[columns]).astype(np.float32),
        np.column_stack([np.array(keys, np.int64).reshape(-1, 2), offsets]).astype(np.int64),
        np.concatenate([np.empty(0, np.int32), *row_maps]),
        len(singles),
        (_EMBEDDING_PENALTY / np.maximum(np.concatenate([[], *row_counts]), 1)).astype(np.float32),
        hidden_sizes,
    )
    numeric = tuple(table.inputs[index] for index in columns)
    lookup_fields = lookups, tuple(row_maps), len(singles)
    return EmbeddingNetwork(
        numeric, scaler, *lookup_fields, np.empty(0), (), (), link
    ), architecture


def _select_lookups(table: StagedTable) -> tuple[list[tuple[int, int]], list[CrossKey]]:
    """Embed the categorical fields and those of a cross, and factorize each cross of two."""
    fields = table.layout.fields

    def coarsen_field(index: int) -> tuple[int, int]:
        return index, fields[index].get_shift(_NUMERIC_FIELD_BITS)

    crossed = [
        [index for index, _ in cross.key]
        for cross in table.crosses
        if cross.gain > _MIN_NUMERIC_CROSS_GAIN or not all(shift for _, shift in cross.key)
    ]
    singles = [index for index, field in enumerate(fields) if field.levels is None]
    singles = [*dict.fromkeys([*(index for indices in crossed for index in indices), *singles])]
    pairs = dict.fromkeys(tuple(map(coarsen_field, key)) for key in crossed if len(key) == 2)
    return list(map(coarsen_field, singles[:_MAX_EMBEDDED_FIELDS])), [*pairs][:_MAX_PAIRS]


def _count_values(
    columns: list[int], slot_counts: dict[tuple[int, int], int], shard: TrainingShard
) -> np.ndarray:
    """Return the histograms of the numeric columns' bytes and of the lookups' slots, joined."""
    rows = shard.training
    sample = rows.bins[:: 1 + len(rows) // 50_000]
    counts = [np.bincount(sample[:, column], minlength=256) for column in columns]
    for (index, shift), size in slot_counts.items():
        slots = (rows.codes[:, index].astype(np.intp) + (1 << shift) - 1) >> shift
        counts.append(np.bincount(slots, minlength=size))
    return np.concatenate(counts)


def _fit_scaler(levels: np.ndarray, histograms: np.ndarray) -> InputScaler:
    """Center on the median, and scale by the range of the middle 80% or else of all values."""
    statistics = np.zeros((5, len(levels)))
    for index, (values, counts) in enumerate(zip(levels, histograms, strict=True)):
        is_present = ~np.isnan(values) & (counts > 0)
        values, counts = (
            (values[is_present], counts[is_present]) if is_present.any() else ([0], [1])
        )
        low, lower, median, upper, high = np.quantile(
            values, [0, 0.1, 0.5, 0.9, 1], weights=counts, method="inverted_cdf"
        )
        log_unit, low_value, high_value = 0.0, low, high
        if upper - median > _MIN_SKEW * (median - low) > 0:
            log_unit = (median - low) / 3
            quantiles = np.array([low, lower, median, upper, high])
            low, lower, median, upper, high = np.log1p((quantiles - low) / log_unit)
        scale = (upper / 2.5 - lower / 2.5) or (high / 4 - low / 4) or 1.0
        statistics[:, index] = low_value, high_value, log_unit, median, scale
    indicated = np.flatnonzero((histograms * np.isnan(levels)).any(axis=1))
    return InputScaler(*statistics, indicated=indicated)  # type: ignore[misc]


def _set_parameters(
    model: EmbeddingNetwork, architecture: Architecture, state: NetworkState
) -> EmbeddingNetwork:
    weights, biases = architecture.split_layers(state.parameters)
    return replace(model, embeddings=state.embeddings, weights=tuple(weights), biases=tuple(biases))
