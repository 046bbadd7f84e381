import numpy as np
import pandas as pd
import pytest

import daskstack


@pytest.fixture(scope="session")
def orders():
    """A column of every kind, with missing values."""
    rng, count = np.random.default_rng(0), 600
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, count), "s")
    frame = pd.DataFrame(
        {
            "price": np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(size=count)),
            "quantity": rng.integers(0, 5, count),
            "is_gift": rng.random(count) < 0.3,
            "city": pd.array(rng.choice(["Oslo", "Köln", "Rome", None], count), "str"),
            "store": rng.choice([7, 8, 2**53 + 1], count),
            "ordered": times,
            "shipped": times.tz_localize("UTC").tz_convert("Europe/Berlin"),
            "delay": pd.to_timedelta(rng.integers(0, 500, count), "s"),
        }
    )
    signal = frame["price"].fillna(3) * frame["is_gift"] + (frame["city"] == "Köln")
    signal += (frame["store"] == 8) + times.hour / 12 + frame["delay"].dt.seconds / 300
    return frame.assign(y=signal + frame["quantity"] + rng.normal(0, 0.3, count))


@pytest.fixture(scope="session")
def regressor(orders):
    weights = {"lightgbm": 0.5, "linear": 0.5}
    options = {"cv": 2, "categorical": ["store"], "n_jobs": 1}
    return daskstack.StackingRegressor(list(weights), weights, **options).fit(orders, "y")


@pytest.fixture(scope="session")
def classifier(orders):
    labeled = orders.assign(y=pd.qcut(orders["y"], 3, ["low", "mid", "high"]).astype("str"))
    return daskstack.StackingClassifier(["linear"], cv=2, n_jobs=1).fit(labeled, "y")
