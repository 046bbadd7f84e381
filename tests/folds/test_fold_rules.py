import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.tree import DecisionTreeRegressor

from daskstack import (
    ColumnFolds,
    DaskStackError,
    SpatialFolds,
    StackingClassifier,
    StackingRegressor,
    TimeFolds,
)
from daskstack.folds import kfold
from tests.samples import partition_at

ROW_COUNT = 600
MEAN = [("mean", DummyRegressor())]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-3, 3, (ROW_COUNT, 2)), columns=["east", "north"])
    return frame.assign(
        day=rng.integers(0, 120, ROW_COUNT),
        shop=rng.integers(0, 40, ROW_COUNT),
        region=rng.integers(0, 4, ROW_COUNT),
        y=frame["east"] + rng.normal(size=ROW_COUNT),
    )


class LatestDay(RegressorMixin, BaseEstimator):
    """Predict the latest day that it was trained on."""

    def fit(self, X, y):
        self.latest_ = float(X["day"].max())
        return self

    def predict(self, X):
        return np.full(len(X), self.latest_)


def get_fold_ids(stack):
    return stack.fold_ids_.compute()


RULES = {
    "five": (5, None),
    "grouped": (4, "shop"),
    "holdout": (0.25, None),
    "grouped holdout": (0.25, "shop"),
    "time": (TimeFolds("day", 3, gap=4), None),
    "space": (SpatialFolds(["east", "north"], 1.0, 3), None),
    "column": (ColumnFolds("region"), None),
    "GroupKFold": (GroupKFold(3), "shop"),
    "TimeSeriesSplit": (TimeSeriesSplit(3), None),
    "repeated": (RepeatedKFold(n_splits=2, n_repeats=2), None),
}


@pytest.mark.parametrize("rule", RULES)
def test_any_partitioning_gives_the_same_folds_and_stack(table, rule):
    cv, groups = RULES[rule]
    models = [("ridge", Ridge()), ("tree", DecisionTreeRegressor(max_depth=2, random_state=0))]
    expected = StackingRegressor(models, cv=cv).fit(table, "y", groups=groups)
    actual = clone(expected).fit(partition_at(table, [1, 250, 250, 411]), "y", groups=groups)
    np.testing.assert_array_equal(get_fold_ids(actual), get_fold_ids(expected))
    np.testing.assert_allclose(
        actual.oof_predictions_.compute(), expected.oof_predictions_.compute()
    )
    pd.testing.assert_series_equal(actual.leaderboard_["loss"], expected.leaderboard_["loss"])
    np.testing.assert_allclose(actual.predict(table), expected.predict(table), atol=1e-7)


@pytest.mark.parametrize("rule", ["time", "space", "column", "GroupKFold"])
def test_workers_make_the_same_folds_as_one_process(table, rule, request):
    cv, groups = RULES[rule]
    expected = get_fold_ids(StackingRegressor(MEAN, cv=cv).fit(table, "y", groups=groups))
    request.getfixturevalue("client")
    stack = StackingRegressor(MEAN, cv=cv).fit(partition_at(table, [100, 333]), "y", groups=groups)
    np.testing.assert_array_equal(get_fold_ids(stack), expected)


def test_the_seed_changes_shuffled_folds(table):
    first, second = (StackingRegressor(MEAN, random_state=s).fit(table, "y") for s in (0, 1))
    assert np.bincount(get_fold_ids(first)).tolist() == [ROW_COUNT // 5] * 5
    assert (get_fold_ids(first) != get_fold_ids(second)).mean() > 0.6


def test_a_holdout_is_stratified(table):
    label = np.repeat(["common", "rare"], [ROW_COUNT - 20, 20])
    stack = StackingClassifier([("prior", DummyClassifier())], cv=0.25).fit(table, label)
    held_out = get_fold_ids(stack) == 0
    assert pd.Series(label[held_out]).value_counts().to_dict() == {"common": 145, "rare": 5}
    assert set(get_fold_ids(stack)[~held_out]) == {-1}
    np.testing.assert_array_equal(np.isnan(stack.oof_predictions_.compute()[:, 0]), ~held_out)


def test_a_holdout_takes_whole_groups(table):
    stack = StackingRegressor(MEAN, cv=0.25).fit(table, "y", groups="shop")
    held_out = get_fold_ids(stack) == 0
    assert not set(table["shop"][held_out]) & set(table["shop"][~held_out])
    assert held_out.mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("gap", [0, 7])
def test_early_rows_only_train_and_no_model_sees_the_future(table, gap):
    stack = StackingRegressor([("latest", LatestDay())], "average", cv=TimeFolds("day", 4, gap))
    stack.fit(table, "y")
    observed = table.assign(fold=get_fold_ids(stack), latest=stack.oof_predictions_.compute()[:, 0])
    assert observed.groupby("day")["fold"].nunique().max() == 1
    assert observed.sort_values("day")["fold"].is_monotonic_increasing
    assert observed["latest"].isna().equals(observed["fold"] == -1)
    assert observed["fold"].value_counts().between(100, 140).tolist() == [True] * 5
    by_fold = observed[observed["fold"] >= 0].groupby("fold").agg({"day": "min", "latest": "max"})
    assert (by_fold["day"] - by_fold["latest"]).between(gap + 1, gap + 2).all()
    assert stack.predict(table)[0] == table["day"].max()


@pytest.mark.parametrize("representation", ["naive", "zoned", "text"])
def test_dates_take_a_duration_as_their_gap(table, representation):
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(table["day"], unit="D")
    dates = {"naive": dates, "zoned": dates.dt.tz_localize("UTC"), "text": dates.astype(str)}[
        representation
    ]
    by_date, by_number = (
        StackingRegressor([("latest", LatestDay())], cv=cv).fit(table.assign(when=dates), "y")
        for cv in (TimeFolds("when", gap="7D"), TimeFolds("day", gap=7))
    )
    np.testing.assert_array_equal(
        by_date.oof_predictions_.compute(), by_number.oof_predictions_.compute()
    )


def test_rows_without_a_time_train_only_in_the_refit(table):
    frame = table.assign(day=table["day"].mask(table.index < 30), y=1e6 * (table.index < 30))
    stack = StackingRegressor(MEAN, "average", cv=TimeFolds("day")).fit(frame, "y")
    assert set(get_fold_ids(stack)[:30]) == {-1}
    assert np.nanmax(stack.oof_predictions_.compute()) == 0
    assert stack.predict(frame)[0] == pytest.approx(frame["y"].mean())


def test_under_time_folds_groups_stay_a_feature_and_cluster_the_interval(table):
    ungrouped = StackingRegressor(MEAN, cv=TimeFolds("day")).fit(table, "y")
    grouped = clone(ungrouped).fit(table, "y", groups="shop")
    np.testing.assert_array_equal(get_fold_ids(grouped), get_fold_ids(ungrouped))
    assert "shop" in grouped.feature_names_in_
    assert grouped.verdict_.by_group


def test_each_period_is_scored_by_a_combiner_fitted_on_earlier_ones(table):
    shifted = table.assign(y=table["y"] + 100 * (table["day"] >= 110))
    before, after = (
        StackingRegressor([("ridge", Ridge())], cv=TimeFolds("day", 3)).fit(frame, "y")
        for frame in (table, shifted)
    )
    before, after = (stack.summary_.fold_losses["stack"] for stack in (before, after))
    assert [after[0], after[1]] == pytest.approx([before[0], before[1]], rel=1e-4)
    assert after[2] > 10 * before[2]


def test_spatial_folds_take_whole_cells(table):
    stack = StackingRegressor(MEAN, cv=SpatialFolds(["east", "north"], [1.0, 0.5], 4))
    folds = pd.Series(get_fold_ids(stack.fit(table, "y")))
    assert folds.groupby([table["east"] // 1.0, table["north"] // 0.5]).nunique().max() == 1
    assert folds.value_counts().between(140, 160).tolist() == [True] * 4
    assert {"east", "north"} <= set(stack.feature_names_in_)


def test_a_fold_column_is_followed_and_is_no_feature(table):
    frame = table.assign(region=table["region"].map({0: "d", 1: "c", 2: "b"}))
    stack = StackingRegressor(MEAN, cv=ColumnFolds("region")).fit(frame, "y")
    np.testing.assert_array_equal(get_fold_ids(stack), 2 - table["region"])
    assert "region" not in stack.feature_names_in_


@pytest.mark.parametrize(
    "cv",
    [
        KFold(3),
        GroupKFold(3),
        TimeSeriesSplit(3, gap=10, max_train_size=100),
        RepeatedKFold(n_splits=3, n_repeats=4, random_state=1),
        ShuffleSplit(3, test_size=0.3, random_state=0),
        PredefinedSplit(np.arange(ROW_COUNT) % 3 - 1),
        list(KFold(3, shuffle=True, random_state=2).split(range(ROW_COUNT))),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_a_splitter_is_followed_and_repeats_are_averaged(table, cv):
    X, y = table[["east", "north"]], table["y"]
    groups = table["shop"] if isinstance(cv, GroupKFold) else None
    pairs = cv if isinstance(cv, list) else list(cv.split(X, y, groups))
    by_split = pd.DataFrame(np.nan, X.index, range(len(pairs)))
    for split, (train, test) in enumerate(pairs):
        by_split.iloc[test, split] = Ridge().fit(X.iloc[train], y[train]).predict(X.iloc[test])
    stack = StackingRegressor([("ridge", Ridge())], cv=cv).fit(X, y, groups=groups)
    np.testing.assert_allclose(stack.oof_predictions_.compute()[:, 0], by_split.mean(axis=1))


def test_index_pairs_count_the_rows_without_a_target(table):
    X, y = table[["east"]], table["y"].mask(table.index % 7 == 0)
    stack = StackingRegressor([("ridge", Ridge())], cv=list(KFold(3).split(X))).fit(X, y)
    folds = np.where(y.isna(), -1, np.arange(ROW_COUNT) // 200)
    np.testing.assert_array_equal(get_fold_ids(stack), folds)
    is_labelled = y.notna().to_numpy()
    expected = cross_val_predict(
        Ridge(), X[is_labelled], y[is_labelled], cv=PredefinedSplit(folds[is_labelled])
    )
    np.testing.assert_allclose(stack.oof_predictions_.compute()[is_labelled, 0], expected)


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (KFold(3), "shop", "groups on both sides"),
        (ColumnFolds("region"), "shop", "groups on both sides"),
        (SpatialFolds(["east"], 0.5), "shop", "groups on both sides"),
        (5, "region", "only 4 groups"),
        (GroupKFold(3), None, "GroupKFold cannot be used"),
        ([(np.arange(400), np.arange(300, 600))], None, "also trains on"),
        ([(np.arange(400), np.arange(400, 601))], None, "cannot be used"),
        (TimeFolds("region"), None, "4 distinct times"),
        (TimeFolds("day", gap="7D"), None, "a number, in the column's unit"),
        (TimeFolds("day", gap=-1), None, "The gap"),
        (TimeFolds("day", gap=500), None, "smaller gap"),
        (TimeFolds("dya"), None, "Did you mean 'day'"),
        (SpatialFolds(["east", "north"], 100), None, "only 4 grid cells"),
        (1, None, "from 2 to"),
        (1.5, None, "between 0 and 1"),
        ("five", None, "not a fold rule"),
    ],
)
def test_invalid_folds_are_refused(table, cv, groups, message):
    with pytest.raises(DaskStackError, match=message) as raised:
        StackingRegressor(MEAN, cv=cv).fit(table, "y", groups=groups)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("positive_count", "expected_size"), [(5_000, 1_000), (625, 1_600), (300, 2_000)]
)
def test_first_automatic_fold_is_sized_for_the_combiner(positive_count, expected_size, monkeypatch):
    monkeypatch.setattr(kfold, "_COMBINER_ROWS", 1_000)
    monkeypatch.setattr(kfold, "_COMBINER_CLASS_ROWS", 100)
    y = np.random.default_rng(0).permutation(10_000) < positive_count
    frame, models = pd.DataFrame({"x": 0.0, "y": y}), [("prior", DummyClassifier())]
    fold_ids = get_fold_ids(StackingClassifier(models).fit(frame, "y"))
    first_size, *other_sizes = np.bincount(fold_ids)
    assert first_size == expected_size
    assert len(other_sizes) == 4
    assert np.ptp(other_sizes) <= 1
    assert y[fold_ids == 0].sum() == pytest.approx(y.mean() * expected_size, abs=1)
    assert set(np.bincount(get_fold_ids(StackingClassifier(models, cv=5).fit(frame, "y")))) == {
        2_000
    }
