"""The types of the estimators' arguments and results."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd
    from numpy.typing import ArrayLike
    from scipy.sparse import sparray, spmatrix

    from daskstack.estimators.parameters import PathLike
    from daskstack.execution.file_input import Files

Records: TypeAlias = Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
Matrix: TypeAlias = "ArrayLike | pd.DataFrame | spmatrix | sparray | da.Array | dd.DataFrame"
Data: TypeAlias = "Matrix | Files | PathLike | Sequence[PathLike]"
Vector: TypeAlias = "Hashable | ArrayLike | pd.Series | da.Array | dd.Series"  # name or values
Prediction: TypeAlias = "np.ndarray | da.Array | dd.Series | dd.DataFrame"
