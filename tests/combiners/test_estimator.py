"""dask-ml estimators, and parameters that name a class, as `final_estimator`."""

import dask.array as da
import distributed
import numpy as np
import pytest
from dask_ml import linear_model as dask_linear
from dask_ml.model_selection import GridSearchCV
from dask_ml.wrappers import Incremental
from sklearn.datasets import make_classification, make_friedman1
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVC

from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import SettingError
from daskstack.stacking import combiner_input

CLASSIFIERS = [("logistic", LogisticRegression()), ("bayes", GaussianNB())]


def make_classification_data(n_classes):
    return make_classification(500, 8, n_informative=5, n_classes=n_classes, random_state=0)


class RecordingRegression(dask_linear.LinearRegression):
    def fit(self, X, y):
        self.input_ = type(X), X.shape, X.numblocks[0]
        self.workers_ = set(
            X.map_blocks(get_worker_name, meta=np.empty((0, 0), object)).compute().flat
        )
        return super().fit(X, y)


def get_worker_name(block):
    return np.array([[str(distributed.get_worker().name)]], object)


def test_dask_ml_linear_regression_trains_on_the_dask_array(cluster, monkeypatch):
    monkeypatch.setattr(combiner_input, "_PARTITION_BYTES", 1)
    X, y = make_friedman1(600, noise=1.0, random_state=0)
    models = [("ridge", Ridge()), ("knn", KNeighborsRegressor())]
    expected = StackingRegressor(models, LinearRegression(), cv=2).fit(X, y)
    with distributed.Client(cluster, set_as_default=False) as client:
        stack = StackingRegressor(models, RecordingRegression(solver="newton"), cv=2, client=client)
        stack.fit(da.from_array(X, chunks=200), y)
    assert stack.final_estimator_.input_ == (da.Array, (600, 2), 3)
    assert stack.final_estimator_.workers_
    np.testing.assert_allclose(stack.predict(X), expected.predict(X), atol=1e-3)
    np.testing.assert_allclose(stack.leaderboard_["loss"], expected.leaderboard_["loss"], rtol=1e-5)


@pytest.mark.parametrize("has_cluster", [False, True])
def test_dask_ml_logistic_regression_matches_scikit_learn(has_cluster, request):
    if has_cluster:
        request.getfixturevalue("client")
    X, y = make_classification_data(2)
    actual, expected = (
        StackingClassifier(CLASSIFIERS, final, cv=2).fit(X, np.array(["no", "yes"])[y])
        for final in (dask_linear.LogisticRegression(solver="newton"), LogisticRegression(C=1e9))
    )
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=5e-3)
    np.testing.assert_allclose(
        actual.leaderboard_["loss"], expected.leaderboard_["loss"], rtol=2e-3
    )
    assert (actual.predict(X) == expected.predict(X)).mean() > 0.99


def test_dask_ml_logistic_regression_is_refused_for_three_classes():
    with pytest.raises(SettingError, match=r"final_estimator.*two classes"):
        StackingClassifier(CLASSIFIERS, dask_linear.LogisticRegression()).fit(
            *make_classification_data(3)
        )


def test_a_dask_ml_search_selects_the_combiner(client):
    X, y = make_classification_data(3)
    search = GridSearchCV(LogisticRegression(), {"C": [1e-9, 1.0]}, cv=2)
    stack = StackingClassifier(CLASSIFIERS, search, cv=2).fit(X, y)
    expected = StackingClassifier(CLASSIFIERS, LogisticRegression(), cv=2).fit(X, y)
    np.testing.assert_allclose(stack.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_dask_ml_incremental_gets_the_classes():
    X, y = make_classification_data(3)
    final = Incremental(SGDClassifier(loss="log_loss", random_state=0))
    assert StackingClassifier(CLASSIFIERS, final, cv=2).fit(X, y).score(X, y) > 0.5


@pytest.mark.parametrize("final_class", [LogisticRegression, SVC])
@pytest.mark.parametrize("labels", [[1, 2], ["no", "yes"]])
def test_class_weight_refers_to_the_users_labels(final_class, labels):
    X, y = make_classification_data(2)
    y, parameters = np.array(labels)[y], {"class_weight": {labels[0]: 10}}
    stack = StackingClassifier(CLASSIFIERS, final_class(**parameters), cv=2).fit(X, y)
    expected = final_class(**parameters).fit(stack.oof_predictions_.compute(), y)
    np.testing.assert_array_equal(stack.predict(X), expected.predict(stack.transform(X)))
