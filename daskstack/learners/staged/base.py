"""The interface of a learner that trains in stages."""

from abc import abstractmethod
from dataclasses import dataclass

from daskstack.data.block import BlockStream
from daskstack.learners.base import FitOptions, Learner, Model, TaskSpec
from daskstack.learners.staged.shards import MAX_BINNED_FEATURES, MAX_FIELDS, StageRunner
from daskstack.learners.staged.table import StagedTable

# The peak of the tasks that prepare the table: the pilot model, the search and the encodings.
PREPARATION_BYTES = 260_000_000


@dataclass(frozen=True)
class StagedFit:
    """A model, with what its refit continues from."""

    model: Model
    state: object
    validation_loss: float  # on the inner validation rows, in the units of the table's link


class StagedLearner(Learner):
    strategies = ("staged",)
    is_staged = True
    # Learners of one fold train in ascending order, and each sees the best loss so far.
    training_order = 0

    @abstractmethod
    def fit_stages(
        self, stages: StageRunner, table: StagedTable, task: TaskSpec, best_loss: float
    ) -> StagedFit:
        """Train on a fold. `best_loss` is the lowest validation loss of the earlier learners."""

    @abstractmethod
    def continue_stages(
        self, stages: StageRunner, table: StagedTable, task: TaskSpec, previous: StagedFit
    ) -> Model:
        """Train a fold's model further, on a table of all rows with the same layout."""

    def estimate_shared_memory(self, task: TaskSpec) -> int:
        """The shards before and after encoding, LightGBM's bins and the scores."""
        categorical_count = sum(column.is_categorical for column in task.schema.columns)
        field_bytes = 4 * min(categorical_count + 6, task.n_features + 4, MAX_FIELDS)
        row_bytes = 3 * estimate_input_count(task) + 2 * field_bytes + 40 + 32 * task.n_outputs
        return task.training_row_count * row_bytes

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        raise TypeError("A staged learner is trained by `fit_stages`, across the workers.")


def estimate_input_count(task: TaskSpec) -> int:
    """Estimate the table's width: its columns, their derived features and the encodings."""
    date_count = sum(column.kind == "date" for column in task.schema.columns)
    return min(task.n_features + 5 * date_count, MAX_BINNED_FEATURES) + 20
