"""Predictions of the fitted stack when a member or the combiner returns NaN or infinity."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import DataError
from tests.samples import make_numeric_table


class NanClassifier(LogisticRegression):
    """Returns NaN for rows whose last feature is above 100."""

    def predict_proba(self, X):
        return np.where(np.asarray(X)[:, -1:] > 100, np.nan, super().predict_proba(X))


class InfiniteRegressor(Ridge):
    def predict(self, X):
        return np.where(np.asarray(X)[:, -1] > 100, np.inf, super().predict(X))


@pytest.fixture(scope="module")
def data():
    X = make_numeric_table(200)
    y = X.pop("y")
    return X, y, X.assign(d=X["d"].mask(X.index == 5, 1000.0))


@pytest.mark.parametrize("final", [None, "average", LogisticRegression()], ids=str)
def test_a_member_that_predicts_nan_is_named_in_the_error(data, final):
    X, y, X_new = data
    stack = StackingClassifier([("faulty", NanClassifier())], final, cv=2).fit(X, y > 0)
    for method in stack.predict, stack.predict_proba, stack.decision_function:
        with pytest.raises(DataError, match="'faulty' predicted NaN or infinity for 1 of 200 rows"):
            method(X_new)
    with pytest.raises(DataError, match="'faulty' predicted NaN"):
        stack.predict(dd.from_pandas(X_new, 2)).compute(scheduler="sync")
    for method in stack.evaluate, stack.score:
        with pytest.raises(DataError, match="'faulty' predicted NaN"):
            method(X_new, y > 0)


def test_an_infinite_regression_output_is_an_error(data):
    X, y, X_new = data
    stack = StackingRegressor([("faulty", InfiniteRegressor())], cv=2).fit(X, y)
    with pytest.raises(DataError, match="'faulty' predicted NaN or infinity"):
        stack.predict(X_new)


def test_a_combiner_that_predicts_nan_yields_an_error_or_a_null(data, tmp_path):
    X, y, X_new = data
    members = [("logistic", LogisticRegression())]
    stack = StackingClassifier(members, NanClassifier(), passthrough=True, cv=2).fit(X, y > 0)
    with pytest.raises(DataError, match="'final_estimator' predicted NaN"):
        stack.predict(X_new)
    stack.predict_to_parquet(X_new, tmp_path / "scores")
    assert np.flatnonzero(pd.read_parquet(tmp_path / "scores")["prediction"].isna()).tolist() == [5]
