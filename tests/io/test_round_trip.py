"""Property: the rows read equal the rows written, under random layouts, Hive keys and filters."""

import operator
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

ROW_COUNT = 120
DOMAINS = {
    "year": ("Int64", [-1, 0, 7, 2024]),
    "_city": ("string", ["007", "a/b c", "O'Hare", "k=v", "\u00e9", "NA", "100%"]),
    "key": ("Int64", [2**60, 2**60 + 1, -5]),
    "price": ("Float64", [-np.inf, -0.5, 0.1, 3.0]),
    "word": ("string", ["", "a, b", "it's", "line\nbreak"]),
    "time": ("datetime64[ns]", list(pd.date_range("2024-01-31", periods=4, freq="13h"))),
}
OPERATORS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


def generate_frame(rng):
    frame = pd.DataFrame({"row": np.arange(ROW_COUNT)})
    for name, (dtype, values) in DOMAINS.items():
        column = pd.Series(values, dtype=dtype).sample(ROW_COUNT, replace=True, random_state=rng)
        # Sorted columns make the row group statistics selective.
        column = column.sort_values() if rng.random() < 0.5 else column
        frame[name] = column.reset_index(drop=True).mask(rng.random(ROW_COUNT) < 0.1)
    return frame


def generate_filter(rng, frame):
    name = rng.choice(list(DOMAINS))
    column, domain = frame[name], DOMAINS[name][1]
    values = [domain[index] for index in rng.integers(len(domain), size=2)]
    literals = ["'{}'".format(str(value).replace("'", "''")) for value in values]
    form = rng.choice([*OPERATORS, "in", "not in", "is null", "is not null"])
    if form in OPERATORS:
        mask = OPERATORS[form](column, values[0]) & column.notna()
        return f"{name} {form} {literals[0]}", mask
    if "null" in form:
        return f"{name} {form}", column.isna() ^ ("not" in form)
    mask = (column.isin(values) ^ ("not" in form)) & column.notna()
    return f"{name} {form} ({', '.join(literals)})", mask


def write_random_layout(rng, frame, write_file):
    keys = [name for name in ("year", "_city") if rng.random() < 0.6]
    file_indices = np.sort(rng.integers(3, size=ROW_COUNT))
    for (*values, file_index), rows in frame.groupby([*keys, file_indices], dropna=False):
        values = ["__HIVE_DEFAULT_PARTITION__" if pd.isna(v) else quote(str(v), "") for v in values]
        directory = "".join(f"{key}={value}/" for key, value in zip(keys, values, strict=True))
        table = pa.Table.from_pandas(rows.drop(columns=keys), preserve_index=False)
        if rng.random() < 0.5:
            unit = pa.timestamp(rng.choice(["ms", "us"]))
            table = table.drop_columns("time").append_column("time", table["time"].cast(unit))
        write_file(
            f"{directory}part-{file_index}.parquet",
            table.select(rng.permutation(table.num_columns).tolist()),
            row_group_size=int(rng.choice([3, 100])),
            use_dictionary=bool(rng.integers(2)),
            write_statistics=rng.random() < 0.8,
        )
    return keys


@pytest.mark.parametrize("seed", range(12))
def test_rows_read_equal_rows_written(seed, tmp_path, write_file, read_dataset):
    rng = np.random.default_rng(seed)
    frame = generate_frame(rng)
    keys = write_random_layout(rng, frame, write_file)
    for filter_count in (0, 1, 1, 2):
        filters = dict(generate_filter(rng, frame) for _ in range(filter_count))
        expected = frame
        for mask in filters.values():
            expected = expected[mask[expected.index].astype(bool)]

        actual = read_dataset(
            tmp_path,
            list(frame),
            filters=list(filters),
            partition_bytes=int(rng.choice([400, 1 << 20])),
            min_partitions=int(rng.integers(1, 5)),
        )

        actual = actual.sort_by("row") if keys else actual
        assert actual.to_pylist() == pa.Table.from_pandas(expected, None, False).to_pylist(), (
            filters
        )
