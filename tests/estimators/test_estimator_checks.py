import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks

from daskstack import StackingClassifier, StackingRegressor

CUSTOM_STACK_FAILURES = {
    "check_estimators_nan_inf": (
        "The tree accepts NaN, so the fit continues and warns that the linear model failed."
    ),
}
DEFAULT_STACK_FAILURES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")],
    "Binning, row sampling and minibatches of the built-in models count rows, not weights.",
)
# The generic checks run on the default regressor, which shares their code path and fits faster.
CLASSIFIER_CHECKS = {
    check.func.__name__: check
    for _, check in estimator_checks_generator(StackingClassifier(cv=2))
    if check.func.__name__.startswith(("check_classifier", "check_decision"))
}


@parametrize_with_checks(
    [
        StackingRegressor(
            [("ridge", Ridge()), ("tree", DecisionTreeRegressor(random_state=0))], cv=2
        ),
        StackingClassifier(
            [("logistic", LogisticRegression()), ("tree", DecisionTreeClassifier(random_state=0))],
            cv=2,
        ),
        StackingRegressor(cv=2),
    ],
    expected_failed_checks=lambda stack: (
        DEFAULT_STACK_FAILURES if stack.estimators is None else CUSTOM_STACK_FAILURES
    ),
    xfail_strict=True,
)
def test_sklearn_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", CLASSIFIER_CHECKS)
def test_default_classifier_passes_check(name):
    CLASSIFIER_CHECKS[name](StackingClassifier(cv=2))
