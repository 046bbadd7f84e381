"""A column keeps its meaning when it comes back in another dtype."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.naive_bayes import GaussianNB

from daskstack import StackingClassifier, StackingRegressor

DAYS = ["2024-01-01", "2024-01-02"]


@pytest.mark.parametrize(
    ("fitted", "scored"),
    [
        (pd.Categorical([False, True]), [0, 1]),
        (pd.Categorical([0, 1]), [False, True]),
        (pd.Categorical([1.1, 2.2]), np.float32([1.1, 2.2])),
        (pd.Categorical(pd.to_datetime(DAYS)), DAYS),
        (["01", "02"], [1, 2]),
        (["Z\u00fcrich", "New York"], ["Zu\u0308rich ", "New\u00a0York"]),
        (np.array([False, True], object), ["False", "True"]),
        (pd.period_range("2024-01-01", periods=2), pd.to_datetime(DAYS)),
    ],
)
def test_values_are_matched_across_dtypes(fitted, scored):
    y = np.tile([0.0, 1.0], 100)
    table = pd.DataFrame({"k": fitted}).iloc[y.astype(int)]
    stack = StackingRegressor([("member", LGBMRegressor(n_estimators=5))], cv=2).fit(table, y)
    np.testing.assert_allclose(stack.predict(pd.DataFrame({"k": scored})), [0, 1], atol=1e-3)


@pytest.mark.parametrize(
    "labels",
    [[0, 1], [False, True], [Decimal("0.00"), Decimal("1.00")], pd.arrays.SparseArray([0, 1])],
)
def test_class_labels_are_matched_across_dtypes(labels):
    codes = np.tile([0, 1], 20)
    X = pd.DataFrame({"x": codes + np.linspace(0, 0.1, 40)})
    stack = StackingClassifier([("bayes", GaussianNB())]).fit(X, pd.Series(labels).iloc[codes])
    assert stack.score(X, codes) == stack.score(X, codes.astype(bool)) == 1


class InputRecorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.first_ = X.iloc[:1]
        return self

    def predict(self, X):
        return np.zeros(len(X))


def test_an_estimator_gets_local_hours_and_exact_integers():
    timestamp = pd.Timestamp("2024-01-01 09:00+05:30")
    table = pd.DataFrame({"at": [timestamp] * 10, "id": pd.array([2**60 + 1] * 10, "Int64")})
    stack = StackingRegressor([("member", InputRecorder())], "average").fit(table, np.arange(10.0))
    received = stack.named_estimators_.member.first_
    assert (received["at"].dt.hour[0], received["id"][0]) == (9, 2**60 + 1)
