import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from daskstack import DaskStackError, Files, StackingClassifier, StackingRegressor
from tests.samples import from_partitions, make_mixed_table, make_numeric_table, partition_at


def make_lightgbm_stack():
    return StackingRegressor(
        [("boosted", LGBMRegressor(n_estimators=30, min_child_samples=5))], cv=2
    )


def make_linear_table(rows=300):
    """The target is exactly linear, so a prediction on the wrong row has a nonzero error."""
    table = make_numeric_table(rows).drop(columns="y")
    table.index = np.random.default_rng(0).integers(20, size=rows)
    return table, 3 * table.a - table.b


@pytest.mark.parametrize(
    "target_form", ["same frame", "other partitions", "dask array", "pandas", "list"]
)
def test_predictions_stay_with_their_rows_under_a_repeating_index(client, target_form):
    table, y = make_linear_table()
    frame = partition_at(table.assign(y=y), [10, 10, 170])
    target = {
        "same frame": frame["y"],
        "other partitions": partition_at(y.to_frame("y"), [100, 250])["y"],
        "dask array": da.from_array(y.to_numpy(), chunks=77),
        "pandas": y,
        "list": y.tolist(),
    }[target_form]
    stack = StackingRegressor([("ridge", Ridge(1e-9))], cv=2).fit(frame.drop(columns="y"), target)
    np.testing.assert_allclose(stack.oof_predictions_.compute()[:, 0], y, atol=1e-6)
    lazy = stack.predict(frame)
    assert lazy.npartitions == frame.npartitions
    pd.testing.assert_series_equal(lazy.compute(), y, check_names=False, atol=1e-6)


def test_features_and_target_of_one_parquet_read_are_aligned(client, tmp_path):
    table, y = make_linear_table(1200)
    wide = table.assign(y=y, **{f"pad{n}": 0.0 for n in range(20)}).reset_index(drop=True)
    dd.from_pandas(wide, npartitions=12).to_parquet(tmp_path, write_index=False)
    frame = dd.read_parquet(tmp_path)
    stack = StackingRegressor([("ridge", Ridge(1e-9))]).fit(frame[list("abcd")], frame["y"])
    np.testing.assert_allclose(stack.oof_predictions_.compute()[:, 0], y, atol=1e-6)


def test_a_target_that_cannot_be_aligned_is_refused(client):
    table, y = make_linear_table()
    stack, X = StackingRegressor([("ridge", Ridge())]), partition_at(table, [100])
    with pytest.raises(DaskStackError, match="300 rows and the target has 299"):
        stack.fit(X, y[1:])
    with pytest.raises(DaskStackError, match="index of the target differs"):
        stack.fit(X, partition_at(y[::-1].to_frame("y"), [50])["y"])
    with pytest.raises(DaskStackError, match="shuffle"):
        stack.fit(dd.from_pandas(table, 3, sort=False).shuffle("a"), y.to_numpy())


@pytest.mark.parametrize("change", ["shuffled", "persisted", "centred", "sorted"])
def test_frames_whose_partitions_depend_on_each_other(client, change):
    table, y = make_linear_table()
    frame = dd.from_pandas(table.assign(y=y).reset_index(drop=True), npartitions=5)
    frame = {
        "shuffled": lambda: frame.shuffle("c"),
        "persisted": frame.persist,
        "centred": lambda: frame.assign(d=frame.d - frame.d.mean()),
        "sorted": lambda: frame.sort_values("c"),
    }[change]()
    stack = StackingRegressor([("ridge", Ridge(1e-9))], cv=2).fit(frame, "y")
    actual, expected = stack.oof_predictions_.compute()[:, 0], frame.y.compute().to_numpy()
    if change == "shuffled":
        actual, expected = np.sort(actual), np.sort(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_arrays_in_give_arrays_out(client):
    table, y = make_linear_table()
    X = da.from_array(table.to_numpy(), chunks=(70, 2))
    stack = StackingRegressor([("ridge", Ridge(1e-9))]).fit(X, da.from_array(y.to_numpy(), 110))
    assert stack.predict(X).chunks == (X.chunks[0],)
    np.testing.assert_allclose(stack.predict(X).compute(), y, atol=1e-6)
    np.testing.assert_allclose(stack.transform(X).compute()[:, 0], y, atol=1e-6)
    assert not hasattr(stack, "feature_names_in_")


def test_columns_are_matched_by_name_and_a_missing_one_is_named():
    table = make_mixed_table()
    stack = make_lightgbm_stack().fit(table, "y")
    other = table[table.columns[::-1]].assign(extra=[[1]] * len(table))
    np.testing.assert_array_equal(stack.predict(other), stack.predict(table))
    np.testing.assert_array_equal(
        stack.predict(partition_at(other, [9])).compute(), stack.predict(table)
    )
    for X in (table, partition_at(table, [9])):
        with pytest.raises(DaskStackError, match="'city' is missing"):
            stack.predict(X.drop(columns="city"))


def test_categories_are_matched_by_value_and_an_unseen_one_counts_as_missing(client):
    table = make_mixed_table()
    halves = [table[:300].copy(), table[300:].copy()]
    for half, order in zip(halves, (1, -1), strict=True):
        half["city"] = pd.Categorical(half.city, ["007", "Lima", "Oslo", "Pune"][::order])
    stack = make_lightgbm_stack().fit(from_partitions(halves), "y")
    expected = make_lightgbm_stack().fit(table, "y").predict(table)
    np.testing.assert_allclose(stack.predict(table), expected, atol=1e-12)
    unseen, missing = table.assign(city="Quito"), table.assign(city=None)
    np.testing.assert_array_equal(stack.predict(unseen), stack.predict(missing))
    assert not np.allclose(stack.predict(unseen), stack.predict(table))


class DtypeRecorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.dtypes_ = X.dtypes.astype(str).to_dict()
        return self

    def predict(self, X):
        assert X.dtypes.astype(str).to_dict() == self.dtypes_
        assert list(X.columns) == list(self.dtypes_)
        return (X["city"] == "Quito").to_numpy(float) + (X["size"] == "XL").to_numpy(float)


def test_an_estimator_gets_the_input_columns_with_stable_dtypes(client):
    table = make_mixed_table()
    with_nulls = table[300:].assign(count=lambda t: t["count"].where(t["count"] > 0))
    stack = StackingRegressor([("custom", DtypeRecorder())], "average")
    stack.fit(from_partitions([table[:300], with_nulls]), "y")
    assert stack.named_estimators_.custom.dtypes_ == {
        "amount": "float64",
        "count": "float64",
        "city": "str",
        "size": "category",
        "flag": "bool",
        "day": "datetime64[us]",
    }
    new = table[:3].assign(city=["Quito", "Oslo", None], size=["XL", "XL", "S"])
    assert stack.predict(dd.from_pandas(new, 2)).compute().tolist() == [2, 1, 0]


def test_text_with_nulls_reaches_scikit_learns_encoders(client):
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city", "size"]))
    table, model = make_mixed_table(), make_pipeline(encode, Ridge())
    stack = StackingRegressor([("custom", model)], "average").fit(dd.from_pandas(table, 3), "y")
    np.testing.assert_allclose(stack.predict(table), model.fit(table, table.y).predict(table))


def test_a_list_of_documents_reaches_a_text_pipeline():
    documents, y = ["red apple", "green apple", "red brick", "grey brick"] * 10, [0, 0, 1, 1] * 10
    stack = StackingRegressor([("words", make_pipeline(CountVectorizer(), Ridge(1e-6)))])
    prediction = stack.fit(documents, y).predict(["apple green", "brick red"])
    np.testing.assert_allclose(prediction, [0, 1], atol=1e-3)


def test_empty_partitions_and_all_null_first_files_change_nothing(client, tmp_path):
    table = make_mixed_table()
    table.loc[:49, ["city", "amount", "day"]] = None
    first = table[:50].assign(city=None, amount=None, day=None)
    partitions = [table[:0], first, table[50:50], table[50:]]
    for number, partition in enumerate(partitions):
        partition.to_parquet(tmp_path / f"part-{number}.parquet", index=False)
    clean = make_lightgbm_stack().fit(table, "y").predict(table)
    for X in (
        from_partitions(partitions),
        from_partitions(partitions[:3] + [table[50:][n : n + 25] for n in range(0, 550, 25)]),
        tmp_path,
    ):
        np.testing.assert_allclose(
            make_lightgbm_stack().fit(X, "y").predict(table), clean, atol=1e-12
        )
    lazy = make_lightgbm_stack().fit(table, "y").predict(from_partitions(partitions))
    np.testing.assert_array_equal(lazy.compute(), clean)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.rename(columns={"y": "yy"}), {}, "no column 'y'. Did you mean 'yy'"),
        (lambda t: t[:0], {}, "no rows"),
        (lambda t: t.assign(y=np.nan), {}, "empty in every row"),
        (lambda t: t.assign(y=np.inf), {}, "infinity"),
        (lambda t: t.assign(y="high"), {}, "should hold numbers, but holds 'high'"),
        (lambda t: t[["y"]], {}, "No feature"),
        (lambda t: t.assign(tags=[["a"]] * len(t)), {}, "--drop tags"),
        (lambda t: t.assign(g=t.a > 0), {"groups": "g"}, "only 2 groups"),
        (lambda t: t.assign(w=t.a), {"sample_weight": "w"}, "not negative"),
        (lambda t: t, {"groups": ["a"]}, "Write groups='a'"),
        (lambda t: partition_at(t, [10]), {"sample_weight": ("a",)}, "Write sample_weight='a'"),
        (lambda t: t, {"groups": ["a", "b"]}, "join them into one"),
        (lambda t: t[:9], {"groups": np.zeros((9, 2))}, "join them into one"),
    ],
)
def test_bad_input_is_refused_before_any_training(client, change, options, message):
    untrainable = StackingRegressor([("never", Ridge(alpha="no"))])
    with pytest.raises(DaskStackError, match=message):
        untrainable.fit(change(make_numeric_table()), "y", **options)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_train_rows": 0.5},
        {"max_train_rows": 3},
        {"max_train_rows": np.inf},
        {"random_state": "seven"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(setting):
    with pytest.raises(DaskStackError, match=f"Parameter {next(iter(setting))} must be"):
        StackingRegressor([("ridge", Ridge())], **setting).fit(make_numeric_table(), "y")


def test_labels_that_are_also_names_of_columns_are_labels():
    table = make_numeric_table().drop(columns="y")
    labels = np.where(table.a > table.b, "a", "b").tolist()
    assert StackingClassifier(["linear"], cv=2).fit(table, labels).classes_.tolist() == ["a", "b"]


def test_files_may_not_hide_a_feature_of_a_fitted_stack(tmp_path):
    make_numeric_table().to_parquet(path := tmp_path / "table.parquet")
    stack = StackingRegressor([("ridge", Ridge())]).fit(path, "y")
    for call in (stack.evaluate, stack.refit):
        with pytest.raises(DaskStackError, match="'a' is missing from the columns that Files"):
            call(Files(path, drop=["a"]))


def test_one_class_is_refused():
    with pytest.raises(DaskStackError, match="only one class, 'no'"):
        StackingClassifier().fit(make_numeric_table().assign(y="no"), "y")


def test_one_name_is_accepted_for_a_list_and_an_array_has_no_names(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).random((60, 3)), columns=["size", "note", "y"])
    rows.to_parquet(path := tmp_path / "rows.parquet")
    stack = StackingRegressor([("ridge", Ridge())]).fit(Files(path, "size > 0", drop="note"), "y")
    assert list(stack.feature_names_in_) == ["size"]
    with pytest.raises(DaskStackError, match="'note'"):
        stack.set_params(categorical=["note"]).fit(rows[["size"]].to_numpy(), rows.y)


def test_file_features_keep_their_order_and_are_never_ignored(tmp_path):
    make_numeric_table().to_parquet(path := tmp_path / "table.parquet")
    stack = StackingRegressor([("ridge", Ridge())], cv=2)
    assert list(stack.fit(Files(path, features=["c", "a"]), "y").feature_names_in_) == ["c", "a"]
    with pytest.raises(DaskStackError, match="'c' is listed in features"):
        stack.fit(Files(path, features=["c", "a"]), "y", groups="c")


@pytest.mark.parametrize(
    "names",
    [
        pd.MultiIndex.from_product([["price"], ["mean", "max", "next"]]),
        pd.Index([0.25, 0.5, 0.75]),
        pd.date_range("2024-01-01", periods=3),
    ],
    ids=["tuples", "floats", "dates"],
)
@pytest.mark.parametrize("container", ["pandas", "dask"])
def test_column_names_need_not_be_strings(names, container):
    table = make_numeric_table()[["a", "b", "y"]].set_axis(names, axis=1)
    X, y = table.iloc[:, :2], table.iloc[:, 2]
    stack = StackingRegressor([("ridge", Ridge())], "average", cv=2)
    stack.fit(table if container == "pandas" else dd.from_pandas(table, 2), names[2])
    np.testing.assert_allclose(stack.predict(X.iloc[:, ::-1]), Ridge().fit(X, y).predict(X))


@pytest.mark.parametrize("target", ["same frame", "array"])
def test_a_dask_series_of_documents_reaches_a_text_pipeline(target):
    documents = ["red apple", "green apple", "red brick", "grey brick"] * 10
    table = pd.DataFrame({"text": documents, "y": [0.0, 0.0, 1.0, 1.0] * 10})
    frame = partition_at(table, [7, 7])
    stack = StackingRegressor([("words", make_pipeline(CountVectorizer(), Ridge(1e-6)))])
    stack.fit(frame["text"], frame["y"] if target == "same frame" else table["y"].to_numpy())
    np.testing.assert_allclose(stack.predict(["apple green", "brick red"]), [0, 1], atol=1e-3)
