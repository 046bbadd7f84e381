"""What a fitted stack remembers: column names, roles, its loss and scikit-learn's configuration."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import daskstack
from daskstack import DaskStackError, SettingError, StackingRegressor

X = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)), columns=["a", "b"])
Y = 4 * X["b"] + X["a"] ** 2
ROW = np.arange(120)


def wrap_estimator(estimator, **parameters):
    return StackingRegressor([("member", estimator)], "average", cv=2, **parameters)


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize(("fit_output", "later"), [("pandas", "default"), ("default", "pandas")])
def test_predictions_use_sklearn_config_of_fit(fit_output, later, on_cluster, tmp_path, request):
    if on_cluster:
        request.getfixturevalue("client")
    # The second step works only with a DataFrame, or only with an array.
    steps = {
        "pandas": make_column_transformer(("passthrough", ["b"])),
        "default": FunctionTransformer(lambda array: array[:, 1:]),
    }
    pipeline = make_pipeline(StandardScaler(), steps[fit_output], Ridge())
    with sklearn.config_context(transform_output=fit_output):
        expected = clone(pipeline).fit(X, Y).predict(X)
        wrap_estimator(pipeline).fit(X, Y).save(tmp_path / "model")

    with sklearn.config_context(transform_output=later):
        stack = daskstack.load(tmp_path / "model", allow_pickle=True)
        stack.predict_to_parquet(X, tmp_path / "scores")
        predictions = [
            stack.predict(X),
            stack.predict(dd.from_pandas(X, 2)).compute(),
            pd.read_parquet(tmp_path / "scores")["prediction"],
            np.ravel(stack.transform(X)),
            stack.refit(X, Y).predict(X),
        ]
        rmse = stack.evaluate(X, Y).measures.at["stack", "rmse"]
        assert sklearn.get_config()["transform_output"] == later
    np.testing.assert_allclose(predictions, [expected] * 5)
    assert rmse == pytest.approx(root_mean_squared_error(Y, expected))


@pytest.mark.parametrize(("name", "values"), [("sample_weight", ROW % 2), ("groups", ROW // 6)])
def test_refit_requires_arrays_that_fit_got(name, values, tmp_path):
    stack = wrap_estimator(Ridge()).fit(X, Y, **{name: values})
    expected = stack.predict(X)
    stack.save(tmp_path)
    for candidate in (stack, daskstack.load(tmp_path)):
        with pytest.raises(SettingError, match=f"refit needs {name}"):
            candidate.refit(X, Y)
        np.testing.assert_allclose(candidate.refit(X, Y, **{name: values}).predict(X), expected)


@pytest.mark.parametrize("name", ["sample_weight", "groups"])
def test_refit_requires_columns_that_fit_got(name):
    stack = wrap_estimator(Ridge()).fit(X.assign(extra=1 + ROW // 6), Y, **{name: "extra"})
    with pytest.raises(DaskStackError, match="'extra'"):
        stack.refit(X, Y)


def test_refit_refuses_changed_loss():
    stack = wrap_estimator(Ridge(), loss="quantile", quantile=0.9).fit(X, Y)
    with pytest.raises(SettingError, match="loss has changed"):
        stack.set_params(quantile=0.1).refit(X, Y)


def test_evaluate_segments_by_combinations():
    stack = wrap_estimator(Ridge()).fit(X, Y)
    city = np.array(["Oslo", "Rome", None])[ROW % 3]
    frame = X.assign(y=Y, city=city, floor=8 + ROW % 4)
    result = stack.evaluate(dd.from_pandas(frame, 3), "y", by=["city", "floor"])
    groups = frame.fillna("(missing)").astype({"floor": str}).groupby(["city", "floor"])
    expected = {
        key: root_mean_squared_error(rows["y"], stack.predict(rows)) for key, rows in groups
    }
    assert result.segments.index.names == ["city", "floor"]
    assert result.segments["rmse"].to_dict() == pytest.approx(expected)
    assert '["Oslo", "8"]' in result.to_dict()["segments"]
    with pytest.raises(DaskStackError, match="by takes a column name"):
        stack.evaluate(frame, "y", by=frame["city"])


@pytest.mark.parametrize(
    "names",
    [
        pd.MultiIndex.from_product([["price"], ["mean", "store", "target"]]),
        pd.Index([0.25, 0.5, 0.75]),
        pd.date_range("2024-01-01", periods=3),
    ],
    ids=["tuple", "float", "date"],
)
def test_column_names_of_any_hashable_type(names):
    frame = pd.DataFrame({"x": X["b"], "store": ROW % 3, "y": Y}).set_axis(names, axis=1)
    features, y = frame.iloc[:, :2], frame.iloc[:, 2]
    stack = wrap_estimator("linear", categorical=[names[1]]).fit(features, y)
    assert stack.score(features, y) > 0.7
    assert stack.get_feature_names_out().tolist() == ["stackingregressor_member"]
    assert len(stack.evaluate(features, y, by=names[1]).segments) == 3
