"""The interface of optional output columns of batch scoring."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskstack.data.features import Features
from daskstack.model.multi_output import AnyStack, MultiOutputStack, list_outputs
from daskstack.model.stack import FittedStack


class ExtraColumns(ABC):
    """Columns that follow the scores in each part. Instances are pickled into the tasks."""

    @property
    @abstractmethod
    def job_key(self) -> dict[str, Any]:
        """The options as JSON data. A part is reused only by a job with the same options."""

    @abstractmethod
    def get_names(self, stack: FittedStack) -> list[str]:
        """Return the column names before any row is read, or raise if `stack` is unsupported."""

    @abstractmethod
    def compute(
        self, stack: FittedStack, features: Features, prediction: np.ndarray
    ) -> Sequence[np.ndarray]:
        """Return one array per name, with dtype object for text.

        `features` may be empty, and may include rows without a finite score. Their values are
        written as nulls.
        """

    def get_output_names(self, stack: AnyStack) -> list[str]:
        """Like `get_names`. With several outputs, each has its own columns, as ``name_output``."""
        if not isinstance(stack, MultiOutputStack):
            return self.get_names(stack)
        pairs = zip(stack.outputs, stack.task.output_names, strict=True)
        return [f"{name}_{suffix}" for output, suffix in pairs for name in self.get_names(output)]

    def compute_outputs(
        self, stack: AnyStack, features: Features, predictions: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Like `compute`, with one array of `predictions` per output."""
        if isinstance(stack, MultiOutputStack) and stack.task.quantiles:
            predictions = stack.predict_unsorted_outputs(features)
        pairs = zip(list_outputs(stack), predictions, strict=True)
        by_output = [self.compute(output, features, prediction) for output, prediction in pairs]
        by_name = [
            stack.task.reorder_by_quantile(predictions, arrays)
            for arrays in zip(*by_output, strict=True)
        ]
        return [array for arrays in zip(*by_name, strict=True) for array in arrays]
