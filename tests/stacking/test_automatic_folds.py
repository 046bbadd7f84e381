"""``cv="auto"``: how many of the five folds run."""

import logging

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.naive_bayes import GaussianNB

from daskstack import StackingClassifier, StackingRegressor
from daskstack.combiners.linear import LARGE_TABLE_ROWS
from tests.samples import make_numeric_table, partition_at

MODELS = [("plain", LinearRegression()), ("shrunk", Ridge(100))]


@pytest.fixture(scope="module")
def large():
    return make_numeric_table(150_000)


def count_folds(stack):
    return int(stack.leaderboard_.folds.iloc[0])


def test_a_small_table_runs_every_fold(large):
    stack = StackingRegressor(MODELS).fit(large[: LARGE_TABLE_ROWS - 1], "y")
    assert count_folds(stack) == 5
    assert not np.isnan(stack.oof_predictions_.compute()).any()


def test_a_large_table_stops_early_at_no_cost_and_says_so(large, caplog):
    with caplog.at_level(logging.INFO, "daskstack"):
        stack = StackingRegressor(MODELS).fit(large, "y")
    assert "Ran 1 of 5 folds, which is blending" in caplog.text
    assert np.isnan(stack.oof_predictions_.compute()[:, 0]).mean() == pytest.approx(0.8, abs=0.01)
    full, new = StackingRegressor(MODELS, cv=5).fit(large, "y"), make_numeric_table(20_000, seed=1)
    assert count_folds(full) == 5
    assert stack.score(new, new.y) == pytest.approx(full.score(new, new.y), rel=1e-3)


def test_the_rule_ignores_the_partitions_and_the_cluster(large, client):
    stack = StackingRegressor(MODELS).fit(partition_at(large, [7, 90_000]), "y")
    assert count_folds(stack) == 1


@pytest.mark.parametrize(("positives", "folds"), [(60_000, 1), (150, 5)])
def test_rare_class_requires_more_folds(large, positives, folds):
    noisy = large.y + np.random.default_rng(0).normal(size=len(large))
    y = noisy.rank(ascending=False) <= positives
    stack = StackingClassifier([("bayes", GaussianNB())]).fit(large.drop(columns="y"), y)
    assert count_folds(stack) == folds


@pytest.mark.parametrize(("groups", "folds"), [(50_000, 1), (30, 5)])
def test_few_large_groups_require_more_folds(large, groups, folds):
    keys = pd.Series(np.arange(len(large)) % groups)
    assert count_folds(StackingRegressor(MODELS).fit(large, "y", groups=keys)) == folds
