"""Reason codes in batch output."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.pipeline import make_pipeline

from daskstack import StackingRegressor
from daskstack.errors import SettingError, StorageError
from daskstack.stacking.explain import ReasonColumns
from tests.explanations.test_explain import LIGHTGBM, Formula
from tests.samples import make_numeric_table

TABLE = make_numeric_table(120).assign(id=np.arange(120))


@pytest.fixture(scope="module")
def stack():
    stack = StackingRegressor([("trees", LGBMRegressor(**LIGHTGBM))], cv=2, n_jobs=1)
    return stack.fit(TABLE.drop(columns="id"), "y")


@pytest.fixture
def data(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for index in range(3):
        TABLE[40 * index : 40 * (index + 1)].to_parquet(directory / f"{index}.parquet")
    return directory


def assert_largest_contributions(scores, stack, count):
    explanation = stack.explain(TABLE).drop(columns="base_value")
    assert len(scores) == len(TABLE)
    for row in scores.to_dict("records"):
        expected = explanation.loc[row["id"]].sort_values(key=lambda v: -v.abs(), kind="stable")
        for rank, (name, value) in enumerate(expected[:count].items(), 1):
            assert (row[f"reason_{rank}"], row[f"contribution_{rank}"]) == (name, value)


def test_command_writes_the_largest_contributions(stack, data, cli, tmp_path):
    stack.save(model := tmp_path / "model")
    out = tmp_path / "scores"
    status, _, stderr = cli("predict", model, data, "--out", out, "--keep", "id", "--reasons", 2)
    assert status == 0, stderr
    scores = pd.read_parquet(out)
    assert " ".join(scores) == "id prediction reason_1 contribution_1 reason_2 contribution_2"
    assert_largest_contributions(scores, stack, 2)


def test_rerun_resumes_only_with_the_same_reasons(stack, data, tmp_path, monkeypatch):
    out, compute, calls = tmp_path / "scores", ReasonColumns.compute, []

    def fail_in_last_part(*arguments):
        calls.append(1)
        return compute(*arguments) if len(calls) < 3 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ReasonColumns, "compute", fail_in_last_part)
        stack.predict_to_parquet(data, out, "id", reasons=1)
    assert stack.predict_to_parquet(data, out, "id", reasons=1)["parts_scored"] == 1
    assert_largest_contributions(pd.read_parquet(out), stack, 1)
    assert stack.predict_to_parquet(data, out, "id", reasons=1)["parts_scored"] == 0
    with pytest.raises(StorageError, match="overwrite"):
        stack.predict_to_parquet(data, out, "id", reasons=2)


def test_row_without_a_score_has_null_reasons(tmp_path):
    model = make_pipeline(Formula(lambda t: t.a + t.b))
    stack = StackingRegressor([("formula", model)], cv=2).fit(TABLE[["a", "b"]], TABLE.y)
    stack.predict_to_parquet(TABLE[:3].assign(a=[9, np.nan, -9]), tmp_path / "out", reasons=1)
    scores = pd.read_parquet(tmp_path / "out")
    assert scores.isna().to_numpy().tolist() == [[False] * 3, [True] * 3, [False] * 3]
    assert scores.reason_1[[0, 2]].tolist() == ["a", "a"]
    stack.predict_to_parquet(TABLE[:0], tmp_path / "empty", allow_empty=True, reasons=1)
    assert pd.read_parquet(tmp_path / "empty").dtypes.equals(scores.dtypes)


@pytest.mark.parametrize("reasons", [5, -1, 1.5, "3", True])
def test_invalid_reasons_are_refused_before_any_output(stack, reasons, tmp_path):
    with pytest.raises(SettingError, match="reasons must be an integer from 0 to 4"):
        stack.predict_to_parquet(TABLE, tmp_path / "out", reasons=reasons)
    assert not (tmp_path / "out").exists()


def test_kept_column_cannot_have_the_name_of_a_reason(stack, tmp_path):
    with pytest.raises(SettingError, match="keep has 'reason_1'"):
        stack.predict_to_parquet(TABLE.assign(reason_1=0), tmp_path / "out", "reason_1", reasons=1)
