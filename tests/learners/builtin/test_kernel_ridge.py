"""The ``smooth`` model."""

import numpy as np
from sklearn.datasets import make_blobs
from sklearn.gaussian_process.kernels import RBF

from daskstack import StackingClassifier, StackingRegressor
from daskstack.learners.builtin.dense_model import RbfFeatures


def compute_rmse(names, true_function):
    """Return each model's RMSE against the noiseless target, at a signal-to-noise ratio of 1."""
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(2, 4_000, 10))
    y = true_function(X) + rng.normal(0, true_function(X).std(), len(X))
    stack = StackingRegressor(names, "average", cv=0.2).fit(X, y)
    return np.sqrt(((stack.transform(X_test).T - true_function(X_test)) ** 2).mean(axis=1))


def test_beats_trees_on_a_noisy_smooth_interaction():
    trees, additive, smooth = compute_rmse(
        ["lightgbm", "linear", "smooth"], lambda X: np.tanh(X[:, :4].sum(axis=1)) * (1 + X[:, 4])
    )
    assert smooth < 0.8 * trees
    assert smooth < 0.6 * additive


def test_matches_the_gam_on_an_additive_target():
    trees, additive, smooth = compute_rmse(
        ["lightgbm", "linear", "smooth"], lambda X: X[:, 0] + np.abs(X[:, 1]) - X[:, 2]
    )
    assert smooth < 1.3 * additive < trees


def test_many_classes_and_many_columns():
    X, y = make_blobs(1_200, 60, centers=40, cluster_std=5.0, random_state=0)
    assert (
        StackingClassifier(["smooth"], cv=0.2).fit(X[:900], y[:900]).score(X[900:], y[900:]) > 0.9
    )


def test_rbf_features_match_the_gaussian_kernel():
    rng = np.random.default_rng(0)
    projection, origin = rng.normal(0, 0.3, size=(3, 5)), rng.normal(size=3)
    centers, design = rng.normal(size=(7, 3)), rng.normal(size=(5, 20))
    expected = RBF(0.5**0.5)(centers, design.T @ projection.T - origin)
    actual = RbfFeatures(projection, origin, centers, np.empty(0)).transform(design)
    np.testing.assert_allclose(actual, expected, atol=1e-12)
