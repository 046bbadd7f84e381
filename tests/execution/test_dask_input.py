import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from daskstack import DaskStackError, StackingRegressor
from daskstack.execution import ingest
from tests.samples import from_partitions, make_numeric_table

FEATURES = list("abcd")


def make_ridge_stack(**options):
    return StackingRegressor([("ridge", Ridge(1e-9))], cv=2, **options)


@pytest.fixture
def table():
    rows = make_numeric_table(240)
    return rows.assign(y=np.exp(rows.a - rows.b), tie=np.arange(240) % 7)


def test_a_target_derived_from_the_same_rows_is_aligned_even_after_a_shuffle(table):
    frame = dd.from_pandas(table, 4).shuffle("tie")
    stack = make_ridge_stack().fit(frame[FEATURES] * 2, np.log(frame.y) - frame.c.mean())
    assert stack.leaderboard_.loc["stack", "loss"] < 1e-6


def test_a_target_with_other_rows_or_another_index_is_never_joined_by_label(table):
    frame = from_partitions([table[n : n + 60].reset_index(drop=True) for n in range(0, 240, 60)])
    filtered = frame[frame.a > -1]
    with pytest.raises(DaskStackError, match="index of the target differs"):
        make_ridge_stack().fit(filtered[FEATURES].reset_index(drop=True), filtered.y)
    with pytest.raises(DaskStackError, match="rows and the target has 240"):
        make_ridge_stack().fit(filtered[FEATURES], frame.y)


def test_a_sort_with_ties_is_repeatable_and_is_not_aligned_by_position(table):
    def delay_randomly(part):
        time.sleep(np.random.default_rng().random() / 50)
        return part

    frame = dd.from_pandas(table, 8).map_partitions(delay_randomly, meta=table[:0]).set_index("tie")
    losses = {
        make_ridge_stack(n_jobs=4).fit(frame, "y").leaderboard_.loc["stack", "loss"]
        for _ in range(3)
    }
    assert len(losses) == 1
    with pytest.raises(DaskStackError, match="no fixed order"):
        make_ridge_stack().fit(frame[FEATURES], frame.y.compute().to_numpy())


def test_a_client_that_is_not_the_default_one(cluster, table):
    with distributed.Client(cluster, set_as_default=False) as client:
        persisted = client.persist(dd.from_pandas(table.assign(y=np.log(table.y)), 3))
        for X, y in ((persisted, "y"), (table[FEATURES], persisted.y)):
            stack = make_ridge_stack(client=client).fit(X, y)
            actual = client.compute(stack.oof_predictions_).result()[:, 0]
            np.testing.assert_allclose(actual, np.log(table.y), atol=1e-6)


def test_two_fits_at_once_on_a_cluster_of_threads(table):
    def fit_repeatedly(seed):
        stacks = (make_ridge_stack(random_state=seed).fit(table, np.log(table.y)) for _ in range(3))
        return [stack.oof_predictions_.compute()[:, 0] for stack in stacks]

    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, **loopback), ThreadPoolExecutor(2) as pool:
        for actual in pool.map(fit_repeatedly, (0, 1)):
            np.testing.assert_allclose(actual, [np.log(table.y)] * 3, atol=1e-6)


def test_a_numpy_integer_names_a_column(table):
    table = table[[*FEATURES, "y"]].set_axis([5, 7, 9, 11, 20], axis=1)
    assert make_ridge_stack().fit(table, table.columns[-1]).n_features_in_ == 4


def test_the_scheduler_runs_the_tasks_of_a_collection(client, table):
    def read_rows(start):
        return table[start : start + 60].assign(
            task=str(distributed.get_worker().get_current_task())
        )

    parts = [dask.delayed(read_rows)(n, dask_key_name=f"rows{n}") for n in range(0, 240, 60)]
    frame = dd.from_delayed(parts, meta=table[:0].assign(task=""))
    stack = StackingRegressor([("mean", DummyRegressor())], cv=2).fit(frame, "y")
    assert set(stack._fitted.schema.by_name["task"].vocabulary) == {part.key for part in parts}


def test_a_shuffled_target_is_not_aligned_with_a_pandas_frame(table):
    with pytest.raises(DaskStackError, match="no fixed order"):
        make_ridge_stack().fit(table[FEATURES], dd.from_pandas(table, 4).shuffle("tie").y)


def test_task_names_do_not_make_a_frame_count_as_shuffled(table):
    frame = dd.from_map(lambda n: table[n : n + 60], range(0, 240, 60), label="p2p-shuffle-barrier")
    stack = make_ridge_stack().fit(frame[FEATURES], np.log(table.y).to_numpy())
    np.testing.assert_allclose(stack.oof_predictions_.compute()[:, 0], np.log(table.y), atol=1e-6)


@pytest.mark.parametrize("operation", ["array", "persist", "merge", "disk"])
def test_shuffled_rows_are_never_aligned_by_position(client, table, operation):
    frame = dd.from_pandas(table[[*FEATURES, "tie"]], 4)
    X = {
        "array": lambda: frame.shuffle("tie").to_dask_array(),
        "persist": lambda: frame.shuffle("tie").persist(),
        "merge": lambda: frame.merge(dd.from_pandas(table[["a", "y"]], 4), on="a"),
        "disk": lambda: frame.shuffle("tie", shuffle_method="disk").to_dask_array(),
    }[operation]()
    with pytest.raises(DaskStackError, match="no fixed order"):
        make_ridge_stack().fit(X, table.y.to_numpy())


@pytest.mark.parametrize("operation", ["none", "persist", "shuffle"])
def test_a_non_resident_collection_is_streamed(client, table, operation, monkeypatch):
    frame = dd.from_pandas(table, 6)
    frame = frame.shuffle("tie") if operation == "shuffle" else frame
    frame = frame.persist() if operation == "persist" else frame
    stack = StackingRegressor(
        [("tree", DecisionTreeRegressor(max_depth=3, random_state=0)), ("ridge", Ridge())], cv=2
    )
    expected = stack.fit(frame, "y").predict(table)
    monkeypatch.setattr(ingest, "get_resident_budget", lambda workers: 0)
    np.testing.assert_allclose(stack.fit(frame, "y").predict(table), expected)
