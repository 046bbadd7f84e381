"""Running every prediction path once, so that no later call imports, compiles or builds tables."""

import datetime
import gc
import warnings
from contextlib import suppress
from typing import Any

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from daskstack.data.features import StoredFeatures
from daskstack.data.records import Record, RecordFeatures, is_records
from daskstack.data.schema import Column, Schema
from daskstack.data.tables import take_rows
from daskstack.errors import DaskStackError, DataError
from daskstack.execution.thread_limits import limit_threads
from daskstack.model.multi_output import AnyStack, MultiOutputStack

_OPTIONAL_METHODS = ("explain", "predict_interval", "transform", "decision_function")
# Exceeds the small-batch kernel's row limit.
_BATCH_ROWS = 16
_TIMESTAMP = pd.Timestamp("2024-01-31 12:00")


def warm_up_estimator(estimator: Any, stack: AnyStack, X: Any) -> None:
    """Use the first rows of `X`, or synthetic rows if it is None."""
    schema = stack.schema
    records = _create_records(stack) if X is None else _to_records(schema, X)
    records = (records * _BATCH_ROWS)[:_BATCH_ROWS]
    _run_conversions(schema)
    with limit_threads():  # as a large batch does
        joblib.effective_n_jobs(-1)
    try:
        with warnings.catch_warnings(action="ignore"):
            _call_methods(estimator, schema, records)
    except Exception as error:
        if X is not None:
            raise
        raise DataError(
            f"A model rejected warm_up's synthetic rows: {error}. Pass a few real rows: warm_up(X)."
        ) from error


def _create_records(stack: AnyStack) -> list[Record]:
    """Prefer values from training, which a user's encoder knows. Older models have none."""
    stack = stack.outputs[0] if isinstance(stack, MultiOutputStack) else stack
    schema = stack.schema
    if stack.background is None:
        return [{column.name: _create_value(column) for column in schema.columns}]
    return _to_records(schema, stack.background.create_references(schema, _BATCH_ROWS).to_table())


def _create_value(column: Column) -> Any:
    if column.kind == "text":
        return next(iter(column.categories or column.vocabulary), "text")
    if column.kind == "date":
        return _TIMESTAMP.tz_localize(column.zone)
    return {"boolean": True, "duration": datetime.timedelta(seconds=1)}.get(column.kind, 1)


def _to_records(schema: Schema, X: Any) -> list[Record]:
    table = RecordFeatures(schema, X).frame if is_records(X) else schema.validate_input(X)
    features = StoredFeatures(schema, take_rows(table, slice(_BATCH_ROWS)))
    if not len(features):
        raise DataError("warm_up got X with no rows. Pass at least one row, or omit X.")
    return pd.DataFrame({n: features.get_raw_column(n) for n in schema.names}).to_dict("records")


def _run_conversions(schema: Schema) -> None:
    """Convert untidy values too, because pandas and Arrow load that code on first use."""
    for column in schema.columns:
        if column.kind == "text":
            column.to_float_array(pd.Series(["\u00e9 ", None], dtype="category"))
    for column in {column.kind: column for column in schema.columns}.values():
        values = pd.Series([_create_value(column), None])
        for variant in (values.astype(object), values.astype("str"), values.convert_dtypes()):
            column.to_float_array(variant)
    pa.table({"text": ["a"]}).to_pandas()


def _call_methods(estimator: Any, schema: Schema, records: list[Record]) -> None:
    # Dicts come first, because they switch the stack to the scoring kernel for good.
    estimator.predict(records)
    table = RecordFeatures(schema, records).to_table()
    table = sparse.csr_matrix(np.asarray(table, float)) if schema.container == "sparse" else table
    inputs = [records, table, take_rows(table, slice(1)), records[0]]
    for method in _OPTIONAL_METHODS:
        with suppress(DaskStackError):  # this stack does not support the method
            for rows in inputs if hasattr(estimator, method) else ():
                getattr(estimator, method)(rows)
    # Compilation leaves many objects, and an early request would pay for their collection.
    gc.collect()
    for rows in inputs:
        estimator.predict(rows)
        if hasattr(estimator, "predict_proba"):
            estimator.predict_proba(rows)
