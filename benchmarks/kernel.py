"""The tree kernels against each library's ``predict``, on one thread.

The kernels get column-major input and the libraries row-major, as each prefers.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from threadpoolctl import threadpool_limits

from benchmarks.comparison import Comparison
from daskstack.trees import Scorer, from_lightgbm, from_sklearn
from tests.tall_table import TARGET, make_tall_table

TRAIN_ROW_COUNT = TEST_ROW_COUNT = 50_000
TARGET_SPEEDUPS = {"boosted pair (300), tall": 15}


def benchmark_kernel(flights_path: Path | None) -> Iterator[Comparison]:
    with threadpool_limits(1):
        for name, models, X in _generate_workloads(flights_path):
            seconds, baseline_seconds = _time_predictions(models, X)
            yield Comparison(
                f"kernel: {name}", seconds, baseline_seconds, TARGET_SPEEDUPS.get(name)
            )


def _generate_workloads(flights_path: Path | None) -> Iterator[tuple[str, list[Any], np.ndarray]]:
    X, y = _make_tall_arrays(TRAIN_ROW_COUNT, seed=0)
    X_test, _ = _make_tall_arrays(TEST_ROW_COUNT, seed=1)
    pair = _train_boosted_pair(lgb.Dataset(X, y))
    yield "boosted pair (300), tall", pair, X_test
    yield "boosted pair (300), one row", pair, X_test[:1]
    booster = _train_booster(lgb.Dataset(X, y), 30, num_leaves=1000, min_data_in_leaf=5)
    yield "1,000 leaves", [booster], X_test
    booster = _train_booster(lgb.Dataset(X[:, :6], y), 300, max_bin=1023)
    yield "1,023 bins", [booster], X_test[:, :6].copy()
    dataset = lgb.Dataset(X, np.digitize(y, [14, 17, 20, 23]))
    yield "five classes", [_train_booster(dataset, 40, objective="multiclass", num_class=5)], X_test
    yield "histogram boosting", [HistGradientBoostingRegressor(random_state=0).fit(X, y)], X_test
    forest = RandomForestRegressor(20, max_features=0.3, random_state=0).fit(X, y)
    yield "deep random forest", [forest], X_test

    if flights_path is not None:
        frame = pd.read_parquet(flights_path).drop(columns=["tailnum", "time_hour"])
        frame = frame.sample(frac=1, random_state=0)
        y = frame.pop("arr_delay").fillna(0).to_numpy()
        codes = {name: pd.factorize(frame[name])[0] for name in ("carrier", "origin", "dest")}
        X = frame.assign(**codes).to_numpy(float)
        categorical_indices = [frame.columns.get_loc(name) for name in codes]
        dataset = lgb.Dataset(
            X[:TRAIN_ROW_COUNT], y[:TRAIN_ROW_COUNT], categorical_feature=categorical_indices
        )
        pair = _train_boosted_pair(dataset)
        yield "boosted pair (300), flights", pair, X[-TEST_ROW_COUNT:].copy()


def _make_tall_arrays(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    table = make_tall_table(row_count, seed)
    y = table.pop(TARGET).to_numpy()
    return np.ascontiguousarray(table), y


def _train_booster(dataset: lgb.Dataset, round_count: int, **params: Any) -> lgb.Booster:
    return lgb.train({"verbose": -1, "num_threads": 1, **params}, dataset, round_count)


def _train_boosted_pair(dataset: lgb.Dataset) -> list[lgb.Booster]:
    varied = {"num_leaves": 63, "feature_fraction": 0.5, "extra_trees": True}
    return [_train_booster(dataset, 300), _train_booster(dataset, 300, **varied)]


def _time_predictions(models: list[Any], X: np.ndarray) -> tuple[float, float]:
    """Check that the kernel and the library agree, then return their times in that order."""
    is_lightgbm = isinstance(models[0], lgb.Booster)
    forests = [
        from_lightgbm(model.model_to_string()) if is_lightgbm else from_sklearn(model)
        for model in models
    ]
    scorer = Scorer(forests, [range(X.shape[1])] * len(models))
    columns = list(X.T.copy())
    options = {"num_threads": 1} if is_lightgbm else {}

    def predict_with_kernel() -> list[np.ndarray]:
        return scorer.predict(columns.__getitem__, len(X))

    def predict_with_library() -> list[np.ndarray]:
        return [model.predict(X, **options) for model in models]

    for actual, expected in zip(predict_with_kernel(), predict_with_library(), strict=True):
        np.testing.assert_allclose(actual, expected.reshape(actual.shape), rtol=0, atol=1e-9)
    return _measure_cpu_time(predict_with_kernel), _measure_cpu_time(predict_with_library)


def _measure_cpu_time(function: Callable[[], object]) -> float:
    """Return the minimum CPU time over repeats that total at least half a second."""
    durations: list[float] = []
    while sum(durations) < 0.5:
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)
