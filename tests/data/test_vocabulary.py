import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from daskstack.data import vocabulary
from daskstack.data.partition import ColumnRequirements, ColumnRoles, Partition
from daskstack.data.schema import Column
from daskstack.execution import keyed_reduction
from daskstack.execution.factory import open_executor
from daskstack.execution.ingest import ingest_datasets
from daskstack.execution.inputs import FitInputs, open_input
from daskstack.execution.row_sample import sample_partition
from daskstack.folds.kfold import KFolds
from tests.samples import partition_at

ROW_COUNT, MAX_CATEGORIES, MAX_WITH_SINGLETONS = 1200, 100, 20


def build_vocabularies(X):
    with open_executor(None) as executor:
        source = open_input(FitInputs(X, "y"), ColumnRequirements(), executor)
        schema = ingest_datasets(executor, source, KFolds(), False, (), 0)[0].labeler.schema
    return {column.name: set(column.vocabulary) for column in schema.columns}


@pytest.mark.parametrize("seed", range(4))
def test_vocabularies_match_pandas_under_any_partitioning(seed, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_CATEGORIES", MAX_CATEGORIES)
    monkeypatch.setattr(vocabulary, "MAX_CATEGORIES_WITH_SINGLETONS", MAX_WITH_SINGLETONS)
    monkeypatch.setattr(keyed_reduction, "MAX_SHARD_ROWS", 500)
    rng = np.random.default_rng(seed)
    codes = {
        "few": rng.geometric(0.5, ROW_COUNT),
        "some_singletons": rng.geometric(0.1, ROW_COUNT),
        "mostly_singletons": rng.integers(30_000, size=ROW_COUNT),
        "truncated": rng.integers(400, size=ROW_COUNT),
        "identifier": np.arange(ROW_COUNT),
    }
    table = "v" + pd.DataFrame(codes).astype("str")
    table = table.mask(rng.random(table.shape) < 0.05).assign(y=1.0)
    boundaries = sorted(rng.integers(ROW_COUNT, size=rng.integers(1, 20)))

    actual = build_vocabularies(table)

    assert build_vocabularies(partition_at(table, boundaries)) == actual
    for name in codes:
        counts = table[name].value_counts()
        expected = counts[counts > (len(counts) > MAX_WITH_SINGLETONS)][:MAX_CATEGORIES]
        # Comparing counts allows any choice among ties at the limit.
        assert sorted(counts[list(actual[name])]) == sorted(expected)


def test_large_vocabulary_is_decoded_once_per_process():
    words = tuple(f"w{index}" for index in range(5_000))
    column, other = (Column("id", "text", "str", vocabulary=v) for v in (words, words[1:]))
    first, second, third = (pickle.loads(pickle.dumps(c)) for c in (column, replace(column), other))
    assert first is second
    assert (first, third) == (column, other)


def test_sample_of_a_partition_omits_its_other_categories():
    features = pd.DataFrame({"id": pd.Categorical(np.arange(9_000).astype(str))})
    partition = Partition(features, pd.DataFrame({"y": np.zeros(9_000)}))
    sample = sample_partition(partition, ColumnRoles("y"), share=0.01)[1]
    assert len(sample["id"].cat.categories) == len(sample) == 40
