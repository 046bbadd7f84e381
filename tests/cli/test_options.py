"""Every option changes the result or is refused, and output contains no raw user text."""

import json
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import click
import fsspec
import lightgbm
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import daskstack
from daskstack.cli import main
from daskstack.cli.commands import command
from daskstack.cluster import local_cluster

SECRET = "s3cr3t-t0ken"
CONFIG = '[models.gbdt]\nclass = "lightgbm.LGBMRegressor"\nparams.n_estimators = 5'
BASELINES = {
    "demo": "",
    "fit": "data.parquet --target y --config gbdt.toml --out out",
    "plan": "data.parquet --target y --config gbdt.toml",
    "predict": "model data.parquet --out out",
    "evaluate": "model data.parquet",
    "refit": "model data.parquet --out out",
    "report": "model --out out.html",
}
TOKEN_CASE = (f"--storage-option token={SECRET}", "private://data.parquet --target y --out out")
# (command, option) -> the arguments to add, and the baseline if it is not the command's default.
CASES = {
    ("fit", "--target"): ("--target x",),
    ("fit", "--out"): ("--out other",),
    ("fit", "--filter"): ("--filter 'x > 0'",),
    ("fit", "--storage-option"): (TOKEN_CASE[0], TOKEN_CASE[1] + " --config gbdt.toml"),
    ("fit", "--group"): ("--group store",),
    ("fit", "--time"): ("--time day",),
    ("fit", "--gap"): ("--gap 20", BASELINES["fit"] + " --time day"),
    ("fit", "--space"): ("--space day", BASELINES["fit"] + " --space x --cell-size 0.5"),
    ("fit", "--cell-size"): ("--cell-size 0.5", BASELINES["fit"] + " --space x"),
    ("fit", "--fold-column"): ("--fold-column flag",),
    ("fit", "--cv"): ("--cv 2",),
    ("fit", "--weight"): ("--weight day",),
    ("fit", "--drop"): ("--drop x",),
    ("fit", "--feature"): ("--feature x",),
    ("fit", "--categorical"): ("--categorical store",),
    ("fit", "--monotone"): ("--monotone x=-1",),
    ("fit", "--task"): ("--task classification",),
    ("fit", "--loss"): ("--loss poisson",),
    ("fit", "--power"): ("--power 1.2", BASELINES["fit"] + " --loss tweedie"),
    ("fit", "--quantile"): ("--quantile 0.9", BASELINES["fit"] + " --loss quantile"),
    ("fit", "--threshold"): (
        "--threshold 0.01",
        "data.parquet --target flag --feature x --model linear --cv 2 --out out",
    ),
    ("fit", "--model"): ("--model linear", BASELINES["fit"] + " --cv 2"),
    ("fit", "--combiner"): ("--combiner average",),
    ("fit", "--strategy"): ("--strategy gbdt=whole",),
    ("fit", "--config"): (
        "--config gbdt.toml",
        "data.parquet --target y --model linear --cv 2 --out out",
    ),
    ("fit", "--max-train-rows"): ("--max-train-rows 100",),
    ("fit", "--time-limit"): ("--time-limit 1e-6",),
    ("fit", "--checkpoint"): ("--checkpoint checkpoint",),
    ("fit", "--seed"): ("--seed 1",),
    ("fit", "--overwrite"): ("--overwrite", BASELINES["fit"].replace("out out", "out model")),
    ("plan", "--out"): ("--out model",),
    ("plan", "--overwrite"): ("--overwrite", BASELINES["plan"] + " --out model"),
    ("predict", "--out"): ("--out other",),
    ("predict", "--keep"): ("--keep day",),
    ("predict", "--allow-empty"): ("--allow-empty", BASELINES["predict"] + " --filter 'x > 99'"),
    ("predict", "--overwrite"): ("--overwrite", "model data.parquet --out scores"),
    ("predict", "--reasons"): ("--reasons 1",),
    ("predict", "--json"): ("--json",),
    ("evaluate", "--by"): ("--by flag", BASELINES["evaluate"] + " --by store"),
    ("evaluate", "--json"): ("--json",),
    ("refit", "--out"): ("--out other", "model data.parquet"),
    ("refit", "--checkpoint"): ("--checkpoint checkpoint",),
    ("refit", "--overwrite"): ("--overwrite", "model data.parquet"),
    ("report", "--out"): ("--out other.html",),
}
for name in ("predict", "evaluate", "refit", "report"):
    CASES[name, "--allow-pickle"] = ("--allow-pickle", BASELINES[name].replace("model", "pickled"))
    CASES[name, "--storage-option"] = (TOKEN_CASE[0], "private://" + BASELINES[name])
for name in ("predict", "evaluate", "refit"):
    CASES[name, "--filter"] = ("--filter 'x > 0'",)
for name in ("predict", "evaluate"):
    CASES[name, "--interval"] = ("--interval 0.9",)
    CASES[name, "--threshold"] = ("--threshold 0.1", BASELINES[name].replace("model", "binary"))
for name in ("evaluate", "refit"):
    CASES[name, "--target"] = ("--target day",)
    CASES[name, "--weight"] = ("--weight day",)
    CASES[name, "--group"] = ("--group store",)
CASES["refit", "--group"] = ("--group store", "grouped data.parquet --out out")
for name in ("fit", "plan", "predict", "evaluate", "refit"):
    CASES[name, "--quiet"] = ("--quiet", BASELINES[name] + " -v")
    CASES[name, "--verbose"] = ("--verbose", BASELINES[name] + " -q")
# These need real clusters: see test_command_processes.py and the `cli` fixture.
CLUSTER_OPTIONS = {"--scheduler", "--workers", "--memory-limit", "--dashboard-address"}
OPTIONS = [
    (name, option)
    for name, subcommand in command.commands.items()
    for option in subcommand.params
    if isinstance(option, click.Option)
]


class PrivateFileSystem(LocalFileSystem):
    """The working directory, accessible only with the right token."""

    protocol = "private"
    cachable = False

    def __init__(self, token=None, **options):
        if token != SECRET:
            raise PermissionError("no token")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("private://"))


class FailingRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        raise RuntimeError("first\nsecond\x1b[2J")

    def predict(self, X):
        raise AssertionError


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("template"), np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "store": rng.integers(0, 12, 400)})
    frame["y"] = np.exp(0.5 * frame["x"] + 0.2 * (frame["store"] * 7 % 12))
    frame = frame.assign(day=1 + np.arange(400), flag=frame["x"] + rng.normal(size=400) > 1)
    frame.to_parquet(directory / "data.parquet")
    (directory / "gbdt.toml").write_text(CONFIG)
    for name, estimator, groups in [
        ("pickled", DecisionTreeRegressor(max_depth=2), None),
        ("grouped", Ridge(), frame["store"]),
        ("model", Ridge(), None),
    ]:
        stack = daskstack.StackingRegressor([("member", estimator)], cv=2)
        stack.fit(frame[["x", "y"]], "y", groups=groups).save(directory / name)
    stack.predict_to_parquet(frame[:9], directory / "scores")
    classifier = daskstack.StackingClassifier(["linear"], cv=2)
    classifier.fit(frame[["x", "flag"]], "flag").save(directory / "binary")
    return directory


@pytest.fixture
def run_cli(template_directory, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command on threads, in a copy of the template directory."""
    fsspec.register_implementation("private", PrivateFileSystem, clobber=True)
    no_cluster = SimpleNamespace(open_client=nullcontext)
    monkeypatch.setattr(local_cluster, "configure_cluster", lambda *options: no_cluster)
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))

    def run_command(arguments, reset=False):
        if reset:
            shutil.rmtree(tmp_path / "work")
            monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))
        monkeypatch.setattr("sys.argv", ["daskstack", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def observe_command(run_cli, name, arguments):
    """Return the effects of a command, without timings."""
    status, stdout, _ = run_cli(f"{name} {arguments}", reset=True)
    effects = [status, sorted(path.name for path in Path().iterdir())]
    if name in ("plan", "evaluate", "predict"):
        effects.append([line for line in stdout.splitlines() if "memory" not in line])
    if status == 0 and Path("out").exists() and name == "predict":
        effects.append(pd.read_parquet("out").to_dict())
    elif status == 0 and Path("out").exists():
        stack = daskstack.load("out", allow_pickle=True)
        effects.append(stack.predict(pd.read_parquet("data.parquet")).tolist())
        effects.append(stack.leaderboard_[["loss", "status", "strategy"]].to_json())
    return effects


def test_every_option_has_a_case():
    fit_options = {option.opts[-1] for name, option in OPTIONS if name == "fit"}
    # plan describes the fit that the same options would run; test_command_processes.py runs demo.
    exempt = {
        "plan": fit_options - {"--out", "--overwrite"},
        "demo": {"--out", "--quiet", "--verbose"},
    }
    names = {(name, option.opts[-1]) for name, option in OPTIONS}
    missing = {key for key in names - CASES.keys() if key[1] not in exempt.get(key[0], ())}
    assert {option for _, option in missing} == CLUSTER_OPTIONS


@pytest.fixture(scope="module")
def baseline_effects():
    return {}


@pytest.mark.parametrize(("name", "option"), CASES)
def test_option_changes_result_or_is_refused(name, option, run_cli, baseline_effects):
    added, baseline = (*CASES[name, option], BASELINES[name])[:2]
    # Only these effects are shared, because other commands can print the test's directory.
    if name not in ("fit", "refit") or (name, baseline) not in baseline_effects:
        baseline_effects[name, baseline] = observe_command(run_cli, name, baseline)
    before = baseline_effects[name, baseline]
    after = observe_command(run_cli, name, f"{baseline} {added}")
    assert before != after
    assert 0 in (before[0], after[0]) and after[0] in (0, 2)


@pytest.mark.parametrize("name", ["fit", "plan", "predict", "evaluate", "refit"])
def test_baseline_is_deterministic(name, run_cli):
    first, second = (observe_command(run_cli, name, BASELINES[name]) for _ in range(2))
    assert first == second and first[0] == 0


def test_repeated_or_empty_single_value_is_refused(run_cli):
    for name, option in OPTIONS:
        if not (option.multiple or option.is_flag):
            flag = option.opts[-1]
            status, _, stderr = run_cli(f"{name} {flag} 1 {flag}=2")
            assert (status, stderr) == (2, f"Error: {flag} takes one value, but got 2.\n")
            status, _, stderr = run_cli(f"{name} {flag} ''")
            assert (status, stderr) == (2, f"Error: {flag} needs a value, but got ''.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--strategy gbdt=whole --strategy gbdt=binned", "more than once"),
        ("--storage-option a=1 --storage-option a=2", "more than once"),
        ("--strategy whole", "MODEL=NAME"),
        ("--categorical store --drop store", "no effect"),
        ("--feature x --feature store --drop store", "'store'"),
        ("--task regression --threshold 0.2", "--threshold"),
        ("--task classification --quantile 0.2", "--quantile"),
    ],
)
def test_conflicting_options_are_refused(arguments, message, run_cli):
    status, _, stderr = run_cli(f"fit {BASELINES['fit']} {arguments}")
    assert status == 2 and message in stderr


def test_time_option_keeps_fold_count_of_config(run_cli):
    Path("gbdt.toml").write_text(f"cv = 3\n{CONFIG}")
    assert run_cli(f"fit {BASELINES['fit']} --time day")[0] == 0
    assert daskstack.load("out").cv == daskstack.TimeFolds("day", 3)


def test_features_keep_order_of_options(run_cli):
    assert run_cli(f"fit {BASELINES['fit']} --feature store --feature x")[0] == 0
    assert daskstack.load("out").feature_names_in_.tolist() == ["store", "x"]


def test_repeated_by_segments_by_combinations(run_cli):
    arguments = f"evaluate {BASELINES['evaluate']} --by flag --by store"
    assert ["True", "11"] in [line.split()[:2] for line in run_cli(arguments)[1].splitlines()]
    assert '["True", "11"]' in json.loads(run_cli(f"{arguments} --json")[1])["segments"]


def test_truncated_model_is_reported_and_not_refitted(run_cli, monkeypatch):
    trees, update = [], lightgbm.Booster.update
    # The clock advances by one second per tree.
    monkeypatch.setattr("daskstack.clock.now", lambda: float(len(trees)))
    monkeypatch.setattr(
        lightgbm.Booster,
        "update",
        lambda *args, **kwargs: trees.append(1) or update(*args, **kwargs),
    )
    Path("gbdt.toml").write_text(CONFIG.replace("= 5", "= 1000"))
    _, stdout, _ = run_cli(f"fit {BASELINES['fit']} --time-limit 100")
    (row,) = [line.split() for line in stdout.splitlines() if line.startswith("gbdt")]
    assert "truncated" in row and "truncated gbdt" in stdout

    assert run_cli("report out --out out.html")[0] == 0
    html = Path("out.html").read_text()
    assert "Verdict: training was truncated" in html and ">truncated</td>" in html
    status, _, stderr = run_cli("refit out data.parquet --overwrite")
    assert status == 2 and "'gbdt': time_limit truncated it" in stderr


def test_failed_model_warns_under_quiet(run_cli):
    Path("gbdt.toml").write_text(f'{CONFIG}\n[models.bad]\nclass = "{__name__}.FailingRegressor"')
    status, stdout, stderr = run_cli(f"fit {BASELINES['fit']} -q")
    (line,) = stderr.splitlines()
    assert status == 0 and line.startswith("Warning: ") and "'bad'" in line
    assert "bad failed: RuntimeError: first\\nsecond\\x1b[2J" in stdout


def test_builtin_model_exception_ends_command(run_cli, monkeypatch):
    def raise_error(*args, **kwargs):
        raise RuntimeError(f"\x1b[2J at https://analyst:{SECRET}@localhost/file")

    monkeypatch.setattr("lightgbm.Booster.update", raise_error)
    status, stdout, stderr = run_cli("fit data.parquet --target y --model shallow --out out -q")
    assert (status, stdout) == (1, "") and not Path("out").exists()
    assert "RuntimeError" in stderr and "\x1b" not in stderr and SECRET not in stderr


def test_user_text_is_escaped_in_all_output(run_cli):
    suffix = "\nINJECTED\x1b[2J\r\u2028INJECTED"
    frame = pd.read_parquet("data.parquet")
    frame = frame.assign(
        flag=frame["flag"].astype(str) + suffix, day=pd.date_range("2024", periods=400)
    )
    frame.add_suffix(suffix).to_parquet(f"data{suffix}.parquet")
    Path("names.toml").write_text(f'[models.{json.dumps("m" + suffix)}]\nbuiltin = "linear"')
    data, model = f"'data{suffix}.parquet'", f"'model{suffix}'"
    training = f"{data} --target 'flag{suffix}' --config names.toml --cv 2 -v"
    for arguments, expected_status in [
        (f"plan {training} --time 'day{suffix}'", 0),
        (f"fit {training} --out {model}", 0),
        (f"evaluate {model} {data} --by 'flag{suffix}'", 0),
        (f"predict {model} {data} --out 'scores{suffix}'", 0),
        (f"predict {model} data.parquet --out other", 2),
        (f"predict {model} 'missing{suffix}' --out other", 2),
        (f"report {model} {data} --out other.html", 2),
    ]:
        status, stdout, stderr = run_cli(arguments)
        lines = (stdout + stderr).split("\n")
        assert status == expected_status, stderr
        assert any("\\nINJECTED" in line for line in lines)
        assert all(
            line.isprintable() and not line.lstrip().startswith("INJECTED") for line in lines
        )


def test_credentials_in_urls_are_not_printed(run_cli):
    url = f"memory://analyst:{SECRET}@localhost"
    for arguments in [
        f"fit data.parquet --target y --config gbdt.toml --out {url}/model --overwrite",
        f"predict {url}/model {url}/missing.parquet --out out",
        f"report {url}/missing --out out.html",
    ]:
        _, stdout, stderr = run_cli(arguments)
        assert "analyst" in stdout + stderr and SECRET not in stdout + stderr
