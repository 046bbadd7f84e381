"""The kind of values in a column, and their conversion to floats, text or timestamps."""

import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskstack.data.type_inference import TextProfile
from daskstack.data.value_formats import replace_with_null
from daskstack.errors import DataError

_KIND_BY_DTYPE_KIND = {
    "b": "boolean",
    **dict.fromkeys("iuf", "number"),
    "M": "date",
    "m": "duration",
    **dict.fromkeys("cS", "unusable"),
}
_KIND_BY_INFERRED_DTYPE = {
    "empty": "empty",
    "boolean": "boolean",
    **dict.fromkeys(["integer", "floating", "decimal", "mixed-integer-float"], "number"),
    **dict.fromkeys(["date", "datetime", "datetime64"], "date"),
    **dict.fromkeys(["timedelta", "timedelta64"], "duration"),
    **dict.fromkeys(["bytes", "complex"], "unusable"),
}
# Dask converts a boolean column with missing values to these strings.
BOOLEAN_STRINGS = {"False": 0, "True": 1}
_NESTED_TYPES = (list, tuple, dict, set, bytes, np.ndarray)
# Sentinels such as 9999-12-31 must stay within Python's range of years in every time zone.
_ZONED_RANGE = pd.Timestamp("0001-01-03", tz="UTC"), pd.Timestamp("9999-12-29", tz="UTC")


def infer_kind(values: pd.Series) -> str:
    """Return one of number, boolean, date, duration, text, empty or unusable."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype | pd.StringDtype):
        return "text"
    if isinstance(dtype, pd.PeriodDtype):
        return "date"
    if dtype.kind in _KIND_BY_DTYPE_KIND:
        return _KIND_BY_DTYPE_KIND[dtype.kind]
    present = values.dropna().to_numpy(dtype=object)
    inferred = pd.api.types.infer_dtype(present)
    if inferred.startswith("mixed") and any(isinstance(v, _NESTED_TYPES) for v in present):
        return "unusable"
    return _KIND_BY_INFERRED_DTYPE.get(inferred, "text")


def get_numpy_dtype(values: pd.Series) -> Any:
    """Return the NumPy dtype behind a nullable, Arrow-backed or sparse dtype."""
    return getattr(values.dtype, "numpy_dtype", getattr(values.dtype, "subtype", values.dtype))


def decode_categorical(values: pd.Series) -> pd.Series:
    """Return a categorical column in the dtype of its categories."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return values
    taken = values.cat.categories.array.take(values.cat.codes.to_numpy(), allow_fill=True)
    return pd.Series(taken, index=values.index, name=values.name)


def to_floats(values: pd.Series) -> np.ndarray:
    """Return floats with NaN for missing values. A float column is not copied."""
    if values.dtype in (np.float64, np.float32):
        return values.to_numpy()
    values = decode_categorical(values)
    if values.dtype.kind in "mM" and values.notna().any():
        raise DataError(
            f"Column {values.name!r} should hold numbers, but holds {infer_kind(values)}s. "
            "Convert the column, for example to seconds."
        )
    if values.dtype.kind not in "biuf":
        numbers = pd.to_numeric(values.astype(object).replace(BOOLEAN_STRINGS), errors="coerce")
        if len(invalid := values[(numbers.isna() & values.notna()).to_numpy()]):
            raise DataError(
                f"Column {values.name!r} should hold numbers, but holds {str(invalid.iloc[0])!r}. "
                "Correct that value or leave it blank."
            )
        values = numbers
    return values.to_numpy(dtype=np.float64, na_value=np.nan)


def factorize_as_text(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return a code for each row, -1 for missing, and the text of each code."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, distinct = values.array.codes, values.array.categories
    else:
        codes, distinct = pd.factorize(values)
    if not isinstance(distinct.dtype, pd.StringDtype):
        distinct = pd.Index([format_category(value) for value in distinct], dtype="str")
    return codes, distinct


def normalize_text(text: Any) -> pd.Index:
    """Return the keys by which categories match: in NFKC form, without surrounding whitespace."""
    normalized = pc.utf8_normalize(pa.array(text, pa.large_string()), "NFKC")
    return pd.Index(pc.utf8_trim_whitespace(normalized).to_pandas(), dtype="str")


def format_category(value: Any) -> str:
    """Return the text of one value, the same for 7 and 7.0."""
    if isinstance(value, float | np.floating | Decimal) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def to_timestamps(values: pd.Series, date_order: str = "") -> pd.Series:
    """Return microsecond timestamps, in UTC if the values have a time zone.

    `date_order` is the `ValueFormat.convention` for text such as 01/02/2024.
    """
    if infer_kind(decode_categorical(values.dropna().iloc[:1])) == "text":
        values = _parse_date_text(values, date_order)
    values = decode_categorical(values)
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif values.dtype.kind != "M" or isinstance(values.dtype, pd.ArrowDtype):
        values = _convert_date_objects(values)
    values = values.dt.as_unit("us")
    return values if values.dt.tz is None else values.dt.tz_convert("UTC").clip(*_ZONED_RANGE)


def to_seconds(values: pd.Series) -> np.ndarray:
    """Return timestamps as seconds since 1970, or durations as seconds."""
    ticks = values.dt.as_unit("us").array.asi8
    return np.where(values.isna().to_numpy(), np.nan, ticks / 1e6)


def get_time_zone(values: pd.Series) -> str | None:
    """Return the zone of timestamps or datetime objects: "UTC" if they have several."""
    if values.dtype == object:
        zones = {getattr(value, "tzinfo", None) for value in values.dropna()}
    else:
        zones = {getattr(values.iloc[:0].dt, "tz", None)}
    if len(zones) > 1:
        return "UTC"
    return pa.scalar(datetime.datetime(2000, 1, 1, tzinfo=zones.pop())).type.tz


def profile_date_text(values: pd.Series) -> TextProfile:
    """Profile the distinct values of a text column against the date formats."""
    return TextProfile.from_cells(_get_distinct_text(values)[1], "date")


def create_mixed_zone_error(name: object) -> DataError:
    return DataError(
        f"Column {name!r} has timestamps both with and without a time zone. Give all of them a "
        "zone (Series.dt.tz_localize), or none."
    )


def _get_distinct_text(values: pd.Series) -> tuple[np.ndarray, pa.Array]:
    """Return codes and their trimmed text. A category that no row uses is null."""
    codes, text = factorize_as_text(values)
    is_unused = np.bincount(codes + 1, minlength=len(text) + 1)[1:] == 0
    cells = pa.chunked_array([pa.array(text, pa.large_string())])
    cells = replace_with_null(cells, pa.array(is_unused))
    return codes, pc.utf8_trim_whitespace(cells.combine_chunks())


def _parse_date_text(values: pd.Series, date_order: str) -> pd.Series:
    codes, text = _get_distinct_text(values)
    profile = TextProfile.from_cells(text, "date")
    value_format = profile.resolve_format(values.name, [date_order], allow_text=False)
    if date_order and profile.proven_convention not in (None, date_order):
        example = profile.examples[value_format.conflicts_with].value
        raise DataError(
            f"Column {values.name!r} had {date_order} dates in training, but has {example!r}. "
            "Write dates in that order, or like 2024-01-31."
        )
    dates = value_format.parse_text(text)
    dates = dates if pa.types.is_timestamp(dates.type) else dates.cast(pa.timestamp("us"))
    taken = dates.to_pandas().array.take(codes, allow_fill=True)
    return pd.Series(taken, index=values.index, name=values.name)


def _convert_date_objects(values: pd.Series) -> pd.Series:
    present = values.dropna().astype(object)
    if len(present) and infer_kind(values) != "date":
        raise DataError(
            f"Column {values.name!r} should hold dates, such as 2024-12-31, but holds "
            f"{str(present.iloc[0])!r}. Correct that value or leave it blank."
        )
    has_zone = {getattr(value, "tzinfo", None) is not None for value in present}
    if len(has_zone) > 1:
        raise create_mixed_zone_error(values.name)
    return pd.to_datetime(values.astype(object), utc=True in has_zone)
