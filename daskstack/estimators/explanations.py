"""`explain` and `feature_importances_`."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from daskstack.errors import DataError, SettingError, format_suggestion
from daskstack.estimators.fitted_attributes import FittedAttributesMixin
from daskstack.estimators.input_types import Matrix, Records
from daskstack.estimators.outputs import find_output
from daskstack.execution.dask_input import is_dask_collection
from daskstack.explanations.stack_explainer import get_explainer
from daskstack.explanations.summary import summarize_contributions
from daskstack.model.multi_output import list_outputs
from daskstack.model.output_tables import concat_outputs
from daskstack.model.summary import FitReport
from daskstack.model.task import OutputKey
from daskstack.stacking.explain import Explain
from daskstack.stacking.output_functions import PerOutput
from daskstack.stacking.prediction import RowFunction

if TYPE_CHECKING:
    import dask.dataframe as dd

log = logging.getLogger("daskstack")
BASE_VALUE = "base_value"


class ExplanationsMixin(FittedAttributesMixin):
    _call_method: Any

    def explain(
        self, X: Matrix | Records, class_label: Hashable = None, *, output: Hashable = None
    ) -> pd.DataFrame | dd.DataFrame:
        """Return each feature's additive contribution to each row's prediction.

        Parameters
        ----------
        X : Dask or pandas DataFrame, Dask or NumPy array, sparse matrix, or dicts
        class_label : one of ``classes_``, optional
            The class to explain. Default: the second of two, or else each row's predicted class.
        output : target name, quantile, or a tuple of both, optional
            The output to explain, if there are several. Default: all, as outer column levels.

        Returns
        -------
        DataFrame
            A column per feature, then ``base_value``; lazy for a Dask collection. A row sums to
            the prediction, to the log-odds for two classes, or to the log-probability for more.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> from daskstack import StackingRegressor
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> stack = StackingRegressor(["linear"]).fit(X[["bmi", "bp"]], y)
        >>> stack.explain(X.head(2)).columns.tolist()
        ['bmi', 'bp', 'base_value']
        """
        stack = self._model
        if BASE_VALUE in stack.schema.by_name:
            raise DataError(
                f"A feature is named {BASE_VALUE!r}, like the last column of explain. Rename it "
                "and fit again."
            )
        function: RowFunction = Explain(self._find_class(class_label))
        columns, count = pd.Index([*stack.schema.names, BASE_VALUE]), len(stack.task.output_keys)
        if output is not None:
            function = PerOutput(function, (find_output(stack.task, output),))
        elif stack.task.is_multi_output:
            function = PerOutput(function, tuple(range(count)))
            columns = concat_outputs(stack.task, [pd.DataFrame(columns=columns)] * count, 1).columns
        for each in list_outputs(stack):
            get_explainer(each)  # raises now, and not when a lazy result is computed
        result = self._call_method(function, X, columns)
        if is_dask_collection(result):
            is_array = not hasattr(result, "columns")
            return result.to_dask_dataframe(columns) if is_array else result
        index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(result, index, columns, copy=False)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's mean absolute contribution on a sample of the training rows.

        They sum to 1, in the order of ``feature_names_in_``. A constant stack has only zeros.
        Several outputs count equally, whatever their scale.
        """
        if self.task_.is_multi_output:
            return np.mean([each.feature_importances_ for each in self.outputs_.values()], axis=0)
        if (contributions := self._complete_summary().contributions) is None:
            reason = vars(self).get("_summary_error") or "Fit it again, or refit it."
            raise AttributeError(f"This stack has no feature_importances_. {reason}")
        return contributions.importances

    def __getstate__(self) -> Any:
        if self.__sklearn_is_fitted__():
            self._complete_summaries()
        return super().__getstate__()

    @property
    def outputs_(self) -> dict[OutputKey, Self]:
        """A fitted single-output stack for each target or quantile, in the order of the columns."""
        self._complete_summaries()  # otherwise a copy would consume the training sample
        return self._split_outputs()

    def _complete_summaries(self) -> tuple[FitReport, ...]:
        if not self.task_.is_multi_output:
            return (self._complete_summary(),)
        self._summary = tuple(each._complete_summary() for each in self._split_outputs().values())
        return self._summary

    def _complete_summary(self) -> FitReport:
        """Explain the training sample at its first use, and at the latest before it is lost.

        In `fit`, loading the tree kernel would take longer than a small table's models.
        """
        stack = self._fitted
        if stack.background is not None and (sample := stack.background.sample) is not None:
            contributions = None
            try:
                contributions = summarize_contributions(stack, sample)
            except Exception as error:  # a user's model must not prevent saving the stack
                self._summary_error = str(error)
                log.warning("The stack has no feature_importances_. %s", error)
            self._summary = replace(self.summary_, contributions=contributions)
            stack.background.discard_sample()
        return self.summary_

    def _find_class(self, class_label: Hashable) -> int | None:
        if class_label is None:
            return None
        if self.task_.is_multi_output:
            raise SettingError(
                "class_label does not apply to several outputs. Pass output instead."
            )
        classes = self._fitted.target.classes
        if classes is None:
            raise SettingError("class_label applies only to a classifier. Omit it.")
        labels = classes.tolist()
        if not isinstance(class_label, Hashable) or class_label not in labels:
            hint = format_suggestion(class_label, labels)
            raise SettingError(
                f"class_label must be one of classes_, such as {labels[0]!r}, not "
                f"{class_label!r}.{hint}"
            )
        return labels.index(class_label)
