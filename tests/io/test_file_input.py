import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression

import daskstack

CODES = np.arange(1_200) % 12


@pytest.mark.parametrize("is_dictionary", [False, True])
def test_large_integer_categories_stay_distinct(tmp_path, write_file, is_dictionary):
    # Only the second file has a null, and only the first has keys beyond 2^53.
    for index, (offset, null_count) in enumerate([(2**60, 0), (0, 1)]):
        keys = pa.array(offset + CODES, mask=np.arange(len(CODES)) < null_count)
        keys = keys.dictionary_encode() if is_dictionary else keys
        write_file(f"{index}.parquet", {"key": keys, "y": np.sin(CODES + 20.0 * index)})
    stack = daskstack.StackingRegressor(["lightgbm"], cv=2, categorical=["key"], n_jobs=2)
    assert stack.fit(tmp_path, "y").score(tmp_path, "y") > 0.95


def test_large_integer_labels_with_a_null_stay_distinct(write_file):
    labels = pa.array(2**60 + CODES % 2, mask=np.arange(len(CODES)) == 7)
    path = write_file("a.parquet", {"x": CODES % 2, "y": labels})
    stack = daskstack.StackingClassifier([("linear", LogisticRegression())], cv=2).fit(path, "y")
    assert stack.classes_.tolist() == [2**60, 2**60 + 1]


@pytest.mark.parametrize(
    "values",
    [pd.period_range("2024-01", periods=12, freq="M"), pd.interval_range(0, 12)],
    ids=["period", "interval"],
)
def test_pandas_extension_column_scores_equally_from_parquet(tmp_path, values):
    frame = pd.DataFrame({"key": values[CODES]})
    frame.to_parquet(tmp_path / "a.parquet")
    stack = daskstack.StackingRegressor(["lightgbm"], cv=2).fit(frame, np.sin(CODES))

    stack.predict_to_parquet(tmp_path / "a.parquet", tmp_path / "scores", keep=["key"])

    scores = pd.read_parquet(tmp_path / "scores")
    np.testing.assert_allclose(scores["prediction"], stack.predict(frame), rtol=1e-6)
    assert scores["prediction"].nunique() == 12
    assert scores["key"].tolist() == frame["key"].tolist()
