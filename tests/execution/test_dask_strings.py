import datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from daskstack import DaskStackError, StackingClassifier, StackingRegressor
from tests.samples import partition_at

CONVERTERS = {
    "decimal": lambda number: Decimal(number) / 8,
    "integer": int,
    "float": lambda number: number / 7,
    "boolean": lambda number: number > 20,
    "date": lambda number: datetime.date(2024, 1, 1) + datetime.timedelta(number),
    "timedelta": datetime.timedelta,
    "digits": "{:03}".format,
}


def make_object_table():
    numbers = np.random.default_rng(0).integers(40, size=120).tolist()
    columns = {name: list(map(convert, numbers)) for name, convert in CONVERTERS.items()}
    table = pd.DataFrame(columns, dtype=object).assign(y=np.array(numbers, float))
    table.loc[::13, list(CONVERTERS)] = None
    return table


def fit_linear(X):
    return StackingRegressor(["linear"], "average", cv=2).fit(X, "y")


def list_kinds(stack):
    return [column.kind for column in stack._fitted.schema.columns]


@pytest.mark.parametrize("source", ["from_pandas", "from_map", "renamed"])
def test_object_columns_give_the_same_model_as_in_pandas(source):
    table = make_object_table()
    frame = partition_at(table, [1, 50]) if source == "from_map" else dd.from_pandas(table)
    if source == "renamed":
        table, frame = (X.rename(columns={"decimal": "price"}) for X in (table, frame))
    expected, actual = fit_linear(table), fit_linear(frame)
    assert list_kinds(actual) == list_kinds(expected)
    np.testing.assert_allclose(actual.predict(table), expected.predict(table))


def test_filters_and_casts_that_rely_on_strings_are_kept():
    table = make_object_table()[["boolean", "integer", "y"]]
    frame = dd.from_pandas(table, 2)
    cast = frame.assign(integer=frame["integer"].astype(str))
    assert list_kinds(fit_linear(cast)) == ["boolean", "text"]
    stack = fit_linear(frame[(frame["boolean"] == "True").fillna(False)])
    assert list_kinds(stack) == ["boolean", "number"]
    assert len(stack.fold_ids_) == table["boolean"].eq(True).sum()


def test_boolean_target_with_blanks_from_read_csv(client, tmp_path):
    table = make_object_table()[["y", "boolean"]]
    table.to_csv(tmp_path / "train.csv", index=False)
    frame = dd.read_csv(tmp_path / "train.csv")
    stack = StackingClassifier([("logistic", LogisticRegression())], cv=2)
    for X, y in ((frame, "boolean"), (table[["y"]], frame["boolean"])):
        assert stack.fit(X, y).classes_.tolist() == [False, True]


def test_nested_values_are_refused_as_in_pandas():
    table = pd.DataFrame({"tags": [["a"], ["b"]] * 5, "y": 1.0})
    with pytest.raises(DaskStackError, match=r"'tags'.*convert-string"):
        fit_linear(dd.from_pandas(table, 2))
