import numpy as np
import pytest
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from daskstack.trees import Forest, from_sklearn

REGRESSORS = [
    tree.DecisionTreeRegressor(),
    tree.DecisionTreeRegressor(max_leaf_nodes=40),
    tree.DecisionTreeRegressor(min_impurity_decrease=1e9),
    tree.DecisionTreeRegressor(ccp_alpha=0.01),
    tree.DecisionTreeRegressor(max_depth=3, criterion="absolute_error"),
    tree.ExtraTreeRegressor(),
    ensemble.RandomForestRegressor(4),
    ensemble.RandomForestRegressor(4, min_samples_leaf=5),
    ensemble.ExtraTreesRegressor(4),
    ensemble.ExtraTreesRegressor(4, max_depth=9),
    ensemble.GradientBoostingRegressor(n_estimators=6),
    ensemble.GradientBoostingRegressor(n_estimators=3, max_depth=None, init="zero"),
    ensemble.GradientBoostingRegressor(n_estimators=6, loss="huber", subsample=0.5),
    ensemble.GradientBoostingRegressor(n_estimators=6, loss="quantile"),
    ensemble.HistGradientBoostingRegressor(max_iter=6),
    ensemble.HistGradientBoostingRegressor(max_iter=6, loss="poisson"),
    ensemble.HistGradientBoostingRegressor(max_iter=6, loss="gamma"),
    ensemble.HistGradientBoostingRegressor(max_iter=2, max_leaf_nodes=700, min_samples_leaf=1),
]
CLASSIFIERS = [
    tree.DecisionTreeClassifier(class_weight="balanced", max_depth=6),
    tree.ExtraTreeClassifier(),
    ensemble.RandomForestClassifier(4),
    ensemble.RandomForestClassifier(4, max_leaf_nodes=300),
    ensemble.ExtraTreesClassifier(4),
    ensemble.GradientBoostingClassifier(n_estimators=4),
    ensemble.HistGradientBoostingClassifier(max_iter=4),
]


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def fit(model, X, y):
    model = clone(model).set_params(random_state=0)
    if not model.__sklearn_tags__().input_tags.allow_nan:
        X = np.nan_to_num(X)
    return model.fit(X, y), X


@pytest.mark.parametrize("model", REGRESSORS, ids=str)
def test_regressors(assert_matches, table, model):
    model, X = fit(model, table[0], np.abs(table[1]))
    assert_matches(from_sklearn(model), model.predict, X)


@pytest.mark.parametrize("cuts", [[1], [0, 2, 4]], ids=["binary", "multiclass"])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=str)
def test_classifiers(assert_matches, table, model, cuts):
    model, X = fit(model, table[0], np.digitize(table[1], cuts))
    first = 1 if len(cuts) == 1 else 0
    assert_matches(from_sklearn(model), lambda rows: model.predict_proba(rows)[:, first:], X)


@pytest.mark.parametrize("model", CLASSIFIERS[:-1], ids=str)
def test_descend_kernel_with_several_outputs(assert_matches, table, model, monkeypatch):
    monkeypatch.setattr(Forest, "method", "descend")
    model, X = fit(model, table[0], np.digitize(table[1], [0, 2, 4]))
    assert_matches(from_sklearn(model), model.predict_proba, X)


def test_exponential_loss(assert_matches, table):
    model = ensemble.GradientBoostingClassifier(n_estimators=4, loss="exponential")
    model, X = fit(model, table[0], table[1] > 0)
    assert_matches(from_sklearn(model), lambda rows: model.predict_proba(rows)[:, 1], X)


@pytest.mark.parametrize("sign", [1, -1])
def test_degenerate_chain_tree(assert_matches, sign):
    X = sign * np.arange(450.0)[:, None]
    model = tree.DecisionTreeClassifier().fit(X, np.arange(450) % 2)
    assert model.get_depth() > 400
    assert_matches(from_sklearn(model), lambda rows: model.predict_proba(rows)[:, 1], X)


@pytest.mark.parametrize("model", REGRESSORS + CLASSIFIERS, ids=str)
def test_accepts_what_the_library_accepts(table, model):
    model, X = fit(model, np.nan_to_num(table[0][:60]), 1 + (table[1][:60] > 0))
    forest = from_sklearn(model)
    for value, accepted in ((np.nan, forest.accepts_nan), (np.inf, forest.accepts_inf)):
        X[0, 0] = value
        if accepted:
            model.predict(X)
        else:
            with pytest.raises(ValueError, match=r"NaN|infinity"):
                model.predict(X)


def test_other_estimators_are_not_converted(table):
    class Subclass(tree.DecisionTreeRegressor):
        pass

    X, y = np.nan_to_num(table[0][:100]), table[1][:100]
    for model in (
        None,
        Ridge().fit(X[:, :1], y),
        Subclass().fit(X, y),
        ensemble.RandomForestRegressor(),
        ensemble.HistGradientBoostingRegressor(),
        ensemble.RandomForestRegressor(2).fit(X, np.column_stack([y, y])),
        ensemble.RandomForestClassifier(2).fit(X, np.column_stack([y > 0, y > 1])),
        ensemble.RandomForestClassifier(2).fit(X, np.zeros(100)),
        ensemble.GradientBoostingRegressor(n_estimators=2, init=Ridge()).fit(X[:, :1], y),
        ensemble.HistGradientBoostingRegressor(max_iter=2, categorical_features=[5]).fit(X, y),
    ):
        assert from_sklearn(model) is None
