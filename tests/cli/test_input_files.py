"""Other tools' files, invalid values and oversized input, through the commands."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import Ridge

import daskstack
from daskstack import DaskStackError, StackingRegressor, limits
from daskstack.learners.builtin import NAMES
from tests.fault_injection import make_linear_table

QUICK = "--model=shallow", "--cv=2"


def make_sales_table(rows=400):
    frame = make_linear_table(rows)
    day = pd.Timestamp("2024-01-13") + pd.to_timedelta(frame["id"] % 300, "D")
    shop = np.array(["007", "7", "nord-é"])[frame["id"] % 3]
    price = (frame["a"] * 900 + 5_000).round(2)
    y = frame["a"] + (shop == "007") * 3 + frame["id"] % 300 / 100
    return pd.DataFrame({"id": frame["id"], "price": price, "day": day, "shop": shop, "y": y})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    StackingRegressor(["shallow"], cv=2, n_jobs=1).fit(
        make_sales_table().drop(columns="id"), "y"
    ).save(directory)
    return directory


def is_nested_or_binary(kind):
    return pa.types.is_nested(kind) or "binary" in str(kind)


def test_every_public_parquet_file_is_read_or_refused_by_column(cli, shared_data, tmp_path):
    files = sorted((shared_data / "parquet-testing").glob("*.parquet"))
    refused, ambiguous_dates = set(), "alltypes_tiny_pages"  # has text such as 01/13/09
    for file in files:
        # Directory names supply the target, so that every column of the file is a feature.
        for target in range(2):
            (directory := tmp_path / file.stem / f"target={target}").mkdir(parents=True)
            shutil.copy(file, directory)
        # The plan reads as a fit does. An exception that would be a traceback fails the test.
        status, _, message = cli(
            "plan", directory.parent, "--target=target", "--task=regression", *QUICK
        )
        if status:
            names = pq.read_schema(file).names
            assert status == 2 and any(repr(name) in message for name in names), message
            assert ("--categorical" if file.stem == ambiguous_dates else "--drop") in message
            refused.add(file.stem)
    unusable = {f.stem for f in files if any(map(is_nested_or_binary, pq.read_schema(f).types))}
    assert refused == unusable | {"int96_from_spark", ambiguous_dates}


def test_hive_keys_are_fitted_and_kept_as_written(cli, tmp_path):
    rows = make_sales_table()
    pq.write_to_dataset(pa.Table.from_pandas(rows), tmp_path / "rows", partition_cols=["shop"])
    for side_file in ("_SUCCESS", "shop=7/.part-0.parquet.crc"):
        (tmp_path / "rows" / side_file).touch()
    model, out = tmp_path / "model", tmp_path / "scores"
    assert cli("fit", tmp_path / "rows", "--target=y", "--drop=id", *QUICK, "--out", model)[0] == 0
    assert (
        cli("predict", model, tmp_path / "rows", "--keep=id", "--keep=shop", "--out", out)[0] == 0
    )
    scores = pd.read_parquet(out).sort_values("id")
    assert scores["shop"].tolist() == rows["shop"].tolist()
    np.testing.assert_allclose(scores["prediction"], daskstack.load(model).predict(rows))
    by_shop = scores.groupby("shop")["prediction"].mean()
    assert by_shop["007"] - by_shop["7"] > 2


CSV_VARIANTS = {
    "clean": lambda rows: rows.to_csv(index=False),
    "windows": lambda rows: "\ufeff" + rows.to_csv(index=False, lineterminator="\r\n"),
    "german": lambda rows: rows.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american": lambda rows: rows.assign(price=rows["price"].map("{:,.2f}".format)).to_csv(
        index=False, date_format="%m/%d/%Y"
    ),
    "blank": lambda rows: rows.to_csv(index=False).replace("\n7,", "\n  \n7,") + ",,,,\n",
    "title": lambda rows: "Sales 2024\n\n" + rows.to_csv(index=False, sep="\t") + "\n\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_scores(cli, model, tmp_path, variant):
    (tmp_path / "new.csv").write_bytes(CSV_VARIANTS[variant](make_sales_table()).encode())
    assert cli("predict", model, tmp_path / "new.csv", "--out", tmp_path / "scores")[0] == 0
    scores = pd.read_parquet(tmp_path / "scores")["prediction"]
    np.testing.assert_allclose(
        scores, daskstack.load(model).predict(make_sales_table()), rtol=1e-12
    )


def test_text_in_a_numeric_column_is_refused(cli, model, tmp_path):
    rows = make_sales_table().astype({"price": object})
    rows.loc[250, "price"] = "#DIV/0!"
    rows.to_csv(data := tmp_path / "new.csv", index=False)
    for arguments in (["predict", model, data], ["fit", data, "--target=y", *QUICK]):
        status, _, message = cli(*arguments, "--out", tmp_path / "out")
        assert status == 2 and "'price'" in message and "#DIV/0!" in message
        assert not (tmp_path / "out").exists()


def test_a_row_of_totals_is_not_scored(cli, model, tmp_path):
    (data := tmp_path / "new.csv").write_text(
        make_sales_table().to_csv(index=False) + "Total,2001234.5,,,\n"
    )
    status, _, message = cli("predict", model, data, "--keep=id", "--out", tmp_path / "out")
    assert status == 2 and "Total,2001234.5" in message


@pytest.mark.parametrize("name", NAMES)
def test_infinite_feature_is_treated_as_an_extreme_value(name):
    rows = make_linear_table().drop(columns="id")
    rows.loc[rows["a"].nlargest(3).index, "a"] = np.inf
    rows.loc[rows["a"].nsmallest(3).index, "a"] = -np.inf
    stack = StackingRegressor([name], cv=2, n_jobs=1).fit(rows, "y")
    low, middle, high = stack.predict(pd.DataFrame({"a": [-np.inf, 0, np.inf], "b": 0.0}))
    assert -100 < low < middle - 1 and middle + 1 < high < 100


def test_a_least_squares_model_names_an_infinite_feature():
    rows = make_linear_table().assign(b=lambda rows: rows["b"].mask(rows["id"] == 5, np.inf))
    with pytest.raises(DaskStackError, match="'b'"):
        StackingRegressor([("ridge", Ridge())], cv=2).fit(rows, "y")


@pytest.mark.parametrize("column", ["y", "price"])
def test_an_infinite_target_or_weight_is_refused(cli, tmp_path, column):
    rows = make_sales_table()
    rows.loc[7, column] = np.inf
    rows.to_parquet(data := tmp_path / "rows.parquet")
    status, _, message = cli("plan", data, "--target=y", "--weight=price", *QUICK)
    assert status == 2 and repr(column) in message and "inf" in message


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        (["--target=receipt"], limits.MAX_CLASSES),
        (["--target=id", "--task=classification"], limits.MAX_CLASSES),
        (["--target=y", "--fold-column=id"], limits.MAX_FOLDS),
        (["--target=y", "--cv=1001"], limits.MAX_FOLDS),
    ],
)
def test_identifier_as_target_or_fold_exceeds_a_limit(cli, tmp_path, options, limit):
    rows = make_sales_table(3_000).assign(receipt=lambda rows: "r" + rows["id"].astype(str))
    rows.to_parquet(data := tmp_path / "rows.parquet")
    status, _, message = cli("fit", data, *options, "--out", tmp_path / "model")
    assert status == 2 and f"{limit:,}" in message


def test_too_many_columns_are_refused():
    with pytest.raises(DaskStackError, match=f"limit is {limits.MAX_COLUMNS:,}"):
        StackingRegressor().fit(np.zeros((10, limits.MAX_COLUMNS + 1)), np.arange(10.0))
