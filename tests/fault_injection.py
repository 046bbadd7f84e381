"""A small table, and a regressor that counts its fits and fails on request in any process."""

import os
import signal
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin

ROW_COUNT = 600


def make_linear_table(row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    y = 2 * a - b + rng.normal(scale=0.1, size=row_count)
    return pd.DataFrame({"id": np.arange(row_count), "a": a, "b": b, "y": y})


def write_files(frame, directory, file_count):
    directory.mkdir(parents=True, exist_ok=True)
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), file_count)):
        frame.iloc[rows].to_parquet(directory / f"part-{index}.parquet", index=False)
    return directory


def wait_until(condition, timeout=120):
    """Poll `condition`, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.02)


class FaultInjector:
    """Controls `FaultyRegressor` through files, which checkpoint fingerprints do not see."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)

    def make_member(self, column, **parameters):
        return column, FaultyRegressor(column, str(self.directory), **parameters)

    def inject_fault(self, column, stage, fault, once=False):
        (self.directory / f"fault-{column}-{stage}").write_text(f"{fault} {int(once)}")

    def clear_faults(self):
        for path in self.directory.glob("fault-*"):
            path.unlink()

    def count_triggered(self):
        return len(list(self.directory.glob("triggered-*")))

    def pop_fit_counts(self):
        """Return the number of fits that finished since the last call, by column."""
        markers = list(self.directory.glob("fit-*"))
        for marker in markers:
            marker.unlink()
        return pd.Series([marker.name.split("-")[1] for marker in markers]).value_counts().to_dict()


class FaultyRegressor(RegressorMixin, BaseEstimator):
    """Least squares on one column.

    The stages are `fold` (the one that holds out id 0), `folds`, `refit`, `predict`, `last`
    (predicting the table's last row) and `score` (predicting id 5,000).
    """

    def __init__(self, column, directory, shrink=1.0):
        self.column, self.directory, self.shrink = column, directory, shrink

    def fit(self, X, y):
        is_first_fold = 0 not in X["id"].values
        stages = ["refit"] if len(X) == ROW_COUNT else ["folds"] + ["fold"] * is_first_fold
        faults = [self._trigger_fault(stage) for stage in stages]
        slope, self.offset_ = np.polyfit(X[self.column], y, 1)
        self.slope_ = np.nan if "nan" in faults else slope * self.shrink
        self.lock_ = threading.Lock() if "lock" in faults else None
        self._write_marker(f"fit-{self.column}")
        return self

    def predict(self, X):
        self._trigger_fault("predict")
        for stage, row_id in (("last", ROW_COUNT - 1), ("score", 5_000)):
            if row_id in X["id"].values:
                self._trigger_fault(stage)
        return self.slope_ * X[self.column].to_numpy() + self.offset_

    def _write_marker(self, prefix):
        Path(self.directory, f"{prefix}-{uuid.uuid4().hex}").touch()

    def _trigger_fault(self, stage):
        path = Path(self.directory, f"fault-{self.column}-{stage}")
        try:
            fault, once = path.read_text().split()
            if once == "1":
                path.unlink()
        except FileNotFoundError:
            return None
        self._write_marker("triggered")
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while fault == "hang" and path.exists():
            time.sleep(0.02)
        if fault in ("raise", "hang"):
            raise ArithmeticError(f"{self.column} broke in {stage}")
        return fault
