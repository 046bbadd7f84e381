"""Date text is a date to the built-in models, and remains text to a user's estimator."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from daskstack import DaskStackError, StackingRegressor

TIMES = pd.Series(pd.date_range("2024-01-01", periods=900, freq="9h"))
WEEKEND = (TIMES.dt.day_of_week >= 5).to_numpy(float)


def fit_stack(text, **options):
    table = dd.from_pandas(pd.DataFrame({"when": text, "y": WEEKEND})[:600], 3)
    return StackingRegressor(["lightgbm"], cv=2, **options).fit(table, "y")


@pytest.mark.parametrize("pattern", ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ"])
def test_later_dates_are_predicted_from_frames_and_files(pattern, tmp_path):
    text = TIMES.dt.strftime(pattern).mask(TIMES.index < 5)
    stack, later = fit_stack(text), pd.DataFrame({"when": text[600:]})
    predicted = stack.predict(later)
    np.testing.assert_allclose(predicted, WEEKEND[600:], atol=0.3)
    np.testing.assert_array_equal(stack.predict(later.apply(pd.to_datetime)), predicted)
    later.to_parquet(tmp_path / "later.parquet", index=False)
    later.to_csv(tmp_path / "later.csv", index=False)
    for extension in ("parquet", "csv"):
        stack.predict_to_parquet(tmp_path / f"later.{extension}", tmp_path / extension)
        np.testing.assert_allclose(pd.read_parquet(tmp_path / extension).prediction, predicted)
    with pytest.raises(DaskStackError, match=r"'when' should hold dates.*'soon'"):
        stack.predict(pd.DataFrame({"when": ["soon"]}))


@pytest.mark.parametrize("invalid_value", ["unknown", "2024-02-30"])
def test_invalid_date_is_refused_unless_the_column_is_categorical(invalid_value):
    text = TIMES.dt.strftime("%Y-%m-%d")
    text[599] = invalid_value
    with pytest.raises(DaskStackError, match=f"'when' seems to hold dates.*'{invalid_value}'"):
        fit_stack(text)
    stack = fit_stack(text, categorical=["when"])
    assert len(set(stack.predict(pd.DataFrame({"when": [*text[700:], "soon"]})))) == 1


def test_a_users_estimator_gets_the_text_itself():
    month = FunctionTransformer(lambda text: text.str[5:7].astype(int).to_frame())
    model = make_pipeline(make_column_transformer((month, "when")), Ridge(1e-9))
    X = pd.DataFrame({"when": TIMES.dt.strftime("%Y-%m-%d")})
    stack = StackingRegressor([("month", model)], cv=2).fit(X, TIMES.dt.month)
    np.testing.assert_allclose(stack.predict(X), TIMES.dt.month, atol=1e-6)
