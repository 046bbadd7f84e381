"""Each combiner against an independent solver, on the stack's own out-of-fold table."""

import dask.array as da
import lightgbm
import numpy as np
import pytest
from scipy.optimize import linprog, minimize
from scipy.special import softmax
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import make_classification
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from daskstack import DaskStackError, StackingClassifier, StackingRegressor, TimeFolds
from daskstack.combiners.base import Candidates, OofLabels, OofPartition
from daskstack.combiners.linear import _Objective
from daskstack.combiners.selection import sum_losses
from daskstack.numerics.losses import LogLoss
from daskstack.stacking import combiner_input

ROWS = 500
LOSSES = {
    "squared_error": metrics.mean_squared_error,
    "poisson": metrics.mean_poisson_deviance,
    "tweedie": lambda *args, **weight: metrics.mean_tweedie_deviance(*args, power=1.3, **weight),
    "quantile": lambda *args, **weight: metrics.mean_pinball_loss(*args, alpha=0.8, **weight),
}


class ColumnRegressor(RegressorMixin, BaseEstimator):
    """Predicts one of the features, so the out-of-fold table is X itself."""

    def __init__(self, index=0):
        self.index = index

    def fit(self, X, y, sample_weight=None):
        return self

    def predict(self, X):
        return X[:, self.index]


COLUMNS = [(name, ColumnRegressor(index)) for index, name in enumerate("abcd")]
CLASSIFIERS = [
    ("logistic", LogisticRegression()),
    ("bayes", GaussianNB()),
    ("tree", DecisionTreeClassifier(max_depth=4, min_samples_leaf=10, random_state=0)),
]


@pytest.fixture(scope="module")
def regression_data():
    """Three noisy predictions of the mean, one anticorrelated prediction, and sample weights."""
    rng = np.random.default_rng(0)
    mean = rng.gamma(3, 1, ROWS)
    predictions = (1 + mean[:, None]) * rng.lognormal(0, [0.2, 0.3, 0.4], (ROWS, 3))
    return (
        np.column_stack([predictions, 5 / mean]),
        rng.poisson(2 + mean),
        rng.uniform(0.1, 3, ROWS),
    )


def make_classification_data(count):
    X, y = make_classification(ROWS, 8, n_informative=5, n_classes=count, random_state=count)
    return X, y, np.random.default_rng(0).uniform(0.1, 3, ROWS)


def make_regressor(combiner=None, loss="squared_error"):
    parameters = {"tweedie": {"power": 1.3}, "quantile": {"quantile": 0.8}}.get(loss, {})
    return StackingRegressor(COLUMNS, combiner, loss=loss, **parameters)


def minimize_pinball_loss(X, y, weight):
    design = np.hstack([X, np.ones((ROWS, 1)), np.eye(ROWS), -np.eye(ROWS)])
    costs = np.concatenate([np.zeros(5), 0.8 * weight, 0.2 * weight]) / weight.sum()
    bounds = [(0, None)] * 4 + [(None, None)] + [(0, None)] * 2 * ROWS
    return linprog(costs, A_eq=design, b_eq=y, bounds=bounds).fun


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_linear_combiner_minimizes_each_loss(regression_data, loss, weighted):
    X, y, weight = regression_data
    weight = weight if weighted else np.ones(ROWS)
    stack = make_regressor(loss=loss).fit(X, y, sample_weight=weight if weighted else None)
    np.testing.assert_allclose(stack.predict(X), X @ stack.weights_ + stack.intercept_)
    assert stack.weights_.min() >= 0
    actual_loss = LOSSES[loss](y, stack.predict(X), sample_weight=weight)
    if loss == "quantile":
        assert actual_loss == pytest.approx(minimize_pinball_loss(X, y, weight), rel=1e-3)
        return
    best = minimize(
        lambda theta: LOSSES[loss](y, X @ theta[:4] + theta[4], sample_weight=weight),
        np.full(5, 0.3),
        bounds=[(0, None)] * 4 + [(None if loss == "squared_error" else 1e-6, None)],
        tol=1e-13,
    )
    assert actual_loss == pytest.approx(best.fun, rel=1e-8)
    np.testing.assert_allclose([*stack.weights_, stack.intercept_], best.x, atol=1e-3)


@pytest.mark.parametrize("combiner", [None, "greedy"])
@pytest.mark.parametrize("loss", LOSSES)
def test_results_are_equivariant_to_the_target(regression_data, combiner, loss):
    X, y, _ = regression_data
    X = X * (np.arange(X.size).reshape(X.shape) % 97 > 0)  # a zero prediction reaches the floor
    expected = make_regressor(combiner, loss).fit(X, y)
    large_offset = 0 if loss in ("poisson", "tweedie") else 1.7e9  # deviance allows only scaling
    for scale, offset in [(1e-15, 0), (1e12, 0), (2, large_offset)]:
        actual = clone(expected).fit(X * scale + offset, y * scale + offset)
        np.testing.assert_allclose(actual.weights_, expected.weights_, atol=1e-5)
        predictions = (actual.predict(X * scale + offset) - offset) / scale
        np.testing.assert_allclose(predictions, expected.predict(X), atol=1e-3)
        losses = actual.leaderboard_["loss"] / scale ** (0.7 if loss == "tweedie" else 1)
        np.testing.assert_allclose(losses, expected.leaderboard_["loss"], rtol=1e-4)
        assert actual.verdict_.outcome == expected.verdict_.outcome


@pytest.mark.parametrize("count", [2, 4])
def test_the_linear_classifier_is_the_optimal_softmax_of_log_probabilities(count):
    X, y, weight = make_classification_data(count)
    stack = StackingClassifier(CLASSIFIERS).fit(X, y, sample_weight=weight)
    oof_predictions = np.split(stack.oof_predictions_.compute(), 3, axis=1)
    logs = np.log([(np.hstack([1 - p, p]) if count == 2 else p) + 1e-6 for p in oof_predictions])

    def compute_objective(theta):
        p = softmax(np.tensordot(theta[:3], logs, 1) + theta[3:], axis=1)
        prior = theta[:3] @ theta[:3] / (2 * 2**2 * weight.sum() / weight[weight > 0].min())
        return prior - np.average(np.log(p[np.arange(ROWS), y]), weights=weight)

    bounds = [(0, None)] * 3 + [(None, None)] * count
    best = minimize(compute_objective, np.full(3 + count, 0.3), bounds=bounds, tol=1e-13)
    assert compute_objective(np.array([*stack.weights_, *stack.intercept_])) == pytest.approx(
        best.fun, rel=1e-7
    )
    np.testing.assert_allclose(stack.weights_, best.x[:3], atol=1e-3)
    scores = stack.intercept_ + sum(
        coefficient * np.log(stack.named_estimators_[name].predict_proba(X) + 1e-6)
        for name, coefficient in stack.weights_[stack.weights_ > 0].items()
    )
    np.testing.assert_allclose(stack.predict_proba(X), softmax(scores, axis=1), atol=1e-9)


@pytest.mark.parametrize("method", ["decision_function", "predict"])
@pytest.mark.parametrize("combiner", [None, "average", "greedy"])
def test_decision_values_and_hard_labels_can_be_combined(combiner, method):
    X, y, _ = make_classification_data(3)
    models = [("logistic", LogisticRegression()), ("svm", LinearSVC())]
    stack = StackingClassifier(models, combiner, stack_method=method).fit(X, y)
    assert stack.oof_predictions_.shape == (ROWS, 2 if method == "predict" else 6)
    np.testing.assert_allclose(stack.predict_proba(X).sum(axis=1), 1)
    assert stack.score(X, y) > LogisticRegression().fit(X, y).score(X, y) - 0.03


def test_decision_values_for_pairs_of_classes_are_refused():
    with pytest.raises(DaskStackError, match="pairs of classes"):
        StackingClassifier([("svm", SVC(decision_function_shape="ovo"))]).fit(
            *make_classification_data(3)[:2]
        )


def test_average_and_fixed_weights(regression_data):
    X, y, _ = regression_data
    np.testing.assert_allclose(make_regressor("average").fit(X, y).predict(X), X.mean(axis=1))
    fixed = make_regressor({"b": 0.5, "c": 2}).fit(X, y)
    np.testing.assert_allclose(fixed.predict(X), X @ [0, 0.5, 2, 0])
    assert fixed.weights_.tolist() == [0, 0.5, 2, 0]
    assert fixed.leaderboard_["status"][:4].tolist() == ["used", "used", "used", "pruned"]


def test_fixed_weights_mix_probabilities():
    X, y, _ = make_classification_data(3)
    stack = StackingClassifier(CLASSIFIERS, {"logistic": 3, "bayes": 1}).fit(X, y)
    first, second = (clone(model).fit(X, y).predict_proba(X) for _, model in CLASSIFIERS[:2])
    np.testing.assert_allclose(stack.predict_proba(X), 0.75 * first + 0.25 * second)


@pytest.mark.parametrize("loss", LOSSES)
def test_best_and_greedy_select_by_the_loss(regression_data, loss):
    X, y, weight = regression_data

    def compute_loss(columns):
        return LOSSES[loss](y, X[:, columns].mean(axis=1), sample_weight=weight)

    selected = []
    for _ in range(25):
        selected.append(min(range(4), key=lambda column: compute_loss([*selected, column])))
    kept = min((selected[:count] for count in range(1, 26)), key=compute_loss)
    for combiner, chosen in (("best", selected[:1]), ("greedy", kept)):
        stack = make_regressor(combiner, loss).fit(X, y, sample_weight=weight)
        np.testing.assert_allclose(stack.weights_, np.bincount(chosen, minlength=4) / len(chosen))
    losses = stack.leaderboard_["loss"] ** (2 if loss == "squared_error" else 1)
    assert losses[["a", "average"]].tolist() == pytest.approx(
        [compute_loss([0]), compute_loss([0, 1, 2, 3])]
    )


@pytest.mark.parametrize(
    "final",
    [Ridge(), lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)],
    ids=["ridge", "lightgbm"],
)
@pytest.mark.parametrize("passthrough", [False, True])
def test_any_estimator_combines_with_weights(regression_data, final, passthrough):
    X, y, weight = regression_data
    stack = StackingRegressor(COLUMNS[:2], final, passthrough=passthrough)
    table = np.hstack([X[:, :2], X]) if passthrough else X[:, :2]
    expected = clone(final).fit(table, y, sample_weight=weight).predict(table)
    np.testing.assert_allclose(stack.fit(X, y, sample_weight=weight).predict(X), expected)
    assert not hasattr(stack, "weights_")


@pytest.mark.parametrize(
    ("combiner", "loss"),
    [(None, loss) for loss in LOSSES] + [("greedy", "poisson"), (Ridge(), "squared_error")],
)
def test_partitions_and_batches_do_not_change_the_combiner(
    regression_data, monkeypatch, combiner, loss
):
    X, y, weight = regression_data
    whole = make_regressor(combiner, loss).fit(X, y, sample_weight=weight)
    monkeypatch.setattr(combiner_input, "_PARTITION_BYTES", 1)
    monkeypatch.setattr("daskstack.combiners.base.BATCH_BYTES", 2_000)
    partitioned = clone(whole).fit(da.from_array(X, chunks=170), y, sample_weight=weight)
    np.testing.assert_allclose(partitioned.predict(X), whole.predict(X), rtol=1e-6)
    np.testing.assert_allclose(
        partitioned.leaderboard_["loss"], whole.leaderboard_["loss"], rtol=1e-6
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_identical_and_constant_models_get_finite_weights(regression_data, loss):
    X, y, _ = regression_data
    models = [
        ("a", ColumnRegressor()),
        ("duplicate", ColumnRegressor()),
        ("flat", DummyRegressor(strategy="constant")),
    ]
    redundant = StackingRegressor(models, loss=loss).set_params(flat__constant=3.0).fit(X, y)
    single = StackingRegressor(models[:1], loss=loss).fit(X, y)
    np.testing.assert_allclose(redundant.predict(X), single.predict(X), rtol=1e-3)
    assert redundant.weights_.tolist() == pytest.approx([single.weights_["a"], 0, 0], rel=1e-3)


def test_with_all_weights_zero_the_intercept_predicts_and_this_is_logged(regression_data, caplog):
    X, y, _ = regression_data
    with caplog.at_level("INFO", "daskstack"):
        stack = StackingRegressor(COLUMNS[3:]).fit(X, y)
    np.testing.assert_allclose(stack.predict(X), y.mean())
    assert "intercept alone" in caplog.text


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"final_estimator": "gready"}, "Did you mean 'greedy'"),
        ({"final_estimator": {"aa": 1}}, "Did you mean 'a'"),
        ({"final_estimator": {"a": -1}}, "zero or more"),
        ({"final_estimator": {"a": 0}}, "above zero"),
        ({"final_estimator": "average", "passthrough": True}, "needs an estimator"),
        ({"final_estimator": LogisticRegression()}, "should be a regressor"),
        ({"final_estimator": Ridge}, "instance"),
        ({"loss": "poison"}, "Did you mean 'poisson'"),
        ({"loss": "tweedie", "power": 2}, "between 1 and 2"),
        ({"loss": "quantile", "quantile": 90}, "between 0 and 1"),
        ({"loss": "quantile", "quantile": "0.9"}, "between 0 and 1"),
    ],
)
def test_invalid_parameters_are_named_in_the_error(regression_data, parameters, message):
    with pytest.raises(DaskStackError, match=message):
        make_regressor().set_params(**parameters).fit(*regression_data[:2])


@pytest.mark.parametrize(
    ("bias", "kept"),
    [([0, 0, 0, 0, 0], True), ([3, 3, 3, 3, 3], True), ([4, 0, 3, 4, 0], False)],
    ids=["no drift", "steady", "uneven"],
)
def test_under_time_folds_the_intercept_is_kept_unless_it_increased_the_loss(bias, kept):
    """The models underpredict by `bias` in each validation period."""
    rng, day = np.random.default_rng(0), np.arange(1_200)
    signal = rng.normal(10, 3, 1_200)
    X = np.column_stack([signal[:, None] + rng.normal(size=(1_200, 2)), day])
    y = signal + np.repeat([0, *bias], 200)
    stack = StackingRegressor(COLUMNS[:2], cv=TimeFolds(2)).fit(X, y)
    free = LinearRegression(positive=True).fit(X[200:, :2], y[200:])
    expected = [*free.coef_, free.intercept_] if kept else [*free.coef_ / free.coef_.sum(), 0]
    np.testing.assert_allclose([*stack.weights_, stack.intercept_], expected, atol=1e-6)
    assert ("drifts unevenly" in str(stack.verdict_)) != kept
    # The period with the increased loss is still scored with the intercept that caused it.
    assert (stack.summary_.fold_losses["stack"][1] > 3) != kept


@pytest.mark.parametrize("method", ["predict_proba", "decision_function", "predict"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_reductions_over_an_empty_partition_are_zero(n_classes, method):
    empty = np.empty(0, int)
    width = 1 if n_classes == 2 or method == "predict" else n_classes
    labels = OofLabels(empty, None, empty, empty, empty)
    rows = OofPartition(labels, {"a": np.empty((0, width))})
    candidates = Candidates({"a": method}, LogLoss(n_classes))
    theta = np.ones(1 + candidates.loss.n_intercepts)
    assert sum_losses(candidates, np.eye(1), None, rows).tolist() == [0, 0]
    assert not _Objective(candidates, 0.0, theta).sum_cluster_gradients(theta, rows).any()
