"""The attributes of a fitted estimator, derived from the state that ``fit`` or ``load`` sets."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Bunch, estimator_html_repr

from daskstack.combiners.estimator import FittedEstimatorCombiner
from daskstack.errors import SettingError
from daskstack.estimators.members import Member, WeightedSumEstimator
from daskstack.estimators.outputs import merge_fold_ids, per_output, to_array, to_dict
from daskstack.model.multi_output import AnyStack, MultiOutputStack, list_outputs
from daskstack.model.output_tables import concat_outputs
from daskstack.model.stack import FittedStack
from daskstack.model.summary import FitReport, Verdict
from daskstack.model.task import OutputKey, Task
from daskstack.stacking.out_of_fold import OofArrays

if TYPE_CHECKING:
    import dask.array as da


class FittedAttributesMixin:
    named_estimators: Bunch
    _members: dict[str, Any]
    _summary: FitReport | tuple[FitReport, ...]  # a tuple if there are several outputs

    def _set_fitted_state(
        self,
        stack: AnyStack,
        summaries: tuple[FitReport, ...],
        arrays: tuple[OofArrays, ...] | None = None,
    ) -> None:
        """The tuples have one entry per output."""
        summary = summaries if stack.task.is_multi_output else summaries[0]
        self._stack, self._summary, self._arrays, self._members = stack, summary, arrays, {}
        self.n_features_in_ = len(stack.schema.columns)
        vars(self).pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in stack.schema.names):
            self.feature_names_in_ = np.array(stack.schema.names, dtype=object)
        if stack.task.is_classification:
            classes: Any = [target.classes for target in stack.task.targets]
            self.classes_ = classes if stack.task.is_multi_output else classes[0]

    def __sklearn_is_fitted__(self) -> bool:
        return "_stack" in vars(self)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            name = type(self).__name__
            raise NotFittedError(f"This {name} instance is not fitted yet. Call fit first.")

    @property
    def _model(self) -> AnyStack:
        self._check_fitted()
        return self._stack

    @property
    def _fitted(self) -> FittedStack:
        """The model, for code that handles one output."""
        if isinstance(stack := self._model, MultiOutputStack):
            raise SettingError("This call needs a single output. Use one of the stack's outputs_.")
        return stack

    @property
    def _summaries(self) -> tuple[FitReport, ...]:
        self._check_fitted()
        return self._summary if isinstance(self._summary, tuple) else (self._summary,)

    @property
    def task_(self) -> Task:
        """What the stack predicts: its ``kind``, ``targets``, ``quantiles`` and ``output_keys``."""
        return self._model.task

    def _split_outputs(self) -> dict[OutputKey, Self]:
        task, outputs = self.task_, {}
        for index, stack in enumerate(list_outputs(self._model)):
            output = outputs[task.output_keys[index]] = object.__new__(type(self))
            vars(output).update(vars(self))
            if task.quantiles:
                vars(output)["quantile"] = task.quantiles[index % len(task.quantiles)]
            arrays = self._arrays and (self._arrays[index],)
            output._set_fitted_state(stack, (self._summaries[index],), arrays)
        return outputs

    @property
    @per_output(to_dict)
    def summary_(self) -> FitReport:
        """All results of the fit, as shown in the report."""
        return self._summaries[0]

    @property
    @per_output(concat_outputs)
    def leaderboard_(self) -> pd.DataFrame:
        """Out-of-fold loss, weight, status and cost of each model, two baselines and the stack."""
        return self.summary_.to_leaderboard()

    @property
    @per_output(to_dict)
    def verdict_(self) -> Verdict:
        """Whether the stack beats its best single model."""
        return self.summary_.verdict

    @property
    @per_output(partial(concat_outputs, axis=1))
    def weights_(self) -> pd.Series:
        """Each model's weight in a linear combiner, including zeros."""
        self._check_linear_combiner()
        return self.leaderboard_["weight"].loc[self.summary_.models]

    @property
    @per_output(to_array)
    def intercept_(self) -> float | np.ndarray:
        """A linear combiner's intercept: a number, or an array with one value per class."""
        self._check_linear_combiner()
        return self.final_estimator_.intercept_

    @property
    def oof_predictions_(self) -> da.Array:
        """The out-of-fold meta-features of each input row; NaN if it was never held out."""
        if not self.task_.is_multi_output:
            return self._get_oof_arrays().predictions
        arrays = [output.oof_predictions_ for output in self._split_outputs().values()]
        members = [summary.models for summary in self._summaries]
        names = dict.fromkeys(name for models in members for name in models)
        columns = [
            array[:, [models.index(name)]]
            for name in names
            for array, models in zip(arrays, members, strict=True)
            if name in models
        ]
        return np.concatenate(columns, axis=1).rechunk({1: -1})  # type: ignore[attr-defined]

    @property
    @per_output(merge_fold_ids)
    def fold_ids_(self) -> da.Array:
        """The validation fold of each input row; -1 if it was never held out."""
        return self._get_oof_arrays().fold_ids

    @property
    @per_output(to_dict)
    def estimators_(self) -> list[BaseEstimator]:
        """The refitted base models: those with nonzero weight, and the best single model."""
        stack = self._fitted
        for name, model in stack.members.items():
            if name not in self._members:
                estimator = model.to_estimator(stack.schema)
                self._members[name] = Member(stack, name) if estimator is None else estimator
        return list(self._members.values())

    @property
    @per_output(to_dict)
    def named_estimators_(self) -> Bunch:
        """Every base model by name; ``"drop"`` if it was dropped, pruned, skipped or failed."""
        members = dict(zip(self._fitted.members, self.estimators_, strict=True))
        names = [*self.named_estimators, *self.summary_.models]
        return Bunch(**dict.fromkeys(names, "drop") | members)

    @property
    def stack_method_(self) -> list[str]:
        """The method that produces each refitted model's meta-features."""
        outputs = list_outputs(self._model)
        return list({k: v for each in outputs for k, v in each.methods.items()}.values())

    @property
    @per_output(to_dict)
    def final_estimator_(self) -> BaseEstimator:
        """The fitted combiner."""
        stack = self._fitted
        if isinstance(stack.combiner, FittedEstimatorCombiner):
            return stack.combiner.estimator
        return WeightedSumEstimator(stack)

    def _html_repr(self) -> str:
        """Return the HTML that scikit-learn displays in a notebook."""
        if not self.__sklearn_is_fitted__():
            return estimator_html_repr(self)
        from daskstack.templates import render_template

        name, task = type(self).__name__, self.task_
        titles = task.output_titles if task.is_multi_output else [""]
        sections = list(zip(titles, self._summaries, strict=True))
        return render_template("notebook_stack.html", class_name=name, sections=sections)

    def _get_oof_arrays(self) -> OofArrays:
        self._check_fitted()
        if self._arrays is None:
            raise AttributeError(
                "oof_predictions_ and fold_ids_ exist only after fit, on the cluster or in the "
                "process that ran it. They are neither saved nor pickled."
            )
        return self._arrays[0]

    def _check_linear_combiner(self) -> None:
        if isinstance(self._fitted.combiner, FittedEstimatorCombiner):
            raise AttributeError("Only a linear combiner has weights; see final_estimator_.")
