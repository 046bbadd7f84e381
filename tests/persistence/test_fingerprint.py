import copy
import datetime
import decimal
import os
import pickle
import subprocess
import sys
import textwrap
import types

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from daskstack.persistence import versions
from daskstack.persistence.fingerprint import compute_fingerprint

X = np.random.default_rng(0).normal(size=(30, 3))

PROGRAM = """
import dataclasses, enum, functools, logging, re, typing
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

SCALE = 2
WORDS = {"a", "b", "c"}
UNUSED = 0
log = logging.getLogger("mine")

class Mode(enum.Enum):
    FAST = 10

class Pair(typing.NamedTuple):
    left: int = 11

@dataclasses.dataclass(frozen=True)
class Options:
    rate: float | None = 0.25
    tags: list[str] = dataclasses.field(default_factory=lambda: ["tag"])

@functools.lru_cache
def cached(n):
    return cached(n - 1) if n else 12

def shifted(by):
    return lambda x: x + by

shift = shifted(13)

def inner(x, power=3, *, floor=14):
    log.debug("called")
    return [SCALE * v ** power for v in x if v in WORDS or v in {"p", "q"}]

class Base(BaseEstimator):
    LIMIT = 15
    pattern = re.compile("x+")

    @property
    def size(self):
        return 16

    @staticmethod
    def fixed():
        return 17

class Mine(TransformerMixin, Base):
    def fit(self, X, y=None, sample_weight=None):
        super().get_params()
        return Options(), Mode.FAST, Pair(), cached(1)

    def transform(self, X):
        return np.log1p(shift(inner(X)))

value = Mine()
"""


def execute_source(source, file="program.py"):
    namespace = {"__name__": "__main__"}
    exec(compile(textwrap.dedent(source), file, "exec"), namespace)
    return namespace["value"]


def make_search(distribution):
    return RandomizedSearchCV(Ridge(), {"alpha": distribution}, n_iter=2, cv=2)


def make_distinct_values():
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None]})
    return [
        *(None, 0, 0.0, -0.0, False, "0", b"0", "", [], (), {}, set(), [0], (0,), [[0]], {0}),
        *(["a", "b"], ["ab"], ["a', 'b"], {"a": 1}, {"a": 2}, {"b": 1}, ["a", 1], slice(1)),
        *(datetime.date(2020, 1, 1), decimal.Decimal("1.5"), pd.Timestamp("2020"), pd.NA, int),
        *(
            np.zeros(4),
            np.zeros((2, 2)),
            np.zeros(4, int),
            np.zeros(0),
            np.float64(0),
            np.zeros(()),
        ),
        *(np.array([1], object), np.array(["1"], object), np.array(["1"]), np.array([1], "M8[s]")),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        *(sparse.csr_array(X), sparse.csr_array(-X), np.log, np.exp, np.mean, len, "a".join),
        *(frame, frame[::-1], frame[["b", "a"]], frame.set_index(["a", "b"]), frame.a, frame.b),
        *(frame.astype({"a": "Int64"}), frame.astype("category"), frame.fillna("None")),
        *(pd.array([1, None]), pd.array([None, 1]), pd.array([2**60, None], "int64[pyarrow]")),
        pd.array([2**60 + 1, None], "int64[pyarrow]"),
        *(pd.date_range("2020", periods=2, tz=zone) for zone in (None, "UTC", "Asia/Tokyo")),
        *(pd.Series(pd.cut([1, 2], bins)) for bins in (2, 3)),
        *(np.random.RandomState(seed) for seed in (0, 1)),
        *(np.random.default_rng(seed) for seed in (0, 1)),
        *(Ridge(), Lasso(), Ridge(alpha=2), Ridge().fit(X, X[:, 0])),
        *(make_pipeline(StandardScaler(), Ridge(alpha=alpha)) for alpha in (1, 2)),
        *(StandardScaler(), StandardScaler().set_output(transform="pandas")),
        *(FunctionTransformer(lambda x: x + 1), FunctionTransformer(lambda x: x + 2)),
        *(make_search(d) for d in (stats.uniform(0, 1), stats.uniform(0, 2), stats.expon(0, 1))),
        *(make_search(stats.rv_discrete(values=([1, 2], [p, 1 - p]))) for p in (0.5, 0.25)),
        *(stats.randint(1, 5), stats.randint(1, 6)),
        *(FrozenEstimator(DecisionTreeRegressor(random_state=0).fit(X, y)) for y in X.T),
    ]


def test_distinct_values_differ_and_equal_values_match():
    first, second = (
        [compute_fingerprint(value) for value in make_distinct_values()] for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == len(first)


def test_fingerprint_is_stable_across_processes():
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    stdout = subprocess.check_output([sys.executable, __file__], env=environment, text=True)
    values = [*make_distinct_values(), execute_source(PROGRAM), make_search(stats.norm())]
    assert stdout.split() == [compute_fingerprint(value) for value in values]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 3"),
        ('"c"}', '"d"}'),
        ('"q"', '"r"'),
        ("power=3", "power=4"),
        ("x + by", "x - by"),
        ("log1p", "expm1"),
        ("0.25", "0.5"),
        ('"tag"', '"other"'),
        ('"x+"', '"y+"'),
        *((str(number), "99") for number in range(10, 18)),
    ],
)
def test_change_to_referenced_code_changes_the_fingerprint(old, new):
    assert compute_fingerprint(execute_source(PROGRAM.replace(old, new))) != compute_fingerprint(
        execute_source(PROGRAM)
    )


def test_file_names_line_numbers_and_unused_globals_are_ignored():
    moved = "# A comment\n\n" + PROGRAM.replace("UNUSED = 0", "UNUSED = 1\n\n")
    assert compute_fingerprint(execute_source(moved, "cell-7")) == compute_fingerprint(
        execute_source(PROGRAM)
    )


@pytest.mark.parametrize(
    "source",
    [
        "import my_features\nvalue = lambda x: my_features.double(x)",
        "import my_features\nvalue = lambda x: getattr(my_features, 'double')(x)",
        "def value(x):\n    from my_features import double\n    return double(x)",
        "def value(x):\n    import my_features\n    return my_features.double(x)",
    ],
)
def test_code_in_local_modules_is_included(monkeypatch, tmp_path, source):
    def fingerprint_with_factor(factor):
        module = types.ModuleType("my_features")
        module.__file__ = str(tmp_path / "my_features.py")
        exec(f"def double(x): return {factor} * x", vars(module))
        monkeypatch.setitem(sys.modules, "my_features", module)
        return compute_fingerprint(execute_source(source))

    assert fingerprint_with_factor(2) == fingerprint_with_factor(2) != fingerprint_with_factor(3)


def test_copying_and_using_a_value_keep_its_fingerprint():
    model = make_pipeline(execute_source(PROGRAM), make_search(stats.loguniform(1, 2)))
    before = compute_fingerprint(model)
    clone(model[-1]).fit(X, X[:, 0])
    repr(model), copy.deepcopy(model), model.get_metadata_routing()
    assert compute_fingerprint(model) == compute_fingerprint(clone(model)) == before
    tree = DecisionTreeRegressor().fit(X, X[:, 0])
    assert compute_fingerprint(pickle.loads(pickle.dumps(tree))) == compute_fingerprint(tree)
    assert compute_fingerprint(np.asfortranarray(X)) == compute_fingerprint(X)
    text = pd.Series(["a", "b", "c"])
    assert compute_fingerprint(pd.concat([text[:1], text[1:]])) == compute_fingerprint(text)


def test_library_code_is_identified_by_version(monkeypatch):
    before = compute_fingerprint(Ridge())
    version = versions._get_package_version
    monkeypatch.setattr(
        versions,
        "_get_package_version",
        lambda name, location: "0.1" if name == "sklearn" else version(name, location),
    )
    assert compute_fingerprint(Ridge()) != before
    assert versions.get_library_version("daskstack.errors")


def test_reference_cycles_terminate():
    first, second = [1], [2]
    first.append(first), second.append(second)
    assert (
        compute_fingerprint(first)
        == compute_fingerprint(copy.deepcopy(first))
        != compute_fingerprint(second)
    )


@pytest.mark.parametrize("value", [(n for n in range(3)), lambda: eval("1"), lambda: globals()])
def test_uninspectable_value_gets_a_unique_fingerprint(value):
    assert compute_fingerprint(value) != compute_fingerprint(value)


if __name__ == "__main__":
    print(
        *map(
            compute_fingerprint,
            [*make_distinct_values(), execute_source(PROGRAM), clone(make_search(stats.norm()))],
        )
    )
