"""The plan bounds the memory of the out-of-fold table and of the combiner."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

from daskstack import StackingClassifier
from daskstack.errors import ClusterError
from daskstack.execution import thread_executor

SCRIPT = """
import numpy as np
from sklearn.naive_bayes import GaussianNB
import daskstack

rng, y = np.random.default_rng(0), np.arange(9_000) % 300
X = rng.normal(size=(300, 4))[y] + rng.normal(0, 0.3, (len(y), 4))
models = [(f"bayes{i}", GaussianNB(var_smoothing=10.0**-i)) for i in (1, 2, 9)]
stack = daskstack.StackingClassifier(models, cv=2, n_jobs=1)
planned = stack.plan(X, y).peak_memory
stack.fit(X, y)
print(planned, *(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_fit_with_300_classes_peaks_between_half_the_plan_and_the_plan():
    planned, peak_kib = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert planned / 2 <= 1024 * peak_kib <= planned


def test_predictions_that_exceed_the_memory_are_refused_before_training(monkeypatch):
    monkeypatch.setattr(thread_executor, "get_memory_limit", lambda: 1_500_000_000)
    y = np.arange(100_000) % 300
    with pytest.raises(ClusterError, match=r"out-of-fold predictions .* more memory"):
        StackingClassifier([("prior", DummyClassifier())], cv=2).plan(y[:, None], y)
