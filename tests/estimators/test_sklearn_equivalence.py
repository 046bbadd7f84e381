import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.datasets import load_iris, make_friedman1
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC, SVR

from daskstack import StackingClassifier, StackingRegressor

SHUFFLED = KFold(5, shuffle=True, random_state=0)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["predict_proba", "predict"])
@pytest.mark.parametrize("final", [LogisticRegression(), SVC()], ids=["logistic", "svm"])
def test_knn_and_naive_bayes_match_sklearn(final, method, n_classes):
    iris = load_iris()
    X, y = iris.data[-50 * n_classes :], iris.target_names[iris.target][-50 * n_classes :]
    models = [("knn", KNeighborsClassifier(3)), ("bayes", GaussianNB())]
    options = {"cv": StratifiedKFold(5, shuffle=True, random_state=0), "stack_method": method}
    expected = ensemble.StackingClassifier(models, final, **options).fit(X, y)
    actual = StackingClassifier(models, final, **options).fit(da.from_array(X, chunks=40), y)
    new = X + np.random.default_rng(0).normal(0, 0.3, X.shape)
    np.testing.assert_array_equal(actual.predict(new), expected.predict(new))
    np.testing.assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())
    for call in ("transform", "decision_function", "predict_proba"):
        assert hasattr(actual, call) == hasattr(expected, call)
        if hasattr(expected, call):
            np.testing.assert_allclose(getattr(actual, call)(new), getattr(expected, call)(new))


def assert_mlp_combiner_matches_sklearn(X, y):
    models = [
        ("kernel", KernelRidge(kernel="rbf")),
        ("svr", SVR()),
        ("knn", KNeighborsRegressor()),
        ("trees", ExtraTreesRegressor(10, random_state=0)),
    ]
    final = MLPRegressor(hidden_layer_sizes=(8,), learning_rate_init=0.05, random_state=0)
    X, new, y, new_y = train_test_split(scale(X), y, random_state=0)
    expected = ensemble.StackingRegressor(models, final, cv=SHUFFLED).fit(X, y)
    actual = StackingRegressor(models, final, cv=SHUFFLED).fit(da.from_array(X, chunks=70), y)
    np.testing.assert_allclose(actual.predict(new), expected.predict(new), rtol=1e-7)
    assert actual.score(new, new_y) == pytest.approx(expected.score(new, new_y))
    assert actual.score(new, new_y) > 0.6


def test_mlp_combiner_matches_sklearn():
    assert_mlp_combiner_matches_sklearn(*make_friedman1(300, 5, random_state=0))


def test_mlp_combiner_matches_sklearn_on_auto_mpg(shared_data):
    cars = pd.read_parquet(shared_data / "auto_mpg.parquet").select_dtypes("number").dropna()
    assert_mlp_combiner_matches_sklearn(cars.drop(columns="mpg"), cars["mpg"].to_numpy())


def test_reference_results_on_friedman1():
    X, y = make_friedman1(n_samples=1500, noise=1.0, random_state=0)
    X, new, y, new_y = train_test_split(X, y, test_size=0.4, random_state=0)
    models = [
        ("ridge", RidgeCV()),
        ("forest", RandomForestRegressor(300, random_state=0)),
        ("knn", make_pipeline(StandardScaler(), KNeighborsRegressor(10))),
    ]

    def approx_rounded(*values):
        return pytest.approx(list(values), abs=6e-4)

    stack = StackingRegressor(models, cv=SHUFFLED).fit(X, y)
    rmse = stack.evaluate(new, new_y).measures["rmse"]
    assert rmse.tolist() == approx_rounded(2.536, 1.935, 2.594, 2.109, 1.882)
    assert [*stack.weights_, stack.intercept_] == approx_rounded(0.040, 0.895, 0.264, -2.795)
    assert stack.leaderboard_.at["forest", "loss"] == pytest.approx(2.01, abs=0.006)

    # For contrast: a combiner fitted on in-sample predictions overfits.
    in_sample = stack.transform(X)
    assert root_mean_squared_error(y, in_sample[:, 1]) == pytest.approx(0.73, abs=0.006)
    leaky_combiner = LinearRegression().fit(in_sample, y)
    assert leaky_combiner.coef_ == pytest.approx([-0.12, 1.19, -0.03], abs=0.006)
    assert [
        root_mean_squared_error(new_y, leaky_combiner.predict(stack.transform(new)))
    ] == approx_rounded(1.965)
