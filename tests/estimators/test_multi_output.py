"""Several targets, multilabel and lists of quantiles."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from scipy import sparse
from sklearn.ensemble import StackingRegressor as SklearnStack
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, mean_pinball_loss, r2_score, root_mean_squared_error
from sklearn.model_selection import KFold
from sklearn.multioutput import MultiOutputRegressor
from sklearn.tree import DecisionTreeRegressor

from daskstack import (
    BuiltinRegressor,
    DataError,
    SettingError,
    StackingClassifier,
    StackingRegressor,
    TimeFolds,
    cross_validate,
    load,
)
from daskstack.execution import ingest
from daskstack.learners.lightgbm.binning import DatasetBuilder

TARGETS, FEATURES, LEVELS = ["a", "b"], ["x", "z", "time"], [0.1, 0.5, 0.9]


def make_table(row_count=600, seed=0):
    """`b` is a million times larger than `a`, and each is missing in other rows."""
    rng = np.random.default_rng(seed)
    x, z, *noise = rng.normal(size=(4, row_count))
    a, b = 2 * x + 0.3 * noise[0], 1e6 * (np.abs(z) + 0.1 * noise[1])
    a[::7], b[::5] = np.nan, np.nan
    return pd.DataFrame({"x": x, "z": z, "time": np.arange(row_count), "a": a, "b": b})


def make_models():
    return [("ridge", Ridge()), ("trees", LGBMRegressor(n_estimators=15, num_leaves=6))]


@pytest.fixture(scope="module")
def table():
    return make_table()


@pytest.fixture(scope="module")
def regressor(table):
    return StackingRegressor(make_models(), cv=3).fit(table, TARGETS)


@pytest.fixture(scope="module")
def labels(table):
    frame = table[FEATURES].assign(high=(table["a"] > 0).astype(float).where(table["a"].notna()))
    return frame.assign(far=np.where(table["z"] + table["x"] > 1, "yes", "no"))


@pytest.fixture(scope="module")
def classifier(labels):
    models = [("logistic", LogisticRegression(solver="newton-cholesky"))]
    return StackingClassifier(models, cv=3).fit(labels, ["high", "far"])


@pytest.fixture(scope="module")
def quantiles():
    """The spread vanishes at x = 0, so the quantiles cross below it unless they are sorted."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 2_000)
    frame = pd.DataFrame({"x": x, "y": x * rng.normal(size=len(x))})
    models = [("ridge", Ridge()), "linear"]
    stack = StackingRegressor(models, "best", loss="quantile", quantile=LEVELS, cv=2)
    return stack.fit(frame, "y"), frame


def test_each_target_has_its_own_weights_and_verdict(regressor, table):
    assert regressor.task_.kind == "multi_target"
    assert regressor.feature_names_in_.tolist() == FEATURES
    assert regressor.weights_.idxmax().to_dict() == {"a": "ridge", "b": "trees"}
    assert regressor.leaderboard_.index.names == ["target", "model"]
    for name in TARGETS:
        assert regressor.summary_[name].rows == table[name].count()
        assert regressor.verdict_[name].stack_loss == regressor.leaderboard_.loss[name, "stack"]
        assert regressor.verdict_[name].stack_loss < 0.5 * table[name].std()


def test_predictions_equal_those_of_sklearn_stacks(table):
    X, y = table.dropna()[FEATURES].to_numpy(), table.dropna()[TARGETS].to_numpy()
    models = [("ridge", Ridge()), ("tree", DecisionTreeRegressor(max_depth=3, random_state=0))]
    options = {"final_estimator": LinearRegression(), "cv": KFold(3)}
    expected = MultiOutputRegressor(SklearnStack(models, **options)).fit(X, y)
    stack = StackingRegressor(models, **options).fit(X, y)
    np.testing.assert_allclose(stack.predict(X), expected.predict(X), rtol=1e-6)
    assert stack.score(X, y) == pytest.approx(expected.score(X, y))


def test_time_folds_with_gaps_give_the_models_of_separate_fits(table):
    frame = table.assign(b=table["b"].where(table["time"] > 300))  # measured only from then on
    stack = StackingRegressor(make_models(), cv=TimeFolds("time", 2))
    together = stack.fit(frame, TARGETS).predict(frame)
    for index, name in enumerate(TARGETS):
        alone = stack.fit(frame[[*FEATURES, name]], name).predict(frame)
        np.testing.assert_allclose(together[:, index], alone, rtol=1e-9)


def test_targets_share_folds_and_bins(table, monkeypatch):
    calls, bin_blocks = [], DatasetBuilder._bin_blocks
    monkeypatch.setattr(DatasetBuilder, "_bin_blocks", lambda *a: calls.append(1) or bin_blocks(*a))
    stack = StackingRegressor(make_models(), cv=3).fit(table, TARGETS)
    assert len(calls) == 1
    first, second = (output.fold_ids_.compute() for output in stack.outputs_.values())
    has_both = table[TARGETS].notna().all(axis=1)
    np.testing.assert_array_equal(first[has_both], second[has_both])
    np.testing.assert_array_equal(
        stack.fold_ids_.compute() >= 0, table[TARGETS].notna().any(axis=1)
    )
    is_missing = np.isnan(stack.oof_predictions_.compute())
    np.testing.assert_array_equal(is_missing, table[TARGETS * 2].isna())


@pytest.mark.parametrize("layout", ["frame", "lists", "dask_frame", "dask_array", "parquet"])
def test_every_form_of_y_gives_the_same_model(layout, regressor, table, tmp_path):
    X, y, frame = table[FEATURES], table[TARGETS], dd.from_pandas(table, npartitions=3)
    table.to_parquet(tmp_path / "table.parquet")
    inputs = {
        "frame": (X, y),
        "lists": (X, y.to_numpy().tolist()),
        "dask_frame": (frame[FEATURES], frame[TARGETS]),
        "dask_array": (frame[FEATURES], da.from_array(y.to_numpy(), chunks=(250, 1))),
        "parquet": (tmp_path / "table.parquet", TARGETS),
    }
    stack = StackingRegressor(make_models(), cv=3).fit(*inputs[layout])
    np.testing.assert_allclose(stack.predict(X), regressor.predict(X), rtol=1e-6)
    assert list(stack.outputs_) == ([0, 1] if layout in ("lists", "dask_array") else TARGETS)


def test_every_way_of_scoring_agrees(regressor, table, tmp_path):
    expected = np.column_stack([output.predict(table) for output in regressor.outputs_.values()])
    np.testing.assert_allclose(regressor.predict(table), expected)
    lazy = regressor.predict(dd.from_pandas(table, npartitions=2))
    np.testing.assert_allclose(lazy[TARGETS].compute(), expected)
    np.testing.assert_allclose(regressor.predict(table[FEATURES].iloc[3].to_dict()), expected[3:4])
    assert regressor.predict(table[:0]).shape == (0, 2)
    assert regressor.transform(table).shape[1] == len(regressor.get_feature_names_out())
    regressor.predict_to_parquet(table, tmp_path / "scores", keep=["time"])
    scores = pd.read_parquet(tmp_path / "scores")
    assert scores.columns.tolist() == ["time", "prediction_a", "prediction_b"]
    np.testing.assert_allclose(scores.iloc[:, 1:], expected)
    regressor.save(tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(regressor))):
        np.testing.assert_allclose(copy.predict(table), expected)
        pd.testing.assert_frame_equal(copy.leaderboard_, regressor.leaderboard_)


def test_evaluation_uses_each_targets_rows(regressor):
    new = make_table(seed=1).assign(segment=lambda frame: frame["x"] > 0)
    result, r2 = regressor.evaluate(new, by="segment"), []
    for name, predictions in zip(TARGETS, regressor.predict(new).T, strict=True):
        pair = new[name].dropna(), predictions[new[name].notna()]
        expected = root_mean_squared_error(*pair)
        assert result.measures.loc[(name, "stack"), "rmse"] == pytest.approx(expected)
        assert result.segments.loc[name, "rows"].sum() == new[name].count()
        r2.append(r2_score(*pair))
    assert regressor.score(new, ["b", "a"]) == pytest.approx(np.mean(r2))
    assert regressor.score(new[FEATURES], new[TARGETS].to_numpy()) == pytest.approx(np.mean(r2))


def test_refit_retrains_every_target(regressor, table):
    stack = pickle.loads(pickle.dumps(regressor))
    shifted = table.assign(a=table["a"] + 10, b=table["b"] - 1e7)
    change = (stack.refit(shifted).predict(table) - regressor.predict(table)).mean(axis=0)
    np.testing.assert_allclose(change, regressor.weights_.sum() * [10, -1e7], rtol=0.01)


def test_checkpoint_is_reused_for_every_target(table, tmp_path, caplog):
    stack = StackingRegressor([("ridge", Ridge())], cv=2, checkpoint=tmp_path / "fits")
    expected = stack.fit(table, TARGETS).predict(table)
    with caplog.at_level("INFO", "daskstack"):
        np.testing.assert_array_equal(stack.fit(table, TARGETS).predict(table), expected)
    assert caplog.text.count("Reusing ridge") == 2 * 3
    assert "Trained" not in caplog.text


def test_plan_and_cross_validation_cover_every_output(table):
    stack = StackingRegressor([("ridge", Ridge())], cv=2)
    assert stack.plan(table, TARGETS).models.index.tolist() == ["a: ridge", "b: ridge"]
    losses = cross_validate(stack, table, TARGETS)
    assert losses["a", "stack"].between(0.25, 0.35).all()
    assert losses["b", "stack"].between(5e5, 7e5).all()


def test_report_has_a_part_for_each_target(regressor, tmp_path):
    regressor.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("Results for target a") < page.index("Results for target b")
    assert page.count("<h2>Verdict") == 2
    assert "target b" in regressor._repr_html_()


def test_multilabel_keeps_each_labels_classes(classifier, labels, tmp_path):
    assert classifier.task_.kind == "multilabel"
    assert [classes.tolist() for classes in classifier.classes_] == [[0, 1], ["no", "yes"]]
    predictions, probabilities = classifier.predict(labels), classifier.predict_proba(labels)
    np.testing.assert_array_equal(predictions == np.array([1, "yes"], object), probabilities > 0.5)
    np.testing.assert_array_equal(classifier.decision_function(labels) > 0, probabilities > 0.5)
    complete = labels.dropna()
    actual = np.column_stack([complete["high"] == 1, complete["far"] == "yes"])
    expected = accuracy_score(actual, classifier.predict_proba(complete) > 0.5)
    assert classifier.score(complete, ["high", "far"]) == pytest.approx(expected)
    assert expected > 0.9
    classifier.predict_to_parquet(labels, tmp_path / "scores")
    scores = pd.read_parquet(tmp_path / "scores")
    np.testing.assert_array_equal(scores[["prediction_high", "prediction_far"]], predictions)
    np.testing.assert_allclose(scores[["probability_high", "probability_far"]], probabilities)


def test_quantiles_cover_and_never_cross(quantiles, tmp_path):
    stack, frame = quantiles
    coverage = (frame[["y"]].to_numpy() <= stack.predict(frame)).mean(axis=0)
    np.testing.assert_allclose(coverage, LEVELS, atol=0.04)
    grid = pd.DataFrame({"x": np.linspace(-1, 1, 50), "y": 0.0})
    unsorted = np.column_stack([output.predict(grid) for output in stack.outputs_.values()])
    assert (np.diff(unsorted) < 0).any()
    np.testing.assert_allclose(stack.predict(grid), np.sort(unsorted))
    stack.predict_to_parquet(grid, tmp_path / "scores", reasons=1)
    scores = pd.read_parquet(tmp_path / "scores")
    np.testing.assert_allclose(scores[[f"prediction_{q}" for q in LEVELS]], np.sort(unsorted))
    measures, explanations = stack.evaluate(grid).measures, stack.explain(grid)
    for level, values in zip(LEVELS, np.sort(unsorted).T, strict=True):
        expected = mean_pinball_loss(grid["y"], values, alpha=level)
        assert measures.loc[(level, "stack"), "pinball_loss"] == pytest.approx(expected)
        np.testing.assert_allclose(explanations[level].sum(axis=1), values, atol=1e-6)
        np.testing.assert_allclose(scores[f"contribution_1_{level}"], explanations[level, "x"])


def test_quantiles_of_several_targets_keep_the_order_of_the_list(table):
    stack = StackingRegressor([("ridge", Ridge())], loss="quantile", quantile=[0.9, 0.2], cv=2)
    predictions = stack.fit(table, TARGETS).predict(dd.from_pandas(table)).compute()
    assert predictions.columns.tolist() == ["a_0.9", "a_0.2", "b_0.9", "b_0.2"]
    for (name, level), column in zip(stack.task_.output_keys, predictions, strict=True):
        coverage = (table[name] <= predictions[column]).sum() / table[name].count()
        assert coverage == pytest.approx(level, abs=0.04)


def test_explanations_sum_to_each_target(regressor, table):
    predictions, explanations = regressor.predict(table[:20]), regressor.explain(table[:20])
    for index, name in enumerate(TARGETS):
        np.testing.assert_allclose(explanations[name].sum(axis=1), predictions[:, index])
    lazy = dd.from_pandas(table[:20], npartitions=2)
    pd.testing.assert_frame_equal(regressor.explain(lazy, output="b").compute(), explanations["b"])
    pd.testing.assert_frame_equal(regressor.explain(lazy).compute(), explanations)
    assert regressor.outputs_["b"].feature_importances_.argmax() == FEATURES.index("z")
    assert regressor.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("parameters", "y", "error", "message"),
    [
        ({}, ["a", "a"], DataError, "'a' appears twice"),
        ({}, ["a", "bb"], DataError, "no column 'bb'"),
        ({}, ["a", "early"], DataError, "For the target 'early': Column 'time' has 3"),
        ({"loss": "quantile", "quantile": [0.5, 0.5]}, "a", SettingError, "distinct numbers"),
        ({"loss": "quantile", "quantile": [0.5, 1]}, "a", SettingError, "between 0 and 1"),
        ({"quantile": [0.1, 0.9]}, "a", SettingError, "Set loss='quantile'"),
        ({"cv": "prefit"}, TARGETS, SettingError, "takes one target"),
    ],
)
def test_invalid_targets_and_quantiles_are_refused(parameters, y, error, message, table):
    stack = StackingRegressor([("ridge", Ridge())], cv=TimeFolds("time")).set_params(**parameters)
    with pytest.raises(error, match=message):
        stack.fit(table.assign(early=table["x"][:3]), y)


def test_other_targets_than_the_fits_are_refused(regressor, labels, table):
    with pytest.raises(DataError, match=r"fitted on \['a', 'b'\]"):
        regressor.evaluate(table, "a")
    with pytest.raises(DataError, match="'size' has 3 classes"):
        StackingClassifier().fit(labels.assign(size=labels["time"] % 3), ["high", "size"])


def test_intervals_cover_each_target(regressor, tmp_path):
    new = make_table(2_000, seed=2).assign(time=lambda frame: frame["time"] % 600).dropna()
    bounds, y = regressor.predict_interval(new, 0.8), new[TARGETS].to_numpy()
    coverage = ((bounds[:, :, 0] <= y) & (y <= bounds[:, :, 1])).mean(axis=0)
    np.testing.assert_allclose(coverage, 0.8, atol=0.07)
    measures = regressor.evaluate(new, interval=0.8).measures.xs("stack", level="model")
    np.testing.assert_allclose(measures["coverage"], coverage)
    array = da.from_array(new[FEATURES].to_numpy(), chunks=(500, -1))
    np.testing.assert_allclose(regressor.predict_interval(array, 0.8).compute(), bounds)
    regressor.predict_to_parquet(new, tmp_path / "scores", interval=0.8)
    scores = pd.read_parquet(tmp_path / "scores")
    np.testing.assert_allclose(scores[["lower_b", "upper_b"]], bounds[:, 1])


def test_threshold_is_set_per_label(classifier, labels):
    stack = pickle.loads(pickle.dumps(classifier))
    stack.threshold_ = {"far": 0.0}
    assert stack.threshold_ == {"high": None, "far": 0.0}
    predictions = stack.predict(dd.from_pandas(labels)).compute()
    assert (predictions["far"] == "yes").all()
    np.testing.assert_array_equal(predictions["high"], classifier.predict(labels)[:, 0])


@pytest.mark.parametrize(
    ("strategy", "is_resident"), [("binned", False), ("sharded", False), ("staged", True)]
)
def test_strategy_trains_on_each_targets_rows(strategy, is_resident, monkeypatch):
    if not is_resident:
        monkeypatch.setattr(ingest, "get_resident_budget", lambda workers: 0)
    table = make_table(4_000)
    frame = table.assign(store=table["time"] // 10, weight=1 + table["time"] % 2)
    model = BuiltinRegressor("lightgbm", n_estimators=30, learning_rate=0.3)
    stack = StackingRegressor([("trees", model)], cv=0.3, strategies={"trees": strategy})
    stack.fit(frame, TARGETS, groups="store", sample_weight="weight")
    assert stack.score(frame, TARGETS) > 0.8


def test_sparse_labels_under_a_time_limit_are_served_from_dicts(table):
    y = sparse.csr_array((table[["x", "z"]] > 0).to_numpy(int))
    stack = StackingClassifier(["linear"], cv=2, time_limit=600).fit(table[FEATURES], y).warm_up()
    rows = [{"x": 2, "z": -2, "time": 0}, {"x": -2, "z": 2, "time": 0}]
    assert stack.predict(rows).tolist() == [[1, 0], [0, 1]]
