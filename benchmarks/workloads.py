"""The models, cluster and timer that the benchmarks share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor


def make_boosted_pair(round_count: int, **params: Any) -> list[tuple[str, LGBMRegressor]]:
    shared = {"n_estimators": round_count, "verbose": -1, **params}
    varied = {"num_leaves": 63, "colsample_bytree": 0.5, "extra_trees": True}
    return [("plain", LGBMRegressor(**shared)), ("varied", LGBMRegressor(**shared, **varied))]


def write_partitions(
    table: pd.DataFrame, directory: Path, file_count: int, first_index: int = 0
) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    boundaries = np.linspace(0, len(table), file_count + 1).astype(int)
    for index in range(file_count):
        partition = table.iloc[boundaries[index] : boundaries[index + 1]]
        partition.to_parquet(directory / f"part-{first_index + index:04}.parquet", index=False)
    return directory


def time_call(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> float:
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


@contextmanager
def open_client(
    worker_count: int = 2, threads_per_worker: int = 1, **cluster_options: Any
) -> Iterator[distributed.Client]:
    """Start a loopback cluster with the libraries preloaded, so that timings exclude imports."""
    preload = ["dask.dataframe", "lightgbm", "sklearn.ensemble", "daskstack.estimators"]
    with (
        distributed.LocalCluster(
            n_workers=worker_count,
            threads_per_worker=threads_per_worker,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            **{"preload": preload, **cluster_options},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
