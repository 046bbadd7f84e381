"""The default library among other members, and the parameters of built-in models."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import daskstack
from daskstack import BuiltinClassifier, BuiltinRegressor, SettingError, StackingRegressor
from daskstack.cli.config import read_config
from daskstack.learners import builtin

X, y = make_friedman1(300, n_features=5, random_state=0)
SHORT = {"n_estimators": 6, "learning_rate": 0.3}


def list_leaf_counts(stack, name):
    trees = stack.named_estimators_[name].booster_.dump_model()["tree_info"]
    return [tree["num_leaves"] for tree in trees]


@pytest.mark.parametrize(
    ("estimators", "expected"),
    [
        (["default", ("mine", Ridge())], ["lightgbm", "linear", "mine"]),
        ([("mine", Ridge()), "default", "deep"], ["mine", "lightgbm", "linear", "deep"]),
        ([("linear", "drop"), "default"], ["lightgbm"]),
        ([("default", Ridge())], ["default"]),
    ],
)
def test_default_expands_to_the_library_of_the_table(estimators, expected):
    assert list(StackingRegressor(estimators).plan(X, y).by_model) == expected


def test_parameters_of_a_default_stack_survive_clone_save_and_refit(tmp_path):
    stack = StackingRegressor(final_estimator="average", cv=2)
    stack.set_params(lightgbm__num_leaves=3, lightgbm__num_boost_round=4)
    stack = clone(stack).fit(X, y)
    assert stack.summary_.models == ["lightgbm", "linear"]
    assert list_leaf_counts(stack, "lightgbm") == [3] * 4
    stack.save(tmp_path)
    loaded = daskstack.load(tmp_path)
    assert loaded.get_params()["lightgbm__num_leaves"] == 3
    assert list_leaf_counts(loaded.refit(X[:200], y[:200]), "lightgbm") == [3] * 4


def test_setting_the_current_parameters_changes_nothing():
    stack = StackingRegressor()
    assert stack.set_params(**stack.get_params()).estimators is None
    stack.set_params(deep__min_data_in_leaf=7)
    assert stack.set_params(**stack.get_params()).get_params()["deep__min_data_in_leaf"] == 7
    assert list(stack.named_estimators) == ["deep"]
    assert StackingRegressor().get_params()["deep__min_child_samples"] is None


def test_the_last_alias_replaces_the_others():
    model = BuiltinRegressor(min_child_samples=3).set_params(min_data_in_leaf=4)
    assert repr(model) == "BuiltinRegressor('lightgbm', min_data_in_leaf=4)"
    model.min_child_samples = 5
    assert repr(clone(model)) == "BuiltinRegressor('lightgbm', min_child_samples=5)"


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"num_leafs": 3}, "'num_leafs' for the built-in model 'lightgbm'. Did you mean"),
        ({"num_leaves": 1}, "num_leaves of the built-in model 'lightgbm' must be an integer"),
        ({"subsample": "0.5"}, "subsample .* above 0 and at most 1, not '0.5'"),
        ({"reg_lambda": 1, "lambda_l2": 2}, "reg_lambda and lambda_l2 .* are aliases"),
    ],
)
def test_invalid_parameter_is_refused_by_name(parameters, message):
    nested = {f"lightgbm__{name}": value for name, value in parameters.items()}
    with pytest.raises(SettingError, match=message):
        StackingRegressor().set_params(**nested).fit(X, y)
    with pytest.raises(SettingError, match=message):
        BuiltinRegressor(**parameters).fit(X, y)


@pytest.mark.parametrize(
    ("name", "baseline", "changes"),
    [
        ("pairs", SHORT, {"learning_rate": 0.1, "min_child_samples": 60, "random_state": 1}),
        ("linear", {}, {"n_knots": 2, "alpha": 500, "max_samples": 50}),
        ("smooth", {"n_components": 9}, {"n_components": 30, "n_knots": 3}),
        ("network", {"max_iter": 2}, {"hidden_layer_sizes": [8, 8, 8], "n_estimators": 1}),
        ("network", {"max_iter": 2}, {"max_iter": 1, "batch_size": 8, "learning_rate": 0.1}),
    ],
)
def test_each_parameter_changes_the_model(name, baseline, changes):
    def predict(**parameters):
        stack = StackingRegressor([("model", BuiltinRegressor(name, **parameters))], cv=0.3)
        return stack.set_params(final_estimator="average").fit(X, y).predict(X)

    unchanged = predict(**baseline)
    for parameter, value in changes.items():
        assert not np.allclose(predict(**baseline | {parameter: value}), unchanged), parameter


def test_early_stopping_can_be_disabled():
    noise = np.random.default_rng(0).normal(size=len(y))
    model = BuiltinRegressor(n_estimators=40, early_stopping_rounds=0).fit(X, noise)
    assert len(list_leaf_counts(model.stack_, "lightgbm")) == 40


def test_searches_reach_a_builtin_model():
    stack = StackingRegressor(["lightgbm"], cv=0.3)
    search = GridSearchCV(stack, {"lightgbm__n_estimators": [1, 30]}, cv=2).fit(X, y)
    assert search.best_params_ == {"lightgbm__n_estimators": 30}
    assert stack.estimators == ["lightgbm"]
    labels = np.where(y > np.median(y), "high", "low")
    search = GridSearchCV(
        BuiltinClassifier("linear"), {"alpha": [1e6, 1]}, cv=2, scoring="neg_log_loss"
    )
    assert search.fit(X, labels).best_params_ == {"alpha": 1}
    assert search.classes_.tolist() == ["high", "low"]


def test_configuration_file_sets_parameters(tmp_path):
    (path := tmp_path / "stack.toml").write_text(
        "[models.default]\n[models.lightgbm]\nparams = { num_leaves = 63 }\n"
        "[models.stumps]\nbuiltin = 'lightgbm'\nparams = { max_depth = 1 }"
    )
    stack = StackingRegressor(**read_config(path))
    assert list(stack.plan(X, y).by_model) == ["lightgbm", "linear", "stumps"]
    assert stack.get_params()["lightgbm__num_leaves"] == 63
    assert stack.get_params()["stumps__max_depth"] == 1


@pytest.mark.parametrize("name", builtin.NAMES)
def test_manual_lists_every_parameter(name):
    page = (Path(__file__).parents[2] / "docs" / "members.md").read_text()
    _, *parameters = clone(BuiltinRegressor(name)).get_params()
    assert parameters
    assert [word for word in (name, *parameters) if f"`{word}`" not in page] == []
