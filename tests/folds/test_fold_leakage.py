import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import (
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    cross_val_predict,
    train_test_split,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from daskstack import DaskStackError, StackingClassifier, StackingRegressor
from tests.samples import from_partitions, make_mixed_table, make_numeric_table, partition_at


def test_reference_case_from_a_partitioned_frame_on_workers(client):
    X, y = make_friedman1(n_samples=1500, noise=1.0, random_state=0)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    train, test = train_test_split(table, test_size=0.4, random_state=0)
    models = [
        ("ridge", RidgeCV()),
        ("forest", RandomForestRegressor(300, random_state=0)),
        ("knn", make_pipeline(StandardScaler(), KNeighborsRegressor(10))),
    ]
    stack = StackingRegressor(models, cv=KFold(5, shuffle=True, random_state=0))
    stack.fit(dd.from_pandas(train, npartitions=7, sort=False), "y")
    assert stack.weights_.tolist() == pytest.approx([0.040, 0.895, 0.264], abs=5e-4)
    assert stack.intercept_ == pytest.approx(-2.795, abs=5e-4)
    prediction = stack.predict(dd.from_pandas(test, npartitions=3, sort=False)).compute()
    assert root_mean_squared_error(test.y, prediction) == pytest.approx(1.882, abs=5e-4)
    assert isinstance(stack.oof_predictions_, da.Array)
    assert stack.oof_predictions_.shape == (900, 3)


def test_groups_stay_whole_and_memorizing_them_earns_no_weight(client):
    rng = np.random.default_rng(0)
    group = rng.integers(300, size=3000)
    signature, effect = rng.normal(size=(2, 300))
    table = pd.DataFrame({"signature": signature[group], "group": group, "y": effect[group]})
    stack = StackingRegressor([("memory", KNeighborsRegressor(1))])
    stack.fit(dd.from_pandas(table, npartitions=6), "y", groups="group")
    folds = pd.Series(stack.fold_ids_.compute())
    assert folds.groupby(group).nunique().max() == 1
    assert folds.value_counts().max() - folds.value_counts().min() < 20
    assert stack.weights_["memory"] < 0.12
    assert list(stack.feature_names_in_) == ["signature"]
    leaking = StackingRegressor([("memory", KNeighborsRegressor(1))])
    assert leaking.fit(table.drop(columns="group"), "y").weights_["memory"] > 0.95


@settings(max_examples=8, deadline=None, derandomize=True)
@given(boundaries=st.lists(st.integers(0, 2500), max_size=6).map(sorted), kind=st.integers(0, 3))
def test_folds_do_not_depend_on_the_partitioning(boundaries, kind):
    table = make_numeric_table(2500).assign(group=np.arange(2500) % 97)
    table.loc[::50, "y"] = np.nan
    groups = "group" if kind % 2 else None
    stack = StackingRegressor([("ridge", Ridge())])
    if kind > 1:
        table["y"] = pd.cut(table.y, [-9, -1, 2, 9], labels=list("abc")).astype("str")
        stack = StackingClassifier([("bayes", GaussianNB())])
    expected = stack.fit(table, "y", groups=groups).fold_ids_.compute()
    actual = stack.fit(partition_at(table, boundaries), "y", groups=groups).fold_ids_.compute()
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(expected == -1, table.y.isna())


def test_same_model_in_one_process_and_on_a_cluster(cluster):
    from distributed import Client

    table = make_mixed_table()
    stack = StackingRegressor(["lightgbm", ("custom", LGBMRegressor(n_estimators=20))], cv=2)
    in_process = stack.fit(table, "y").predict(table)
    with Client(cluster):
        on_cluster = stack.fit(partition_at(table, [0, 7, 300, 301]), "y").predict(table)
    np.testing.assert_allclose(on_cluster, in_process, atol=1e-12)
    assert not np.allclose(
        stack.set_params(random_state=1).fit(table, "y").predict(table), in_process
    )


def test_a_key_that_is_integer_here_and_float_there_is_one_group(client, tmp_path):
    table = make_numeric_table(600).assign(key=np.arange(600) % 40 - 20)
    table[:300].astype({"key": "int32"}).to_parquet(tmp_path / "a.parquet")
    later = table[300:].astype({"key": float})
    later.loc[later.index[-5:], "key"] = np.nan
    later.to_parquet(tmp_path / "b.parquet")
    keys = pd.concat([table.key[:300], later.key]).fillna(99).to_numpy()
    for X in (tmp_path, from_partitions([table[:300], later])):
        stack = StackingRegressor([("ridge", Ridge())]).fit(X, "y", groups="key")
        assert pd.Series(stack.fold_ids_.compute()).groupby(keys).nunique().max() == 1


def test_sorted_files_and_a_rare_class_keep_probabilities_in_class_order(client):
    labels = np.repeat(["common", "lone", "other", "rare"], [200, 1, 200, 10])
    centre = pd.Series(labels).map({"common": 0, "lone": 20, "other": 5, "rare": 10})
    table = pd.DataFrame({"x": centre + np.random.default_rng(0).normal(size=411), "y": labels})
    models = [("logistic", LogisticRegression()), ("boosted", LGBMClassifier(n_estimators=10))]
    stack = StackingClassifier(models).fit(dd.from_pandas(table, npartitions=5), "y")
    assert stack.classes_.tolist() == ["common", "lone", "other", "rare"]
    by_fold = pd.crosstab(stack.fold_ids_.compute(), labels)
    assert (by_fold[["common", "other", "rare"]] == [40, 40, 2]).all(axis=None)
    oof_predictions = stack.oof_predictions_.compute()[:, :4]
    assert oof_predictions[labels == "lone", 1] == 0
    assert (stack.classes_[oof_predictions.argmax(axis=1)] == labels).mean() > 0.95
    np.testing.assert_allclose(stack.predict_proba(table).sum(axis=1), 1)


def test_weights_reach_the_models_the_combiner_and_the_losses(client):
    table = make_numeric_table()
    weight = np.random.default_rng(1).exponential(size=len(table)) ** 2
    X, y = table.drop(columns="y"), table.y
    models = [
        ("ridge", Ridge()),
        ("piped", make_pipeline(StandardScaler(), RandomForestRegressor(10, random_state=0))),
    ]
    stack = StackingRegressor(models).fit(
        partition_at(table.assign(w=weight), [150]), "y", sample_weight="w"
    )
    folds, oof_predictions = (
        PredefinedSplit(stack.fold_ids_.compute()),
        stack.oof_predictions_.compute(),
    )
    names = ("sample_weight", "randomforestregressor__sample_weight")
    for column, (_, model), name in zip(oof_predictions.T, models, names, strict=True):
        expected = cross_val_predict(model, X, y, cv=folds, params={name: weight})
        np.testing.assert_allclose(column, expected, atol=1e-9)
    combiner = LinearRegression(positive=True).fit(oof_predictions, y, weight)
    np.testing.assert_allclose(stack.weights_, combiner.coef_, atol=1e-7)
    rmse = root_mean_squared_error(y, oof_predictions[:, 0], sample_weight=weight)
    assert stack.leaderboard_.loc["ridge", "loss"] == pytest.approx(rmse)


def test_a_model_that_cannot_take_weights_is_named():
    stack = StackingRegressor([("near", make_pipeline(StandardScaler(), KNeighborsRegressor()))])
    with pytest.raises(DaskStackError, match=r"'near'.*sample weights"):
        stack.fit(make_numeric_table().assign(w=1.0), "y", sample_weight="w")


def test_repeated_folds_vote_on_hard_labels():
    table = make_numeric_table(150)
    X, y = table.drop(columns="y"), np.where(table.y > 1.5, 1, np.where(table.c > 0, 0, 2))
    model, cv = KNeighborsClassifier(1), RepeatedKFold(n_splits=2, n_repeats=3, random_state=0)
    stack = StackingClassifier([("near", model)], cv=cv, stack_method="predict").fit(X, y)
    votes = np.zeros((150, 3))
    for train, test in cv.split(X):
        votes[test, model.fit(X.iloc[train], y[train]).predict(X.iloc[test])] += 1
    assert (votes.max(axis=1) < 3).any()
    np.testing.assert_array_equal(stack.oof_predictions_.compute()[:, 0], votes.argmax(axis=1))
