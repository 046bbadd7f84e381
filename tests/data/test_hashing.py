import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack.data.hashing import combine_checksums, compute_checksum, hash_rows, to_canonical_keys
from tests.samples import make_mixed_table


@pytest.mark.parametrize(
    "dtype", ["int8", "float32", "Int64", "int32[pyarrow]", object, "category"]
)
def test_equal_numbers_get_equal_keys_in_any_dtype(dtype):
    expected = to_canonical_keys(pd.Series([-3, 0, 7]))
    np.testing.assert_array_equal(to_canonical_keys(pd.Series([-3, 0, 7]).astype(dtype)), expected)
    assert to_canonical_keys(pd.Series([Decimal(7), None]))[0] == expected[2]


def test_all_missing_keys_are_one_group_and_large_identifiers_stay_apart():
    kinds = ["float64", "Int64", "str", "datetime64[ns]", object, "category"]
    assert len({to_canonical_keys(pd.Series([None], dtype=kind))[0] for kind in kinds}) == 1
    assert len(set(to_canonical_keys(pd.Series([2**60, 2**60 + 1, None], dtype="Int64")))) == 3


def test_dates_get_equal_keys_in_any_unit():
    day = pd.Series([datetime.date(2024, 2, 29)])
    units = [day, *(day.astype(f"datetime64[{unit}]") for unit in ("s", "ms", "ns"))]
    assert len({to_canonical_keys(values)[0] for values in units}) == 1


@settings(max_examples=20, deadline=None, derandomize=True)
@given(boundary=st.integers(0, 50), row=st.integers(1, 49))
def test_the_checksum_follows_the_rows_and_not_the_partitions(boundary, row):
    table = make_mixed_table(50)
    expected = compute_checksum(hash_rows(table))
    parts = [table[:boundary], table[boundary:].astype({"count": float, "size": "str"})]
    assert (
        combine_checksums(
            [compute_checksum(hash_rows(p)) for p in parts], [boundary, 50 - boundary]
        )
        == expected
    )
    order = np.arange(50)
    order[[0, row]] = row, 0
    assert compute_checksum(hash_rows(table.iloc[order])) != expected
    table.loc[row, "count"] += 1
    assert compute_checksum(hash_rows(table)) != expected
