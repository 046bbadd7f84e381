import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold

import daskstack
from daskstack import ColumnFolds, DaskStackError, SpatialFolds, TimeFolds
from daskstack.cli.config import read_config

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
RIDGE = '[models.ridge]\nclass = "sklearn.linear_model.Ridge"\n'


@pytest.fixture
def write_config(tmp_path):
    def write(text):
        (tmp_path / "stack.toml").write_text(text)
        return str(tmp_path / "stack.toml")

    return write


@pytest.fixture
def run_fit(cli, tmp_path, write_config):
    rng = np.random.default_rng(0)
    sales = pd.DataFrame(rng.random((400, 2)), columns=["price", "area"])
    sales = sales.assign(date=pd.date_range("2024", periods=400), units=9 - 5 * sales["price"])
    sales.to_parquet(data := tmp_path / "sales.parquet")

    def run_command(text, *options):
        out = ["--out", tmp_path / "model"]
        return cli("fit", data, "--target", "units", "--config", write_config(text), *out, *options)

    return run_command


def test_documented_example_fits(run_fit, tmp_path):
    status, _, errors = run_fit(re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    assert status == 0, errors
    stack = daskstack.load(tmp_path / "model", allow_pickle=True)
    assert list(stack.named_estimators_) == ["lightgbm", "boosted", "neighbours", "linear"]
    assert stack.leaderboard_["status"][:4].tolist() == ["used"] * 4
    assert (stack.cv, stack.random_state) == (TimeFolds("date", 3, "7D"), 1)
    assert stack.final_estimator_.positive
    assert stack.named_estimators_.neighbours[-1].best_params_ == {"n_neighbors": 5}


def test_monotone_option_adds_to_and_overrides_the_config(run_fit, tmp_path):
    text = "cv = 2\n[models.linear]\n[monotone_constraints]\nprice = -1\narea = 1"
    status, _, errors = run_fit(text, "--monotone", "area=-1", "--monotone", "date=+1")
    assert status == 0, errors
    stack = daskstack.load(tmp_path / "model")
    assert stack.monotone_constraints == {"price": -1, "area": -1, "date": 1}


def test_options_override_config_and_add_models(run_fit, tmp_path):
    text = f'combiner = "best"\n{RIDGE}[folds]\nrule = "time"\ncolumn = "date"'
    options = "--cv", 2, "--combiner", "average", "--model", "lightgbm", "--drop", "date"
    status, _, errors = run_fit(text, *options)
    assert status == 0, errors
    stack = daskstack.load(tmp_path / "model")
    assert stack.cv == TimeFolds("date", 2)
    assert stack.weights_.to_dict() == {"ridge": 0.5, "lightgbm": 0.5}


def test_strategy_option_merges_with_config_strategies(run_fit, tmp_path):
    options = "--model", "lightgbm", "--strategy", "lightgbm=binned", "--drop", "date", "--cv", 2
    status, _, errors = run_fit(RIDGE + 'strategy = "sharded"', *options)
    assert status == 0, errors
    stack = daskstack.load(tmp_path / "model", allow_pickle=True)
    assert stack.strategies == {"ridge": "sharded", "lightgbm": "binned"}


def test_misspelt_key_is_refused_with_documented_message(run_fit):
    status, _, errors = run_fit(RIDGE + "params = { alhpa = 1 }")
    assert status == 2
    assert re.search(r"```text\n(.*?)\n```", PAGE.read_text())[1] in " ".join(errors.split())


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("cv = 0.2", "cv", 0.2),
        ('[folds]\nrule = "column"\ncolumn = "site"', "cv", ColumnFolds("site")),
        ('[folds]\nrule = "spatial"\ncolumns = ["x"]\ncell_size = 2', "cv", SpatialFolds(["x"], 2)),
        ('[folds]\nclass = "sklearn.model_selection.GroupKFold"', "cv", GroupKFold()),
        ("[combiner]\nweights = { a = 0.7, b = 0.3 }", "final_estimator", {"a": 0.7, "b": 0.3}),
        ('[models.first]\nbuiltin = "lightgbm"', "estimators", [("first", "lightgbm")]),
        (RIDGE + 'strategy = "whole"', "strategies", {"ridge": "whole"}),
    ],
)
def test_each_table_maps_to_its_parameter(write_config, text, name, expected):
    assert repr(read_config(write_config(text))[name]) == repr(expected)


def test_list_is_converted_to_tuple(write_config):
    text = '[[models.m.steps]]\nclass = "sklearn.preprocessing.MinMaxScaler"\n'
    ((_, pipeline),) = read_config(write_config(text + "params.feature_range = [1, 3]"))[
        "estimators"
    ]
    assert pipeline.fit_transform([[0], [1]]).tolist() == [[1], [3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('combinr = "best"', "Did you mean 'combiner'"),
        ("[model.ridge]", "Did you mean 'models'"),
        ('[models.ridge]\nclas = "x"', "Did you mean 'class'"),
        (RIDGE + "parms = {}", "Did you mean 'params'"),
        (RIDGE.replace("Ridge", "Rigde"), "Did you mean 'Ridge'"),
        (RIDGE.replace("sklearn.linear_model.", ""), "Use a full path"),
        (RIDGE.replace("sklearn.linear_model", ".."), "Use a full path"),
        (RIDGE.replace(".Ridge", ""), "is not a class"),
        ('[models.m]\nclass = "lightgbm.LGBMRegressor"\nparams.num_leafs = 3', "mean 'num_lea"),
        ('[models.m]\nclass = "xgboost.XGBRegressor"\nparams.max_dept = 3', "mean 'max_depth'"),
        ('[[models.m.steps]]\nclas = "x"', "Did you mean 'class'"),
        ("[models.m]\nsteps = []", "a list of steps"),
        ("[combiner]\nweight = { a = 1 }", "Did you mean 'weights'"),
        ('[folds]\nrule = "tme"', "Did you mean 'time'"),
        ('[folds]\nrul = "time"\ncolumn = "date"', "Did you mean 'rule'"),
        ('[folds]\ncolumn = "date"', "needs a rule"),
        ('[folds]\nrule = "time"\ncolum = "date"', "Did you mean 'column'"),
        ('[folds]\nrule = "time"', "Cannot construct TimeFolds"),
        ('cv = 3\n[folds]\nrule = "column"\ncolumn = "a"', "both cv and"),
        ('passthrough = "false"', "true or false"),
        ('task = "regresion"', "must be 'regression'"),
        ('models = ["lightgbm"]', "must be a table"),
        ("cv = ", "Cannot read"),
    ],
)
def test_invalid_config_is_refused(write_config, text, message):
    with pytest.raises(DaskStackError, match=message):
        read_config(write_config(text))
