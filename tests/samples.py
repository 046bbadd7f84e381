"""Small tables that several test files use."""

from itertools import pairwise

import dask.dataframe as dd
import numpy as np
import pandas as pd


def make_mixed_table(rows=600, seed=0):
    """Return every kind of column, with nulls, and a target ``y`` that depends on most of them."""
    rng = np.random.default_rng(seed)
    price = rng.normal(size=rows)
    count = rng.integers(10, size=rows)
    city = rng.choice(["Oslo", "Lima", "Pune", "007"], rows)
    flag = rng.random(rows) < 0.5
    days = rng.integers(365, size=rows)
    y = 2 * price + np.sin(count) + 3 * (city == "Lima") + flag + days / 200
    return pd.DataFrame(
        {
            "amount": np.where(rng.random(rows) < 0.1, np.nan, price),
            "count": count,
            "city": pd.Series(city, dtype="str").mask(rng.random(rows) < 0.1),
            "size": pd.Categorical(rng.choice(["S", "M", "L"], rows)),
            "flag": flag,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D"),
            "y": y + rng.normal(0, 0.3, rows),
        }
    )


def make_numeric_table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd"))
    return table.assign(y=table.a + np.sin(2 * table.b) + rng.normal(0, 0.2, rows))


def from_partitions(partitions):
    """Return a Dask frame of exactly these partitions, whose dtypes and indexes can differ."""
    return dd.from_map(
        lambda index: partitions[index], range(len(partitions)), enforce_metadata=False
    )


def partition_at(table, boundaries):
    bounds = [0, *boundaries, len(table)]
    return from_partitions([table.iloc[a:b] for a, b in pairwise(bounds)])
