import numpy as np
import pandas as pd
import pytest

from tests.deploy.process_runner import ProcessRunner, Sandbox


@pytest.fixture
def runner(tmp_path):
    with ProcessRunner(tmp_path) as process_runner:
        yield process_runner


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as process_runner:
        yield process_runner


@pytest.fixture
def table():
    """A linear regression table, small enough to fit every built-in model quickly."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(2, 200))
    return pd.DataFrame({"a": a, "b": b, "price": 10 * a + 3 * b + rng.normal(size=200)})
