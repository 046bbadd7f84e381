"""Batch output: one row per input row, `keep` columns unchanged, nulls for invalid scores."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from daskstack import DataError, StackingClassifier, StackingRegressor
from tests.fault_injection import make_linear_table, write_files


class NanClassifier(ClassifierMixin, BaseEstimator):
    """Predicts NaN where the column `a` is above 100."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        probability = np.where(X["a"] > 100, np.nan, 1 / (1 + np.exp(-X["a"].clip(-9, 9))))
        return np.c_[1 - probability, probability]


@pytest.fixture(scope="module")
def stack():
    rows = make_linear_table().drop(columns="id")
    return StackingRegressor([("ridge", Ridge())], cv=2, n_jobs=1).fit(rows, "y")


def make_random_keys(rng, row_count):
    integers = rng.integers(2**60, 2**62, row_count)
    # Only some partitions have nanoseconds or nulls, so the parts differ in type.
    nanoseconds = integers // 1_000 * 1_000 + (np.arange(row_count) == row_count - 1)
    has_value = rng.random(row_count) > 0.05
    return {
        "integer": pd.Series(integers, dtype="Int64").where(has_value),
        "unsigned": pd.Series(integers.astype("uint64") * 4),
        "timestamp": pd.Series(pd.to_datetime(nanoseconds, unit="ns")),
        "zoned": pd.Series(pd.to_datetime(integers, unit="ns", utc=True)).where(has_value),
        "duration": pd.Series(pd.to_timedelta(integers, unit="ns")),
        "text": pd.Series(
            rng.choice(["A1", " A1", "A1 ", "", "007", "NA", "é", "e\u0301"], row_count)
        ),
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("container", ["parquet", "dask", "pandas"])
def test_rows_and_kept_columns_equal_the_input(stack, tmp_path, container, seed):
    rng = np.random.default_rng(seed)
    row_count, partition_count = int(rng.integers(1, 200)), int(rng.integers(1, 10))
    keys = make_random_keys(rng, row_count)
    data = rows = make_linear_table(row_count, seed).assign(**keys)
    if container == "parquet":
        data = write_files(rows, tmp_path / "input", partition_count)
    elif container == "dask":
        data = dd.from_pandas(rows, npartitions=partition_count)
    report = stack.predict_to_parquet(data, tmp_path / "output", keep=["a", *keys])
    scores = pd.read_parquet(tmp_path / "output")
    assert report["rows"] == len(scores) == row_count
    for name in ("a", *keys):
        assert scores[name].tolist() == rows[name].tolist(), name
    np.testing.assert_allclose(scores["prediction"], stack.predict(rows), rtol=1e-12)


@pytest.mark.parametrize("is_feature", [False, True])
def test_kept_csv_column_preserves_spaces(tmp_path, is_feature):
    rows = make_linear_table().assign(key=["A1", " A1", "A1 "] * 200)
    features = rows[["a", "key"] if is_feature else ["a"]]
    stack = StackingRegressor(["shallow"], cv=2, n_jobs=1).fit(features, rows["y"])
    rows.to_csv(tmp_path / "input.csv", index=False)
    stack.predict_to_parquet(tmp_path / "input.csv", tmp_path / "output", keep="key")
    assert pd.read_parquet(tmp_path / "output")["key"].tolist() == rows["key"].tolist()


def test_kept_timestamp_objects_keep_their_nanoseconds(stack, tmp_path):
    keys = pd.Series([pd.Timestamp(10**18 + offset) for offset in range(3)], dtype=object)
    stack.predict_to_parquet(make_linear_table(3).assign(key=keys), tmp_path, keep="key")
    assert pd.read_parquet(tmp_path)["key"].tolist() == keys.tolist()


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["no", "yes"], {}),
        ([3, 20], {"threshold": 0.3}),
        ([False, True], {"final_estimator": LogisticRegression()}),
        (["no", "yes"], {"final_estimator": LinearSVC()}),
    ],
)
def test_nan_from_a_member_gives_null_scores(tmp_path, labels, options):
    rows = make_linear_table()[["a", "b"]]
    stack = StackingClassifier([("member", NanClassifier())], cv=2, n_jobs=1, **options)
    stack.fit(rows, np.array(labels)[(rows["a"] > 0).astype(int)])
    expected = stack.predict(rows.drop(index=5))
    rows.loc[5, "a"] = 1_000.0
    assert stack.predict_to_parquet(rows, tmp_path)["rows_without_score"] == 1
    scores = pd.read_parquet(tmp_path)
    assert scores.loc[5].isna().all()
    assert scores["prediction"].drop(index=5).tolist() == expected.tolist()


def test_input_rewritten_after_its_read_is_not_published(stack, tmp_path, monkeypatch):
    rows, path = make_linear_table(50), tmp_path / "input.parquet"
    rows.to_parquet(path)
    stack_class = type(stack._stack)
    predict = stack_class.predict_with_probabilities

    def rewrite_and_predict(*arguments):
        rows[:40].to_parquet(path)
        return predict(*arguments)

    monkeypatch.setattr(stack_class, "predict_with_probabilities", rewrite_and_predict)
    with pytest.raises(DataError, match=r"input\.parquet"):
        stack.predict_to_parquet(path, tmp_path / "output")
    assert not (tmp_path / "output" / "_SUCCESS").exists()


def test_lazy_prediction_accepts_a_series_of_documents():
    documents = pd.Series(
        ["good fine day", "bad awful day"] * 20, index=range(100, 140), name="text"
    )
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    stack = StackingClassifier([("text", model)], cv=2, n_jobs=1).fit(documents, [1, 0] * 20)
    lazy = dd.from_pandas(documents, npartitions=4)
    actual = stack.predict(lazy[lazy.index >= 115]).compute()  # the first partition is empty
    assert actual.index.tolist() == list(range(115, 140))
    assert actual.tolist() == stack.predict(documents[15:]).tolist()


@pytest.mark.parametrize(
    "names", [[0.5, 1.5], [("x", 1), ("x", 2)], pd.date_range("2024", periods=2)]
)
def test_non_string_column_names_work_in_lazy_and_batch_prediction(tmp_path, names):
    rows = make_linear_table()
    frame = rows[["a", "b"]].set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    stack = StackingRegressor([("ridge", Ridge())], cv=2, n_jobs=1).fit(frame, rows["y"])
    expected = stack.predict(frame)
    np.testing.assert_allclose(
        stack.predict(dd.from_pandas(frame, npartitions=3)).compute(), expected
    )
    stack.predict_to_parquet(frame, tmp_path, keep=[names[0]])
    np.testing.assert_allclose(pd.read_parquet(tmp_path), np.c_[rows["a"], expected])
