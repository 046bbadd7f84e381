import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

import daskstack
from daskstack import StackingRegressor, TimeFolds
from daskstack.errors import SettingError
from daskstack.learners import builtin
from daskstack.learners.staged import boosting
from tests.staged_table import STAGED, make_staged_stack, make_store_table


@pytest.fixture(scope="module")
def table():
    return make_store_table()


@pytest.fixture(scope="module")
def new_rows():
    return make_store_table(2_000, seed=1)


@pytest.fixture(scope="module")
def stack(table):
    return make_staged_stack().fit(table, "y")


def test_stack_beats_one_lightgbm_on_categories_and_their_pairs(table, new_rows):
    stack = StackingRegressor(list(STAGED), cv=0.2, strategies=STAGED).fit(table, "y")
    both = pd.concat([table, new_rows]).astype(
        dict.fromkeys(["store", "region", "product"], "category")
    )
    X, y = both.drop(columns="y"), both["y"]
    baseline = LGBMRegressor(n_jobs=1, verbosity=-1).fit(X[: len(table)], y[: len(table)])
    baseline_loss = root_mean_squared_error(new_rows["y"], baseline.predict(X[len(table) :]))
    assert root_mean_squared_error(new_rows["y"], stack.predict(new_rows)) < baseline_loss
    assert set(stack.leaderboard_["strategy"][:2]) == {"staged"}


def test_saved_stack_needs_no_pickle_and_predicts_each_row_alike(stack, new_rows, tmp_path):
    stack.save(tmp_path / "model")
    loaded, expected = daskstack.load(tmp_path / "model"), stack.predict(new_rows)
    np.testing.assert_array_equal(loaded.predict(new_rows), expected)
    # One row uses LightGBM's own predictor on the merged model text, and a batch the kernel.
    np.testing.assert_allclose(loaded.predict(new_rows[7:8]), expected[7:8], rtol=1e-9)
    record = new_rows.drop(columns="y").iloc[7].to_dict()
    np.testing.assert_allclose(loaded.predict(record), expected[7:8], rtol=1e-9)


def test_unseen_missing_and_infinite_values_give_finite_predictions(stack, new_rows):
    rows = new_rows[:3].assign(store=["new", None, "s1"], price=[np.inf, np.nan, -1e300])
    assert np.abs(stack.predict(rows)).max() < 10


def test_contributions_sum_to_the_prediction(stack, new_rows):
    rows = new_rows[:20]
    np.testing.assert_allclose(stack.explain(rows).sum(axis=1), stack.predict(rows), atol=1e-6)


def test_held_out_labels_do_not_change_the_model_that_predicts_them(stack, table):
    is_held_out = np.asarray(stack.fold_ids_) == 0
    changed = table.assign(y=np.where(is_held_out, -table["y"], table["y"]))
    other = make_staged_stack().fit(changed, "y")
    np.testing.assert_array_equal(np.asarray(other.oof_predictions_), stack.oof_predictions_)


def test_spilled_bins_give_the_same_model(table, new_rows, monkeypatch, capfd):
    def fit_and_predict():
        stack = make_staged_stack(names=["lightgbm"])
        return stack.fit(table, "y", sample_weight=1 + table["price"].abs()).predict(new_rows)

    def train_after_spill(rounds, inputs, binned, *arguments):
        train_trees(rounds, inputs, binned, *arguments)
        with ThreadPoolExecutor(1) as spilling_thread:
            spilled = spilling_thread.submit(pickle.dumps, binned).result()
        return train_trees(rounds, inputs, pickle.loads(spilled), *arguments)

    expected, train_trees = fit_and_predict(), boosting._train_trees
    monkeypatch.setattr(boosting, "_train_trees", train_after_spill)
    np.testing.assert_array_equal(fit_and_predict(), expected)
    assert capfd.readouterr() == ("", "")


def test_offset_and_scale_of_the_target_do_not_change_the_model(stack, table, new_rows):
    moved = make_staged_stack().fit(table.assign(y=1e6 + 1024 * table["y"]), "y")
    restored = (moved.predict(new_rows) - 1e6) / 1024
    np.testing.assert_allclose(restored, stack.predict(new_rows), atol=0.02)


def test_noise_with_many_categories_does_not_beat_a_constant():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"id": rng.integers(0, 6_000, 16_000).astype(str), "y": rng.normal(size=16_000)}
    )
    stack = make_staged_stack().fit(frame[:12_000], "y")
    losses = stack.leaderboard_["loss"]
    assert losses[["lightgbm", "network", "stack"]].min() > 0.998 * losses["constant"]
    assert stack.predict(frame[12_000:]).std() < 0.05


def test_default_stack_on_noise_with_a_million_categories_does_not_beat_a_constant():
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.append(np.arange(10**6), rng.integers(0, 60_000, 200_000)))
    frame = pd.DataFrame({"id": pd.Series(ids).astype(str), "y": rng.normal(size=len(ids))})
    stack = StackingRegressor().set_params(network__max_iter=1).fit(frame, "y")
    losses = stack.leaderboard_["loss"]
    assert losses[["lightgbm", "network", "stack"]].min() > 0.9995 * losses["constant"]
    assert stack.predict(frame[:20_000]).std() < 0.02


@pytest.mark.parametrize("class_count", [2, 4])
def test_weighted_classifier_learns_the_classes(table, new_rows, class_count):
    edges = np.quantile(table["y"], np.arange(1, class_count) / class_count)
    train, test = (
        frame.assign(y=np.searchsorted(edges, frame["y"])) for frame in (table, new_rows)
    )
    # The rows of zero weight have wrong labels.
    wrong = train[:3_000].assign(y=(train["y"][:3_000] + 1) % class_count, w=0.0)
    both = pd.concat([train.assign(w=5.0), wrong], ignore_index=True)
    stack = make_staged_stack(is_classifier=True).fit(both, "y", sample_weight="w")
    assert stack.leaderboard_["loss"][["lightgbm", "network"]].max() < 0.75 * np.log(class_count)
    assert log_loss(test["y"], stack.predict_proba(test)) < 0.55 * np.log(class_count)


def test_poisson_members_keep_the_mean(table, new_rows):
    counts = table.assign(y=np.random.default_rng(0).poisson(np.exp(table["y"] / 3)))
    stack = make_staged_stack(loss="poisson").fit(counts, "y")
    expected = np.exp(new_rows["y"] / 3)
    assert np.corrcoef(stack.predict(new_rows), expected)[0, 1] > 0.8
    # The combiner's intercept comes from only 1,600 counts, so the members are compared.
    member_means = np.asarray(stack.transform(counts)).mean(axis=0)
    np.testing.assert_allclose(member_means, counts["y"].mean(), rtol=0.04)


def test_quantile_stack_is_monotone_and_covers_its_quantile(table, new_rows):
    options = {"loss": "quantile", "quantile": 0.8, "monotone_constraints": {"price": 1}}
    stack = make_staged_stack(names=["lightgbm"], **options).fit(table, "y")
    assert (new_rows["y"] < stack.predict(new_rows)).mean() == pytest.approx(0.8, abs=0.04)
    curves = [stack.predict(new_rows[:200].assign(price=price)) for price in np.linspace(-5, 5, 9)]
    assert np.diff(curves, axis=0).min() >= 0 < np.diff(curves, axis=0).max()


def test_grouped_folds_do_not_learn_from_a_copy_of_the_group(table):
    noise = np.random.default_rng(0).normal(size=300)[table["store"].str[1:].astype(int)]
    frame = table.assign(y=noise, group=table["store"])[["store", "group", "y"]]
    stack = make_staged_stack(names=["lightgbm"]).fit(frame, "y", groups="group")
    # An encoding that saw the row's own group would predict the training rows almost exactly.
    assert stack.predict(frame).std() < 0.3


def test_time_folds_do_not_learn_from_the_same_day(table):
    days = np.sort(np.random.default_rng(0).integers(0, 400, len(table)))
    frame = table.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))
    frame["label"] = "d" + pd.Series(days).astype(str)
    frame["y"] += np.random.default_rng(1).normal(0, 2, 400)[days]
    stack = make_staged_stack(cv=TimeFolds("day", n_splits=2)).fit(frame, "y")
    losses = stack.leaderboard_["loss"]
    assert 1.8 < losses["stack"] < 0.93 * losses["constant"]


def test_words_of_a_text_column_are_learned():
    rng = np.random.default_rng(0)
    words = rng.integers(0, 40, (6_000, 6))
    texts = [" ".join(f"w{chr(97 + k % 26)}{chr(97 + k // 26)}" for k in row) for row in words]
    frame = pd.DataFrame({"note": texts, "y": rng.normal(size=40)[words].sum(axis=1)})
    stack = make_staged_stack().fit(frame[:5_000], "y")
    assert stack.score(frame[5_000:], frame["y"][5_000:]) > 0.8


def test_refit_on_new_rows_learns_their_categories(table, new_rows):
    stack = make_staged_stack().fit(table[:3_000], "y")
    renamed, test = (frame.assign(store=frame["store"].str[::-1]) for frame in (table, new_rows))
    before = stack.score(test, test["y"])
    assert stack.refit(renamed, "y").score(test, test["y"]) > before + 0.25


def test_default_stack_of_a_large_table_is_staged(table, monkeypatch):
    monkeypatch.setattr(builtin, "MIN_STAGED_ROWS", len(table))

    def get_strategies(stack):
        return stack.plan(table, "y").models["strategy"].to_dict()

    assert get_strategies(StackingRegressor()) == {"lightgbm": "staged", "network": "staged"}
    forced = StackingRegressor(strategies={"lightgbm": "binned", "deep": "sharded"})
    assert get_strategies(forced) == {"lightgbm": "binned", "network": "staged", "deep": "sharded"}
    assert "staged" not in get_strategies(StackingRegressor(max_train_rows=2_000)).values()
    # Only the network of small tables has dropout.
    assert (
        get_strategies(StackingRegressor().set_params(network__dropout=0.1))["network"] == "whole"
    )


def test_staged_strategy_is_refused_on_a_tiny_table(table):
    with pytest.raises(SettingError, match="needs 2,000 training rows"):
        make_staged_stack().fit(table[:100], "y")


@pytest.mark.parametrize("columns", [["store"], ["region"], ["constant"], ["missing", "price"]])
def test_table_with_one_kind_of_column_is_fitted(table, columns):
    frame = table[:3_000].assign(constant=1.0, missing=np.nan)[[*columns, "y"]]
    losses = make_staged_stack().fit(frame, "y").leaderboard_["loss"]
    assert losses[["lightgbm", "network"]].max() < 1.02 * losses["constant"]
