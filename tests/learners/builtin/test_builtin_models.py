"""The built-in models on each column type and loss."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss, r2_score

from daskstack import StackingClassifier, StackingRegressor, TimeFolds, load
from daskstack.data.schema import Column, Schema
from daskstack.learners import builtin
from daskstack.learners.base import TaskSpec
from daskstack.learners.builtin.dense_model import DenseModel
from daskstack.learners.lightgbm.model import BoosterModel
from daskstack.numerics.losses import LogLoss, SquaredError
from tests.samples import make_mixed_table, make_numeric_table, partition_at

ALL_MODELS = list(builtin.NAMES)
MODEL_FAMILIES = ["lightgbm", "linear", "pairs", "smooth", "network"]


def get_relative_losses(stack, names):
    """Return each model's out-of-fold loss divided by that of a constant prediction."""
    leaderboard = stack.leaderboard_
    return leaderboard.loss[names] / leaderboard.loss["constant"]


@pytest.fixture(scope="module")
def mixed_frame():
    table = make_mixed_table(1_500)
    shop = np.random.default_rng(1).integers(250, size=len(table))
    return table.assign(
        amount=table.amount.mask(table.index % 97 == 0, np.inf),
        shop=[f"s{number}" for number in shop],
        y=table.y + 3 * (shop % 2),
        constant=1.0,
        empty=np.nan,
        identifier=[f"row {number}" for number in table.index],
        local=table.day.dt.tz_localize("Asia/Tokyo").mask(table.index % 11 == 0),
        wait=pd.to_timedelta(table["count"], unit="h"),
    )


@pytest.fixture(scope="module")
def full_stack(mixed_frame):
    return StackingRegressor(ALL_MODELS, final_estimator="average", cv=0.3, n_jobs=1).fit(
        mixed_frame, "y"
    )


def test_every_model_learns_from_every_column_type(full_stack):
    assert get_relative_losses(full_stack, ALL_MODELS).max() < 0.8


def test_every_model_round_trips_through_save(full_stack, mixed_frame, tmp_path):
    full_stack.save(tmp_path / "model")
    new_rows = mixed_frame.assign(shop="unseen").iloc[::2]
    loaded = load(tmp_path / "model")
    for rows in (mixed_frame, new_rows, new_rows[:1]):
        np.testing.assert_array_equal(loaded.transform(rows), full_stack.transform(rows))


def test_prediction_does_not_depend_on_the_batch(full_stack, mixed_frame):
    single_rows = np.vstack(
        [full_stack.transform(mixed_frame[index : index + 1]) for index in (0, 97, 700)]
    )
    np.testing.assert_allclose(
        single_rows, full_stack.transform(mixed_frame)[[0, 97, 700]], rtol=1e-9
    )


def test_models_do_not_depend_on_partitions_or_workers(full_stack, mixed_frame, client):
    stack = StackingRegressor(ALL_MODELS, final_estimator="average", cv=0.3)
    stack.fit(partition_at(mixed_frame, [3, 800]), "y")
    np.testing.assert_array_equal(stack.transform(mixed_frame), full_stack.transform(mixed_frame))


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_count_losses(loss):
    table = make_numeric_table(800)
    table["y"] = np.random.default_rng(0).poisson(np.exp(table.a))
    stack = StackingRegressor(MODEL_FAMILIES, loss=loss, cv=0.3).fit(table, "y")
    assert get_relative_losses(stack, MODEL_FAMILIES).max() < 0.8


def test_quantile_loss_gives_the_requested_coverage():
    table, new_rows = make_numeric_table(1_500), make_numeric_table(2_000, seed=1)
    stack = StackingRegressor(MODEL_FAMILIES, "average", loss="quantile", quantile=0.8, cv=0.2)
    coverage = (new_rows.y.to_numpy()[:, None] < stack.fit(table, "y").transform(new_rows)).mean(
        axis=0
    )
    np.testing.assert_allclose(coverage, 0.8, atol=0.12)


def test_multiclass_on_a_small_array():
    X, y = load_wine(return_X_y=True)
    assert (
        get_relative_losses(
            StackingClassifier(MODEL_FAMILIES, cv=0.4).fit(X, y), MODEL_FAMILIES
        ).max()
        < 0.5
    )


def test_wide_sparse_matrix():
    X = sparse.random(300, 400, density=0.05, format="lil", random_state=0)
    X[:, 399] = y = np.random.default_rng(0).normal(size=(300, 1))
    stack = StackingRegressor(MODEL_FAMILIES, cv=0.3).fit(X.tocsr(), y.ravel())
    assert get_relative_losses(stack, MODEL_FAMILIES).max() < 0.9
    assert get_relative_losses(stack, "linear") < 0.1


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_sample_weights_apply_at_any_scale(scale):
    table, new_rows = make_numeric_table(800), make_numeric_table(seed=1)
    is_corrupted = table.index % 2 == 0
    stack = StackingRegressor(MODEL_FAMILIES, "average", cv=0.2)
    stack.fit(
        table.assign(y=table.y.mask(is_corrupted, -table.y)),
        "y",
        sample_weight=scale * ~is_corrupted,
    )
    assert (
        min(r2_score(new_rows.y, predictions) for predictions in stack.transform(new_rows).T) > 0.6
    )


@pytest.mark.parametrize("X", [np.arange(10.0)[:, None], np.ones((10, 2))])
@pytest.mark.parametrize("y", [np.arange(10) % 2, np.arange(10.0), np.zeros(10)])
def test_ten_rows_with_constant_features_or_target(X, y):
    model_class = StackingRegressor if y.dtype.kind == "f" else StackingClassifier
    stack = model_class(MODEL_FAMILIES, "average", cv=2).fit(X, y)
    assert (stack.leaderboard_.status[MODEL_FAMILIES] == "used").all()
    assert np.isfinite(stack.transform(X)).all()


def test_linear_model_recovers_coefficients_at_a_large_offset():
    X = np.random.default_rng(0).normal(1e6, 1, size=(200, 3))
    y = 1e9 + (X - 1e6) @ [3, -2, 0]
    stack = StackingRegressor(["linear"]).fit(X[:150], y[:150])
    np.testing.assert_allclose(stack.predict(X[150:]) - 1e9, y[150:] - 1e9, atol=0.01)


def test_constant_and_id_columns_cost_no_more_than_a_noise_column():
    table, new_rows = make_numeric_table(1_200), make_numeric_table(3_000, seed=1)

    def add_id_columns(rows, first):
        numbers = first + np.arange(len(rows))
        return rows.assign(constant=7, number=numbers, key=[f"k{n}" for n in numbers])

    def add_noise_column(rows):
        return rows.assign(noise=np.random.default_rng(2).random(len(rows)))

    baseline_score = (
        StackingRegressor(MODEL_FAMILIES, cv=0.3)
        .fit(add_noise_column(table), "y")
        .score(add_noise_column(new_rows), new_rows.y)
    )
    stack = StackingRegressor(MODEL_FAMILIES, cv=0.3).fit(add_id_columns(table, 0), "y")
    assert stack.score(add_id_columns(new_rows, 5_000), new_rows.y) > baseline_score - 0.005


def test_stack_probabilities_are_calibrated():
    table = make_numeric_table(23_000)
    true_probability = 1 / (1 + np.exp(1 - 1.5 * table.a - table.b * table.c))
    y, X = np.random.default_rng(1).random(len(table)) < true_probability, table.drop(columns="y")
    stack = StackingClassifier(MODEL_FAMILIES, cv=3).fit(X[:3_000], y[:3_000])
    predicted = pd.Series(stack.predict_proba(X[3_000:])[:, 1], X.index[3_000:])
    calibration_errors = (
        (predicted - true_probability[3_000:]).groupby(pd.qcut(predicted, 10)).mean()
    )
    # The sampling error with 3,000 labels is about 0.02.
    assert calibration_errors.abs().max() < 0.06
    assert log_loss(y[3_000:], predicted) < 1.04 * log_loss(y[3_000:], true_probability[3_000:])


@pytest.mark.parametrize("rows", [10, 10**4, 10**6, 10**8])
@pytest.mark.parametrize("width", [1, 100, 20_000])
@pytest.mark.parametrize("loss", [SquaredError(), LogLoss(100)])
def test_every_default_model_fits_a_small_worker_when_sharded(rows, width, loss):
    schema = Schema(tuple(Column(index, "number", "float64") for index in range(width)))
    task = TaskSpec(schema, loss, rows, row_bytes=8 * min(width, 200))
    names = builtin.get_default_names(task)
    is_staged = rows >= 10**6 and width <= 100
    assert {"lightgbm", "network" if is_staged else "linear"} <= set(names)
    strategy = "staged" if is_staged else "sharded"
    for learner in (builtin.create_builtin_learner(name, task) for name in names):
        assert strategy in learner.strategies
        assert 0 < learner.estimate_memory(task, min(rows, 1_000), strategy) < 1.2e9


def test_time_folds_train_on_the_newest_rows():
    """The target's mean shifts within the last fold's early-stopping rows."""
    table = make_numeric_table(1_200).assign(day=np.arange(1_200))
    table["y"] += 10.0 * (table.day >= 740)
    stack = StackingRegressor(["lightgbm"], cv=TimeFolds("day", n_splits=2)).fit(table, "y")
    errors = stack.oof_predictions_.compute()[800:, 0] - table.y[800:]
    assert abs(errors.mean()) < 3


@pytest.mark.parametrize(
    ("expensive_class", "status"), [(DenseModel, "used"), (BoosterModel, "pruned")]
)
def test_small_gain_is_pruned_only_if_scoring_is_expensive(expensive_class, status, monkeypatch):
    """The target is nearly additive, so the trees add little to the linear model."""
    table = make_numeric_table(3_000)
    table["y"] += 0.05 * table.c * table.d - np.sin(2 * table.b)
    monkeypatch.setattr("daskstack.stacking.fold_loop._MIN_GAIN_PER_SCORING_TIME", 0.12)
    for model_class in (DenseModel, BoosterModel):
        monkeypatch.setattr(
            model_class, "scoring_cost", 1e6 if model_class is expensive_class else 1.0
        )
    stack = StackingRegressor(["lightgbm", "linear"], cv=2).fit(table, "y")
    assert stack.leaderboard_.status["lightgbm"] == status
