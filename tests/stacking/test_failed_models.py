import numpy as np
import pytest

from daskstack import StackingRegressor
from daskstack.errors import ModelFailedWarning
from daskstack.learners.builtin.dense_model import DenseModel
from daskstack.learners.builtin.gam import GamLearner
from tests.fault_injection import FaultInjector, make_linear_table


@pytest.fixture(params=["in process", "on a cluster"])
def injector(request, tmp_path):
    if request.param == "on a cluster":
        request.getfixturevalue("client")
    return FaultInjector(tmp_path)


@pytest.mark.parametrize(
    ("stage", "fault", "cause"),
    [
        ("fold", "raise", "ArithmeticError: a broke in fold"),
        ("predict", "raise", "ArithmeticError: a broke in predict"),
        ("refit", "raise", "ArithmeticError: a broke in refit"),
        ("fold", "nan", "NaN"),
    ],
)
def test_model_that_raises_or_predicts_nan_is_excluded(injector, stage, fault, cause):
    injector.inject_fault("a", stage, fault)
    with pytest.warns(ModelFailedWarning, match=f"'a'.*{cause}"):
        stack = StackingRegressor([injector.make_member("a"), injector.make_member("b")], cv=3).fit(
            make_linear_table(), "y"
        )
    assert stack.leaderboard_.loc[["a", "b"], "status"].tolist() == ["failed", "used"]
    assert cause in stack.leaderboard_.loc["a", "error"]
    unaffected_stack = StackingRegressor([injector.make_member("b")], cv=3).fit(
        make_linear_table(), "y"
    )
    np.testing.assert_allclose(
        stack.predict(make_linear_table(20)),
        unaffected_stack.predict(make_linear_table(20)),
        rtol=1e-9,
    )


@pytest.mark.parametrize("stage", ["fold", "refit"])
def test_when_all_models_fail_the_first_cause_is_raised(injector, stage):
    injector.inject_fault("a", stage, "raise")
    injector.inject_fault("b", "refit", "raise")
    models = (
        [injector.make_member("a"), injector.make_member("b")]
        if stage == "fold"
        else [injector.make_member("a")]
    )
    with pytest.raises(ArithmeticError, match=f"a broke in {stage}"):
        StackingRegressor(models, cv=2).fit(make_linear_table(), "y")


def test_pruned_model_replaces_one_that_fails_its_refit(injector):
    injector.inject_fault("a", "refit", "raise")
    rows = make_linear_table().assign(y=lambda rows: rows["a"])
    with pytest.warns(ModelFailedWarning):
        stack = StackingRegressor([injector.make_member("a"), "shallow"], "best", cv=2).fit(
            rows, "y"
        )
    assert stack.leaderboard_.loc["shallow", "status"] == "used"
    assert stack.score(rows, "y") > 0.9


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_builtin_model_error_ends_the_fit(method, monkeypatch):
    def divide_by_zero(*arguments):
        return 1 / 0

    if method == "fit":
        monkeypatch.setattr(GamLearner, "fit", divide_by_zero)
    else:
        monkeypatch.setattr(DenseModel, "predict_cached", divide_by_zero)
    with pytest.raises(ZeroDivisionError, match="built-in model 'linear'"):
        StackingRegressor(["linear", "shallow"], cv=2).fit(make_linear_table(), "y")


def test_unpicklable_model_fails_alone(client, tmp_path):
    injector = FaultInjector(tmp_path)
    injector.inject_fault("a", "folds", "lock")
    with pytest.warns(ModelFailedWarning, match="'a'.*pickle"):
        stack = StackingRegressor([injector.make_member("a"), injector.make_member("b")], cv=2).fit(
            make_linear_table(), "y"
        )
    assert stack.leaderboard_.loc["b", "status"] == "used"
