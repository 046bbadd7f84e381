import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from daskstack import DataError, Files, StackingRegressor

pl = pytest.importorskip("polars")

CONTAINERS = {
    "polars": pl.from_arrow,
    "lazy_polars": lambda table: pl.from_arrow(table).lazy(),
    "table": lambda table: table,
    "record_batch": lambda table: table.combine_chunks().to_batches()[0],
    "stream": lambda table: table.to_reader(max_chunksize=70),
}


def fit_stack(*arguments, **options):
    return StackingRegressor(["linear"], cv=2, n_jobs=1).fit(*arguments, **options)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=200), rng.integers(3, size=200)
    return pa.table(
        {
            "x": pa.array(x, mask=x > 2),
            "city": np.array(["Oslo", "Rome", "Lima"])[codes],
            "size": pa.array(rng.choice(["S", "L"], 200)).dictionary_encode(),
            "day": [dt.date(2024, 1, 1 + i % 28) for i in range(200)],
            "customer": [2**60 + i // 4 if i else None for i in range(200)],
            "y": x + codes,
        }
    )


@pytest.fixture(scope="module")
def expected(table):
    frame = table.to_pandas(integer_object_nulls=True)
    return fit_stack(frame, "y", groups="customer").predict(frame)


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_call_matches_pandas(name, table, expected, tmp_path):
    convert = CONTAINERS[name]
    stack = fit_stack(convert(table), "y", groups="customer")
    np.testing.assert_allclose(stack.predict(convert(table)), expected)
    assert (
        stack.evaluate(convert(table)).to_dict()
        == stack.evaluate(table.to_pandas(integer_object_nulls=True)).to_dict()
    )
    tagged = table.append_column("tags", [[[str(i)] for i in range(200)]])
    keep = ["customer", "day", "size", "tags"]
    stack.predict_to_parquet(convert(tagged), tmp_path / "scores", keep)
    scores = pq.read_table(tmp_path / "scores")
    assert scores.select(keep).to_pylist() == tagged.select(keep).to_pylist()
    np.testing.assert_allclose(scores["prediction"], expected)


@pytest.mark.parametrize("name", ["polars", "table", "record_batch"])
def test_target_and_groups_as_columns_of_values(name, table, expected):
    data, features = CONTAINERS[name](table), CONTAINERS[name](table.select(range(4)))
    stack = fit_stack(features, data["y"], groups=data["customer"])
    np.testing.assert_allclose(stack.predict(features), expected)


def test_unnamed_pandas_index_is_not_a_feature():
    frame = pd.DataFrame({"x": np.arange(20.0), "y": np.arange(20.0)}).sample(
        frac=1, random_state=0
    )
    assert fit_stack(pa.Table.from_pandas(frame), "y").feature_names_in_.tolist() == ["x"]


def test_list_of_files_matches_pandas(table, expected, tmp_path):
    paths = [tmp_path / "z.parquet", tmp_path / "a.parquet"]
    for index, path in enumerate(paths):
        pq.write_table(table.slice(100 * index, 100), path)
    names = list(map(str, paths))
    for index, data in enumerate([paths, names, Files(names, filters=["y > -99"])]):
        stack = fit_stack(data, "y", groups="customer")
        stack.predict_to_parquet(data, output_directory := tmp_path / f"scores-{index}")
        np.testing.assert_allclose(pq.read_table(output_directory)["prediction"], expected)
    assert stack.evaluate(names).to_dict() == stack.evaluate(Files(paths)).to_dict()
    with pytest.raises(DataError, match=r"absent\.parquet does not exist"):
        fit_stack([*names, "absent.parquet"], "y")


def test_list_of_strings_with_target_values_is_documents():
    documents, y = ["short.csv", "much longer.csv"] * 10, [0.0, 1.0] * 10
    stack = StackingRegressor([("text", make_pipeline(CountVectorizer(), Ridge()))], cv=2)
    np.testing.assert_allclose(stack.fit(documents, y).predict(pl.Series(documents)), y, atol=0.2)
