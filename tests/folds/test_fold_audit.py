import unicodedata

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import GroupKFold

from daskstack import ColumnFolds, DaskStackError, StackingClassifier, StackingRegressor, TimeFolds
from daskstack.data.partition import ColumnRequirements
from daskstack.execution import keyed_reduction
from daskstack.execution.factory import open_executor
from daskstack.execution.ingest import ingest_datasets
from daskstack.execution.inputs import FitInputs, open_input
from daskstack.folds import time as time_folds
from tests.samples import partition_at

ROW_COUNT = 900
MEAN = [("mean", DummyRegressor())]


def make_random_table(rng):
    """Return a table whose fold column splits a few groups, and random partition boundaries."""
    group = rng.integers(rng.choice([20, 700]), size=ROW_COUNT)
    table = pd.DataFrame(
        {
            "day": rng.integers(30, size=ROW_COUNT),
            "group": group,
            "fold": np.where(rng.random(ROW_COUNT) < 0.02, group + 1, group) % 3,
            "y": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.integers(3, size=ROW_COUNT)),
        }
    )
    return table, sorted(rng.integers(ROW_COUNT, size=rng.integers(1, 20)))


def audit_folds(X, rule):
    requirements = ColumnRequirements(rule.key_columns, rule.excluded_columns)
    with open_executor(None) as executor:
        source = open_input(FitInputs(X, "y", "group"), requirements, executor)
        return ingest_datasets(executor, source, rule, True, (), 0)[0].audit


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(keyed_reduction, "MAX_SHARD_ROWS", 100)


@pytest.mark.parametrize("seed", range(4))
def test_leaking_groups_are_counted_exactly_under_any_partitioning(seed, small_shards):
    table, boundaries = make_random_table(np.random.default_rng(seed))
    expected = (table.dropna().groupby("group")["fold"].nunique() > 1).sum()
    for X in (table, partition_at(table, boundaries)):
        with pytest.raises(DaskStackError, match=f"put {expected} groups on both sides"):
            audit_folds(X, ColumnFolds("fold"))


@pytest.mark.parametrize("seed", range(3))
def test_audit_matches_pandas_under_any_partitioning(seed, small_shards):
    table, boundaries = make_random_table(np.random.default_rng(seed))
    rule = TimeFolds("day", 3)
    fold_ids = StackingRegressor(MEAN, cv=rule).fit(table, "y").fold_ids_.compute()
    labelled = table.assign(fold=fold_ids).dropna()
    counts = pd.crosstab(labelled["fold"], labelled["y"]).to_numpy()
    partitioned = partition_at(table, boundaries)
    audits = [audit_folds(X, rule) for X in (table, partitioned)]
    for audit in audits:
        assert audit.shared_group_count == (labelled.groupby("group")["fold"].nunique() > 1).sum()
        np.testing.assert_array_equal(audit.test_counts, counts[1:])
        np.testing.assert_array_equal(audit.train_counts, counts.cumsum(axis=0)[:-1])
    assert audits[0].digest == audits[1].digest


def test_one_leaking_row_is_found_on_a_cluster(client, small_shards):
    table = pd.DataFrame({"x": 0.0, "y": 1.0, "group": np.arange(ROW_COUNT) % 450})
    table["fold"] = table["group"] % 2
    stack = StackingRegressor(MEAN, cv=ColumnFolds("fold"))
    stack.fit(partition_at(table, range(100, ROW_COUNT, 100)), "y", groups="group")
    table.loc[ROW_COUNT - 1, "fold"] = 0
    with pytest.raises(DaskStackError, match="put 1 groups on both sides"):
        stack.fit(partition_at(table, range(100, ROW_COUNT, 100)), "y", groups="group")


def test_times_that_the_sample_misses_still_give_folds(monkeypatch):
    monkeypatch.setattr(time_folds, "SAMPLE_ROWS", 5)
    table = pd.DataFrame({"day": np.repeat([0, 1, 2], [ROW_COUNT - 2, 1, 1]), "y": 1.0})
    for X in (table, partition_at(table, [400, ROW_COUNT - 1])):
        stack = StackingRegressor(MEAN, "average", cv=TimeFolds("day", 2)).fit(X, "y")
        np.testing.assert_array_equal(stack.fold_ids_.compute(), table["day"] - 1)


@pytest.mark.parametrize("cv", [3, GroupKFold(3)], ids=["default", "splitter"])
def test_unicode_forms_are_one_group_and_one_class(cv):
    def decompose_odd_rows(strings):
        return [unicodedata.normalize("NFD", s) if i % 2 else s for i, s in enumerate(strings)]

    index = np.arange(90)
    labels = decompose_odd_rows(np.where(index % 3, "café", "thé").tolist())
    groups = decompose_odd_rows([f"Zürich {number}" for number in index % 9])
    stack = StackingClassifier([("prior", DummyClassifier())], cv=cv)
    stack.fit(pd.DataFrame({"x": index}), labels, groups=groups)
    assert stack.classes_.tolist() == ["café", "thé"]
    assert pd.Series(stack.fold_ids_.compute()).groupby(index % 9).nunique().max() == 1
