"""Seeded properties of the built-in learners, fitted directly: equivariance and robustness."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

from daskstack.data.block import Block, BlockStream, Labels
from daskstack.data.features import StoredFeatures
from daskstack.data.schema import Column, Schema
from daskstack.learners import builtin
from daskstack.learners.base import FitOptions, TaskSpec
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.numerics.losses import LogLoss, Poisson, Quantile, SquaredError, Tweedie

MODELS = ["lightgbm", "linear", "random", "smooth", "network", "wide_network"]
LOSSES = [SquaredError(), Quantile(0.8), Poisson(), Tweedie(), LogLoss(2), LogLoss(5)]
FLOAT_MAX = np.finfo(float).max


@pytest.fixture(autouse=True, scope="module")
def single_thread():
    with threadpool_limits(1):
        yield


def make_block(table, y, weight=None, **label_fields):
    columns = [
        Column(name, "number", "float64")
        if values.dtype.kind == "f"
        else Column(name, "text", "str", vocabulary=tuple(sorted(set(values.dropna()))))
        for name, values in table.items()
    ]
    zeros = np.zeros(len(y), int)
    labels = Labels(y, weight, np.arange(len(y)), zeros, zeros, **label_fields)
    return Block(StoredFeatures(Schema(tuple(columns)), table), labels)


def fit_model(name, block, loss, **options):
    task = TaskSpec(block.features.schema, loss, len(block), 100)
    learner = builtin.create_builtin_learner(name, task)
    return learner.fit(BlockStream.from_block(block), FitOptions(task, **options))


def make_skewed_block(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
    return make_block(table, rng.gamma(4, np.exp(table.a + 0.3 * table.b * table.c)))


@pytest.mark.parametrize("loss", LOSSES[:4], ids=lambda loss: loss.name)
@pytest.mark.parametrize("name", MODELS)
def test_predictions_follow_the_offset_and_scale_of_the_target(name, loss):
    block = make_skewed_block(seed=MODELS.index(name))
    y = block.labels.y
    expected = fit_model(name, block, loss).predict(block.features)
    offsets = [0, 0] if loss.requires_positive else [1.7e9, -3e60]
    for offset, scale in [(0, 1e-25), (offsets[0], 3.0), (offsets[1], 1e57)]:
        transformed = replace(block, labels=replace(block.labels, y=offset + scale * y))
        model = fit_model(name, transformed, loss)
        # A large job_rows selects the compiled tree kernel.
        kernel_predictions = MultiModelPredictor({name: model}).predict(block.features, 10**9)[name]
        for predictions in (model.predict(block.features), kernel_predictions):
            np.testing.assert_allclose(
                (predictions - offset) / scale, expected, rtol=1e-2, atol=1e-3 * y.std()
            )


def make_degenerate_column(rng, row_count):
    normal, is_first = rng.normal(size=row_count), np.arange(row_count) == 0
    choices = [
        normal,
        np.full(row_count, 7.0),
        np.full(row_count, np.nan),
        np.full(row_count, np.inf),
        np.where(is_first, 1.0, np.nan),
        np.where(is_first, FLOAT_MAX, normal),
        np.where(normal > 0, np.inf, normal),
        rng.choice([-FLOAT_MAX, FLOAT_MAX, 0.0, np.nan], row_count),
        FLOAT_MAX * rng.uniform(-1, 1, row_count),
        5e-324 * rng.integers(9, size=row_count),
        1e18 + 128.0 * np.arange(row_count),
        pd.Series([None] * row_count, dtype="str"),
        pd.Series(rng.choice(["", " ", "a", None], row_count), dtype="str"),
        pd.Series([f"{index} x {index % 7} !" for index in range(row_count)], dtype="str"),
    ]
    return choices[rng.integers(len(choices))]


def make_degenerate_block(rng, loss):
    row_count = int(rng.choice([1, 2, 3, 10, 60, 250]))
    table = pd.DataFrame(
        {f"x{index}": make_degenerate_column(rng, row_count) for index in range(rng.integers(1, 6))}
    )
    is_first, noise = np.arange(row_count) == 0, rng.gamma(1, size=row_count)
    targets = [noise, 0 * noise, 0 * noise + 0.1, 1.0 * is_first, np.where(is_first, 1e100, noise)]
    targets += [1e-100 * noise, np.sort(noise)]
    if loss.n_classes:
        classes = rng.integers(loss.n_classes, size=row_count)
        targets = [classes, np.sort(classes), 0 * classes, is_first.astype(int)]
    weights = [None, None, 0 * noise, 1.0 * is_first, 1.0 * ~is_first, 1e300 * noise]
    weights += [1e-300 * noise, np.exp(30 * rng.normal(size=row_count))]
    label_fields = [{}, {}, {"time": np.floor(noise)}, {"inner_group_id": is_first.astype(int)}]
    y, weight, fields = (
        items[rng.integers(len(items))] for items in (targets, weights, label_fields)
    )
    return make_block(table, y, weight, **fields)


@pytest.mark.parametrize("seed", [0, 3, 50, 59])
@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_degenerate_input_gives_finite_predictions(loss, seed):
    rng = np.random.default_rng([seed, LOSSES.index(loss)])
    block = make_degenerate_block(rng, loss)
    rounds = [None, 3][seed % 2]
    for name in MODELS:
        model = fit_model(name, block, loss, rounds=rounds)
        assert np.isfinite(model.predict(block.features)).all(), name
        assert np.isfinite(list(model.get_importances(block.features.schema).values())).all(), name


@pytest.mark.parametrize("name", MODELS)
def test_fit_returns_a_usable_model_soon_after_should_stop(name):
    block, polls = make_skewed_block(seed=0), itertools.count(1)
    model = fit_model(name, block, SquaredError(), should_stop=lambda: bool(next(polls)))
    # One poll per stage and per pairwise candidate.
    assert 1 < next(polls) < 25
    assert np.isfinite(model.predict(block.features)).all()


@pytest.mark.parametrize("loss", [Poisson(), Tweedie()], ids=repr)
@pytest.mark.parametrize("name", MODELS)
def test_all_zero_count_target_predicts_zero(name, loss):
    block = make_block(pd.DataFrame({"x": np.arange(60.0)}), np.zeros(60))
    assert fit_model(name, block, loss).predict(block.features).max() < 1e-3


def test_tree_count_and_model_size_are_bounded_with_many_classes():
    rng, y = np.random.default_rng(0), np.arange(2_000) % 1_000
    block = make_block(pd.DataFrame({"x": y + rng.normal(0, 0.1, len(y))}), y)
    task = TaskSpec(block.features.schema, LogLoss(1_000), len(y), 8)
    learner = builtin.create_builtin_learner("lightgbm", task)
    max_rounds = learner.get_config(task).rounds
    assert max_rounds * task.n_classes <= 40_000
    model = fit_model("lightgbm", block, task.loss, rounds=2)
    assert len(model.text) / 2 * max_rounds <= learner.estimate_model_memory(task, len(y))
