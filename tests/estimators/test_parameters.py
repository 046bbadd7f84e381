"""Every parameter changes the result or is refused, and none exposes credentials."""

import pickle

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from daskstack import SettingError, StackingClassifier, StackingRegressor
from daskstack.estimators.base import AutoStack

SECRET = "s3cr3t-t0ken"
RNG = np.random.default_rng(0)
X = pd.DataFrame({"x": RNG.normal(size=400), "store": RNG.integers(0, 12, 400)})
Y = np.exp(0.5 * X["x"] + 0.2 * (X["store"] * 7 % 12) + RNG.normal(0, 0.3, 400))
BASELINES = {
    StackingRegressor: ([("ridge", Ridge()), ("gbdt", LGBMRegressor(n_estimators=5))], Y),
    StackingClassifier: (
        [("bayes", GaussianNB()), ("gbdt", LGBMClassifier(n_estimators=5))],
        Y > 3,
    ),
}
# Parameter -> a value that differs from the baseline. The client is a fixture.
CHANGED_VALUES = {
    "estimators": ["linear"],
    "final_estimator": "average",
    "cv": 3,
    "loss": "poisson",
    "power": 1.2,
    "quantile": 0.9,
    "threshold": 0.1,
    "stack_method": "decision_function",
    "passthrough": True,
    "n_jobs": 3,
    "verbose": 1,
    "random_state": 1,
    "time_limit": 1e-6,
    "checkpoint": "checkpoint",
    "client": None,
    "categorical": ["store"],
    "max_train_rows": 100,
    "monotone_constraints": {"x": -1},
    "strategies": {"gbdt": "whole"},
    "storage_options": {"token": SECRET},
}
REFUSED = {
    StackingRegressor: {"power", "quantile", "stack_method", "monotone_constraints"},
    StackingClassifier: {"loss", "stack_method", "monotone_constraints"},
}


class RecordingFileSystem(MemoryFileSystem):
    protocol = "recording"
    cachable = False
    token = None

    def __init__(self, token=None, **options):
        super().__init__(**options)
        type(self).token = token


@pytest.fixture
def observe_fit(tmp_path, monkeypatch, capsys):
    """Return a function that fits a stack and lists the observable effects."""
    monkeypatch.chdir(tmp_path)
    fsspec.register_implementation("recording", RecordingFileSystem, clobber=True)

    def fit_and_observe(cls, **parameters):
        estimators, y = BASELINES[cls]
        stack = cls(**{"estimators": estimators, "cv": 2, "n_jobs": 1} | parameters).fit(X, y)
        stack.save(f"recording://{tmp_path.name}")
        return (
            stack.predict(X).tolist(),
            stack.transform(X).tolist(),
            stack.leaderboard_[["status", "strategy"]].to_dict(),
            stack.leaderboard_["loss"].fillna(-1).tolist(),
            stack.plan(X, y).format_summary()[-1].split(" on ")[-1],  # the thread count
            bool(capsys.readouterr().err),
            sorted(path.name for path in tmp_path.iterdir()),
            RecordingFileSystem.token,
        )

    return fit_and_observe


@pytest.mark.parametrize(
    ("cls", "name"), [(cls, name) for cls in BASELINES for name in cls().get_params(deep=False)]
)
def test_parameter_changes_result_or_is_refused(cls, name, observe_fit, request):
    value = CHANGED_VALUES[name]  # a new parameter needs an entry
    if name in REFUSED[cls]:
        with pytest.raises(SettingError, match=f"{name}|{value}"):
            observe_fit(cls, **{name: value})
        return
    baseline = observe_fit(cls)
    value = request.getfixturevalue("client") if name == "client" else value
    assert observe_fit(cls, **{name: value}) != baseline


@pytest.mark.parametrize("cls", BASELINES)
def test_baseline_is_deterministic(cls, observe_fit):
    assert observe_fit(cls) == observe_fit(cls)


@pytest.mark.parametrize(
    ("cls", "fixed", "changed"),
    [
        (StackingRegressor, {"loss": "tweedie"}, {"power": 1.2}),
        (StackingRegressor, {"loss": "quantile"}, {"quantile": 0.9}),
        (StackingClassifier, {}, {"stack_method": "predict"}),
    ],
)
def test_dependent_parameter_changes_result(cls, fixed, changed, observe_fit):
    assert observe_fit(cls, **fixed, **changed) != observe_fit(cls, **fixed)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"loss": "poisson", "power": 1.2}, "loss='tweedie'"),
        ({"loss": "tweedie", "quantile": 0.9}, "loss='quantile'"),
        ({"quantile": [0.1, 0.9]}, "quantile"),
        ({"passthrough": "false"}, "passthrough"),
        ({"verbose": "yes"}, "verbose"),
        ({"time_limit": True}, "time_limit"),
        ({"time_limit": float("nan")}, "time_limit"),
        ({"strategies": {"rigde": "whole"}}, "rigde"),
        ({"cv": "prefit", "max_train_rows": 100}, "max_train_rows"),
        ({"cv": "prefit", "strategies": {"ridge": "whole"}}, "strategies"),
        ({"storage_options": SECRET}, "storage_options must be a dict or None.$"),
    ],
)
def test_parameter_that_would_be_ignored_is_refused(parameters, message):
    with pytest.raises(SettingError, match=message):
        StackingRegressor([("ridge", Ridge())], **parameters).fit(X, Y)


def test_auto_stack_has_only_task_independent_parameters():
    shared = StackingRegressor().get_params().keys() & StackingClassifier().get_params().keys()
    assert AutoStack().get_params().keys() == shared - {"loss"}


@pytest.mark.parametrize("use_set_params", [False, True])
def test_credentials_are_usable_but_absent_from_every_repr(use_set_params):
    parameters = {
        "storage_options": {"client_kwargs": {"aws_secret_access_key": SECRET}},
        "checkpoint": f"sftp://analyst:{SECRET}@localhost/checkpoint",
    }
    stack = StackingRegressor(**{} if use_set_params else parameters)
    stack.set_params(**parameters if use_set_params else {})
    for copy in (stack, clone(stack), pickle.loads(pickle.dumps(stack))):
        assert {name: copy.get_params()[name] for name in parameters} == parameters
        outer_stack = StackingRegressor([("inner", copy)])
        for estimator in (copy, make_pipeline(copy), GridSearchCV(copy, {}), outer_stack):
            texts = repr(estimator), estimator._repr_html_(), str(estimator.get_params())
            assert SECRET not in "".join(texts)
    assert "analyst" in repr(stack) and "client_kwargs" in repr(stack)
