"""The default stack on public tables, through the command line."""

import json

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.metrics import log_loss, root_mean_squared_error


def write_partitioned(directory, **tables):
    for name, table in tables.items():
        (directory / name).mkdir()
        for index, rows in enumerate(np.array_split(np.arange(len(table)), 3)):
            table.iloc[rows].to_parquet(directory / name / f"part-{index}.parquet", index=False)


def to_lightgbm_dtypes(table):
    dates = {name: table[name].astype("int64") for name in table.select_dtypes("datetimetz")}
    return table.assign(**dates).astype(dict.fromkeys(table.select_dtypes("str"), "category"))


def test_grouped_flights_beat_one_default_lightgbm(cli, shared_data, tmp_path):
    flights = pd.read_parquet(shared_data / "flights.parquet").query("month == 1 and day <= 8")
    is_test = pd.factorize(flights.tailnum)[0] % 5 == 0
    write_partitioned(tmp_path, train=flights[~is_test], new=flights[is_test])
    model, scores = tmp_path / "model", tmp_path / "scores"
    options = ["--target", "arr_delay", "--group", "tailnum", "--out", model]
    status, stdout, _ = cli("fit", tmp_path / "train", *options)
    assert status == 0
    assert all(word in stdout for word in ("lightgbm", "linear", "stack", "new groups"))
    assert cli("predict", model, tmp_path / "new", "--keep", "flight", "--out", scores)[0] == 0
    scored, has_label = pd.read_parquet(scores), flights[is_test].arr_delay.notna().to_numpy()
    assert scored.flight.tolist() == flights[is_test].flight.tolist()
    stack_rmse = root_mean_squared_error(
        flights[is_test].arr_delay[has_label], scored.prediction[has_label]
    )
    evaluated = json.loads(cli("evaluate", model, tmp_path / "new", "--json")[1])
    np.testing.assert_allclose(evaluated["measures"]["stack"]["rmse"], stack_rmse)

    X, y = to_lightgbm_dtypes(flights.drop(columns=["tailnum", "arr_delay"])), flights.arr_delay
    baseline = LGBMRegressor(n_jobs=1, verbose=-1).fit(
        X[~is_test & y.notna()], y[~is_test & y.notna()]
    )
    assert stack_rmse < root_mean_squared_error(
        y[is_test][has_label], baseline.predict(X[is_test][has_label])
    )


def test_adult_beats_one_default_lightgbm(cli, shared_data, tmp_path):
    adult = pd.read_parquet(shared_data / "adult.parquet")
    train = np.arange(len(adult)) % 6 == 0
    write_partitioned(tmp_path, train=adult[train], new=adult[~train])
    assert cli("fit", tmp_path / "train", "--target", "income", "--out", tmp_path / "model")[0] == 0
    assert cli("predict", tmp_path / "model", tmp_path / "new", "--out", tmp_path / "out")[0] == 0
    scored = pd.read_parquet(tmp_path / "out")
    assert scored.columns.tolist() == ["prediction", "probability_<=50K", "probability_>50K"]

    X, y = to_lightgbm_dtypes(adult.drop(columns="income")), adult.income
    baseline = LGBMClassifier(n_jobs=1, verbose=-1).fit(X[train], y[train])
    assert log_loss(y[~train], scored.iloc[:, 1:]) < log_loss(
        y[~train], baseline.predict_proba(X[~train])
    )
