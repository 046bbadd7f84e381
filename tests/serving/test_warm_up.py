import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

import daskstack

SERVER = """
import sys
import pandas as pd
import daskstack

frame = pd.read_pickle(sys.argv[2])
untidy = frame.assign(city=" Paris", price="1.5", ordered="31 Jan 2024", store="7.0")
tables = [frame[:1], frame[:100], untidy[:100], frame[:100].convert_dtypes()]
inputs = [*tables, *(table.to_dict("records") for table in tables)]
large = frame.sample(100_001, replace=True)
stack = daskstack.load(sys.argv[1]).warm_up()
modules = set(sys.modules)

from numba.core import event

with event.install_recorder("numba:compiler_lock") as recorder:  # also taken to load from disk
    stack.predict(large)
    for X in inputs:
        stack.predict(X), stack.transform(X), stack.explain(X[:5])
print(len(recorder.buffer), *set(sys.modules) - modules)
"""


def test_no_call_imports_or_compiles_after_warm_up(orders, regressor, tmp_path):
    regressor.save(tmp_path / "model")
    orders.to_pickle(tmp_path / "orders.pickle")
    command = [sys.executable, "-c", SERVER, tmp_path / "model", tmp_path / "orders.pickle"]
    assert subprocess.check_output(command, text=True).split() == ["0"]


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_a_stack_without_column_names_takes_indices_as_keys(container):
    X = np.random.default_rng(0).normal(size=(50, 3))
    stack = daskstack.StackingRegressor([("ridge", Ridge())], cv=2).fit(container(X), X[:, 0])
    expected = stack.predict(container(X[:1]))
    assert stack.warm_up().warm_up(container(X)).predict(dict(enumerate(X[0]))) == pytest.approx(
        expected
    )
