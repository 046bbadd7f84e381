"""`explain` for each kind of member, combiner, loss and input."""

import itertools
import math
import pickle
from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Lasso, LogisticRegression, Ridge, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import daskstack
from daskstack import StackingClassifier, StackingRegressor
from daskstack.errors import DataError, SettingError
from daskstack.explanations import permutation
from tests.samples import make_mixed_table, make_numeric_table, partition_at

LIGHTGBM = {"n_estimators": 8, "num_leaves": 6, "verbose": -1}
NUMERIC = make_numeric_table(200)
X, Y = NUMERIC.drop(columns="y"), NUMERIC.y


class Formula(RegressorMixin, BaseEstimator):
    def __init__(self, function=None):
        self.function = function

    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict(self, X):
        return np.asarray(self.function(X), float)


def fit_formula(function, table=X):
    return StackingRegressor([("formula", Formula(function))], "average", cv=2).fit(table, Y)


def assert_additive(stack, rows, class_label=None):
    """`base_value` takes any remainder, so the sum is a check only if it is also constant."""
    result = stack.explain(rows, class_label)
    if not hasattr(stack, "classes_"):
        expected = stack.predict(rows)
    else:
        logs = np.log(stack.predict_proba(rows))
        is_binary = logs.shape[1] == 2
        expected = (
            np.diff(logs)[:, 0] if is_binary else logs[:, stack.classes_ == class_label][:, 0]
        )
    np.testing.assert_allclose(result.sum(axis=1), expected, rtol=0, atol=1e-7)
    assert result.base_value.nunique() == 1
    assert result.iloc[:, :-1].abs().sum(axis=1).median() > 0
    return result


@pytest.fixture(scope="module")
def mixed_table():
    table = make_mixed_table(300)
    table["wait"] = pd.to_timedelta(table["count"], unit="h")
    table["day"] = table.day.dt.tz_localize("Europe/Oslo")
    return table.assign(constant=1.0).set_axis(np.arange(300)[::-1] * 2)


@pytest.fixture(scope="module")
def mixed_stack(mixed_table):
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city", "size"]),
        (StandardScaler(), ["count", "flag"]),
    )
    members = [("pipeline", make_pipeline(encoder, Ridge())), ("trees", LGBMRegressor(**LIGHTGBM))]
    stack = StackingRegressor([*members, "linear"], "average", cv=2, categorical=["count"])
    return stack.fit(mixed_table, "y")


def test_result_has_the_users_columns_and_index(mixed_stack, mixed_table):
    result = assert_additive(mixed_stack, mixed_table.iloc[:40, ::-1])
    assert list(result.columns) == [*mixed_stack.feature_names_in_, "base_value"]
    pd.testing.assert_index_equal(result.index, mixed_table.index[:40])
    assert result.base_value.iloc[0] == pytest.approx(mixed_table.y.mean(), abs=0.3)
    assert (result.constant == 0).all()
    assert mixed_stack.explain(mixed_table[:0]).shape == (0, result.shape[1])


def test_row_does_not_depend_on_other_rows_or_on_saving(mixed_stack, mixed_table, tmp_path):
    rows = mixed_table[:30].assign(city=["Rome", None, *mixed_table.city[2:30]])
    expected = assert_additive(mixed_stack, rows)
    mixed_stack.save(tmp_path / "model")
    loaded = daskstack.load(tmp_path / "model", allow_pickle=True)
    pd.testing.assert_frame_equal(loaded.explain(rows[1:2]), expected[1:2], rtol=0, atol=1e-12)
    np.testing.assert_array_equal(loaded.feature_importances_, mixed_stack.feature_importances_)


def test_dask_frame_is_explained_lazily_on_the_workers(mixed_stack, mixed_table, client):
    lazy = mixed_stack.explain(partition_at(mixed_table[:20], [5, 5]))
    assert lazy.npartitions == 3
    pd.testing.assert_frame_equal(lazy.compute(), mixed_stack.explain(mixed_table[:20]))


def test_feature_importances_are_mean_absolute_contributions():
    stack = StackingRegressor([("trees", LGBMRegressor(**LIGHTGBM))], cv=2).fit(X, Y)
    for table in (X, X.assign(a=X.c, c=X.a)):
        magnitudes = stack.refit(table, Y).explain(table).iloc[:, :-1].abs().mean()
        np.testing.assert_allclose(stack.feature_importances_, magnitudes / magnitudes.sum())
    assert stack.feature_importances_.argmax() == 2


def test_saved_and_pickled_stacks_hold_no_training_row(tmp_path):
    stack = StackingRegressor([("ridge", Ridge())], cv=2).fit(X, Y)
    pickled = pickle.dumps(stack)
    stack.save(tmp_path / "model")
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for value in X.to_numpy().ravel():
        assert value.tobytes() not in pickled + saved
        assert repr(float(value)).encode() not in saved
    assert pickle.loads(pickled).feature_importances_.argmax() == 0


@pytest.mark.parametrize("is_classifier", [False, True])
def test_single_lightgbm_member_is_its_tree_shap_times_its_weight(is_classifier):
    stack_class = StackingClassifier if is_classifier else StackingRegressor
    model = (LGBMClassifier if is_classifier else LGBMRegressor)(**LIGHTGBM, learning_rate=1.0)
    stack = stack_class([("trees", model)], cv=2).fit(X, Y > 0 if is_classifier else Y)
    expected = stack.weights_.iloc[0] * stack.estimators_[0].predict(X, pred_contrib=True)
    result = stack.explain(X)
    np.testing.assert_allclose(result.iloc[:, :-1], expected[:, :-1], atol=1e-10)
    outputs = stack.decision_function(X) if is_classifier else stack.predict(X)
    np.testing.assert_allclose(result.sum(axis=1), outputs, rtol=0, atol=1e-7)


@pytest.mark.parametrize("model", [Ridge(), Lasso(0.05)])
def test_linear_member_has_exact_terms(model):
    stack = StackingRegressor([("model", model)], cv=2).fit(X, Y)
    expected = stack.weights_.iloc[0] * stack.estimators_[0].coef_ * (X - X.mean())
    np.testing.assert_allclose(assert_additive(stack, X).iloc[:, :-1], expected, atol=1e-12)


def test_general_path_gives_exact_shapley_values_of_pairwise_interactions():
    def compute_formula(t):
        return t.a * t.b + np.sin(t.c) * t.a + t.b**2

    stack = fit_formula(compute_formula)
    create_references = partial(stack._fitted.background.create_references, stack._fitted.schema)
    # The row to explain, and then the rows on which the contributions are centered.
    rows, expected = np.vstack([X[:1], create_references(64).to_matrix()]), np.zeros((65, 4))
    references = create_references(16).to_matrix()
    for order in itertools.permutations(range(4)):
        mixed = SimpleNamespace(**dict(zip(X, references.T[:, :, None], strict=True)))
        for index in order:
            before = compute_formula(mixed).mean(axis=0)
            setattr(mixed, X.columns[index], rows[None, :, index])
            expected[:, index] += (compute_formula(mixed).mean(axis=0) - before) / math.factorial(4)
    result = assert_additive(stack, X[:5])
    np.testing.assert_allclose(result.iloc[0, :-1], expected[0] - expected[1:].mean(0), atol=1e-12)
    assert (result.d == 0).all()


def test_general_path_on_a_wide_table_does_not_depend_on_the_batch():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 43))).add_prefix("x")
    stack = fit_formula(lambda t: np.tanh(t.iloc[:, 1:].to_numpy() @ np.arange(1, 43) / 200), table)
    result = assert_additive(stack, table[:3])
    assert (result.x0 == 0).all() and (result.iloc[:, 1:] != 0).all(axis=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(permutation, "_MIN_SEGMENT_STEPS", 100)
        np.testing.assert_allclose(stack.explain(table[:3]), result, atol=1e-12)


def test_contributions_of_a_rare_large_value_average_to_zero():
    table = X.assign(a=100.0 * (np.arange(len(X)) < 7))
    result = assert_additive(fit_formula(lambda t: t.a + t.b, table), table)
    assert abs(result.a.mean()) < 1  # the 16 references alone give -2.75


def test_general_path_skips_mixtures_without_a_finite_output():
    # With 29 columns, each path has three segments, some of which start at such a mixture.
    table = X.assign(b=X.a - 0.1, **{f"x{index}": X.d for index in range(25)})
    assert_additive(fit_formula(lambda t: np.log(t.a - t.b) + t.c, table), table[:20])


def test_member_that_rejects_mixtures_is_named_and_the_stack_still_saves(tmp_path):
    def require_equal_columns(table):
        if not table.a.equals(table.b):
            raise ValueError("a differs from b")
        return table.a

    stack = fit_formula(require_equal_columns, table := X.assign(b=X.a))
    with pytest.raises(DataError, match=r"Cannot explain model 'formula'.*a differs from b"):
        stack.explain(table)
    stack.save(tmp_path / "model")
    with pytest.raises(AttributeError, match="Cannot explain model 'formula'"):
        _ = stack.feature_importances_


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "poisson"},
        {"final_estimator": {"forest": 0.7, "linear": 0.6}},
        {"final_estimator": DecisionTreeRegressor(max_depth=3)},
        {"final_estimator": Ridge(), "passthrough": True},
        {"strategies": {"forest": "sharded"}},
    ],
    ids=str,
)
def test_regression_contributions_sum_to_the_prediction(options):
    members = [("forest", RandomForestRegressor(3, max_depth=4, random_state=0)), "linear"]
    members += [("trees", LGBMRegressor(**LIGHTGBM, objective="poisson"))]
    stack = StackingRegressor(members, cv=2, **options).fit(X, np.exp(Y / 2))
    assert_additive(stack, pd.concat([X[:20], X[:20] * 30]))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("final_estimator", [None, "average", LogisticRegression()], ids=str)
def test_class_contributions_sum_to_the_log_odds_or_log_probability(class_count, final_estimator):
    members = [("trees", LGBMClassifier(**LIGHTGBM)), ("logistic", LogisticRegression()), "linear"]
    members += [("forest", RandomForestClassifier(3, max_depth=3, random_state=0))]
    members += [("bayes", GaussianNB()), ("margin", RidgeClassifier())]
    labels = pd.qcut(Y, class_count, list("pqr")[:class_count]).astype(str)
    stack, rows = StackingClassifier(members, final_estimator, cv=2).fit(X, labels), X[:20]
    by_class = {label: stack.explain(rows, label) for label in stack.classes_}
    result = assert_additive(stack, rows, stack.classes_[-1])
    assert np.corrcoef(result.a, rows.a)[0, 1] > 0.7
    if class_count == 2:
        pd.testing.assert_frame_equal(by_class["p"], -result)
    else:
        expected = [by_class[label].iloc[i] for i, label in enumerate(stack.predict(rows))]
        np.testing.assert_array_equal(stack.explain(rows), expected)
    with pytest.raises(SettingError, match="class_label must be one of classes_"):
        stack.explain(rows, "z")


def test_arrays_sparse_matrices_and_documents():
    values = (X * (X.abs() > 0.5)).to_numpy()
    members = [("pipeline", make_pipeline(StandardScaler(with_mean=False), Ridge())), "linear"]
    for table in (sparse.csr_array(values), values):
        stack = StackingRegressor(members, "average", cv=2).fit(table, Y)
        result = assert_additive(stack, table[np.flatnonzero(values[:40, 0])])
        assert list(result.columns) == [0, 1, 2, 3, "base_value"]
    lazy = stack.explain(da.from_array(values[:6], chunks=3))
    np.testing.assert_allclose(lazy.compute(), stack.explain(values[:6]))
    documents = np.where(Y > 0, "good price", "bad price").tolist()
    model = make_pipeline(CountVectorizer(), Ridge())
    assert_additive(StackingRegressor([("words", model)], cv=2).fit(documents, Y), documents[:5])


def test_invalid_requests_are_refused(mixed_stack, mixed_table):
    with pytest.raises(SettingError, match="only to a classifier"):
        mixed_stack.explain(mixed_table, 1)
    with pytest.raises(DataError, match="'amount' is missing"):
        mixed_stack.explain(mixed_table.drop(columns="amount"))
    table = X.rename(columns={"d": "base_value"})
    with pytest.raises(DataError, match="named 'base_value'"):
        fit_formula(lambda t: t.a, table).explain(table)
