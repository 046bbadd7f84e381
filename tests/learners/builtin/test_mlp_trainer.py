"""Backpropagation and the feature embedding of the MLP models."""

import numpy as np
import pandas as pd
import pytest

from daskstack.data.features import StoredFeatures
from daskstack.data.schema import Column, Schema
from daskstack.features.base import FeatureCache, get_raw_columns
from daskstack.features.spline_basis import SplineBasis
from daskstack.learners.builtin.dense_model import compute_activations
from daskstack.learners.builtin.link import Link
from daskstack.learners.builtin.mlp import FeatureEmbedding, MlpTrainer
from daskstack.numerics.losses import LogLoss, Poisson, Quantile, SquaredError, Tweedie


@pytest.fixture
def basis_and_design():
    rng = np.random.default_rng(0)
    colors = ("blue", "green", "red")
    table = pd.DataFrame({"size": rng.random(200), "flag": rng.integers(2, size=200)})
    table["color"] = rng.choice(colors, 200)
    numeric = (Column(name, "number", "float64") for name in ("size", "flag"))
    schema = Schema((*numeric, Column("color", "text", "str", vocabulary=colors)))
    cache = FeatureCache(StoredFeatures(schema, table))
    basis = SplineBasis.fit(get_raw_columns(schema), cache, segments=4, width=100)
    return basis, basis.to_design_matrix(basis.encode_compact(cache))


@pytest.mark.parametrize("embedding_size", [0, 2])
@pytest.mark.parametrize(
    "loss", [SquaredError(), Poisson(), Tweedie(), Quantile(0.8), LogLoss(2), LogLoss(3)], ids=repr
)
def test_gradient_matches_finite_differences(basis_and_design, loss, embedding_size):
    basis, design = basis_and_design
    # A float64 batch makes the forward pass precise enough for finite differences.
    design, rng = design[:, :16].astype(float), np.random.default_rng(1)
    y = rng.integers(loss.n_classes, size=16) if loss.n_classes else rng.gamma(2, size=16)
    link = Link.from_target(loss, y, None)
    target = np.tile(link.transform_target(y), 2)
    embedding = FeatureEmbedding(basis, embedding_size) if embedding_size else None
    trainer = MlpTrainer([basis.width, 5, 4, len(link.offset)], 2, rng, embedding)
    # The output layer starts at zero, which would hide the gradients of the other layers.
    # These values and the steps below are exact in float32.
    parameters, step = trainer.parameters, 2.0**-20
    parameters[:] = np.round(rng.normal(0, 0.4, len(parameters)) / step) * step

    def compute_loss_and_gradient():
        scores = trainer.run_forward(design)
        losses, gradient = link.compute_loss_and_gradient(target, scores.reshape(len(target), -1))
        return losses.sum(), gradient.reshape(scores.shape)

    trainer.run_backward(compute_loss_and_gradient()[1])
    expected = []
    for index, value in enumerate(parameters.copy()):
        losses = []
        for offset in (step, -step):
            parameters[index] = value + offset
            losses.append(compute_loss_and_gradient()[0])
        parameters[index] = value
        expected.append((losses[0] - losses[1]) / (2 * step))
    assert np.count_nonzero(expected) > len(expected) / 2
    np.testing.assert_allclose(trainer.gradient, expected, rtol=1e-4, atol=1e-4)


def test_each_embedding_dimension_reads_one_feature(basis_and_design):
    basis, _ = basis_and_design
    embedding = FeatureEmbedding(basis, 2)
    matrix = embedding.to_matrix(np.ones(embedding.parameter_count))
    assert [set(basis.input_indices[row != 0]) for row in matrix] == [{0}, {0}, {1}, {2}, {2}]


def test_embedding_is_trained_and_folded_into_the_first_layer(basis_and_design):
    basis, design = basis_and_design
    # This target needs the segment terms, whose embedding weights start at zero.
    target = np.sin(4 * design[0])
    trainer = MlpTrainer([basis.width, 1], 1, np.random.default_rng(0), FeatureEmbedding(basis, 2))
    for _ in range(1_500):
        trainer.run_backward((trainer.run_forward(design) - target[:, None]) / len(target))
        trainer.apply_gradient(0.02, 0.0, 20)
    solution = np.linalg.lstsq(np.c_[design.T, np.ones(len(target))], target)[0]
    predictions = trainer.predict(design)
    np.testing.assert_allclose(
        predictions[:, 0], design.T @ solution[:-1] + solution[-1], atol=0.05
    )
    exported = compute_activations(*trainer.export_layers(), design)[-1][0].T
    np.testing.assert_allclose(exported, predictions, atol=1e-4)
