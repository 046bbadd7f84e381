"""Intervals cover new rows at their nominal rate, and follow the rows' noise."""

import copy
from dataclasses import replace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import daskstack
from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import DaskStackError, SettingError
from daskstack.intervals.calibration import ResidualQuantiles


def make_rows(row_count, seed):
    """`x` sets the mean. `spread` and `shop` set only the scale of the skewed noise."""
    rng = np.random.default_rng(seed)
    x, spread = rng.uniform(0, 4, (2, row_count))
    shop = rng.choice(["calm", "noisy", "quiet"], row_count)
    scale = (0.3 + spread / 2) * np.where(shop == "noisy", 3, 1)
    y = 3 * x + scale * (rng.gamma(3, 0.6, row_count) - 1.8)
    return pd.DataFrame({"x": x, "spread": spread, "shop": shop, "y": y})


NEW = make_rows(6_000, seed=1)


def is_covered(bounds, y):
    return (bounds[:, 0] <= y) & (y <= bounds[:, 1])


@pytest.fixture(scope="module")
def stack():
    """Its only member reads nothing but `x`."""
    constraints = {"feature_contri": [1, 0, 0], "num_leaves": 6, "n_estimators": 40}
    model = StackingRegressor([("trees", LGBMRegressor(**constraints))], cv=2)
    model.fit(make_rows(6_000, seed=0), "y")
    assert model._fitted.get_required_columns() == ["x"]
    return model


def test_coverage_is_nominal_and_intervals_are_nested(stack):
    previous = np.repeat(stack.predict(NEW)[:, None], 2, axis=1)
    for coverage in (0.5, 0.8, 0.9, 0.99, 0.999):
        bounds = stack.predict_interval(NEW, coverage)
        tolerance = 4 * np.sqrt(coverage * (1 - coverage) / 2_000)
        assert is_covered(bounds, NEW["y"]).mean() == pytest.approx(coverage, abs=tolerance)
        assert (bounds[:, 0] <= previous[:, 0]).all() and (previous[:, 1] <= bounds[:, 1]).all()
        previous = bounds


def test_width_follows_the_noise_and_its_skew(stack):
    bounds, prediction = stack.predict_interval(NEW), stack.predict(NEW)
    groups = [NEW["shop"] == "noisy", NEW["spread"] > 2]
    coverage = is_covered(bounds, NEW["y"]).groupby(groups).mean()
    width = pd.Series(bounds[:, 1] - bounds[:, 0]).groupby(groups).mean()
    assert coverage.between(0.85, 0.95).all()
    assert width[True, True] > 4 * width[False, False]
    assert (bounds[:, 1] - prediction).mean() > 1.3 * (prediction - bounds[:, 0]).mean()


def test_every_input_form_and_a_loaded_model_give_the_same_bounds(stack, tmp_path):
    expected = stack.predict_interval(NEW, 0.8)
    lazy = stack.predict_interval(dd.from_pandas(NEW, npartitions=3), 0.8)
    assert isinstance(lazy, dd.DataFrame) and list(lazy.columns) == ["lower", "upper"]
    np.testing.assert_allclose(lazy.compute(), expected)
    np.testing.assert_allclose(stack.predict_interval(NEW.iloc[7].to_dict(), 0.8), expected[[7]])
    assert stack.predict_interval(NEW[:0]).shape == (0, 2)
    stack.save(tmp_path)
    np.testing.assert_allclose(daskstack.load(tmp_path).predict_interval(NEW, 0.8), expected)


def test_batch_output_has_the_bounds_and_is_not_reused_for_another_coverage(stack, tmp_path):
    NEW.to_parquet(data := tmp_path / "new.parquet")
    stack.predict_to_parquet(data, out := tmp_path / "scores", interval=0.8)
    scores = pd.read_parquet(out)
    assert list(scores) == ["prediction", "lower", "upper"]
    np.testing.assert_allclose(scores[["lower", "upper"]], stack.predict_interval(NEW, 0.8))
    assert stack.predict_to_parquet(data, out, interval=0.8)["parts_scored"] == 0
    with pytest.raises(DaskStackError, match="overwrite"):
        stack.predict_to_parquet(data, out, interval=0.9)


def test_evaluate_reports_weighted_coverage_and_width_per_segment(stack):
    rows = NEW.assign(w=NEW["spread"])
    result = stack.evaluate(dd.from_pandas(rows, 3), sample_weight="w", by="shop", interval=0.9)
    bounds = stack.predict_interval(rows)
    width, miss = bounds[:, 1] - bounds[:, 0], np.maximum(bounds[:, 0] - NEW["y"], 0)
    score = width + 20 * (miss + np.maximum(NEW["y"] - bounds[:, 1], 0))
    values = pd.DataFrame(
        {"coverage": is_covered(bounds, NEW["y"]), "width": width, "interval_score": score}
    ).mul(rows["w"], axis=0)
    np.testing.assert_allclose(
        result.measures.loc["stack", values.columns], values.sum() / rows["w"].sum()
    )
    expected = values.groupby(rows["shop"]).sum().div(rows.groupby("shop")["w"].sum(), axis=0)
    np.testing.assert_allclose(result.segments[values.columns], expected)
    low, high = result.confidence_intervals[["coverage_low", "coverage_high"]].to_numpy().T
    assert expected["coverage"].between(low, high).all() and (high - low < 0.05).all()


def test_refit_with_renumbered_categories_keeps_the_widths(stack, tmp_path):
    stack.save(tmp_path)
    rows = make_rows(3_000, seed=2).replace({"shop": {"quiet": "annex", "calm": "busy"}})
    refitted = daskstack.load(tmp_path).refit(rows)
    noisy = NEW[NEW["shop"] == "noisy"]
    assert refitted._fitted.schema.by_name["shop"].vocabulary.index("noisy") != (
        stack._fitted.schema.by_name["shop"].vocabulary.index("noisy")
    )
    assert is_covered(refitted.predict_interval(noisy), noisy["y"]).mean() > 0.86


def test_a_member_that_memorizes_groups_is_calibrated_on_new_groups():
    def make_groups(seed):
        rng = np.random.default_rng(seed)
        group = np.arange(4_000) // 4
        X = rng.normal(size=(1_000, 2))[group]
        return X, 3 * X[:, 0] + rng.normal(size=1_000)[group], group

    (X, y, group), (new_X, new_y, _) = make_groups(0), make_groups(1)
    model = StackingRegressor([("near", KNeighborsRegressor(1))], cv=3).fit(X, y, groups=group)
    bounds = model.predict_interval(da.from_array(new_X, chunks=(1_500, 2))).compute()
    assert is_covered(bounds, new_y).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_bounds_are_in_range_and_include_zero_where_it_is_common(loss):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (12_000, 1))
    y = rng.poisson(np.exp(X[:, 0])) * (1 if loss == "poisson" else rng.gamma(4, 1 / 4, 12_000))
    model = StackingRegressor(["linear"], cv=2, loss=loss).fit(X[:8_000], y[:8_000])
    X, y = X[8_000:], y[8_000:]
    bounds = model.predict_interval(X)
    assert is_covered(bounds, y).mean() == pytest.approx(0.9, abs=0.025)
    assert (bounds[X[:, 0] < 0, 0] == 0).all() and (bounds[X[:, 0] > 2.5, 0] > 0).all()
    assert model.predict_interval([[-1e9], [1e9]], 0.99).min() >= 0


def test_partitioning_does_not_change_the_intervals():
    rows = make_rows(12_000, seed=0)  # more than the sample
    ridge = make_pipeline(make_column_transformer(("passthrough", ["x"])), Ridge())
    first, second = (
        StackingRegressor([("ridge", ridge)], cv=2).fit(data, "y")
        for data in (rows, dd.from_pandas(rows, npartitions=5))
    )
    assert first._fitted.intervals.quantiles.row_counts[-1] == pytest.approx(4_000, rel=0.1)
    np.testing.assert_allclose(first.predict_interval(NEW), second.predict_interval(NEW), atol=1e-6)


def test_quantiles_cover_at_the_nominal_rate_with_few_rows():
    """Uniform scores make the coverage of a pair of quantiles their difference."""
    zeros, rng = np.zeros(19), np.random.default_rng(0)
    fits = [ResidualQuantiles.fit(zeros, rng.random(19), zeros + 1, zeros > 0) for _ in range(400)]
    coverages = [np.ptp(quantiles.get_bounds(zeros[:1], 0.8)) for quantiles in fits]
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.015)
    assert fits[0].max_coverage == pytest.approx(0.9)


def test_constant_target_has_intervals_of_zero_width():
    X = np.arange(600.0)[:, None]
    model = StackingRegressor([("ridge", Ridge())], cv=2).fit(X, np.full(600, 4.0))
    np.testing.assert_allclose(model.predict_interval(X), 4.0)


@pytest.mark.parametrize("coverage", [0, 1, 90, -0.1, np.nan, "0.9", None, [0.9], 0.99999])
def test_invalid_or_unsupported_coverage_is_refused(stack, coverage):
    with pytest.raises(SettingError, match=r"coverage must be|calibration rows support"):
        stack.predict_interval(dd.from_pandas(NEW, npartitions=1), coverage)


def test_classifier_and_model_without_intervals_are_refused(stack, tmp_path):
    X, y = NEW[["x"]][:100], NEW["y"][:100] > 6
    classifier = StackingClassifier([("logistic", LogisticRegression())], cv=2).fit(X, y)
    with pytest.raises(SettingError, match="needs a regression"):
        classifier.predict_to_parquet(X, tmp_path / "scores", interval=0.9)
    older = copy.copy(stack)
    older._stack = replace(stack._fitted, intervals=None)
    with pytest.raises(SettingError, match="Fit it again"):
        older.evaluate(NEW, interval=0.9)
    assert not (tmp_path / "scores").exists()
