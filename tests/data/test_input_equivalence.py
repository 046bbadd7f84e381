"""The same table gives the same predictions as pandas, Dask, Parquet and CSV."""

import datetime as dt
import unicodedata
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor

from daskstack import DataError, StackingRegressor

ROW_COUNT = 300
LEVEL_COUNT = 6


def make_times(rng):
    seconds = np.sort(rng.choice(300 * 86_400, LEVEL_COUNT, replace=False))
    return pd.Series(pd.Timestamp("2024-01-13") + pd.to_timedelta(seconds, "s"))


def make_zoned_times(rng):
    zone = rng.choice(["UTC", "Europe/Berlin", "Asia/Kolkata"])
    return make_times(rng).dt.tz_localize("UTC").dt.tz_convert(zone)


def make_integers(rng):
    dtype = rng.choice(["Int8", "UInt16", "Int32", "Int64", "UInt64"])
    return pd.Series(rng.choice(100, LEVEL_COUNT, replace=False), dtype=dtype)


def make_sentinel_times(rng):
    times = make_times(rng).dt.as_unit("us")
    times[LEVEL_COUNT - 1] = pd.Timestamp("9999-12-31 12:00")
    return times.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")


def make_date_text(rng):
    pattern = rng.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M:%S-05"])
    return (
        (make_times(rng).dt.to_period("M").dt.start_time + pd.Timedelta(days=14))
        .add(pd.to_timedelta(range(LEVEL_COUNT), "D"))
        .dt.strftime(str(pattern))
    )


LEVEL_FACTORIES = {
    "integers": make_integers,
    "large integer keys": lambda rng: pd.Series(2**60 + np.arange(LEVEL_COUNT), dtype="Int64"),
    "times": lambda rng: make_times(rng).dt.as_unit(rng.choice(["s", "ms", "us", "ns"])),
    "zoned times": make_zoned_times,
    "datetimes with offsets": lambda rng: pd.Series(
        [dt.datetime.fromisoformat(time.isoformat()) for time in make_zoned_times(rng)],
        dtype=object,
    ),
    "sentinel times": make_sentinel_times,
    "periods": lambda rng: pd.Series(
        pd.period_range("2024-01", periods=LEVEL_COUNT, freq=rng.choice(["M", "D"]))
    ),
    "date text": make_date_text,
    "decimals": lambda rng: pd.Series([Decimal(f"{x:.4f}") for x in rng.random(LEVEL_COUNT)]),
    "text": lambda rng: pd.Series(["'Tis", "players'", 'a "b"', "two\nlines", "x,y;z", "Zürich"]),
}


def make_table(rng, levels):
    codes = rng.integers(LEVEL_COUNT, size=ROW_COUNT)
    column = levels.iloc[codes].reset_index(drop=True)
    column[rng.integers(1, ROW_COUNT, 10)] = None
    return pd.DataFrame({"key": column, "x": rng.random(ROW_COUNT).round(3), "y": codes + 0.5})


def make_stack(**parameters):
    trees = LGBMRegressor(n_estimators=15, learning_rate=0.4, min_data_per_group=5, verbose=-1)
    return StackingRegressor([("trees", trees)], "average", cv=2, n_jobs=1, **parameters)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("column_type", LEVEL_FACTORIES)
def test_every_container_gives_the_same_predictions(column_type, seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = make_table(rng, LEVEL_FACTORIES[column_type](rng))
    table.to_parquet(tmp_path / "table.parquet")
    table.to_csv(tmp_path / "table.csv", index=False)
    containers = [dd.from_pandas(table, 3), tmp_path / "table.parquet", tmp_path / "table.csv"]
    parameters = {"categorical": ["key"]} if column_type == "large integer keys" else {}
    stack = make_stack(**parameters).fit(table, "y")
    expected = stack.predict(table)
    assert stack.score(table, "y") > 0.8

    for index, container in enumerate(containers):
        stack.predict_to_parquet(container, tmp_path / f"scores-{index}")
        np.testing.assert_allclose(
            pd.read_parquet(tmp_path / f"scores-{index}").prediction, expected
        )
        np.testing.assert_allclose(
            make_stack(**parameters).fit(container, "y").predict(table), expected
        )


@pytest.mark.parametrize("is_zoned_in_training", [False, True])
def test_time_zone_in_only_training_or_scoring_is_refused(is_zoned_in_training):
    rng = np.random.default_rng(0)
    naive = make_table(rng, make_times(rng))
    zoned = naive.assign(key=naive.key.dt.tz_localize("Asia/Tokyo"))
    training, scoring = (zoned, naive) if is_zoned_in_training else (naive, zoned)
    stack = make_stack().fit(training, "y")
    with pytest.raises(DataError, match=r"'key' has (a|no) time zone"):
        stack.predict(scoring)
    assert np.isfinite(stack.predict(scoring.assign(key=None))).all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2024-01-31 12:00:00-05:00"] * 5 + ["2024-01-31 12:00:00"], "'key' seems to hold dates"),
        ([f"0{day}/02/2024" for day in range(1, 7)], "'key' is ambiguous"),
    ],
)
def test_ambiguous_date_text_is_refused_unless_categorical(values, message):
    table = make_table(np.random.default_rng(0), pd.Series(values))
    with pytest.raises(DataError, match=message):
        make_stack().fit(table, "y")
    assert make_stack(categorical=["key"]).fit(table, "y").leaderboard_.status["trees"] == "used"


def test_date_order_of_training_resolves_and_constrains_scoring():
    days = pd.Series(pd.date_range("2024-01-01", periods=LEVEL_COUNT, freq="32D"))
    days[LEVEL_COUNT - 1] = pd.Timestamp("2024-06-30")
    table = make_table(np.random.default_rng(0), days.dt.strftime("%d/%m/%Y"))
    stack, row = make_stack().fit(table, "y"), pd.DataFrame({"key": ["05/03/2024"], "x": 0.5})
    assert stack.predict(row) == stack.predict(row.assign(key="2024-03-05"))
    with pytest.raises(DataError, match="day-month-year"):
        stack.predict(row.assign(key="03/25/2024"))


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_unicode_forms_are_one_category_in_training(dtype):
    forms = [unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD")]
    cities = pd.Series([*forms, "Oslo"] * 100, dtype=dtype)
    stack = make_stack().fit(pd.DataFrame({"city": cities}), [10.0, 20.0, 0.0] * 100)
    np.testing.assert_allclose(stack.predict(pd.DataFrame({"city": forms})), 15, atol=0.1)
