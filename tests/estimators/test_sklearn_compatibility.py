import pickle

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import ensemble
from sklearn.base import clone
from sklearn.datasets import load_iris, make_friedman1
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor

import daskstack
from daskstack import DaskStackError, StackingClassifier, StackingRegressor, TimeFolds

MODELS = [("ridge", Ridge()), ("tree", DecisionTreeRegressor(max_depth=4, random_state=0))]


@pytest.fixture(scope="module")
def data():
    X, y = make_friedman1(240, 5, random_state=0)
    return pd.DataFrame(X, np.arange(240)[::-1], list("abcde")), y


def create_stack_pair(final=None, **options):
    options |= {"final_estimator": final or Ridge(), "cv": KFold(3)}
    return StackingRegressor(MODELS, **options), ensemble.StackingRegressor(MODELS, **options)


def test_nested_parameter_names_match_sklearn():
    actual, reference = create_stack_pair()
    assert reference.get_params().keys() <= actual.get_params().keys()
    copy = clone(actual).set_params(ridge__alpha=7, final_estimator__alpha=8, tree=Ridge(9))
    alphas = [copy.get_params()[f"{name}__alpha"] for name in ("ridge", "final_estimator", "tree")]
    assert alphas == [7, 8, 9]
    assert actual.named_estimators.ridge.alpha == 1
    with pytest.raises(ValueError, match="Invalid parameter 'rigde'"):
        copy.set_params(rigde__alpha=1)


def test_clone_is_unfitted_and_keeps_builtin_names_and_fold_rule(data):
    stack = StackingRegressor(["lightgbm", *MODELS], cv=TimeFolds("a", 2)).fit(*data)
    copy = clone(stack)
    assert (copy.estimators[0], copy.cv) == ("lightgbm", TimeFolds("a", 2))
    with pytest.raises(NotFittedError):
        copy.predict(data[0])
    assert not hasattr(MODELS[0][1], "coef_")
    np.testing.assert_array_equal(copy.fit(*data).predict(data[0]), stack.predict(data[0]))


def test_dropped_model_matches_sklearn(data):
    actual, reference = (
        clone(stack).set_params(ridge="drop").fit(*data) for stack in create_stack_pair()
    )
    assert actual.named_estimators_.ridge == reference.named_estimators_.ridge == "drop"
    assert len(actual.estimators_) == 1
    np.testing.assert_allclose(actual.predict(data[0]), reference.predict(data[0]))


@pytest.mark.parametrize("passthrough", [False, True])
def test_transform_and_set_output(data, passthrough):
    actual, reference = (
        stack.set_output(transform="pandas").fit(*data)
        for stack in create_stack_pair(passthrough=passthrough)
    )
    expected = reference.transform(data[0])
    pd.testing.assert_frame_equal(actual.transform(data[0]), expected)
    pd.testing.assert_frame_equal(clone(actual).fit_transform(*data), expected)
    lazy = actual.transform(dd.from_pandas(data[0], npartitions=3, sort=False))
    assert isinstance(lazy, dd.DataFrame)
    pd.testing.assert_frame_equal(lazy.compute(), expected, check_column_type=False)


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array])
def test_sparse_input(data, container):
    X = container(data[0].where(data[0] > 0.5, 0).to_numpy())
    actual, reference = (stack.fit(X, data[1]) for stack in create_stack_pair(passthrough=True))
    np.testing.assert_allclose(actual.predict(X), reference.predict(X), rtol=1e-6)
    builtin_stack = StackingRegressor(["lightgbm"], cv=2)
    dense = clone(builtin_stack).fit(X.toarray(), data[1]).predict(X.toarray())
    np.testing.assert_allclose(builtin_stack.fit(X, data[1]).predict(X), dense)


def test_works_in_pipeline_grid_search_and_cross_val_score(data):
    grid = {"stackingregressor__tree__max_depth": [1, 5], "stackingregressor__ridge": ["drop"]}
    actual, reference = (
        GridSearchCV(make_pipeline(StandardScaler(), clone(stack)), grid, cv=2).fit(*data)
        for stack in create_stack_pair()
    )
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in (actual, reference)))
    np.testing.assert_allclose(actual.predict(data[0]), reference.predict(data[0]))
    np.testing.assert_allclose(
        *(cross_val_score(stack, *data, cv=2) for stack in create_stack_pair())
    )


def test_stack_can_be_nested(data):
    actual, reference = (
        type(inner)([("inner", inner), MODELS[0]], Ridge(), cv=KFold(2)).fit(*data)
        for inner in create_stack_pair()
    )
    np.testing.assert_allclose(actual.predict(data[0]), reference.predict(data[0]))


@pytest.mark.parametrize("method", ["auto", "predict"])
def test_prefit_models_are_not_retrained(method):
    iris = load_iris()
    X, y = iris.data, iris.target_names[iris.target]
    codes = iris.target if method == "predict" else y
    models = [("bayes", GaussianNB()), ("svm", LinearSVC())]
    models = [(name, model.fit(X[::2], codes[::2])) for name, model in models]
    options = {"final_estimator": LogisticRegression(), "cv": "prefit", "stack_method": method}
    actual = clone(StackingClassifier(models, **options)).fit(X[1::2], codes[1::2])
    reference = ensemble.StackingClassifier(models, **options).fit(X[1::2], codes[1::2])
    assert actual.estimators_ == [model for _, model in models]
    np.testing.assert_allclose(actual.predict_proba(X), reference.predict_proba(X))


def test_frozen_estimator_is_refused(data):
    with pytest.raises(DaskStackError, match="frozen"):
        StackingRegressor([("old", FrozenEstimator(Ridge().fit(*data)))]).fit(*data)


def test_members_and_combiner_reproduce_prediction(data):
    X, y = data
    stack = StackingRegressor([*MODELS, "lightgbm"], cv=2).fit(X, y)
    by_members = np.column_stack([member.predict(X) for member in stack.estimators_])
    np.testing.assert_allclose(stack.transform(X), by_members)
    np.testing.assert_allclose(stack.final_estimator_.predict(by_members), stack.predict(X))


def test_stack_fitted_on_cluster_predicts_after_client_closes(data, cluster, tmp_path):
    X, y = data
    with distributed.Client(cluster, set_as_default=False) as client:
        stack = StackingRegressor(MODELS, cv=2, client=client)
        assert clone(stack).client is client
        stack.fit(dd.from_pandas(X.assign(y=y), npartitions=3, sort=False), "y")
        expected, pickled = stack.predict(X), pickle.dumps(stack)
    stack.save(tmp_path / "model")
    copies = pickle.loads(pickled), daskstack.load(tmp_path / "model", allow_pickle=True)
    for estimator in (stack, *copies):
        np.testing.assert_array_equal(estimator.predict(X), expected)
        assert estimator.score(X, y) > 0.7
        pd.testing.assert_frame_equal(estimator.leaderboard_, stack.leaderboard_)
    assert not any(hasattr(copy, "oof_predictions_") for copy in copies)
