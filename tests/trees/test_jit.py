"""The kernels in fresh processes: on other CPUs, from the cache, and without a writable cache."""

import os
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest

import daskstack
from daskstack.trees import from_lightgbm
from daskstack.trees.kernels.jit import CPU_FEATURES

SCORE = """
import pickle, sys
import numpy as np
from daskstack.trees import Scorer
assert not {"numba", "sklearn", "lightgbm", "pandas"} & set(sys.modules)
with open(sys.argv[1], "rb") as file:
    forests, X, expected = pickle.load(file)
scorer = Scorer(forests, [range(X.shape[1])] * len(forests))
for n in (1, len(X)):
    for actual, reference in zip(scorer.predict(lambda key: X[:n, key], n), expected):
        assert np.array_equal(actual[:, 0], reference[:n])
from daskstack.trees.kernels import simd
print(simd.__file__, simd.LANES, sep="\\n")
"""
AVX2 = ("sse4.2", "avx", "avx2")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(2500, 2)), rng.integers(40, size=2500)])
    y = X[:, 0] * X[:, 1] + X[:, 2] % 3 + rng.normal(size=2500)
    X[::9, 0] = np.nan
    params = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 1, "min_data_per_group": 1}
    boosters = [
        lgb.train({**params, "num_leaves": n}, lgb.Dataset(X, y, categorical_feature=codes), 4)
        for n in (31, 100, 600)
        for codes in ([], [2])
    ]
    forests = [from_lightgbm(booster.model_to_string()) for booster in boosters]
    expected = [booster.predict(X, num_threads=1) for booster in boosters]
    path = tmp_path_factory.mktemp("job") / "job.pickle"
    path.write_bytes(pickle.dumps((forests, X, expected)))
    return path


@pytest.fixture(scope="module")
def package_copy(tmp_path_factory):
    """A copy of the package, so that its cache starts empty and is shared like a network disk."""
    return copy_package(tmp_path_factory.mktemp("install"))


def copy_package(directory):
    source = Path(daskstack.__file__).parent
    shutil.copytree(source, directory / "daskstack", ignore=shutil.ignore_patterns("__pycache__"))
    return directory


def score_in_subprocess(package_copy, job, **settings):
    """Score in a new process. Return its vector width, and whether it loaded the cache."""
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    environment = {**inherited, **settings, "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", SCORE, job]
    result = subprocess.run(
        command, cwd=package_copy, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    *log, module, lanes = result.stdout.splitlines()
    assert Path(module).resolve().is_relative_to(package_copy.resolve())
    return int(lanes), any("data loaded" in line for line in log)


def test_second_process_loads_the_cache(package_copy, job):
    assert [score_in_subprocess(package_copy, job)[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("cpu", "features", "lanes"),
    [("x86-64", (), 16), ("haswell", AVX2, 32), ("skylake-avx512", AVX512, 64)],
)
def test_each_cpu_compiles_separately(package_copy, job, cpu, features, lanes):
    if platform.machine() not in ("x86_64", "AMD64") or not CPU_FEATURES.issuperset(features):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    flags = ",".join(f"+{feature}" for feature in features)
    assert score_in_subprocess(package_copy, job, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=flags) == (
        lanes,
        False,
    )


def test_no_writable_cache_directory(tmp_path, job):
    package_copy = copy_package(tmp_path)
    # A file at a directory's path blocks even root, which ignores permissions.
    home = package_copy / "home"
    for path in (home, package_copy / "daskstack" / "trees" / "kernels" / "__pycache__"):
        path.touch()
    assert not score_in_subprocess(package_copy, job, HOME=str(home), XDG_CACHE_HOME=str(home))[1]
    assert not list(package_copy.rglob("*.nbi"))


def test_unreadable_cache(package_copy, tmp_path, job):
    package_copy = shutil.copytree(package_copy, tmp_path / "install")  # with its cache, if any
    score_in_subprocess(package_copy, job)
    for index in package_copy.rglob("*.nbi"):
        index.unlink()
        index.mkdir()
    assert not score_in_subprocess(package_copy, job)[1]
