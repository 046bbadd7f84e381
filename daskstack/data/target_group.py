"""Several targets that are read together."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskstack.data.schema import ColumnName
from daskstack.data.target import Target, TargetProfile, infer_target
from daskstack.errors import DataError

_ProfilesByTarget = dict[ColumnName, Sequence[TargetProfile]]


@dataclass(frozen=True)
class TargetGroup(Target):
    """To a fold rule, this is one regression target whose value is a vector."""

    targets: tuple[Target, ...] = ()

    def encode_values(self, values: pd.DataFrame) -> np.ndarray:
        """Return one column of floats per target, with NaN where it is missing."""
        matrix = np.full((len(values), len(self.targets)), np.nan, order="F")
        for column, target in zip(matrix.T, self.targets, strict=True):
            is_present = values[target.name].notna().to_numpy()
            column[is_present] = target.encode_values(values[target.name][is_present])
        return matrix


def infer_targets(profiles: _ProfilesByTarget, classify: bool | None) -> tuple[Target, ...]:
    """Several targets must be all numeric or all binary. `classify=None` infers which."""
    if len(profiles) == 1:
        return tuple(infer_target(name, parts, classify) for name, parts in profiles.items())
    if classify is None and _has_regression_target(profiles):
        classify = False
    targets = tuple(infer_target(name, parts, classify) for name, parts in profiles.items())
    for target in targets:
        if target.n_classes > 2:
            raise DataError(
                f"The target {target.name!r} has {target.n_classes:,} classes, but each of several "
                "classification targets must have 2. Fit a separate stack for it, or one-hot "
                "encode it."
            )
    return targets


def _has_regression_target(profiles: _ProfilesByTarget) -> bool:
    for name, parts in profiles.items():
        # Another target may resolve an ambiguous one. If none does, the caller raises this again.
        with suppress(DataError):
            if not infer_target(name, parts, None).n_classes:
                return True
    return False
