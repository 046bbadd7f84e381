"""The time of every public operation, in Python and on the command line, at two table sizes."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

import daskstack
from benchmarks.workloads import open_client, time_call, write_partitions
from tests.tall_table import TARGET, make_tall_table

HEADER = "| table | operation | Python, s | command, s |\n|---|---|--:|--:|"

_MODELS_TOML = """
[models.small]
class = "lightgbm.{class_name}"
params = {{ n_estimators = 20 }}
[models.wide]
class = "lightgbm.{class_name}"
params = {{ n_estimators = 10, num_leaves = 63 }}
"""


@dataclass(frozen=True)
class _FitVariant:
    """One configuration, expressed for both Python and the command line."""

    stack_params: dict[str, Any] = field(default_factory=dict)
    options: str = ""
    fit_params: dict[str, Any] = field(default_factory=dict)
    toml: str = ""


_FIT_VARIANTS = {
    "cv=5": _FitVariant({"cv": 5}, "--cv 5"),
    "blending": _FitVariant({"cv": 0.2}, "--cv 0.2"),
    "groups": _FitVariant(fit_params={"groups": "shop"}, options="--group shop"),
    "time folds": _FitVariant({"cv": daskstack.TimeFolds("x6")}, "--time x6"),
    "spatial folds": _FitVariant(
        {"cv": daskstack.SpatialFolds(["x7", "x8"], 0.1)}, "--space x7 --space x8 --cell-size 0.1"
    ),
    "column folds": _FitVariant({"cv": daskstack.ColumnFolds("site")}, "--fold-column site"),
    "splitter": _FitVariant(
        {"cv": KFold()}, toml='[folds]\nclass = "sklearn.model_selection.KFold"\n'
    ),
    "average": _FitVariant({"final_estimator": "average"}, "--combiner average"),
    "best": _FitVariant({"final_estimator": "best"}, "--combiner best"),
    "greedy": _FitVariant({"final_estimator": "greedy"}, "--combiner greedy"),
    "estimator combiner": _FitVariant(
        {"final_estimator": Ridge()}, toml='[combiner]\nclass = "sklearn.linear_model.Ridge"\n'
    ),
}


def benchmark_operations(directory: Path, scale: float) -> Iterator[str]:
    with open_client() as client:
        for row_count in (2_000, int(200_000 * scale)):
            for name, table, file_count in _generate_tables(row_count):
                table_directory = directory / f"{name}-{row_count}"
                write_partitions(table, table_directory / "data", file_count)
                timer = _OperationTimer(
                    table_directory, client.scheduler.address, is_classifier=name == "multiclass"
                )
                label = f"{name}, {len(table):,} x {table.shape[1] - 1}"
                variants = _FIT_VARIANTS if name == "tall" else {}
                for operation, python_seconds, command_seconds in timer.time_operations(variants):
                    command_cell = "" if command_seconds is None else f"{command_seconds:.1f}"
                    yield f"| {label} | {operation} | {python_seconds:.2f} | {command_cell} |"


def _generate_tables(row_count: int) -> Iterator[tuple[str, pd.DataFrame, int]]:
    """Yield each table's name, rows and file count."""
    tall, rng = make_tall_table(row_count, seed=0), np.random.default_rng(0)
    shop, site = rng.integers(row_count // 20, size=row_count), rng.integers(5, size=row_count)
    yield "tall", tall.assign(shop=shop, site=site), 4
    yield "wide", make_tall_table(max(500, row_count // 20), seed=0, feature_count=600), 4
    text_columns = {
        f"x{index}": "w" + (tall[f"x{index}"] * 10 ** (1 + index % 4)).astype(int).astype(str)
        for index in range(20)
    }
    yield "text", tall.assign(**text_columns), 4
    labels = "class " + pd.qcut(tall[TARGET], 7, labels=False).astype(str)
    yield "multiclass", tall.assign(**{TARGET: labels}), 4
    yield "many files", tall, row_count // 200


class _OperationTimer:
    def __init__(self, directory: Path, scheduler_address: str, is_classifier: bool) -> None:
        self.directory, self.scheduler_address = directory, scheduler_address
        self.data_path, self.model_path = directory / "data", directory / "model"
        self.model_class = LGBMClassifier if is_classifier else LGBMRegressor
        self.stack_class = (
            daskstack.StackingClassifier if is_classifier else daskstack.StackingRegressor
        )

    def time_operations(
        self, variants: dict[str, _FitVariant]
    ) -> Iterator[tuple[str, float, float | None]]:
        """Yield each operation's name, its time in Python and its time as a command."""
        data, model = self.data_path, self.model_path
        for name, variant in variants.items():
            yield f"fit, {name}", *self._time_fit(self._make_stack(variant), variant)
        stack = self._make_stack(_FitVariant())
        yield "fit", *self._time_fit(stack, _FitVariant())
        yield (
            "predict",
            time_call(stack.predict_to_parquet, data, self.directory / "python-scores"),
            self._time_command("predict", model, data, "--out", self.directory / "command-scores"),
        )
        yield (
            "evaluate",
            time_call(stack.evaluate, data),
            self._time_command("evaluate", model, data),
        )
        yield "save and load", time_call(stack.save, model) + time_call(daskstack.load, model), None

    def _make_stack(self, variant: _FitVariant) -> Any:
        models = [
            ("small", self.model_class(n_estimators=20)),
            ("wide", self.model_class(n_estimators=10, num_leaves=63)),
        ]
        return self.stack_class(models, **variant.stack_params)

    def _time_fit(self, stack: Any, variant: _FitVariant) -> tuple[float, float]:
        python_seconds = time_call(stack.fit, self.data_path, TARGET, **variant.fit_params)
        config_path = self.directory / "stack.toml"
        models_toml = _MODELS_TOML.format(class_name=self.model_class.__name__)
        config_path.write_text(models_toml + variant.toml)
        options = [f"--target={TARGET}", f"--config={config_path}", f"--out={self.model_path}"]
        options += ["--overwrite", *variant.options.split()]
        return python_seconds, self._time_command("fit", self.data_path, *options)

    def _time_command(self, *arguments: str | Path) -> float:
        command = [sys.executable, "-m", "daskstack", *arguments]
        command += ["--scheduler", self.scheduler_address]
        return time_call(subprocess.run, command, check=True, capture_output=True)
