"""What a stack predicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TypeAlias

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.partition import get_target_label
from daskstack.data.schema import ColumnName
from daskstack.data.target import Target

# A target's label, a quantile, or both.
OutputKey: TypeAlias = ColumnName | float | tuple[ColumnName, float]


class TaskKind(StrEnum):
    REGRESSION = "regression"
    BINARY = "binary"
    MULTICLASS = "multiclass"
    MULTILABEL = "multilabel"
    MULTI_TARGET = "multi_target"
    QUANTILES = "quantiles"  # of one or more targets


@register_dataclass("task")
@dataclass(frozen=True)
class Task:
    """There is one output per target and quantile, with the quantiles of a target adjacent."""

    targets: tuple[Target, ...]
    quantiles: tuple[float, ...] = ()  # empty unless `quantile` is a list

    @property
    def kind(self) -> TaskKind:
        class_count = self.targets[0].n_classes
        if self.quantiles:
            return TaskKind.QUANTILES
        if len(self.targets) > 1:
            return TaskKind.MULTILABEL if class_count else TaskKind.MULTI_TARGET
        return {0: TaskKind.REGRESSION, 2: TaskKind.BINARY}.get(class_count, TaskKind.MULTICLASS)

    @property
    def is_classification(self) -> bool:
        return bool(self.targets[0].n_classes)

    @property
    def is_multi_output(self) -> bool:
        return len(self.targets) > 1 or bool(self.quantiles)

    @property
    def prediction_dtype(self) -> np.dtype:
        dtypes = [np.dtype(float) if t.classes is None else t.classes.dtype for t in self.targets]
        return np.result_type(*dtypes)

    @property
    def target_labels(self) -> list[ColumnName]:
        return [get_target_label(target.name) for target in self.targets]

    @property
    def target_indices(self) -> list[int]:
        """For each output, the index of its target."""
        return [index for index in range(len(self.targets)) for _ in self.quantiles or [None]]

    @cached_property
    def output_keys(self) -> list[OutputKey]:
        if not self.quantiles:
            return list(self.target_labels)
        if len(self.targets) == 1:
            return list(self.quantiles)
        return [(label, quantile) for label in self.target_labels for quantile in self.quantiles]

    @property
    def key_names(self) -> list[str]:
        """The names of the parts of an output key."""
        has_target = len(self.targets) > 1 or not self.quantiles
        return ["target"] * has_target + ["quantile"] * bool(self.quantiles)

    @cached_property
    def output_names(self) -> list[str]:
        """The output keys as parts of column names."""
        keys = (key if isinstance(key, tuple) else (key,) for key in self.output_keys)
        return ["_".join(map(str, parts)) for parts in keys]

    @cached_property
    def output_titles(self) -> list[str]:
        keys = (key if isinstance(key, tuple) else (key,) for key in self.output_keys)
        pairs = (zip(self.key_names, parts, strict=True) for parts in keys)
        return [", ".join(f"{name} {part}" for name, part in parts) for parts in pairs]

    def reorder_by_quantile(
        self, predictions: Sequence[np.ndarray], values: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Permute the outputs' `values`, row by row, as sorting the quantiles does `predictions`.

        Sorting a row's quantiles never increases the sum of their pinball losses.
        """
        if not (width := len(self.quantiles)):
            return list(values)
        ranks, rows = np.argsort(np.argsort(self.quantiles)), np.arange(len(predictions[0]))
        result: list[np.ndarray] = []
        for start in range(0, len(values), width):
            order = np.argsort(predictions[start : start + width], axis=0, kind="stable")
            result += list(np.stack(values[start : start + width])[order[ranks], rows])
        return result
