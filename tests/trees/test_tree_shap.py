import lightgbm
import numpy as np
import pytest
from sklearn import ensemble, tree

from daskstack.trees import from_lightgbm, from_sklearn
from daskstack.trees.kernels.tree_shap import TreeShapKernel


def compute_contributions(forest, rows):
    """Return shape (rows, outputs, features + 1), with the base value last, as LightGBM does."""
    kernel = TreeShapKernel(forest)
    result = np.zeros((len(rows), forest.n_outputs, rows.shape[1] + 1))
    values = kernel.compute_contributions(rows[:, forest.used_features])
    result[:, :, forest.used_features] = values.transpose(1, 0, 2)
    result[:, :, -1] = kernel.base
    return result


@pytest.mark.parametrize("seed", range(16))
def test_random_lightgbm_models_match_pred_contrib(seed, table, make_boundary_rows):
    rng, (X, y) = np.random.default_rng(seed), table
    X[:, 4] = np.where(rng.random(len(X)) < 0.1, np.nan, 9 * (X[:, 4] + 3))
    objective, target = [
        ({"objective": "regression"}, y),
        ({"objective": "poisson"}, np.abs(y)),
        ({"objective": "binary"}, y > 1),
        ({"objective": "multiclass", "num_class": 3}, np.digitize(y, [0, 2])),
    ][seed % 4]
    parameters = objective | {
        "num_leaves": rng.choice([2, 7, 31, 200]),
        "min_data_in_leaf": rng.choice([1, 20]),
        "zero_as_missing": rng.random() < 0.3,
        "use_missing": rng.random() < 0.8,
        "extra_trees": rng.random() < 0.3,
        "bagging_fraction": rng.choice([0.5, 1]),
        "max_cat_to_onehot": rng.choice([2, 20]),
        **{"bagging_freq": 1, "verbosity": -1, "num_threads": 1},
    }
    dataset = lightgbm.Dataset(X, target, weight=rng.random(len(X)), categorical_feature=[4])
    booster = lightgbm.train(parameters, dataset, 4)
    forest = from_lightgbm(booster.model_to_string())
    rows = make_boundary_rows(forest, X, 70)
    expected = booster.predict(rows, pred_contrib=True, num_threads=1)
    actual = compute_contributions(forest, rows)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-10)


@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeRegressor(max_depth=14),
        tree.DecisionTreeClassifier(max_depth=6),
        ensemble.RandomForestRegressor(3, max_depth=7),
        ensemble.ExtraTreesClassifier(3, max_depth=7),
        ensemble.GradientBoostingRegressor(n_estimators=4),
        ensemble.HistGradientBoostingRegressor(max_iter=4),
    ],
    ids=lambda model: type(model).__name__,
)
def test_sklearn_models_match_shap(model, table):
    shap = pytest.importorskip("shap")
    X, y = table
    X = X if model.__sklearn_tags__().input_tags.allow_nan else np.nan_to_num(X)
    y = np.digitize(y, [0, 2]) if hasattr(model, "predict_proba") else y
    model.set_params(random_state=0).fit(X, y, sample_weight=1 + np.arange(len(X)) % 3)
    forest, rows = from_sklearn(model), X[:40]
    explainer, actual = shap.TreeExplainer(model), compute_contributions(forest, rows)
    expected = explainer.shap_values(rows).reshape(*rows.shape, -1).transpose(0, 2, 1)
    np.testing.assert_allclose(forest.scale * actual[:, :, :-1], expected, atol=1e-10)
    np.testing.assert_allclose(forest.scale * actual[0, :, -1], explainer.expected_value)


def test_path_with_many_distinct_features_is_exact(rng):
    X = (rng.random((3000, 40)) < 0.04).astype(float)
    parameters = {"num_leaves": 60, "min_data_in_leaf": 1, "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(X, X @ 1.2 ** np.arange(40)), 1)
    actual = compute_contributions(from_lightgbm(booster.model_to_string()), X[:20])
    np.testing.assert_allclose(actual[:, 0], booster.predict(X[:20], pred_contrib=True), atol=1e-8)


def test_row_does_not_depend_on_its_batch(table):
    X, y = table
    forest = from_sklearn(ensemble.RandomForestRegressor(3, max_depth=6, random_state=0).fit(X, y))
    together = compute_contributions(forest, X[:1100])
    np.testing.assert_array_equal(compute_contributions(forest, X[1093:1094]), together[[1093]])
    assert compute_contributions(forest, X[:0]).shape == (0, 1, 7)


def test_tree_without_splits_has_only_a_base_value(table):
    X, y = table
    parameters = {"min_data_in_leaf": len(X), "feature_pre_filter": False, "verbosity": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(X, y), 1)
    actual = compute_contributions(from_lightgbm(booster.model_to_string()), X[:2])
    np.testing.assert_allclose(actual[:, 0], [[0] * 6 + [y.mean()]] * 2, rtol=1e-6)
