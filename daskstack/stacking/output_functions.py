"""Running a single-output row function, such as `Explain`, on a stack with several outputs."""

from dataclasses import dataclass

import numpy as np

from daskstack.data.features import Features
from daskstack.model.multi_output import MultiOutputStack
from daskstack.stacking.prediction import RowFunction


@dataclass(frozen=True)
class PerOutput(RowFunction):
    """Joins the columns of `function` for the outputs at `indices`."""

    function: RowFunction
    indices: tuple[int, ...]

    def __post_init__(self) -> None:
        vars(self).update(name=self.function.name, batch_rows=self.function.batch_rows)

    def __call__(self, stack: MultiOutputStack, features: Features) -> np.ndarray:
        if not stack.task.quantiles:
            return np.hstack([self.function(stack.outputs[i], features) for i in self.indices])
        # After sorting, a quantile's prediction can come from any output of its target.
        values = [self.function(output, features) for output in stack.outputs]
        values = stack.task.reorder_by_quantile(stack.predict_unsorted_outputs(features), values)
        return np.hstack([values[index] for index in self.indices])
