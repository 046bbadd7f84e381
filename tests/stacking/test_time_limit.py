"""``time_limit``, on a clock that only the tests move."""

import logging
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import Lasso
from sklearn.metrics import r2_score

from daskstack import DaskStackError, StackingClassifier, StackingRegressor, clock, load
from tests.samples import make_numeric_table

# A fit that waits for a moment which the clock never reaches would hang.
pytestmark = pytest.mark.timeout(60)

LIMIT = 1_000
TABLE, NEW = make_numeric_table(), make_numeric_table(seed=1)


class FakeClock:
    """A file holds the time, so that a model can move it from a worker process."""

    def __init__(self, directory):
        self.ticks, self.over = Path(directory, "ticks"), Path(directory, "over")
        self.ticks.touch()

    def now(self):
        return float(self.ticks.stat().st_size)

    def advance_by(self, seconds):
        """In small steps, so that a fit that polls the clock observes intermediate times."""
        while seconds > 0 and not self.over.exists():
            with self.ticks.open("ab") as ticks:
                ticks.write(b"." * int(min(seconds, LIMIT / 50)))
            seconds -= LIMIT / 50
            time.sleep(0.02)

    def advance_and_hang(self, timestamp):
        """Then block until the test ends, like an estimator that cannot be interrupted."""
        self.advance_by(timestamp - self.now())
        while not self.over.exists():
            time.sleep(0.02)


class SlowRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, fake_clock=None, seconds=0, hangs_from_rows=None, hangs_until=0):
        self.fake_clock, self.seconds = fake_clock, seconds
        self.hangs_from_rows, self.hangs_until = hangs_from_rows, hangs_until

    def fit(self, X, y):
        self.model_, self.rows_ = Lasso(0.01).fit(X, y), len(X)
        if self.hangs_from_rows is not None and len(X) >= self.hangs_from_rows:
            # Gives the fast models real time to finish before the clock advances.
            time.sleep(0.5)
            self.fake_clock.advance_and_hang(self.hangs_until)
        self.fake_clock.advance_by(self.seconds)
        return self

    def predict(self, X):
        return self.model_.predict(X)


class HangingClassifier(DummyClassifier):
    def __init__(self, fake_clock=None):
        super().__init__()
        self.fake_clock = fake_clock

    def fit(self, X, y):
        self.fake_clock.advance_and_hang(0.9 * LIMIT)


@pytest.fixture
def fake_clock(tmp_path, monkeypatch):
    fake_clock = FakeClock(tmp_path)
    monkeypatch.setattr(clock, "now", fake_clock.now)
    yield fake_clock
    fake_clock.over.touch()
    for thread in threading.enumerate():
        if thread.name.startswith(("daskstack-fit", "daskstack-refit")):
            thread.join()


@pytest.fixture(params=["in process", "on the cluster"])
def any_executor(request):
    if request.param == "on the cluster":
        request.getfixturevalue("client")


def fit_with_time_limit(estimators, fake_clock, **options):
    stack = StackingRegressor(estimators, time_limit=LIMIT, **{"n_jobs": 2} | options)
    stack.fit(TABLE, "y")
    assert fake_clock.now() <= 1.1 * LIMIT
    assert r2_score(NEW.y, stack.predict(NEW)) > 0.6
    return stack


def test_the_time_limit_is_not_overrun_by_a_model_that_hangs(fake_clock, any_executor):
    hanging = SlowRegressor(fake_clock, hangs_from_rows=0, hangs_until=0.55 * LIMIT)
    leaderboard = fit_with_time_limit([("hanging", hanging), "linear"], fake_clock).leaderboard_
    assert leaderboard.status[["hanging", "linear"]].tolist() == ["skipped", "used"]
    # The wait for the hanging model says nothing of how long the other's folds take.
    assert leaderboard.folds["linear"] == 5


def test_hanging_refit_falls_back_to_the_fold_model(fake_clock, any_executor):
    slow = SlowRegressor(fake_clock, hangs_from_rows=len(TABLE), hangs_until=LIMIT)
    stack = fit_with_time_limit([("slow", slow)], fake_clock)
    assert stack.named_estimators_["slow"].rows_ == 0.8 * len(TABLE)


def test_folds_are_skipped_to_leave_time_for_the_refit(fake_clock, caplog):
    with caplog.at_level(logging.INFO, "daskstack"):
        stack = fit_with_time_limit(
            [("slow", SlowRegressor(fake_clock, 0.2 * LIMIT))], fake_clock, n_jobs=1
        )
    assert stack.leaderboard_.folds["slow"] == 3
    assert stack.named_estimators_["slow"].rows_ == len(TABLE)
    assert "Ran 3 of 5 folds: the time limit is near" in caplog.text


def test_models_run_in_their_order_and_the_rest_are_skipped(fake_clock):
    models = [(name, SlowRegressor(fake_clock, 0.2 * LIMIT)) for name in "abcd"]
    status = fit_with_time_limit(models, fake_clock, n_jobs=1).leaderboard_.status
    assert (status[list("abcd")] == "skipped").tolist() == [False, False, True, True]


def test_predictable_model_runs_first(fake_clock):
    hanging = SlowRegressor(fake_clock, hangs_from_rows=0, hangs_until=0.55 * LIMIT)
    assert (
        fit_with_time_limit([("hanging", hanging), "linear"], fake_clock, n_jobs=1).weights_[
            "linear"
        ]
        > 0.9
    )


def test_with_no_model_in_time_the_stack_is_a_constant_and_says_so(fake_clock, caplog, tmp_path):
    y = np.digitize(TABLE.y, [-1, 0])
    stack = StackingClassifier([("hanging", HangingClassifier(fake_clock))], time_limit=LIMIT)
    stack.fit(TABLE.drop(columns="y"), y).save(tmp_path / "model")
    assert "No model finished within the time limit" in caplog.text
    probabilities = load(tmp_path / "model", allow_pickle=True).predict_proba(NEW)
    np.testing.assert_allclose(probabilities[0], np.bincount(y) / len(y), atol=0.02)


@pytest.mark.parametrize("name", ["lightgbm", "pairs", "network"])
def test_builtin_model_is_truncated_at_the_deadline(name, monkeypatch):
    """Here time passes only while a model asks for it, which it does in each round."""
    readings = []

    def now():
        if threading.current_thread().name.startswith("daskstack-fit"):
            readings.append(1)
        return float(len(readings))

    monkeypatch.setattr(clock, "now", now)
    stack = StackingRegressor([name], time_limit=100, n_jobs=1).fit(TABLE, "y")
    assert len(readings) <= 110
    assert stack.leaderboard_.folds[name] == 1
    assert stack.leaderboard_.status[name] == "truncated"


def test_truncated_member_keeps_the_model_that_its_weight_was_fitted_on(monkeypatch):
    readings = []

    def get_time():
        if threading.current_thread().name.startswith("daskstack-fit"):
            readings.append(1)
        return float(len(readings))

    monkeypatch.setattr(clock, "now", get_time)
    members = [("trees", LGBMRegressor(n_estimators=143, learning_rate=0.02))]
    stack = StackingRegressor(members, time_limit=20, n_jobs=1).fit(TABLE, "y")

    assert stack.leaderboard_.status["trees"] == "truncated"
    assert stack.verdict_.outcome == "truncated"
    assert "truncated trees" in str(stack.verdict_)
    oof = stack.oof_predictions_.compute()[:, 0]
    is_held_out = ~np.isnan(oof)
    np.testing.assert_allclose(stack.transform(TABLE)[is_held_out, 0], oof[is_held_out])
    assert stack.predict(NEW).std() < 1.1 * NEW.y.std()
    with pytest.raises(DaskStackError, match=r"'trees'"):
        stack.set_params(time_limit=None).refit(TABLE)


def test_a_generous_limit_changes_nothing(any_executor):
    models = ["lightgbm", "linear", ("lasso", Lasso(0.1))]
    unlimited, timed = (
        StackingRegressor(models, time_limit=t).fit(TABLE, "y") for t in (None, 1e6)
    )
    np.testing.assert_array_equal(timed.predict(NEW), unlimited.predict(NEW))
    np.testing.assert_array_equal(
        timed.oof_predictions_.compute(), unlimited.oof_predictions_.compute()
    )
