"""Fitting and batch scoring on CSV files as other tools write them."""

import numpy as np
import pandas as pd
import pytest

from daskstack import DaskStackError, StackingClassifier, StackingRegressor

ROWS = pd.DataFrame({"x": np.linspace(0, 1, 300), "y": np.linspace(0, 3, 300)})


@pytest.fixture(scope="module")
def stack():
    return StackingRegressor(["linear"], cv=2).fit(ROWS, "y")


def write_csv(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def score_file(stack, path, keep=()):
    stack.predict_to_parquet(path, out := path.with_suffix(""), keep)
    return pd.read_parquet(out)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1E3", "2E3"], ["1E3", "2E3"]),
        (["+447900000001", "+447900000002"], ["+447900000001", "+447900000002"]),
        (["1.50", "2.25"], [1.5, 2.25]),
        (["1.0", "1e+05"], [1.0, 100_000.0]),
    ],
)
def test_kept_column_preserves_identifiers(stack, tmp_path, cells, values):
    path = write_csv(ROWS.assign(id=cells * 150), tmp_path / "new.csv")
    assert score_file(stack, path, ["id"]).id.tolist() == values * 150


def test_long_integers_with_a_null_in_a_later_part_are_read_back_exactly(stack, tmp_path):
    ids = pd.array([*range(2**60, 2**60 + 299), None], "Int64")
    (directory := tmp_path / "new.parts").mkdir()
    for start in (0, 150):
        ROWS.assign(id=ids)[start : start + 150].to_parquet(directory / f"{start}.parquet")
    scores = score_file(stack, directory, ["id"])
    pd.testing.assert_extension_array_equal(scores.id.array, ids)
    np.testing.assert_allclose(scores.prediction, stack.predict(ROWS))


def test_na_in_a_text_target_is_missing_unless_it_could_be_a_class(tmp_path):
    def write_labels(*labels):
        return write_csv(ROWS.assign(y=np.repeat(labels, 100)), tmp_path / f"{labels[0]}.csv")

    stack = StackingClassifier(["linear"], cv=2).fit(
        path := write_labels("none", "NA", "some"), "y"
    )
    assert stack.classes_.tolist() == ["none", "some"]
    assert stack.score(path, "y") == 1
    with pytest.raises(DaskStackError, match="'NA' could be a class or a missing value"):
        stack.fit(path := write_labels("DE", "NA", "FR"), "y")
    stack.set_params(categorical=["y"]).fit(path, "y")
    assert stack.classes_.tolist() == ["DE", "FR", "NA"]
    assert stack.score(path, "y") > 0.95


def test_ambiguous_file_is_read_in_the_date_order_of_training(tmp_path):
    rows = ROWS.assign(x=pd.date_range("2020-01-01", periods=300))
    train = write_csv(rows, tmp_path / "train.csv", date_format="%d/%m/%Y")
    stack = StackingRegressor(["linear"], cv=2).fit(train, "y")
    for name, pattern, day in (("same", "%d/%m/%Y", 64), ("other", "%m/%d/%Y", 20)):
        path = write_csv(rows[day : day + 1], tmp_path / f"{name}.csv", date_format=pattern)
        assert score_file(stack, path).prediction[0] == pytest.approx(rows.y[day], abs=0.05)


def test_categorical_booleans_are_scored_and_a_model_in_the_input_directory_is_ignored(tmp_path):
    rows = ROWS.assign(x=(ROWS.x > 0.5).astype("category"))
    stack = StackingRegressor(["linear"], cv=2).fit(rows, "y")
    (directory := tmp_path / "new.files").mkdir()
    write_csv(rows, directory / "new.csv")
    stack.save(directory / "model")
    np.testing.assert_allclose(score_file(stack, directory).prediction, stack.predict(rows))
