"""Drift of a batch from the training data: unseen categories and newly missing values."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from daskstack.data.features import StoredFeatures
from daskstack.data.schema import ColumnName, Schema
from daskstack.errors import DataError

# In a smaller batch, a feature may be entirely missing by chance.
_MIN_ROWS_FOR_EMPTY_CHECK = 1_000


def compute_drift_counts(
    features: StoredFeatures, names: Sequence[ColumnName], is_valid: np.ndarray
) -> dict[str, Any]:
    """Return one partition's counts. `is_valid` is False for each row that has no score."""
    missing, unseen = {}, {}
    for name in names:
        missing[str(name)] = nan_count = int(np.isnan(features.get_column(name)).sum())
        if nan_count and features.schema.by_name[name].kind == "text":
            missing[str(name)] = int(pd.DataFrame(features.data)[name].isna().sum())
            unseen[str(name)] = nan_count - missing[str(name)]
    unscored = int(np.count_nonzero(~is_valid))
    return {"rows": len(features), "unscored": unscored, "missing": missing, "unseen": unseen}


def build_batch_report(
    parts: Sequence[dict[str, Any]], schema: Schema, allow_empty: bool
) -> dict[str, Any]:
    """Sum the partitions' counts, and reject a batch that suggests an upstream failure."""

    def reject_batch(cause: str) -> None:
        if not allow_empty:
            raise DataError(
                f"{cause}, so no scores were published. If that is expected, pass --allow-empty "
                "(allow_empty=True in Python)."
            )

    rows, unscored = (sum(part[key] for part in parts) for key in ("rows", "unscored"))
    missing: Counter[str] = sum((Counter(part["missing"]) for part in parts), Counter())
    unseen: Counter[str] = sum((Counter(part["unseen"]) for part in parts), Counter())
    if not rows:
        reject_batch("The input has no rows")
    if unscored == rows:
        reject_batch(f"The model predicts NaN or infinity for all {rows:,} rows")
    columns = {}
    for column in schema.columns:
        name, expected = str(column.name), column.missing_fraction * rows
        if missing[name] == rows >= _MIN_ROWS_FOR_EMPTY_CHECK and column.missing_fraction < 0.5:
            reject_batch(
                f"Column {name!r} was filled in training and is empty in all {rows:,} rows"
            )
        # More than three Poisson standard deviations above the rate in training.
        is_significant = missing[name] > expected + 3 * expected**0.5
        excess = round(missing[name] - expected) if is_significant else 0
        if unseen[name] or excess:
            columns[name] = {"unseen_categories": unseen[name], "newly_missing": excess}
    return {"rows": rows, "rows_without_score": unscored, "columns": columns}
