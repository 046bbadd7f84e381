"""The methods that the regressor and the classifier share, and nested cross-validation."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.base import MetaEstimatorMixin, TransformerMixin
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import _check_feature_names_in

from daskstack import clock
from daskstack.errors import InputTypeError, SettingError
from daskstack.estimators import fitted_inputs, routing
from daskstack.estimators.builtin_models import to_plain_entries
from daskstack.estimators.explanations import ExplanationsMixin
from daskstack.estimators.input_types import Data, Matrix, Prediction, Records, Vector
from daskstack.estimators.parameters import (
    CrossValidation,
    PathLike,
    StackParameters,
    validate_parameters,
)
from daskstack.estimators.warm_up import warm_up_estimator
from daskstack.evaluation import Evaluation
from daskstack.execution.arrow_input import convert_arrow_input
from daskstack.execution.dask_input import is_dask_collection
from daskstack.execution.executor import Executor
from daskstack.execution.factory import open_executor
from daskstack.execution.file_input import Files
from daskstack.execution.inputs import FitInputs, open_input
from daskstack.folds import FoldRule, resolve_fold_rule
from daskstack.folds.sklearn_splitter import Prefit
from daskstack.model.multi_output import require_intervals
from daskstack.persistence.directory import Directory
from daskstack.persistence.model_io import save_model
from daskstack.planning import Plan
from daskstack.planning.multi_output import merge_plans
from daskstack.stacking import prediction
from daskstack.stacking.batch_scoring import ScoringJob, score_batch
from daskstack.stacking.evaluate import compute_default_score, evaluate_stack
from daskstack.stacking.evaluate_outputs import MultiOutputEvaluation
from daskstack.stacking.explain import ReasonColumns
from daskstack.stacking.extra_columns import ExtraColumns
from daskstack.stacking.fit import fit_stack
from daskstack.stacking.intervals import IntervalColumns
from daskstack.stacking.nested_cv import compute_outer_losses
from daskstack.stacking.preparation import FitSettings, prepare_outputs

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# These are specific to one run or contain credentials.
_UNSAVED_PARAMETERS = ("client", "checkpoint", "storage_options", "verbose", "n_jobs")


class BaseStack(ExplanationsMixin, MetaEstimatorMixin, TransformerMixin, StackParameters):
    def fit(
        self,
        X: Data,
        y: Vector,
        *,
        groups: Vector = None,
        sample_weight: Vector = None,
        **metadata: Any,
    ) -> Self:
        """Cross-validate the base models, fit the combiner, and refit the models that it uses.

        Parameters
        ----------
        X : DataFrame (Dask, pandas, polars), Arrow table, array, sparse matrix, path(s) or Files
        y, groups, sample_weight : column name, series or array
            A named column is not a feature. Rows without a target are excluded. A group is never
            split between the training and the validation set. For several targets, ``y`` is a
            list of names or has one column each; a row that lacks one still trains the others.
        **metadata
            With scikit-learn's ``enable_metadata_routing``, arguments for the members that request
            them. A column name, or values with one entry per row, are split with the rows.

        Returns
        -------
        self
        """
        start_time = clock.now()
        inputs, settings = self._prepare_arguments(X, y, groups, sample_weight, metadata)
        with self._open_executor() as executor:
            result = fit_stack(executor, inputs, settings, start_time)
        self._set_fitted_state(result.stack, result.summaries, result.arrays)
        return self

    def plan(
        self,
        X: Data,
        y: Vector,
        *,
        groups: Vector = None,
        sample_weight: Vector = None,
        **metadata: Any,
    ) -> Plan:
        """Return the folds, strategies, memory and time of ``fit``, without training a model."""
        inputs, settings = self._prepare_arguments(X, y, groups, sample_weight, metadata)
        with self._open_executor() as executor:
            source = open_input(inputs, settings.column_requirements, executor)
            task, contexts = prepare_outputs(executor, source, settings)
        plans = dict(zip(task.output_names, (context.plan for context in contexts), strict=True))
        return merge_plans(plans) if task.is_multi_output else contexts[0].plan

    def refit(
        self,
        X: Data,
        y: Vector = None,
        *,
        groups: Vector = None,
        sample_weight: Vector = None,
        **metadata: Any,
    ) -> Self:
        """Retrain the base models on new rows, keeping the combiner and the boosting rounds.

        ``y``, ``groups`` and ``sample_weight`` default to the columns that ``fit`` got by name.
        Those that ``fit`` got as arrays must be passed again.
        """
        stack, settings = self._model, validate_parameters(self)
        inputs = self._collect_inputs(X, y, groups, sample_weight)
        inputs = fitted_inputs.apply_saved_roles(stack, inputs)
        metadata = routing.apply_saved_metadata(stack.roles.metadata, metadata)
        with config_context(**stack.sklearn_config), self._open_executor() as executor:
            routing.check_routing_enabled(metadata)
            inputs, settings = routing.route_metadata(self, inputs, settings, metadata)
            stack = fitted_inputs.refit_on_inputs(
                executor, stack, self._summaries, inputs, settings
            )
        self._set_fitted_state(stack, self._summaries)
        return self

    def predict(self, X: Matrix | Records, **predict_params: Any) -> Prediction:
        """Predict the target: lazily for a Dask collection, otherwise as a NumPy array.

        A dict is one row, and a list of dicts has one row per dict. Keys are matched by name.
        """
        return self._call_method("predict", X, self._get_output_columns(), **predict_params)

    def transform(self, X: Matrix | Records) -> Prediction:
        """Return the base models' meta-features, followed by the features if ``passthrough``."""
        return self._call_method("transform", X, list(self.get_feature_names_out()))

    def warm_up(self, X: Matrix | Records | None = None) -> Self:
        """Import, compile and build all that prediction needs, so that no later call has to.

        Parameters
        ----------
        X : dict, list of dicts, DataFrame or array, optional
            A few real rows. Required only if one of your estimators rejects synthetic rows.

        Returns
        -------
        self
        """
        warm_up_estimator(self, self._model, X)
        return self

    def predict_to_parquet(
        self,
        data: Data,
        out: PathLike,
        keep: Sequence[str] = (),
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
        allow_empty: bool = False,
        reasons: int = 0,
        interval: float | None = None,
    ) -> dict[str, Any]:
        """Score ``data`` into the Parquet directory ``out``, resuming an interrupted run.

        Parameters
        ----------
        data : path(s), Files, DataFrame (Dask, pandas, polars) or Arrow table
        out : path or URL
        keep : list of str
            Input columns to copy into the output.
        overwrite : bool
            Replace the output of another model or input.
        storage_options : dict, optional
            Passed to fsspec. Default: the estimator's.
        allow_empty : bool
            Accept a batch with no rows, or with a feature that is all null.
        reasons : int
            Add ``reason_1``, ``contribution_1``, ...: this many feature names and contributions
            of ``explain``, by descending magnitude.
        interval : float, optional
            Add ``lower`` and ``upper``: a regressor's ``predict_interval`` with this coverage.

        Returns
        -------
        dict
            The row count and, by column, the unseen categories and newly missing values.
        """
        keep = list(dict.fromkeys([keep] if isinstance(keep, str) else keep))
        options = storage_options or self.storage_options
        extras: list[ExtraColumns] = [] if interval is None else [IntervalColumns(interval)]
        extras += [ReasonColumns(reasons)] if reasons else []
        job = ScoringJob(self._model, data, out, keep, overwrite, allow_empty, options, extras)
        with self._open_executor() as executor:
            return score_batch(executor, job)

    def score(self, X: Data, y: Vector, sample_weight: Vector = None) -> float:
        """Return R² for a regressor and accuracy for a classifier, reduced on the workers."""
        stack, inputs = self._model, self._collect_inputs(X, y, None, sample_weight)
        with self._open_executor(X) as executor:
            source = fitted_inputs.open_labeled_input(executor, stack, inputs, type(self).__name__)
            return compute_default_score(executor, stack, source)

    def evaluate(
        self,
        X: Data,
        y: Vector = None,
        *,
        groups: Vector = None,
        sample_weight: Vector = None,
        by: Hashable | list[Hashable] = None,
        interval: float | None = None,
    ) -> Evaluation | MultiOutputEvaluation:
        """Compute metrics of the stack and its base models on new labeled rows.

        Parameters
        ----------
        X, y, groups, sample_weight
            As for ``fit``. The last three default to the columns that ``fit`` got by name.
        by : column name or list of column names, optional
            Also compute the stack's metrics for each value, or each combination of values.
        interval : float, optional
            Also report the ``coverage``, mean ``width`` and ``interval_score`` of a regressor's
            prediction intervals at this nominal coverage.

        Returns
        -------
        Evaluation
        """
        stack, inputs = self._model, self._collect_inputs(X, y, groups, sample_weight)
        if interval is not None:
            require_intervals(stack, interval, "interval")
        inputs, name = fitted_inputs.apply_saved_roles(stack, inputs), type(self).__name__
        with self._open_executor(X) as executor:
            source = fitted_inputs.open_labeled_input(executor, stack, inputs, name, by)
            return evaluate_stack(executor, stack, source, interval)

    def save(self, path: PathLike, storage_options: dict[str, Any] | None = None) -> None:
        """Save the model to a directory or fsspec URL. An earlier model is replaced atomically."""
        directory = Directory.from_path(path, storage_options or self.storage_options)
        save_model(directory, self._model, self._complete_summaries(), self._get_saved_parameters())

    def report(self, path: PathLike, storage_options: dict[str, Any] | None = None) -> None:
        """Write an HTML report to a file or fsspec URL. Only an earlier report is overwritten."""
        from daskstack.reporting.report import write_report  # matplotlib is slow to import

        options = storage_options or self.storage_options
        write_report(self._model, self._complete_summaries(), os.fspath(path), options)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the column names of ``transform``'s result."""
        stack, prefix = self._model, type(self).__name__.lower()
        features = _check_feature_names_in(self, input_features, generate_names=stack.passthrough)
        names = [
            f"{prefix}_{name}{index if count > 1 else ''}"
            for name, count in stack.column_counts.items()
            for index in range(count)
        ]
        return np.array([*names, *(features if stack.passthrough else ())], dtype=object)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the metadata that the stack and its members request, for scikit-learn."""
        return routing.build_router(self)

    def _prepare_arguments(
        self, X: Data, y: Vector, groups: Vector, weights: Vector, metadata: dict[str, Any]
    ) -> tuple[FitInputs, FitSettings]:
        routing.check_routing_enabled(metadata)
        settings, inputs = validate_parameters(self, y), self._collect_inputs(X, y, groups, weights)
        return routing.route_metadata(self, inputs, settings, metadata)

    @contextmanager
    def _open_executor(self, evaluation_data: Data = None) -> Iterator[Executor]:
        """Yield an executor. Its jobs report to the dashboard, and to the screen if verbose."""
        # In-memory data can still be evaluated after the training client has closed.
        is_closed = getattr(self.client, "status", None) == "closed"
        is_local = is_closed and isinstance(evaluation_data, np.ndarray | pd.DataFrame)
        client = None if is_local else self.client
        with open_executor(client, self.n_jobs) as executor, ExitStack() as contexts:
            if (client := getattr(executor, "client", None)) is not None:
                from daskstack.cluster.dashboard import publish_progress

                contexts.enter_context(publish_progress(client))
            if (self.verbose or 0) > 0:
                from daskstack.reporting.progress_views import show_progress

                contexts.enter_context(show_progress())
            yield executor

    def _get_saved_parameters(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False)
        parameters = {k: v for k, v in parameters.items() if k not in _UNSAVED_PARAMETERS}
        parameters["estimators"] = to_plain_entries(self.estimators)
        if not (hasattr(self.cv, "split") or np.isscalar(self.cv) or isinstance(self.cv, FoldRule)):
            parameters["cv"] = "auto"  # index pairs are valid only for the training rows
        return parameters

    def _get_output_columns(self) -> list[Any] | None:
        """Return the columns of a lazy prediction, or None if there is one output."""
        if not (task := self.task_).is_multi_output:
            return None
        return list(task.output_keys if len(task.key_names) == 1 else task.output_names)

    def _collect_inputs(self, X: Data, y: Vector, groups: Vector, weights: Vector) -> FitInputs:
        files = Files.from_input(X, self.storage_options, y)
        return FitInputs(*map(convert_arrow_input, (files or X, y, groups, weights)))

    def _call_method(
        self,
        method: prediction.Method,
        X: Matrix | Records,
        columns: Sequence[Any] | None,
        **options: Any,
    ) -> Prediction:
        stack, name = self._model, type(self).__name__
        if isinstance(X := convert_arrow_input(X), Files | str | os.PathLike):
            method = method if isinstance(method, str) else method.name
            raise InputTypeError(f"{method} takes a table. To score files, use predict_to_parquet.")
        if not is_dask_collection(X):
            return prediction.predict_in_memory(stack, method, X, name, self.n_jobs, **options)
        if options:
            raise InputTypeError(f"{', '.join(options)} can only be passed with data in memory.")
        return prediction.predict_lazily(stack, method, X, columns)


def _bypass_set_output(wrapper: Any) -> Callable[..., Any]:
    """Skip scikit-learn's ``set_output`` wrapper for Dask input, which it would compute."""

    @wraps(wrapper)
    def call_method(self: BaseStack, X: Data, *args: Any, **kwargs: Any) -> Any:
        method = wrapper.__wrapped__ if is_dask_collection(X) else wrapper
        return method(self, X, *args, **kwargs)

    return call_method


for _name in ("transform", "fit_transform"):
    setattr(BaseStack, _name, _bypass_set_output(getattr(BaseStack, _name)))


class AutoStack(BaseStack):
    """A stack that infers the task from the target, without an extra pass over the data.

    The command line uses it when no option determines the task. ``load`` returns the saved model
    as a ``StackingRegressor`` or a ``StackingClassifier``.
    """


def cross_validate(
    stack: BaseStack,
    X: Data,
    y: Vector,
    groups: Vector = None,
    sample_weight: Vector = None,
    cv: CrossValidation | None = None,
    **metadata: Any,
) -> pd.DataFrame:
    """Fit the whole stack on each outer fold's training rows, and evaluate it on the rest.

    Parameters
    ----------
    stack : StackingRegressor or StackingClassifier
        It is not modified.
    X, y, groups, sample_weight, **metadata
        As for ``fit``.
    cv : optional
        The outer folds. Default: the stack's ``cv``.

    Returns
    -------
    DataFrame
        A row for each outer fold, and a column of losses for every model, ``"average"`` and
        ``"stack"``.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from sklearn.linear_model import Ridge
    >>> from daskstack import StackingRegressor, cross_validate
    >>> X, y = make_friedman1(300, random_state=0)
    >>> cross_validate(StackingRegressor([("ridge", Ridge())]), X, y, cv=3).columns.tolist()
    ['ridge', 'average', 'stack']
    """
    inputs, settings = stack._prepare_arguments(X, y, groups, sample_weight, metadata)
    outer_rule = settings.fold_rule if cv is None else resolve_fold_rule(cv)
    if isinstance(outer_rule, Prefit):
        raise SettingError("cv='prefit' defines no outer folds. Pass cv to cross_validate.")
    with stack._open_executor() as executor:
        return compute_outer_losses(executor, inputs, settings, outer_rule)
