"""Boosting in stages: each shard adds a few trees to a common score, and their mean is kept."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskstack.data.schema import Schema
from daskstack.features.base import RawColumn, WeightedSum
from daskstack.learners.base import FitOptions, Model, TaskSpec
from daskstack.learners.builtin import MANY_CLASSES
from daskstack.learners.builtin.boosting_parameters import BOOSTING_PARAMETERS, apply_overrides
from daskstack.learners.builtin.configurable import ConfigurableLearner
from daskstack.learners.builtin.link import Link
from daskstack.learners.lightgbm import binning
from daskstack.learners.lightgbm.constraints import constrain_config
from daskstack.learners.lightgbm.model import BoosterConfig, BoosterModel
from daskstack.learners.lightgbm.training import run_boosting_rounds
from daskstack.learners.staged.base import (
    PREPARATION_BYTES,
    StagedFit,
    StagedLearner,
    estimate_input_count,
)
from daskstack.learners.staged.model_text import ModelParts, create_constant_trees, scale_trees
from daskstack.learners.staged.shards import Handle, StageRunner, count_shards
from daskstack.learners.staged.table import StagedTable, TrainingRows, TrainingShard
from daskstack.trees import Scorer, from_lightgbm

_ROUNDS_PER_STAGE = 8
_MAX_STAGES = 20
# With more shards than this, they take turns, which bounds the trees of a stage.
_MAX_SHARDS_PER_STAGE = 64
_MAX_TREES = 20_000
# Multiples of the shards' mean. Averaging cancels noise, so the best step is often above 1.
_STEP_SIZES = np.array([0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0])
# Training stops when two stages together lower the loss by less than this fraction.
_MIN_RELATIVE_GAIN = 1e-3
# It also stops if it is this far behind an earlier learner, and would not catch up in time.
_HOPELESS_LOSS_RATIO = 1.02
_REFIT_STAGES = 2
_BATCH_VALUES = 2**19


class _Stage(NamedTuple):
    parts: ModelParts  # scaled by the step size
    gains: np.ndarray
    step_size: float
    validation_loss: float


@dataclass(frozen=True)
class _ShardInputs:
    """What a shard's task needs to know of the table. It has no lookup tables, so it is small."""

    config: BoosterConfig  # with the transform of each input's first source column
    columns: np.ndarray  # each input's index in `TrainingRows.bins`
    levels: np.ndarray
    link: Link
    schema: Schema

    def decode_rows(self, bins: np.ndarray) -> np.ndarray:
        matrix = np.empty((len(self.columns), len(bins)))
        for index, column in enumerate(self.columns):
            self.levels[column].take(bins[:, column], out=matrix[index], mode="clip")
        return matrix.T

    def iter_matrices(self, bins: np.ndarray) -> Iterator[np.ndarray]:
        size = max(1_024, _BATCH_VALUES // len(self.columns))
        return map(self.decode_rows, (bins[i : i + size] for i in range(0, len(bins), size)))


def _bin_shard(inputs: _ShardInputs, shard: TrainingShard) -> binning.PicklableDataset:
    rows, config = shard.training, inputs.config
    parameters = binning.get_binning_parameters(config.parameters)
    stride = -(-len(rows) // parameters["bin_construct_sample_cnt"])
    sample = inputs.decode_rows(rows.bins[::stride])
    reference = binning.build_reference_dataset(sample, config.inputs, inputs.schema, parameters)
    dataset = binning.stream_into_bins(inputs.iter_matrices(rows.bins), rows.y, reference)
    return binning.PicklableDataset(dataset.set_weight(rows.weight))


@dataclass(frozen=True)
class StagedBoostingLearner(ConfigurableLearner, StagedLearner):
    method: str = "predict"

    parameters = BOOSTING_PARAMETERS
    training_order = 1

    def fit_stages(
        self, stages: StageRunner, table: StagedTable, task: TaskSpec, best_loss: float
    ) -> StagedFit:
        trainer = _Trainer(stages, table, self._build_config(table, task), task, [])
        config, losses = trainer.config, [math.inf, math.inf]
        stage_count = -(-config.rounds // _ROUNDS_PER_STAGE)
        patience = -(-(config.patience or config.rounds + 1) // _ROUNDS_PER_STAGE)
        # With a rare class, most of the loss is irreducible.
        min_gain = _MIN_RELATIVE_GAIN * max(0.2, table.layout.row_information)
        while len(trainer.history) < stage_count and not (trainer.history and stages.should_stop()):
            losses.append(trainer.run_stage(step_size=None).validation_loss)
            remaining_count = stage_count - len(trainer.history)
            has_converged = len(losses) > patience and (
                losses[-1] > losses[-1 - patience] * (1 - min_gain)
            )
            # Gains shrink from stage to stage, so this bounds the loss that it could reach.
            bound = losses[-1] - (losses[-2] - losses[-1]) * min(remaining_count, 8)
            if config.patience and (has_converged or bound > _HOPELESS_LOSS_RATIO * best_loss):
                break
        return StagedFit(trainer.build_model(), trainer.history, losses[-1])

    def continue_stages(
        self, stages: StageRunner, table: StagedTable, task: TaskSpec, previous: StagedFit
    ) -> Model:
        assert isinstance(previous.state, list)
        config = self._build_config(table, task)
        config = replace(config, rounds=config.max_rounds or 2**31)
        trainer = _Trainer(stages, table, config, task, list(previous.state))
        step_size = min(1.0, max(stage.step_size for stage in previous.state[-2:]))
        for _ in range(_REFIT_STAGES):
            if trainer.get_stage_rounds() > 0 and not stages.should_stop():
                trainer.run_stage(step_size or 0.5)
        return trainer.build_model()

    def enforces_constraints(self, task: TaskSpec) -> bool:
        return True  # a positive multiple of monotone trees is monotone

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        width = estimate_input_count(task)
        return max(PREPARATION_BYTES, row_count * (2 * width + 80 + 48 * task.n_outputs))

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        shard_count = count_shards(task.training_row_count, task.n_features)
        training_fraction = min(1.0, _MAX_SHARDS_PER_STAGE / shard_count)
        tree_count = 0.7 * self._count_rounds(task) * task.n_outputs
        width = estimate_input_count(task)
        return row_count * tree_count * (training_fraction * (60 + 2.5 * width) + 30) * 1e-9

    def estimate_model_memory(self, task: TaskSpec, row_count: int) -> int:
        return self._count_rounds(task) * self._count_trees_per_round(task) * 7_500

    def _count_trees_per_round(self, task: TaskSpec) -> int:
        shard_count = count_shards(task.training_row_count, task.n_features)
        return task.n_outputs * min(shard_count, _MAX_SHARDS_PER_STAGE)

    def _count_rounds(self, task: TaskSpec) -> int:
        """Return the most boosting rounds that one shard may run in a fold."""
        affordable = max(_ROUNDS_PER_STAGE, _MAX_TREES // self._count_trees_per_round(task))
        return self.overrides.get(
            "num_iterations", min(affordable, _MAX_STAGES * _ROUNDS_PER_STAGE)
        )

    def _build_config(self, table: StagedTable, task: TaskSpec) -> BoosterConfig:
        shard_rows, information = table.row_count // len(table.shards), table.layout.row_information
        max_leaves = 63 if task.n_classes <= MANY_CLASSES else 15
        parameters = {
            "learning_rate": 0.2,
            "num_leaves": max(15, round(max_leaves * information**0.5)),
            "min_data_in_leaf": max(1, min(round(50 / information), 1_000, shard_rows // 20)),
            "feature_fraction": min(1.0, max(0.5, 3 / len(table.inputs))),
            "bagging_freq": 1,
            "lambda_l2": 5.0,
            "bin_construct_sample_cnt": 20_000,
            "seed": task.seed,
        } | table.layout.link.loss.get_lightgbm_objective()
        rounds, patience = self._count_rounds(task), 2 * _ROUNDS_PER_STAGE
        config = BoosterConfig(table.inputs, parameters | {"metric": "none"}, rounds, patience)
        return constrain_config(apply_overrides(config, self.overrides), task)


class _Trainer:
    """The client's side of one fit: the stages so far, and each shard's scores after them."""

    def __init__(
        self,
        stages: StageRunner,
        table: StagedTable,
        config: BoosterConfig,
        task: TaskSpec,
        history: list[_Stage],
    ) -> None:
        self.config, self.history = config, history
        self._stages, self._link, self._task = stages, table.layout.link, task
        placeholders = tuple(
            item
            if isinstance(item, RawColumn)
            else WeightedSum((RawColumn(item.columns[0]),), (1,))
            for item in config.inputs
        )
        columns = np.array([table.inputs.index(item) for item in config.inputs])
        small_config = replace(config, inputs=placeholders)
        inputs = _ShardInputs(small_config, columns, table.levels, self._link, task.schema)
        self._inputs = stages.broadcast(inputs)
        self._shards, self._datasets = table.shards, dict[int, Handle]()  # by shard index
        self._scores: list[Handle] | None = None
        self._applied_count = 0  # of the stages in `history`

    def get_stage_rounds(self) -> int:
        return min(_ROUNDS_PER_STAGE, self.config.rounds - _ROUNDS_PER_STAGE * len(self.history))

    def run_stage(self, step_size: float | None) -> _Stage:
        """With `step_size=None`, the validation rows choose it."""
        stage = self._stages.run_stage(len(self.history), partial(self._train_stage, step_size))
        self.history.append(stage)
        return stage

    def build_model(self) -> BoosterModel:
        offsets = self._link.offset if self._task.n_classes else [0.0]
        trees = create_constant_trees(list(offsets))
        trees += [tree for stage in self.history for tree in stage.parts.trees]
        text = ModelParts(self.history[0].parts.header, trees).to_text()
        gains = np.sum([stage.gains for stage in self.history], axis=0)
        rounds = len(trees) // self._task.n_outputs
        return self._link.rescale_booster(
            BoosterModel(text, self.config.inputs, gains, len(trees), rounds)
        )

    def _train_stage(self, step_size: float | None) -> _Stage:
        stages, index, shard_count = self._stages, len(self.history), len(self._shards)
        scores, count = self._update_scores(), min(shard_count, _MAX_SHARDS_PER_STAGE)
        turn = [(index * count + offset) % shard_count for offset in range(count)]
        if unbinned := [shard for shard in turn if shard not in self._datasets]:
            shards = [self._shards[shard] for shard in unbinned]
            datasets = stages.map_shards("bins", _bin_shard, self._inputs, shards)
            self._datasets.update(zip(unbinned, datasets, strict=True))
        train = partial(_train_trees, self.get_stage_rounds())
        results = stages.map_shards(
            "stage",
            train,
            self._inputs,
            [self._datasets[shard] for shard in turn],
            [scores[shard] for shard in turn],
            [index * count + offset for offset in range(count)],
        )
        parts, gains = zip(*stages.tasks.gather(results), strict=True)
        merged = ModelParts(parts[0].header, [tree for part in parts for tree in part.trees])
        loss = math.nan
        if step_size is None:
            trees = stages.broadcast(merged)
            sum_losses = partial(_sum_validation_losses, 1 / count)
            sums = stages.sum_shards("step", sum_losses, self._inputs, self._shards, scores, trees)
            best = int(sums[:-1].argmin()) if sums[-1] else list(_STEP_SIZES).index(1)
            step_size, loss = float(_STEP_SIZES[best]), sums[best] / sums[-1] if sums[-1] else loss
        trees = scale_trees(merged.trees, step_size / count) if step_size else []
        return _Stage(
            ModelParts(merged.header, trees), step_size * np.sum(gains, axis=0), step_size, loss
        )

    def _update_scores(self) -> list[Handle]:
        """If a worker is lost, Dask recomputes its scores from the trees, without training."""
        pending = self.history[self._applied_count :]
        trees = [tree for stage in pending for tree in stage.parts.trees]
        parts = self._stages.broadcast(ModelParts(pending[0].parts.header if trees else "", trees))
        inputs = self._inputs, self._shards, self._scores, parts
        self._scores = self._stages.map_shards("scores", _add_trees, *inputs)
        self._applied_count = len(self.history)
        return self._scores


class _Scores(NamedTuple):
    training: np.ndarray  # (rows, outputs), without the link's offset
    validation: np.ndarray


def _sum_leaves(
    inputs: _ShardInputs, parts: ModelParts, row_sets: Sequence[TrainingRows]
) -> list[np.ndarray]:
    output_count = inputs.link.loss.n_intercepts
    if not parts.trees:
        return [np.zeros((len(rows), output_count)) for rows in row_sets]
    forest = from_lightgbm(parts.to_text())
    assert forest is not None
    scorer = Scorer([replace(forest, inverse_link="identity")], [range(forest.n_features)])

    def predict_matrix(matrix: np.ndarray) -> np.ndarray:
        columns: dict[Hashable, np.ndarray] = dict(enumerate(matrix.T))
        return scorer.predict(columns.__getitem__, len(matrix))[0]

    def predict_rows(rows: TrainingRows) -> np.ndarray:
        sums = map(predict_matrix, inputs.iter_matrices(rows.bins))
        return np.concatenate([np.empty((0, output_count)), *sums])

    return list(map(predict_rows, row_sets))


def _add_trees(
    inputs: _ShardInputs, shard: TrainingShard, scores: _Scores | None, parts: ModelParts
) -> _Scores:
    sums = _sum_leaves(inputs, parts, [shard.training, shard.validation])
    return _Scores(*sums) if scores is None else _Scores(*map(np.add, scores, sums))


def _train_trees(
    rounds: int, inputs: _ShardInputs, binned: binning.PicklableDataset, scores: _Scores, index: int
) -> tuple[ModelParts, np.ndarray]:
    link, config, dataset = inputs.link, inputs.config, binned.dataset
    initial = scores.training + (link.offset if link.loss.n_classes else 0)
    dataset.set_init_score(initial if initial.shape[1] > 1 else initial[:, 0])
    seed = (config.parameters["seed"] * 1_000_003 + index) % 2**31
    config = replace(config, parameters=config.parameters | {"seed": seed}, rounds=rounds)
    task = TaskSpec(inputs.schema, link.loss, len(initial), 0)
    model = run_boosting_rounds(config, FitOptions(task), dataset)
    return ModelParts.from_text(model.text), model.gains


def _sum_validation_losses(
    factor: float, inputs: _ShardInputs, shard: TrainingShard, scores: _Scores, parts: ModelParts
) -> np.ndarray:
    """Return the weighted sum of losses at each step size, then the sum of the weights."""
    rows = shard.validation
    change = factor * _sum_leaves(inputs, parts, [rows])[0]
    steps = (scores.validation + step_size * change for step_size in _STEP_SIZES)
    return np.array([*(rows.sum_losses(inputs.link, step) for step in steps), rows.sum_weights()])
