"""The vocabularies of text columns, counted exactly in bounded memory.

One pass counts the strings of each column with at most `MAX_CATEGORIES` of them. The other columns
take two more: one counts hashes of the strings, and one recovers the most frequent strings.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskstack.data.hashing import hash_integers, hash_strings
from daskstack.data.schema import ColumnName, Schema
from daskstack.data.values import factorize_as_text, normalize_text
from daskstack.limits import MAX_CATEGORIES

# In a column with more categories, those that occur once are treated as identifiers and dropped.
MAX_CATEGORIES_WITH_SINGLETONS = 10_000


def list_text_columns(schema: Schema) -> list[ColumnName]:
    return [c.name for c in schema.columns if c.kind == "text" and c.dtype != "category"]


@dataclass(frozen=True)
class CategoryCounts:
    counts: dict[ColumnName, pa.Table | None]  # of "text" and "count"; None above MAX_CATEGORIES

    @classmethod
    def from_table(
        cls, frame: pd.DataFrame, selection: Mapping[ColumnName, np.ndarray | None]
    ) -> CategoryCounts:
        """`selection` maps each column to the hashes of the strings to count, or None for all."""
        counts = {}
        for name, hashes in selection.items():
            column = _count_strings(frame[name])
            if hashes is not None:
                column = column.filter(pd.Index(_hash_categories(name, column)).isin(hashes))
            counts[name] = column if len(column) <= MAX_CATEGORIES else None
        return cls(counts)

    def __add__(self, other: CategoryCounts) -> CategoryCounts:
        counts: dict[ColumnName, pa.Table | None] = dict.fromkeys(self.counts)
        for name, left in self.counts.items():
            if left is not None and (right := other.counts[name]) is not None:
                total = _sum_by_text(pa.concat_tables([left, right]))
                counts[name] = total if len(total) <= MAX_CATEGORIES else None
        return CategoryCounts(counts)

    def __sizeof__(self) -> int:
        return sum(c.nbytes for c in self.counts.values() if c is not None)

    def update_schema(self, schema: Schema) -> tuple[Schema, list[ColumnName]]:
        """Return `schema` with the vocabularies, and the columns that exceed `MAX_CATEGORIES`."""
        columns = dict(schema.by_name)
        for name, counts in self.counts.items():
            if counts is not None:
                if len(counts) > MAX_CATEGORIES_WITH_SINGLETONS:
                    counts = counts.filter(pc.greater(counts["count"], 1))
                vocabulary = tuple(counts["text"].sort().to_pylist())
                columns[name] = replace(columns[name], vocabulary=vocabulary)
        remaining = [name for name, counts in self.counts.items() if counts is None]
        return replace(schema, columns=tuple(columns.values())), remaining


def count_hashes(frame: pd.DataFrame, names: list[ColumnName]) -> pd.DataFrame:
    """Return a row for each category: its hash, its column's index in `names` and its count."""
    tables = []
    for index, name in enumerate(names):
        counts = _count_strings(frame[name])
        key, totals = _hash_categories(name, counts), counts["count"].to_numpy()
        tables.append(pd.DataFrame({"key": key, "column": np.int16(index), "count": totals}))
    return pd.concat(tables, ignore_index=True)


def sum_hash_counts(table: pd.DataFrame) -> pd.DataFrame:
    return table.groupby("key", sort=False, as_index=False).agg({"column": "first", "count": "sum"})


@dataclass(frozen=True)
class FrequentHashes:
    """Each column's `MAX_CATEGORIES` most frequent repeated categories. Hashes break ties."""

    table: pd.DataFrame

    @classmethod
    def from_counts(cls, table: pd.DataFrame) -> FrequentHashes:
        ranked = table[table["count"] > 1].sort_values(["count", "key"], ascending=False)
        return cls(ranked.groupby("column").head(MAX_CATEGORIES))

    def __add__(self, other: FrequentHashes) -> FrequentHashes:
        return self.from_counts(pd.concat([self.table, other.table], ignore_index=True))

    def group_by_column(self, names: list[ColumnName]) -> dict[ColumnName, np.ndarray]:
        groups = self.table.groupby("column")["key"]
        return {names[index]: keys.to_numpy() for index, keys in groups}


def _count_strings(values: pd.Series) -> pa.Table:
    codes, strings = factorize_as_text(values)
    totals = np.bincount(codes[codes >= 0], minlength=len(strings))
    counts = pa.table({"text": normalize_text(strings).array, "count": totals})
    return _sum_by_text(counts.filter(totals > 0))


def _sum_by_text(counts: pa.Table) -> pa.Table:
    # Several times as fast as `Table.group_by`.
    encoded = counts["text"].combine_chunks().dictionary_encode()
    totals = np.bincount(encoded.indices.to_numpy(), counts["count"].to_numpy())
    return pa.table({"text": encoded.dictionary, "count": totals.astype(np.int64)})


def _hash_categories(name: ColumnName, counts: pa.Table) -> np.ndarray:
    return hash_integers(hash_strings(pd.Index(counts["text"], dtype="str")), "category", name)
