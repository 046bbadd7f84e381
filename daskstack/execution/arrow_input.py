"""polars and Arrow data as input. Columns get the types that they would have in a Parquet file."""

from typing import Any

import pandas as pd
import pyarrow as pa

from daskstack.execution.file_input import convert_to_frame
from daskstack.io.column_types import FileColumn, cast_column, is_text
from daskstack.io.parquet_scan import UNNAMED_INDEX


def to_arrow(data: Any) -> pa.Table | pa.ChunkedArray | None:
    """Return polars data, or any non-pandas Arrow stream, as Arrow data; None for other input."""
    if _is_polars(data):
        # polars' own stream has string views, which many Arrow kernels do not support.
        data = (data.collect() if hasattr(data, "collect") else data).to_arrow()
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return pa.chunked_array(data)
    if isinstance(data, pd.DataFrame | pd.Series) or not hasattr(type(data), "__arrow_c_stream__"):
        return None
    table = pa.table(data)
    return table.drop_columns(list(filter(UNNAMED_INDEX.fullmatch, table.column_names)))


def convert_arrow_input(data: Any) -> Any:
    """Return polars or Arrow data as a pandas frame or series, and other input unchanged."""
    if (values := to_arrow(data)) is None:
        return data
    if isinstance(values, pa.Table):
        columns = list(map(_cast_to_compute_type, values.columns))
        return convert_to_frame(pa.table(columns, values.column_names))
    series = convert_to_frame(pa.table({"values": _cast_to_compute_type(values)}))["values"]
    return series.rename(getattr(data, "name", None) or None)


def _is_polars(data: Any) -> bool:
    return type(data).__module__.partition(".")[0] == "polars"


def _cast_to_compute_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if is_text(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_decimal(values.type) and values.type.scale == 0:
        return values  # an identifier, which a float could round
    type_ = FileColumn.from_arrow_type("", values.type).type
    return values if type_ is None else cast_column(values, type_)
