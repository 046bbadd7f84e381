"""Feature discovery: the selected features, label leakage and caching."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from daskstack import StackingRegressor
from daskstack.data.block import Block, BlockStream, Labels
from daskstack.data.features import StoredFeatures
from daskstack.data.schema import Column, Schema
from daskstack.features.base import DatePart, FeatureCache, RawColumn
from daskstack.features.selection import Residuals
from daskstack.features.target_encoding import InnerFolds, fit_encodings, hash_features
from daskstack.learners.base import FitOptions, JobCache, TaskSpec
from daskstack.learners.builtin.feature_discovery import discover_features
from daskstack.numerics.losses import SquaredError

ROWS = 6_000


@pytest.fixture(scope="module")
def sales():
    """The target's mean depends on the (shop, item) pair."""
    rng = np.random.default_rng(0)
    shop, item = rng.integers(30, size=(2, ROWS))
    y = rng.normal(size=(30, 30))[shop, item] + rng.normal(0, 0.5, ROWS)
    return pd.DataFrame({"shop": shop, "item": item, "other": rng.random(ROWS), "y": y})


def make_block(table, **labels):
    X, zeros = table.drop(columns="y"), np.zeros(len(table), int)
    schema = Schema(tuple(Column(name, "number", X[name].dtype.name) for name in X))
    block_labels = Labels(table.y.to_numpy(), None, np.arange(len(table)), zeros, zeros, **labels)
    return Block(StoredFeatures(schema, X), block_labels)


def make_options(block):
    return FitOptions(TaskSpec(block.features.schema, SquaredError(), len(block), 24))


def run_discovery(table):
    block = make_block(table)
    return discover_features(BlockStream.from_block(block), make_options(block))


def compute_training_encodings(block, y):
    """Return the out-of-fold encodings of the training rows, for residuals ``y``."""
    block = replace(block, labels=replace(block.labels, y=y))
    features, residuals = [RawColumn("shop"), RawColumn("item")], [Residuals(y, np.ones(ROWS))]
    cache, folds = FeatureCache(block.features), InnerFolds(block.labels, block.labels.position)
    result = fit_encodings(
        [], features, cache, residuals, np.arange(ROWS) % 2, folds, lambda: False
    )
    return result.create_cache(block)(result.totals[0])


def test_discovery_finds_the_categorical_interaction(sales):
    first = next(iter(run_discovery(sales).cross_fitted.fold_tables))
    assert set(first.columns) == {"shop", "item"}


def test_discovery_finds_no_encoding_in_noise(sales):
    assert not run_discovery(
        sales.assign(y=np.random.default_rng(1).normal(size=ROWS))
    ).cross_fitted.fold_tables


def test_discovery_finds_a_pairwise_difference():
    table = pd.DataFrame(np.random.default_rng(0).random((ROWS, 4)), columns=list("abcd"))
    best = run_discovery(table.assign(y=np.sin(12 * (table.a - table.c)))).pairs[0]
    assert set(best.columns) == {"a", "c"}
    assert best.weights == (1, -1)


@pytest.mark.parametrize(
    ("rule", "changed", "unaffected"),
    [
        ({}, np.arange(ROWS) == 5, np.arange(ROWS) == 5),
        ({"inner_group_id": np.arange(ROWS) // 20}, np.arange(ROWS) == 5, np.arange(ROWS) < 20),
        ({"time": np.arange(ROWS) * 1.0}, np.arange(ROWS) // 9 == 333, np.arange(ROWS) < 3_006),
    ],
    ids=["same_row", "same_group", "earlier_rows"],
)
def test_target_encoding_does_not_leak_labels(sales, rule, changed, unaffected):
    block, y = make_block(sales, **rule), sales.y.to_numpy()
    before, after = (
        compute_training_encodings(block, y),
        compute_training_encodings(block, y + changed),
    )
    np.testing.assert_array_equal(after[unaffected], before[unaffected])
    assert (after != before).any()


def test_held_out_labels_do_not_affect_out_of_fold_predictions(sales):
    names, sales = ["lightgbm", "linear", "shallow", "network"], sales[:3_000]
    first = StackingRegressor(names, cv=0.2).fit(sales, "y").oof_predictions_.compute()
    held_out = ~np.isnan(first[:, 0])
    changed = sales.assign(y=sales.y.mask(held_out, 100 - sales.y))
    second = StackingRegressor(names, cv=0.2).fit(changed, "y").oof_predictions_.compute()
    np.testing.assert_array_equal(second, first)


def test_target_encodings_beat_raw_columns_on_an_interaction(sales):
    loss = StackingRegressor(["lightgbm", "shallow"], cv=0.3).fit(sales, "y").leaderboard_.loss
    assert loss["shallow"] < 0.8 * loss["lightgbm"]


def test_encoding_keys_are_stable_and_independent_of_dtype():
    def compute_hashes(dtype):
        table = pd.DataFrame({"code": np.array([0.0, -0.0, 7, np.nan], dtype), "y": 0.0})
        return hash_features(
            (RawColumn("code"),), FeatureCache(make_block(table).features)
        ).tolist()

    assert compute_hashes("float32") == compute_hashes("float64")
    assert compute_hashes("float64")[0] == compute_hashes("float64")[1]
    assert compute_hashes("float64")[2] == 15417142843886754865


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_date_parts_use_the_column_time_zone(zone):
    timestamps = pd.Series(pd.date_range("1969-12-20", periods=4_000, freq="7h", tz=zone))
    timestamps = timestamps.mask(timestamps.index == 3)
    schema = Schema((Column("at", "date", "datetime64[us]", zone=zone),))
    cache = FeatureCache(StoredFeatures(schema, timestamps.to_frame("at")))
    local = timestamps.dt
    expected = {"hour": local.hour, "weekday": local.day_of_week, "day_of_month": local.day - 1}
    for part, values in expected.items():
        np.testing.assert_array_equal(cache(DatePart("at", part)), values)
    day_errors = (cache(DatePart("at", "season")) - (local.day_of_year - 1)).abs().dropna()
    assert np.minimum(day_errors, 366 - day_errors).max() <= 2


def test_complete_discovery_is_shared_through_the_cache(sales):
    block = make_block(sales)
    rows, options = BlockStream.from_block(block), replace(make_options(block), cache=JobCache())
    assert discover_features(rows, options) is discover_features(rows, options)


@pytest.mark.parametrize("poll_limit", [0, 5, 15])
def test_truncated_discovery_is_not_cached(sales, poll_limit):
    block, polls = make_block(sales), itertools.count()
    rows, options = BlockStream.from_block(block), replace(make_options(block), cache=JobCache())
    truncated = discover_features(
        rows, replace(options, should_stop=lambda: next(polls) >= poll_limit)
    )
    assert next(polls) > poll_limit
    actual, expected = discover_features(rows, options), run_discovery(sales)
    assert actual is not truncated
    assert expected.cross_fitted.fold_tables
    np.testing.assert_equal(
        *(list(d.cross_fitted.fold_tables.values()) for d in (actual, expected))
    )
