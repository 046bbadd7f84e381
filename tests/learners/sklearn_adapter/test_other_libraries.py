import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from dask_ml.linear_model import LinearRegression
from dask_ml.wrappers import Incremental, ParallelPostFit
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import Ridge, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from daskstack import StackingClassifier, StackingRegressor
from tests.samples import make_mixed_table


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    kind = pd.Categorical(rng.choice(list("abc"), 400), categories=list("cab"))
    X = pd.DataFrame({"x": rng.normal(size=400), "kind": kind})
    return X, X["x"] + 3 * (X["kind"] == "c")


def make_stack(model, stack_class=StackingRegressor, cv=2):
    return stack_class([("model", model)], "average", cv=cv)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: catboost.CatBoostRegressor(
            10, cat_features=["kind"], silent=True, thread_count=1, allow_writing_files=False
        ),
        lambda: xgboost.XGBRegressor(n_estimators=10, enable_categorical=True, n_jobs=1),
    ],
    ids=["catboost", "xgboost"],
)
def test_booster_accepts_category_dtype(table, make_model):
    X, y = table
    expected = make_model().fit(X, y).predict(X)
    np.testing.assert_allclose(make_stack(make_model()).fit(X, y).predict(X), expected, rtol=1e-6)


def test_prefit_lightgbm_gets_its_training_categories(table):
    X, y = table
    model = lightgbm.LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1).fit(X, y)
    stack = make_stack(model, cv="prefit").fit(X, y)
    np.testing.assert_allclose(stack.predict(X.astype({"kind": str})), model.predict(X))
    assert stack.estimators_ == [model]


@pytest.mark.parametrize(
    "model",
    [ParallelPostFit(Ridge(1e-9)), LinearRegression(solver="newton")],
    ids=["wrapper", "glm"],
)
def test_dask_ml_regressor_accepts_dataframe(table, model):
    X, y = table[0][["x"]], table[1]
    expected = Ridge(1e-9).fit(X, y).predict(X)
    np.testing.assert_allclose(make_stack(model).fit(X, y).predict(X), expected, atol=1e-6)


def test_incremental_classifier_receives_classes(table):
    X, y = table[0][["x"]], table[0]["x"] > 0
    stack = make_stack(Incremental(SGDClassifier(random_state=0)), StackingClassifier)
    expected = SGDClassifier(random_state=0).partial_fit(X, y, [False, True]).predict(X)
    np.testing.assert_array_equal(stack.fit(X, y).predict(X), expected)
    assert stack.stack_method_ == ["predict"]


LIGHTGBM = lightgbm.LGBMClassifier(n_estimators=5, learning_rate=0.5)
XGBOOST = xgboost.XGBClassifier(n_estimators=5, enable_categorical=True)
TEXT_MODELS = {
    "xgboost": XGBOOST,
    "xgboost without categories": xgboost.XGBClassifier(n_estimators=5, enable_categorical=False),
    "xgboost stops early": xgboost.XGBClassifier(n_estimators=5, early_stopping_rounds=2),
    "catboost": catboost.CatBoostClassifier(10),
    "catboost stops early": catboost.CatBoostClassifier(10, early_stopping_rounds=2),
    "catboost declared": catboost.CatBoostClassifier(10, cat_features=["city", "count", 4]),
    "catboost search": GridSearchCV(
        catboost.CatBoostClassifier(10, cat_features=["city"]), {"depth": [2]}, cv=2
    ),
    "lightgbm search": GridSearchCV(LIGHTGBM, {"num_leaves": [4]}, cv=2),
    "lightgbm pipeline": make_pipeline(LIGHTGBM),
    "voting": VotingClassifier([("a", LIGHTGBM), ("b", XGBOOST)], voting="soft"),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_booster_trains_on_text_dates_and_nulls(name):
    X = make_mixed_table(300).drop(columns="y").rename(columns={"amount": "amount [kg]"})
    X["count"] = X["count"].mask(X.index % 9 == 0)
    X["age"] = X["day"] - X["day"].min()
    y = X["city"] == "Lima"

    stack = make_stack(TEXT_MODELS[name], StackingClassifier).fit(X, y)

    assert stack.score(X, y) > 0.95
    # Category codes must not depend on which values a batch contains.
    np.testing.assert_allclose(stack.predict_proba(X[y]), stack.predict_proba(X)[y])
    assert stack.predict(X.assign(city="Quito", size="XL")).shape == (300,)


def test_xgboost_member_keeps_column_names(table):
    X, y = table[0].rename(columns={"x": "x: in m"}), table[1]
    stack = make_stack(xgboost.XGBRegressor(n_estimators=3, enable_categorical=True)).fit(X, y)
    np.testing.assert_allclose(stack.estimators_[0].predict(X), stack.predict(X), rtol=1e-6)
