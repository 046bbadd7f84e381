"""Compare the default stack with a default LightGBM model and with AutoGluon, on real datasets."""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypedDict

import dask.dataframe as dd
import lightgbm
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

import daskstack
from benchmarks.tables import GROUPS, TABLES, BenchmarkTable
from benchmarks.workloads import open_client, time_call

AUTOGLUON_TIME_LIMITS = {"default": 240, "best_quality": 120}  # seconds, by preset


class Result(TypedDict):
    loss: float
    seconds: float
    rows_per_second: float


ResultsByModel = dict[str, Result]


def run_daskstack(table: BenchmarkTable, train_path: Path, test_path: Path) -> Result:
    if table.is_classification:
        stack = daskstack.StackingClassifier()
    else:
        stack = daskstack.StackingRegressor()
    with open_client():
        fit_seconds = time_call(lambda: stack.fit(dd.read_parquet(train_path), table.target))
    return _evaluate_model(table, stack, fit_seconds, test_path)


def run_lightgbm(table: BenchmarkTable, train_path: Path, test_path: Path) -> Result:
    model_class = lightgbm.LGBMClassifier if table.is_classification else lightgbm.LGBMRegressor
    model = model_class(verbose=-1)

    def fit() -> None:
        X = pd.read_parquet(train_path)
        y = X.pop(table.target)
        model.fit(_encode_for_lightgbm(X), y)

    return _evaluate_model(table, model, time_call(fit), test_path, _encode_for_lightgbm)


def run_autogluon(
    python: str, table: BenchmarkTable, train_path: Path, test_path: Path, preset: str
) -> Result:
    script = Path(__file__).with_name("autogluon_baseline.py")
    task = "classification" if table.is_classification else "regression"
    time_limit = str(AUTOGLUON_TIME_LIMITS[preset])
    command = [python, script, train_path, test_path, table.target, task, preset, time_limit]
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(process.stdout.splitlines()[-1])


def _encode_for_lightgbm(frame: pd.DataFrame) -> pd.DataFrame:
    date_dtypes = dict.fromkeys(frame.select_dtypes(["datetime", "datetimetz"]), "int64")
    text_dtypes = dict.fromkeys(frame.select_dtypes(["str", "object"]), "category")
    return frame.astype(date_dtypes | text_dtypes)


def _evaluate_model(
    table: BenchmarkTable,
    model: Any,
    fit_seconds: float,
    test_path: Path,
    encode: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame,
) -> Result:
    X = pd.read_parquet(test_path)
    y = X.pop(table.target)
    predict = model.predict_proba if table.is_classification else model.predict
    predict(encode(X))  # warm-up
    start = time.perf_counter()
    predictions = predict(encode(X))
    rows_per_second = len(X) / (time.perf_counter() - start)
    metric = log_loss if table.is_classification else root_mean_squared_error
    loss = float(metric(y, predictions))
    return Result(loss=loss, seconds=fit_seconds, rows_per_second=rows_per_second)


def benchmark_table(
    table: BenchmarkTable, data_directory: Path, autogluon_python: str | None, presets: list[str]
) -> ResultsByModel:
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "train.parquet"), Path(directory, "test.parquet")
        for frame, path in zip(table.load_split(data_directory), paths, strict=True):
            frame.to_parquet(path, index=False)
        results = {
            "daskstack": run_daskstack(table, *paths),
            "lightgbm": run_lightgbm(table, *paths),
        }
        if autogluon_python is not None:
            for preset in presets:
                result = run_autogluon(autogluon_python, table, *paths, preset)
                results[f"autogluon {preset}"] = result
    return results


def merge_autogluon_results(results: ResultsByModel) -> Result | None:
    """Return the lowest loss of any preset, with the timings of the default preset."""
    if "autogluon default" not in results:
        return None
    losses = [result["loss"] for name, result in results.items() if name.startswith("autogluon")]
    return results["autogluon default"] | {"loss": min(losses)}


def format_rows(table_name: str, results: ResultsByModel) -> list[str]:
    stack = results["daskstack"]
    models = {
        "daskstack": stack,
        "LightGBM": results["lightgbm"],
        "AutoGluon": merge_autogluon_results(results),
    }
    return [
        f"| {table_name} | {name} | {result['loss']:.5g} | {stack['loss'] / result['loss']:.3f} "
        f"| {result['seconds']:.1f} | {stack['seconds'] / result['seconds']:.2f} "
        f"| {result['rows_per_second']:,.0f} |"
        for name, result in models.items()
        if result is not None
    ]


def format_summary(group_name: str, table_results: list[ResultsByModel]) -> str:
    pairs = [
        (results["daskstack"], baseline)
        for results in table_results
        if (baseline := merge_autogluon_results(results))
    ]
    if not pairs:
        return ""
    ratios = [stack["loss"] / baseline["loss"] for stack, baseline in pairs]
    seconds = sum(stack["seconds"] for stack, _ in pairs)
    baseline_seconds = sum(baseline["seconds"] for _, baseline in pairs)
    win_count = sum(ratio < 1 for ratio in ratios)
    return (
        f"\n{group_name} tables, against AutoGluon: lower loss on {win_count} of {len(ratios)}; "
        f"loss ratio {geometric_mean(ratios):.3f} (geometric mean), {max(ratios):.3f} at worst; "
        f"{seconds:.0f} s against {baseline_seconds:.0f} s, or {seconds / baseline_seconds:.2f}."
    )


def main() -> None:
    presets = list(AUTOGLUON_TIME_LIMITS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of Parquet tables")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--autogluon", metavar="PYTHON", help="an interpreter that has AutoGluon")
    parser.add_argument("--presets", nargs="+", choices=presets, default=presets)
    parser.add_argument("--record", type=Path, help="a JSON file that stores results between runs")
    options = parser.parse_args()
    record: dict[str, ResultsByModel] = {}
    if options.record is not None and options.record.exists():
        record = json.loads(options.record.read_text())
    print(
        "| table | model | loss | daskstack / model | fit, s | daskstack / model | rows per s |\n"
        "|---|---|--:|--:|--:|--:|--:|"
    )
    for name in options.tables:
        results = benchmark_table(TABLES[name], options.data, options.autogluon, options.presets)
        record[name] = record.get(name, {}) | results
        print(*format_rows(name, record[name]), sep="\n", flush=True)
        if options.record is not None:
            options.record.write_text(json.dumps(record, indent=1))
    for group_name, tables in GROUPS.items():
        table_results = [record[table.name] for table in tables if table.name in options.tables]
        print(format_summary(group_name, table_results))


if __name__ == "__main__":
    main()
