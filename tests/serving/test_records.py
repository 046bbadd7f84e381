import datetime
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import daskstack
from daskstack.data.records import RecordFeatures
from daskstack.data.schema import Column, Schema
from daskstack.stacking import prediction

COLUMNS = [
    Column("x", "number", "float64"),
    Column("x", "boolean", "bool"),
    Column("x", "text", "str", vocabulary=("007", "1.5", "8", "Köln", "True", "a")),
    Column("x", "text", "category", vocabulary=(" a ", "\ufb01", "7", "07", "2024-01-31")),
    Column("x", "date", "datetime64[us]"),
    Column("x", "date", "datetime64[us]", date_order="day-first"),
    Column("x", "date", "datetime64[us, UTC]", zone="Europe/Berlin"),
    Column("x", "duration", "timedelta64[us]"),
]
EDGE_VALUES = [
    *(None, np.nan, pd.NA, pd.NaT, True, False, 0, 1, 7, 8, 7.0, 1.5, -np.inf, 2**53 + 1),
    *(np.float32(1.5), np.int64(7), np.True_, Decimal("1.5"), datetime.timedelta(hours=1)),
    *("", "a", " a", "a\t", "fi", "Köln", "Ko\u0308ln", "7", "007", "1.5", "True", "new"),
    *("2024-01-31", "2024-02-30", "2024-01-31T10:00", "2024-01-31 10:00:60", "31/01/2024"),
    *("2024-01-31T10:00:00.25Z", "2024-01-31 10:00:00-03:30", "9999-12-31T00:00:00Z"),
    *(datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31)),
    *(pd.Timestamp("1960-01-31 10:00:00.123456789"), pd.Timestamp("2024-07-01", tz="Asia/Tokyo")),
]


def get_outcome(function):
    try:
        return function().tolist()
    except (daskstack.DataError, ValueError, TypeError) as error:
        return repr(error)


def assert_converts_like_a_series(column, value):
    features = RecordFeatures(Schema((column,)), {"x": value})
    expected = get_outcome(lambda: column.to_float_array(pd.Series([value], name="x")))
    np.testing.assert_equal(get_outcome(lambda: features.get_column("x")), expected, repr(value))


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.dtype)
def test_a_value_converts_or_fails_as_in_a_frame(column):
    for value in EDGE_VALUES:
        assert_converts_like_a_series(column, value)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.datetimes(timezones=st.none() | st.timezones()), st.booleans())
def test_a_timestamp_converts_as_in_a_frame(timestamp, is_text):
    column = COLUMNS[4 if timestamp.tzinfo is None else 6]
    assert_converts_like_a_series(column, timestamp.isoformat() if is_text else timestamp)


def test_dicts_predict_like_a_frame(orders, regressor, classifier):
    frame = orders[:40]
    records = [dict(reversed(record.items())) for record in frame.to_dict("records")]
    for method in (regressor.predict, regressor.transform, classifier.predict_proba):
        expected = method(frame)
        np.testing.assert_allclose(method(records), expected, rtol=1e-12)
        np.testing.assert_allclose(np.concatenate([*map(method, records)]), expected, rtol=1e-12)
    pd.testing.assert_frame_equal(regressor.explain(records[:3]), regressor.explain(frame[:3]))
    assert classifier.predict(records[0]).tolist() == classifier.predict(frame[:1]).tolist()
    assert classifier.predict_proba([]).shape == (0, 3)


def test_a_long_list_is_predicted_in_batches(orders, regressor, monkeypatch):
    expected = regressor.predict(orders[:25])
    monkeypatch.setattr(prediction, "_BATCH_ROWS", 10)
    np.testing.assert_allclose(regressor.predict(orders[:25].to_dict("records")), expected)


def test_a_large_category_stays_exact_beside_a_missing_one(orders, regressor):
    record = orders[:1].to_dict("records")[0] | {"store": 2**53 + 1}
    predictions = regressor.predict([record, record | {"store": pd.NA}, record | {"store": None}])
    assert predictions[0] == pytest.approx(regressor.predict(record)[0], rel=1e-12)


def test_plain_values_create_no_series(orders, regressor, monkeypatch):
    plain = {"city": "Paris", "store": 9, "ordered": "2024-03-01 10:00", "delay": None}
    record = orders[:1].to_dict("records")[0] | plain
    expected = regressor.predict(record)
    monkeypatch.setattr(pd.Series, "__init__", None)
    monkeypatch.setattr(pd.DataFrame, "__init__", None)
    assert regressor.predict(record) == expected


def test_bad_records_are_refused_by_name(orders, regressor):
    record = orders[:1].to_dict("records")[0]
    misspelt = {name.replace("price", "prize"): value for name, value in record.items()}
    for X, message in [
        (misspelt, "'price' is missing from the data.*'prize'"),
        ([record, misspelt], r"'price' is missing from X\[1\]"),
        ([record, 3], r"X\[1\] must be a dict"),
        (record | {"price": "cheap"}, "'price' should hold numbers, but holds 'cheap'"),
        (record | {"price": 10**400}, "'price' holds an integer beyond float64"),
        (record | {"shipped": "2024-01-31"}, "'shipped' has no time zone"),
        (orders[:2].to_dict("list"), "one value per dict, but holds a list"),
    ]:
        with pytest.raises(daskstack.DaskStackError, match=message):
            regressor.predict(X)


def test_a_pipeline_gets_its_training_dtypes(orders):
    encoder = make_column_transformer((OneHotEncoder(), ["city", "quantity", "is_gift"]))
    orders = orders.assign(quantity=orders["quantity"] + 10)
    frame = orders.astype({"city": "category"})
    stack = daskstack.StackingRegressor([("ridge", make_pipeline(encoder, Ridge()))], cv=2)
    expected = stack.fit(frame, "y").predict(frame[:20])
    np.testing.assert_allclose(stack.predict(orders[:20].to_dict("records")), expected)
    assert stack.warm_up() is stack
    # Without the training distribution, as in an older model, the encoder rejects the quantity.
    stack._stack = replace(stack._stack, background=None)
    with pytest.raises(daskstack.DataError, match=r"Pass a few real rows: warm_up\(X\)"):
        stack.warm_up()
    assert stack.warm_up(frame) is stack


def test_threads_share_a_stack_from_its_first_call(orders, regressor):
    records = orders[:200].to_dict("records")
    expected, stack = list(map(regressor.predict, records)), pickle.loads(pickle.dumps(regressor))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            np.testing.assert_array_equal(list(pool.map(stack.predict, records)), expected)
    finally:
        sys.setswitchinterval(interval)
