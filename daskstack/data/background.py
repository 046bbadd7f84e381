"""The distribution of each feature in training, from which explanations build reference rows."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from daskstack.class_registry import register_dataclass
from daskstack.data.features import Features, StoredFeatures
from daskstack.data.hashing import hash_integers
from daskstack.data.schema import Column, Schema

QUANTILE_COUNT = 64
# The code of a text that is not in the vocabulary. It is decoded as an empty string.
_UNKNOWN_CODE = -1


@register_dataclass("background")
@dataclass(frozen=True, eq=False)
class Background:
    """Each column is summarized on its own, so no training row can be recovered.

    Values are in the encoding of `Features.get_column`. A sparse table has one row of zeros.
    """

    quantiles: np.ndarray  # (quantiles, features): ascending, with missing values last
    # A continuous column has the mean of each stratum. Any other has values that occurred.
    is_continuous: np.ndarray
    means: np.ndarray

    # The rows that it summarizes, until their contributions are summarized too. Not a field, so
    # it is never saved or pickled.
    sample = None  # type: Features | None

    @classmethod
    def from_sample(cls, sample: Features) -> Self:
        columns = sample.schema.columns
        if sample.schema.container == "sparse":
            zeros = np.zeros(len(columns))
            background = cls(zeros[None], zeros.astype(bool), zeros)
        else:
            matrix = sample.to_matrix()
            for index, column in enumerate(columns):
                if column.kind == "text" and (is_nan := np.isnan(matrix[:, index])).any():
                    is_unknown = is_nan & sample.get_raw_column(column.name).notna().to_numpy()
                    matrix[is_unknown, index] = _UNKNOWN_CODE
            matrix.sort(axis=0)
            is_continuous = _find_continuous_columns(matrix, columns)
            quantiles = _summarize_strata(matrix, is_continuous, QUANTILE_COUNT)
            background = cls(quantiles, is_continuous, _compute_finite_means(matrix))
        vars(background)["sample"] = sample
        return background

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def discard_sample(self) -> None:
        vars(self).pop("sample", None)

    def create_references(self, schema: Schema, count: int) -> Features:
        """Return up to `count` synthetic rows: a Latin hypercube of the columns' distributions."""
        if schema.container == "sparse":
            return StoredFeatures(schema, sparse.csr_matrix(self.quantiles))
        values = _summarize_strata(self.quantiles, self.is_continuous, count)
        keys = hash_integers(np.arange(values.size), "reference").reshape(-1, count)
        values = np.take_along_axis(values, keys.argsort().T, axis=0)
        columns = {c.name: _decode_column(c, values[:, i]) for i, c in enumerate(schema.columns)}
        return StoredFeatures(schema, pd.DataFrame(columns))


def _find_continuous_columns(ordered: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
    """Integers and few distinct values may be codes, whose mean a user's encoder would reject."""
    is_number = np.array([column.kind == "number" for column in columns], bool)
    has_fractions = (np.floor(ordered) < ordered).any(axis=0)
    return is_number & has_fractions & ((ordered[1:] > ordered[:-1]).sum(axis=0) >= QUANTILE_COUNT)


def _summarize_strata(ordered: np.ndarray, is_continuous: np.ndarray, count: int) -> np.ndarray:
    """Reduce sorted columns to one value for each of `count` equal ranges of ranks."""
    values = ordered[(2 * np.arange(count) + 1) * len(ordered) // (2 * count)]
    if is_continuous.any():
        bounds = np.arange(1, count) * len(ordered) // count
        strata = np.split(ordered[:, is_continuous], bounds)
        medians, means = values[:, is_continuous], list(map(_compute_finite_means, strata))
        values[:, is_continuous] = np.where(np.isfinite(medians), means, medians)
    return values


def _compute_finite_means(matrix: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(matrix)
    return (matrix / np.maximum(1, is_finite.sum(axis=0))).sum(axis=0, where=is_finite)


def _decode_column(column: Column, values: np.ndarray) -> pd.Series:
    """Invert `Column.to_float_array`."""
    if column.kind == "text":
        texts = [
            None if np.isnan(code) else "" if code < 0 else column.vocabulary[int(code)]
            for code in values.tolist()
        ]
        # A column of numbers that is declared categorical has no value for an unknown code.
        is_text = column.is_stored_as_text
        return pd.Series(texts if is_text else [text or None for text in texts], dtype="str")
    if column.kind not in ("date", "duration"):
        return pd.Series(values)
    ticks = np.round(values * 1e6).astype("timedelta64[us]")
    if column.kind == "duration":
        return pd.Series(ticks)
    return pd.Series(np.datetime64(0, "us") + ticks).dt.tz_localize(column.zone and "UTC")
