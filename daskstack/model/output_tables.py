"""Joining the tables of several outputs."""

from collections.abc import Iterable

import pandas as pd

from daskstack.model.task import Task


def concat_outputs(
    task: Task, tables: Iterable[pd.DataFrame | pd.Series], axis: int = 0
) -> pd.DataFrame:
    """Return the outputs' tables along `axis`, under outer index levels that hold their keys."""
    return pd.concat(list(tables), axis=axis, keys=task.output_keys, names=task.key_names)
