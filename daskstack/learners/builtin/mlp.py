"""The ``network`` and ``wide_network`` models: averaged ensembles of MLPs on a spline basis."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskstack.data.block import BlockStream
from daskstack.features.spline_basis import SplineBasis, estimate_max_width
from daskstack.folds.inner import VALIDATION_FRACTION, make_inner_holdout
from daskstack.learners import builtin
from daskstack.learners.base import FitOptions, Model, TaskSpec
from daskstack.learners.builtin import feature_discovery
from daskstack.learners.builtin.configurable import ConfigurableLearner
from daskstack.learners.builtin.dense_model import DenseModel, compute_activations
from daskstack.learners.builtin.feature_discovery import BASIS_WIDTH, DesignSample
from daskstack.learners.builtin.network_parameters import NETWORK_PARAMETERS

_BETA1, _BETA2 = 0.9, 0.99
_WARMUP_STEPS = 20
# Multiplies the embedding parameters, which raises their effective learning rate.
_EMBEDDING_SCALE = 3.0
_INDICATOR_INIT_STD = 0.3
LayerParameters = tuple[list[np.ndarray], list[np.ndarray]]  # weights and biases
_MAX_EPOCHS = 80
_MAX_TOTAL_ROWS = 2_500_000  # over all epochs
_PATIENCE = 3
_EMA_EPOCHS = 2
_STATISTICS_ROWS = 4_096
_VALIDATION_BATCH_ROWS = 512


class FeatureEmbedding:
    """A linear embedding per feature, shared by the ensemble and folded into its first layer."""

    def __init__(self, basis: SplineBasis, max_dimensions: int) -> None:
        """Give each feature ``max_dimensions`` dimensions, but no more than it has terms."""
        self._basis, input_indices = basis, basis.input_indices
        dimensions = np.minimum(np.bincount(input_indices), max_dimensions)
        mask = np.repeat(np.arange(len(dimensions)), dimensions)[:, None] == input_indices
        self._flat_indices = np.flatnonzero(mask)
        self.output_size, self.parameter_count = len(mask), len(self._flat_indices)

    def initialize_parameters(self, rng: np.random.Generator) -> np.ndarray:
        """Numeric features start as linear functions."""
        terms = self._flat_indices % self._basis.width
        std = np.where(self._basis.is_segment_term[terms], 0.0, _INDICATOR_INIT_STD)
        is_linear, signs = terms < len(self._basis.splines), rng.choice([-1.0, 1.0], len(terms))
        return np.where(is_linear, signs, rng.normal(0, std)) / _EMBEDDING_SCALE

    def to_matrix(self, parameters: np.ndarray) -> np.ndarray:
        matrix = np.zeros((self.output_size, self._basis.width), np.float32)
        matrix.ravel()[self._flat_indices] = _EMBEDDING_SCALE * parameters
        return matrix

    def compute_gradient(self, output_gradient: np.ndarray, design: np.ndarray) -> np.ndarray:
        return _EMBEDDING_SCALE * (output_gradient @ design.T).ravel()[self._flat_indices]


class MlpTrainer:
    """AdamW for an ensemble of MLPs, with an exponential moving average (EMA) of the parameters.

    The members have different initializations and share batches of shape (terms, rows).
    `parameters` and `gradient` are flat arrays: the layers first, then the embedding.
    """

    def __init__(
        self,
        layer_sizes: Sequence[int],
        ensemble_size: int,
        rng: np.random.Generator,
        embedding: FeatureEmbedding | None = None,
    ) -> None:
        self._sizes = [embedding.output_size, *layer_sizes[1:]] if embedding else layer_sizes
        self._ensemble_size, self._embedding = ensemble_size, embedding
        count = ensemble_size * sum((n_in + 1) * n_out for n_in, n_out in pairwise(self._sizes))
        self._embedding_slice = slice(count, None)
        arrays = np.zeros((6, count + (embedding.parameter_count if embedding else 0)), np.float32)
        self.parameters, self.gradient, self._ema = arrays[:3]
        self._first_moment, self._second_moment, self._scratch = arrays[3:]
        self._weights, self._biases = self._split_layers(self.parameters)
        self._weight_gradients, self._bias_gradients = self._split_layers(self.gradient)
        for weight in self._weights[:-1]:
            weight[:] = rng.normal(0, max(1, weight.shape[2]) ** -0.5, weight.shape)
        if embedding:
            self.parameters[self._embedding_slice] = embedding.initialize_parameters(rng)
        self._step_count = 0
        self._design = np.empty(0)
        self._activations: list[np.ndarray] = []

    def run_forward(self, design: np.ndarray) -> np.ndarray:
        """Return scores of shape (ensemble size, rows, outputs), and keep the activations."""
        self._design, inputs = design, self._embed_inputs(self.parameters, design)
        self._activations = compute_activations(self._weights, self._biases, inputs)
        return self._activations.pop().swapaxes(-1, -2)

    def run_backward(self, score_gradient: np.ndarray) -> None:
        """Set `gradient` from the gradient in the scores of the last forward pass."""
        delta = score_gradient.swapaxes(-1, -2).astype(np.float32)
        for layer, inputs in reversed(list(enumerate(self._activations))):
            np.matmul(delta, inputs.swapaxes(-1, -2), out=self._weight_gradients[layer])
            delta.sum(axis=2, out=self._bias_gradients[layer])
            if layer:
                weight = self._weights[layer].swapaxes(-1, -2)
                # For a single output, broadcasting is faster than matmul.
                delta = weight * delta if weight.shape[2] == 1 else weight @ delta
                delta *= inputs > 0
        if self._embedding:
            delta = np.tensordot(self._weights[0], delta, ((0, 1), (0, 1)))
            gradient = self._embedding.compute_gradient(delta, self._design)
            self.gradient[self._embedding_slice] = gradient

    def apply_gradient(self, learning_rate: float, weight_decay: float, ema_steps: float) -> None:
        """Take an AdamW step, which overwrites `gradient`, and update the EMA."""
        self._step_count += 1
        step, gradient, update = self._step_count, self.gradient, self._scratch
        learning_rate *= min(1.0, step / _WARMUP_STEPS)
        # Keeps the moments of dead units from decaying to subnormal numbers, which are slow.
        gradient += 1e-15
        self._update_average(self._first_moment, gradient, 1 - _BETA1)
        gradient *= gradient
        self._update_average(self._second_moment, gradient, max(1 - _BETA2, 1 / step))
        np.sqrt(self._second_moment, out=update)
        update += 1e-7
        np.divide(self._first_moment, update, out=update)
        update *= learning_rate
        self.parameters *= 1 - learning_rate * weight_decay
        self.parameters -= update
        self._update_average(self._ema, self.parameters, max(1 / ema_steps, min(1.0, 3 / step)))

    def predict(self, design: np.ndarray) -> np.ndarray:
        """Return the ensemble's mean scores under the EMA parameters."""
        inputs = self._embed_inputs(self._ema, design)
        return compute_activations(*self._split_layers(self._ema), inputs)[-1].mean(axis=0).T

    def export_layers(self) -> LayerParameters:
        """Copy the EMA parameters, with the embedding folded into the first layer."""
        weights, biases = self._split_layers(self._ema.copy())
        if self._embedding:
            weights[0] = weights[0] @ self._embedding.to_matrix(self._ema[self._embedding_slice])
        return weights, biases

    def _embed_inputs(self, parameters: np.ndarray, design: np.ndarray) -> np.ndarray:
        if self._embedding is None:
            return design
        return self._embedding.to_matrix(parameters[self._embedding_slice]) @ design

    def _update_average(self, average: np.ndarray, value: np.ndarray, weight: float) -> None:
        np.subtract(value, average, out=self._scratch)
        self._scratch *= weight
        average += self._scratch

    def _split_layers(self, flat: np.ndarray) -> LayerParameters:
        weights, biases, start = [], [], 0
        for n_in, n_out in pairwise(self._sizes):
            middle = start + self._ensemble_size * n_in * n_out
            weights.append(flat[start:middle].reshape(self._ensemble_size, n_out, n_in))
            start = middle + self._ensemble_size * n_out
            biases.append(flat[middle:start].reshape(self._ensemble_size, n_out))
        return weights, biases


class _BatchLoader:
    """Expands batches of a sample, given by row indices, to centered design matrices."""

    def __init__(self, sample: DesignSample) -> None:
        self.sample, basis = sample, sample.basis
        stride = -(-len(sample.compact) // _STATISTICS_ROWS)
        design = basis.to_design_matrix(sample.compact[::stride])
        self.means, self.stds = design.mean(axis=1), design.std(axis=1)
        self._input_indices, self._input_count = basis.input_indices, len(basis.inputs)

    def load(self, rows: np.ndarray) -> np.ndarray:
        design = self.sample.basis.to_design_matrix(self.sample.compact[rows])
        design -= self.means[:, None]
        return design

    def apply_dropout(self, design: np.ndarray, rate: float, rng: np.random.Generator) -> None:
        keep_mask = rng.random((self._input_count, design.shape[1]), np.float32) >= rate
        design *= (keep_mask * np.float32(1 / (1 - rate)))[self._input_indices]

    def compute_gradient(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the gradient of each member's mean batch loss in its ``scores``."""
        sample = self.sample
        target = np.tile(sample.labels.y[rows], len(scores))
        _, gradient = sample.link.compute_loss_and_gradient(target, scores.reshape(len(target), -1))
        return gradient.reshape(scores.shape) * (sample.weight[rows] / len(rows))[:, None]

    def sum_loss(self, rows: np.ndarray, trainer: MlpTrainer) -> float:
        sample, total = self.sample, 0.0
        for batch in np.array_split(rows, -(-len(rows) // _VALIDATION_BATCH_ROWS)):
            scores = trainer.predict(self.load(batch))
            losses, _ = sample.link.compute_loss_and_gradient(sample.labels.y[batch], scores)
            total += float(losses @ sample.weight[batch])
        return total


@dataclass(frozen=True)
class MlpLearner(ConfigurableLearner):
    method: str = "predict"
    hidden_size: int = 48  # of each of the two hidden layers
    ensemble_size: int = 1
    segment_count: int = 8
    learning_rate: float = 2e-3
    weight_decay: float = 0.1
    dropout: float = 0.0  # the probability of dropping all terms of a feature
    pair_count: int = 0
    use_binned_encodings: bool = False
    embedding_size: int = 0  # dimensions per feature; with 0 the first layer reads the basis

    stops_early = True
    is_interruptible = True
    parameters = NETWORK_PARAMETERS

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        task, max_rows = options.task_spec, self._get_max_rows(options.task_spec)
        sample = DesignSample.from_rows(
            rows, options, max_rows, self.segment_count, self.pair_count, self.use_binned_encodings
        )
        loader, split = _BatchLoader(sample), None
        if options.rounds is None:
            split = make_inner_holdout(sample.labels, VALIDATION_FRACTION, task.seed, task.time_gap)
        train_rows, validation_rows = split or (np.arange(len(sample.labels)), None)
        epochs, (weights, biases) = self._run_epochs(loader, train_rows, validation_rows, options)
        importances = np.sqrt((weights[0] ** 2).sum(axis=(0, 1))) * loader.stds
        biases[0] -= weights[0] @ loader.means
        row_count = None if split is None else len(train_rows)
        layers = tuple(weights), tuple(biases)
        return DenseModel(sample.basis, *layers, sample.link, importances, epochs, row_count)

    def _run_epochs(
        self,
        loader: _BatchLoader,
        train_rows: np.ndarray,
        validation_rows: np.ndarray | None,
        options: FitOptions,
    ) -> tuple[int, LayerParameters]:
        """Return the best epoch (the last one without ``validation_rows``) and its parameters."""
        basis, task, overrides = loader.sample.basis, options.task_spec, self.overrides
        rng = np.random.default_rng(overrides.get("random_state", task.seed))
        sizes = [basis.width, *self._hidden_sizes, task.n_outputs]
        embedding = FeatureEmbedding(basis, self.embedding_size) if self.embedding_size else None
        ensemble_size = self.ensemble_size * builtin.get_refit_factor(options)
        trainer = MlpTrainer(sizes, overrides.get("ensemble_size", ensemble_size), rng, embedding)
        batch_size = overrides.get("batch_size", int(np.clip(len(train_rows) // 40, 32, 256)))
        steps = -(-len(train_rows) // batch_size)
        max_epochs = builtin.extend_rounds(options).rounds or self._get_max_epochs(len(train_rows))
        max_epochs = min(max_epochs, overrides.get("max_iter", max_epochs))
        best_loss, best_epoch, best_layers = np.inf, 1, trainer.export_layers()
        for epoch in range(1, max_epochs + 1):
            for rows in np.array_split(rng.permutation(train_rows), steps):
                design = loader.load(rows)
                if self.dropout:
                    loader.apply_dropout(design, self.dropout, rng)
                trainer.run_backward(loader.compute_gradient(rows, trainer.run_forward(design)))
                trainer.apply_gradient(self.learning_rate, self.weight_decay, _EMA_EPOCHS * steps)
                if options.should_stop():
                    return best_epoch, best_layers if epoch > 1 else trainer.export_layers()
            loss = -epoch if validation_rows is None else loader.sum_loss(validation_rows, trainer)
            if loss < best_loss:
                best_loss, best_epoch, best_layers = loss, epoch, trainer.export_layers()
            elif epoch - best_epoch >= max(_PATIENCE, best_epoch // 6):
                break
        return best_epoch, best_layers

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        sample_rows = min(row_count, self._get_max_rows(task))
        fit_bytes = sample_rows * DesignSample.estimate_row_bytes(task)
        fit_bytes += 40 * builtin.MAX_REFIT_FACTOR * self._count_weights(task)
        fit_bytes += 12 * BASIS_WIDTH * min(row_count, _STATISTICS_ROWS)
        # The scores and gradients of one batch, for each member.
        fit_bytes += 40 * _VALIDATION_BATCH_ROWS * self.ensemble_size * task.n_outputs
        return feature_discovery.estimate_peak_bytes(task, row_count, int(fit_bytes))

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        row_count = min(row_count, self._get_max_rows(task))
        epochs = min(20, self._get_max_epochs(row_count))
        return 0.02 + epochs * row_count * (1e-6 + 8e-11 * self._count_weights(task))

    def _count_weights(self, task: TaskSpec) -> int:
        width = estimate_max_width(task.schema, self.segment_count, BASIS_WIDTH)
        sizes = [width, *self._hidden_sizes, task.n_outputs]
        return self.ensemble_size * sum(n_in * n_out for n_in, n_out in pairwise(sizes))

    @property
    def _hidden_sizes(self) -> tuple[int, ...]:
        return self.overrides.get("hidden_layer_sizes", (self.hidden_size,) * 2)

    def _get_max_rows(self, task: TaskSpec) -> int:
        return self.overrides.get("max_samples", feature_discovery.get_max_sample_rows(task))

    def _get_max_epochs(self, row_count: int) -> int:
        return self.overrides.get("max_iter", min(_MAX_EPOCHS, _MAX_TOTAL_ROWS // row_count) or 1)
