"""Batch scoring from Parquet to Parquet, against the models' ``predict`` mapped over partitions."""

from __future__ import annotations

import functools
import subprocess
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import distributed
import lightgbm
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.ensemble import RandomForestRegressor

from benchmarks.comparison import Comparison
from benchmarks.workloads import make_boosted_pair, open_client, time_call, write_partitions
from daskstack import StackingRegressor
from tests.tall_table import TARGET, make_tall_table

_FILE_COUNT = 16
_TRAIN_ROW_COUNT = 50_000
PredictFunction = Callable[[pd.DataFrame], np.ndarray]


def benchmark_tall_table(
    directory: Path, scale: float, lleaves_python: str | None
) -> Iterator[Comparison]:
    row_count, input_path = int(4_000_000 * scale), directory / "tall"
    for index in range(_FILE_COUNT):
        table = make_tall_table(row_count // _FILE_COUNT, seed=10 + index).drop(columns=TARGET)
        write_partitions(table, input_path, file_count=1, first_index=index)
    train = make_tall_table(_TRAIN_ROW_COUNT, seed=0)
    with open_client() as client:
        io_seconds = _time_parquet_io(client, input_path, directory)

        stack = _fit_stack(make_boosted_pair(300), train, TARGET)
        boosters = [member.booster_ for member in stack.estimators_]
        output_path = directory / "scores-pair"
        seconds = time_call(stack.predict_to_parquet, input_path, output_path)
        predict = functools.partial(_predict_with_boosters, boosters, {})
        baseline_seconds = _time_baseline(predict, input_path, output_path)
        workload = f"score {row_count:,} tall rows, boosted pair"
        yield Comparison(workload, seconds, baseline_seconds, 25, io_seconds)

        if lleaves_python is not None:
            model_paths = [directory / f"{index}.txt" for index in range(len(boosters))]
            for booster, path in zip(boosters, model_paths, strict=True):
                _compile_with_lleaves(booster, path, lleaves_python)
            predict = functools.partial(_predict_with_lleaves, model_paths)
            baseline_seconds = _time_baseline(predict, input_path, output_path)
            yield Comparison("the same, against lleaves", seconds, baseline_seconds, 3, io_seconds)

        forest = RandomForestRegressor(max_features=0.3, random_state=0)
        stack = _fit_stack([("forest", forest)], train[:20_000], TARGET)
        output_path = directory / "scores-forest"
        seconds = time_call(stack.predict_to_parquet, input_path, output_path)
        baseline_seconds = _time_baseline(stack.estimators_[0].predict, input_path, output_path)
        workload = "the same, random forest of 100 trees"
        yield Comparison(workload, seconds, baseline_seconds, 3, io_seconds)


def benchmark_flights(
    directory: Path, scale: float, flights_path: Path | None
) -> Iterator[Comparison]:
    if flights_path is None:
        return
    table = pd.read_parquet(flights_path).drop(columns="tailnum")
    row_count = int(3_000_000 * scale)
    repeated = table.drop(columns="arr_delay").iloc[np.arange(row_count) % len(table)]
    input_path = write_partitions(repeated, directory / "flights", _FILE_COUNT)
    output_path = directory / "scores-flights"
    train = table.sample(100_000, random_state=0)
    with open_client() as client:
        stack = _fit_stack(make_boosted_pair(300), train, "arr_delay")
        boosters = [member.booster_ for member in stack.estimators_]
        columns = stack._stack.schema.columns
        categories = {column.name: column.vocabulary for column in columns if column.kind == "text"}
        seconds = time_call(stack.predict_to_parquet, input_path, output_path)
        predict = functools.partial(_predict_with_boosters, boosters, categories)
        baseline_seconds = _time_baseline(predict, input_path, output_path)
        io_seconds = _time_parquet_io(client, input_path, directory)
        workload = f"score {row_count:,} flights, boosted pair"
        yield Comparison(workload, seconds, baseline_seconds, 6, io_seconds)


def _fit_stack(models: list[Any], table: pd.DataFrame, target: str) -> StackingRegressor:
    # The average combiner prunes nothing, so the stack and the baseline run the same models.
    return StackingRegressor(models, "average", cv=0.2).fit(table, target)


def _time_baseline(predict: PredictFunction, input_path: Path, expected_path: Path) -> float:
    """Time ``predict`` over the partitions, and check its output against ``expected_path``."""
    output_path = expected_path.with_name("scores-baseline")
    delayed_predict = dask.delayed(predict, pure=False, traverse=False)

    def score_partitions() -> None:
        scores = dd.read_parquet(input_path).map_partitions(
            _score_partition, delayed_predict, meta={"prediction": float}
        )
        scores.to_parquet(output_path, overwrite=True, write_index=False)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        seconds = time_call(score_partitions)
    actual = dd.read_parquet(output_path).compute()
    np.testing.assert_allclose(actual, pd.read_parquet(expected_path), atol=1e-9)
    return seconds


def _score_partition(partition: pd.DataFrame, predict: PredictFunction) -> pd.DataFrame:
    return pd.DataFrame({"prediction": predict(partition)})


def _predict_with_boosters(
    boosters: list[lightgbm.Booster], categories: dict[str, Any], partition: pd.DataFrame
) -> np.ndarray:
    codes = {
        name: pd.Index(values).get_indexer(partition[name]) for name, values in categories.items()
    }
    epoch_seconds = {
        name: partition[name].astype("int64") / 1e6
        for name in partition.select_dtypes("datetimetz")
    }
    X = partition.assign(**codes, **epoch_seconds).to_numpy(float)
    return np.mean([booster.predict(X, num_threads=1) for booster in boosters], axis=0)


def _compile_with_lleaves(booster: lightgbm.Booster, path: Path, python: str) -> None:
    """Compile in another interpreter: lleaves needs an llvmlite that is too old for Numba."""
    booster.save_model(path)
    code = "import lleaves, sys; lleaves.Model(sys.argv[1]).compile(cache=sys.argv[1] + '.o')"
    subprocess.run([python, "-c", code, path], check=True)


@functools.cache
def _load_lleaves_model(path: Path) -> Any:
    import lleaves
    import llvmlite.binding

    llvmlite.binding.initialize = lambda: None  # lleaves calls it, and recent llvmlite raises
    model = lleaves.Model(path)
    model.compile(cache=f"{path}.o")
    return model


def _predict_with_lleaves(model_paths: list[Path], partition: pd.DataFrame) -> np.ndarray:
    X = np.ascontiguousarray(partition.to_numpy(float))
    return np.mean([_load_lleaves_model(path).predict(X, n_jobs=1) for path in model_paths], axis=0)


def _time_parquet_io(client: distributed.Client, input_path: Path, directory: Path) -> float:
    """Time reading every column and writing one, with no model."""
    sources = sorted(input_path.iterdir())
    destinations = [directory / f"copy-{index}.parquet" for index in range(len(sources))]
    return time_call(
        lambda: client.gather(client.map(_copy_first_column, sources, destinations, pure=False))
    )


def _copy_first_column(source: Path, destination: Path) -> None:
    table = pq.ParquetFile(source).read(use_threads=False)
    pq.write_table(table.select([0]), destination, compression="none", use_dictionary=False)
