"""One shard's part of a round of training the embedding network, and the merge of those parts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from daskstack.learners.builtin.link import Link
from daskstack.learners.staged import network_kernels as kernels
from daskstack.learners.staged.network_model import run_layers
from daskstack.learners.staged.table import TrainingRows, TrainingShard

_WARMUP_STEPS = 20
_OUTER_MOMENTUM, _OUTER_LEARNING_RATE = 0.6, 0.7
_EMBEDDING_LEARNING_RATE = 0.3
_VALIDATION_BATCH_ROWS = 2_048
# A shard is already shuffled, so batches take runs of adjacent rows, which avoids cache misses.
_RUN_ROWS = 16


@dataclass(frozen=True)
class Architecture:
    """How a shard's bytes and codes become inputs, and how the parameters are laid out."""

    link: Link
    columns: np.ndarray  # each numeric input's index in `TrainingRows.bins`
    tables: np.ndarray  # (numeric inputs, 256)
    lookups: np.ndarray  # see `find_embedding_rows`
    row_maps: np.ndarray
    single_count: int
    penalties: np.ndarray  # by embedding row: its L2 penalty, divided by its count
    hidden_sizes: tuple[int, ...]

    @property
    def pair_count(self) -> int:
        return (len(self.lookups) - self.single_count) // 2

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The weights of each layer and of the linear term, then each layer's biases."""
        width = len(self.columns) + kernels.EMBEDDING_SIZE * self.single_count + self.pair_count
        sizes = [width, *self.hidden_sizes, self.link.loss.n_intercepts]
        return [*pairwise(sizes), (width, sizes[-1]), *((size,) for size in sizes[1:])]

    def split_layers(self, flat: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return views of the weights and of the biases."""
        ends = np.cumsum([np.prod(shape) for shape in self.shapes])
        arrays = list(map(np.reshape, np.split(flat, ends[:-1]), self.shapes))
        return arrays[: len(self.hidden_sizes) + 2], arrays[len(self.hidden_sizes) + 2 :]

    def load_batch(
        self, rows: TrainingRows, indices: np.ndarray, embeddings: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs of these rows, and their rows in `embeddings`."""
        inputs = np.empty((len(indices), width), np.float32)
        found = np.empty((len(indices), len(self.lookups)), np.int32)
        kernels.decode_batch(indices, rows.bins, self.columns, self.tables, inputs)
        kernels.find_embedding_rows(indices, rows.codes, self.lookups, self.row_maps, found)
        kernels.gather_embeddings(found, embeddings, self.single_count, len(self.columns), inputs)
        return inputs, found


@dataclass(frozen=True)
class Schedule:
    """The same for every shard. The learning rate falls to zero over the second half."""

    round_count: int
    steps_per_round: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int
    rate_factor: float = 1.0

    def get_rate_factor(self, step: int) -> float:
        remaining = 1 - step / (self.round_count * self.steps_per_round)
        return self.rate_factor * min(1.0, (step + 1) / _WARMUP_STEPS, 2 * remaining)

    def list_batches(self, round_index: int, shard_index: int, row_count: int) -> np.ndarray:
        """Each epoch is a permutation of the shard's runs of rows, and rounds continue it."""
        if not row_count:
            return np.empty((0, self.batch_size), np.int64)
        size, run_count = self.steps_per_round * self.batch_size, -(-row_count // _RUN_ROWS)
        count = -(-size // _RUN_ROWS)
        epoch, start = divmod(round_index * count, run_count)
        epochs = range(epoch, epoch + (start + count - 1) // run_count + 1)
        orders = (np.random.default_rng([self.seed, shard_index, each]) for each in epochs)
        runs = np.concatenate([rng.permutation(run_count) for rng in orders])[start : start + count]
        rows = (_RUN_ROWS * runs[:, None] + np.arange(_RUN_ROWS)) % row_count
        return rows.ravel()[:size].reshape(-1, self.batch_size)


@dataclass(frozen=True)
class NetworkState:
    parameters: np.ndarray  # flat; see `Architecture.shapes`
    second_moments: np.ndarray  # Adam's
    velocity: np.ndarray  # of the mean change per round
    embeddings: np.ndarray
    squared_sums: np.ndarray  # AdaGrad's, by embedding row

    @classmethod
    def initialize(cls, architecture: Architecture, seed: int) -> NetworkState:
        rng = np.random.default_rng(seed)
        parameters = np.zeros(sum(int(np.prod(shape)) for shape in architecture.shapes), np.float32)
        weights = architecture.split_layers(parameters)[0]
        for weight in weights[:-2]:
            weight[:] = rng.normal(0, max(1, len(weight)) ** -0.5, weight.shape)
        # With a weight of zero, the factors of a pair would get no gradient.
        products = weights[-1][len(weights[-1]) - architecture.pair_count :]
        products[:] = rng.choice([-1, 1], products.shape)
        row_count = len(architecture.penalties)
        embeddings = rng.normal(0, 0.1, (row_count, kernels.EMBEDDING_SIZE)).astype(np.float32)
        zeros = np.zeros_like(parameters)
        return cls(parameters, zeros, zeros, embeddings, np.full(row_count, 0.1, np.float32))

    def apply_update(self, update: Update) -> NetworkState:
        """Apply the shards' mean change with Nesterov momentum."""
        change = update.parameter_change / update.shard_count
        velocity = _OUTER_MOMENTUM * self.velocity + change
        # Few shards touch a rare row, so its sum is divided by the root of their effective count.
        counts = np.square(update.gradient_norms) / np.maximum(update.squared_sums, 1e-20)
        return NetworkState(
            self.parameters + _OUTER_LEARNING_RATE * (change + _OUTER_MOMENTUM * velocity),
            update.second_moments / update.shard_count,
            velocity,
            self.embeddings + update.embedding_change / _get_divisors(counts)[:, None],
            self.squared_sums + update.squared_sums,
        )


def _get_divisors(counts: np.ndarray) -> np.ndarray:
    # With many shards, a divisor that is a small fraction of their count would overshoot.
    return np.maximum(np.sqrt(np.maximum(counts, 1)), counts / 3)


@dataclass(frozen=True)
class Update:
    """The sum of some shards' changes to a `NetworkState`."""

    shard_count: int
    parameter_change: np.ndarray
    second_moments: np.ndarray
    embedding_change: np.ndarray
    squared_sums: np.ndarray
    gradient_norms: np.ndarray

    def __add__(self, other: Update) -> Update:
        return Update(*(getattr(self, name) + getattr(other, name) for name in vars(self)))


def train_round(
    schedule: Schedule,
    round_index: int,
    architecture: Architecture,
    state: NetworkState,
    shard: TrainingShard,
    shard_index: int,
) -> Update:
    """Take one round's steps from `state`: AdamW on the layers, and AdaGrad on the embeddings."""
    rows, link, start = shard.training, architecture.link, len(architecture.columns)
    local = replace(state, **{name: array.copy() for name, array in vars(state).items()})
    gradient = np.zeros_like(local.parameters)
    moments = np.array([gradient, local.second_moments])
    weights, biases = architecture.split_layers(local.parameters)
    gradients = architecture.split_layers(gradient)
    batches = schedule.list_batches(round_index, shard_index, len(rows))
    for step, batch in enumerate(batches, round_index * schedule.steps_per_round):
        inputs, found = architecture.load_batch(rows, batch, local.embeddings, len(weights[0]))
        *activations, scores = run_layers(weights, biases, inputs)
        score_gradient = link.compute_loss_and_gradient(rows.y[batch], scores)[1].astype(np.float32)
        if rows.weight is not None:
            score_gradient *= rows.weight[batch, None]
        delta = _propagate_gradient(weights, activations, score_gradient, *gradients)
        factor = schedule.get_rate_factor(step)
        if found.size:
            kernels.update_embeddings(
                found,
                delta @ weights[0][start:].T + score_gradient.dot(weights[-1][start:].T),
                architecture.single_count,
                factor * _EMBEDDING_LEARNING_RATE,
                architecture.penalties,
                local.embeddings,
                local.squared_sums,
            )
        rates = factor * schedule.learning_rate, schedule.weight_decay, max(0.01, 1 / (step + 1))
        kernels.take_adam_step(local.parameters, gradient, moments, np.array(rates, np.float32))
    squared_sums = local.squared_sums - state.squared_sums
    return Update(
        1,
        local.parameters - state.parameters,
        moments[1],
        local.embeddings - state.embeddings,
        squared_sums,
        np.sqrt(squared_sums),
    )


def _propagate_gradient(
    weights: list[np.ndarray],
    activations: list[np.ndarray],
    delta: np.ndarray,
    weight_gradients: list[np.ndarray],
    bias_gradients: list[np.ndarray],
) -> np.ndarray:
    """Write the parameters' gradients, and return the gradient in the first layer's output."""
    np.matmul(activations[0].T, delta, out=weight_gradients[-1])
    delta.sum(axis=0, out=bias_gradients[-1])
    for layer, inputs in reversed(list(enumerate(activations))):
        np.matmul(inputs.T, delta, out=weight_gradients[layer])
        if layer:
            delta = delta.dot(weights[layer].T)  # for a single output, matmul is much slower
            kernels.mask_gradient(delta, inputs, bias_gradients[layer - 1])
    return delta


def sum_validation_loss(
    architecture: Architecture, state: NetworkState, shard: TrainingShard
) -> np.ndarray:
    """Return the weighted sum of the losses, and the sum of the weights."""
    rows, (weights, biases) = shard.validation, architecture.split_layers(state.parameters)
    batches = np.array_split(np.arange(len(rows)), 1 + len(rows) // _VALIDATION_BATCH_ROWS)
    inputs = (
        architecture.load_batch(rows, b, state.embeddings, len(weights[0]))[0] for b in batches
    )
    scores = np.concatenate([run_layers(weights, biases, batch)[-1] for batch in inputs])
    return np.array([rows.sum_losses(architecture.link, scores), rows.sum_weights()])
