"""Several targets and quantiles through the commands, on worker processes."""

import json

import numpy as np
import pandas as pd

import daskstack
from tests.estimators.test_multi_output import make_table

MODEL = '[models.ridge]\nclass = "sklearn.linear_model.Ridge"\n'


def run_commands(cli, *commands):
    """Return the output of the last command."""
    for command in commands:
        status, output, errors = cli(*command.split())
        assert status == 0, errors
    return output


def test_repeated_target_and_quantile_list_reach_every_command(cli, tmp_path):
    table = make_table()
    table.to_csv(data := tmp_path / "data.csv", index=False, na_rep="NA")
    (config := tmp_path / "stack.toml").write_text(f"quantile = [0.2, 0.8]\ncv = 2\n{MODEL}")
    model, scores = tmp_path / "model", tmp_path / "scores"
    output = run_commands(cli, f"fit {data} --target a --target b --config {config} --out {model}")
    assert "Results for target b, quantile 0.8:" in output
    output = run_commands(
        cli,
        f"refit {model} {data} --overwrite",
        f"predict {model} {data} --out {scores} --keep time",
        f"evaluate {model} {data} --json",
    )
    results = json.loads(output)["outputs"]
    assert list(results) == ["a_0.2", "a_0.8", "b_0.2", "b_0.8"]
    assert results["b_0.2"]["rows"] == table["b"].count()
    frame = pd.read_parquet(scores).sort_values("time")
    expected = daskstack.load(model).predict(table)
    np.testing.assert_allclose(frame[[f"prediction_{name}" for name in results]], expected)
    plan = f"plan {data} --target a --quantile 0.1 --quantile 0.9 --config {config}"
    assert "0.9: ridge" in run_commands(cli, plan)


def test_binary_targets_are_inferred_as_multilabel(cli, tmp_path):
    table = make_table()[["x", "z"]].eval("high = x > 0").assign(far=lambda t: (t.z > 1) * 1)
    table.to_parquet(data := tmp_path / "data.parquet")
    model, scores = tmp_path / "model", tmp_path / "scores"
    run_commands(
        cli,
        f"fit {data} --target high --target far --model linear --cv 2 --out {model}",
        f"predict {model} {data} --out {scores} --threshold 0",
    )
    assert daskstack.load(model).score(table, ["high", "far"]) > 0.95
    assert pd.read_parquet(scores)[["prediction_high", "prediction_far"]].all(axis=None)
