"""The stacking classifier."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from daskstack.errors import SettingError
from daskstack.estimators.base import BaseStack, Matrix, Prediction, Records
from daskstack.estimators.outputs import find_output, per_output, to_dict
from daskstack.model.multi_output import MultiOutputStack, list_outputs
from daskstack.model.task import TaskKind


def _combiner_has(method: str) -> Callable[[StackingClassifier], bool]:
    def has_method(stack: StackingClassifier) -> bool:
        final = stack.final_estimator
        if stack.__sklearn_is_fitted__():
            final = getattr(list_outputs(stack._model)[0].combiner, "estimator", None)
        # The estimator's own AttributeError becomes the cause of the stack's.
        return not hasattr(final, "fit") or bool(getattr(final, method))

    return has_method


@dataclass(eq=False, repr=False, kw_only=True)
class StackingClassifier(ClassifierMixin, BaseStack):
    """A stacked ensemble of classifiers, trained on a Dask cluster or in this process.

    Parameters
    ----------
    estimators : list, optional
        ``(name, estimator)`` pairs, names of built-in models, or ``"default"`` for the built-in
        library of this table. None: ``["default"]``.
    final_estimator : str, dict or estimator, optional
        The combiner. None: one non-negative weight per model and an intercept. Also
        ``"average"``, ``"best"``, ``"greedy"``, fixed weights by name, or any estimator.
    cv : str, int, float, fold rule, splitter or index pairs
        ``"auto"`` runs five folds, or fewer on a large table once the weights have converged.
    loss : {"log_loss"}
    threshold : float or "f1", optional
        For two classes, the probability from which ``predict`` returns the second. ``"f1"``
        selects the threshold with the best out-of-fold F1 score.
    stack_method : {"auto", "predict_proba", "decision_function", "predict"}
        The method that produces meta-features. ``"auto"``: the first that a model has.
    passthrough : bool
        Also pass the features to the final estimator.
    n_jobs : int, optional
        Number of threads for work in this process. None: all cores.
    verbose : int
        Show progress if positive.
    random_state : int, RandomState or None
        Seeds the folds and the built-in models.
    time_limit : float, optional
        Time limit of ``fit`` in seconds.
    checkpoint : path or URL, optional
        A trusted directory in which completed fits are saved and reused.
    client : distributed.Client, optional
        Default: the active client, or else threads of this process.
    categorical : list, optional
        Numeric or date columns to treat as categorical, such as store IDs.
    monotone_constraints : dict, optional
        For two classes, by feature: 1 if the probability of the second must never fall as the
        feature rises, -1 if it must never rise.
    max_train_rows : int, optional
        Train on a sample of this size that keeps every row of the rare classes.
    strategies : dict, optional
        Training strategies by model name, overriding the plan.
    storage_options : dict, optional
        Passed to fsspec for data, checkpoints, models and scores.

    Attributes
    ----------
    leaderboard_ : DataFrame
        Out-of-fold loss, weight, status and cost of each model.
    verdict_ : Verdict
        Whether the stack beats its best single model. ``summary_`` has all results of the fit.
    weights_, intercept_ : Series, ndarray
        The coefficients of a linear combiner.
    oof_predictions_, fold_ids_ : dask.array.Array
        Each input row's out-of-fold meta-features and validation fold.
    threshold_ : float or None
        The decision threshold. Assign to it to change the decisions without a new fit.
    task_, outputs_ : Task, dict
        What the stack predicts, and a single-output stack for each label.
    estimators_, named_estimators_, final_estimator_, stack_method_, classes_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from daskstack import StackingClassifier
    >>> flowers = load_iris(as_frame=True).frame
    >>> stack = StackingClassifier([("bayes", GaussianNB()), "lightgbm"]).fit(flowers, "target")
    >>> stack.predict(flowers.iloc[[0, 75, 149]]).tolist()
    [0, 1, 2]
    """

    loss: str = "log_loss"
    threshold: float | str | None = None

    _is_classifier = True
    score = BaseStack.score  # ClassifierMixin.score would gather all predictions in the client

    @property
    @per_output(to_dict)
    def threshold_(self) -> float | None:
        """The decision threshold, which can be set. None: the most probable class is predicted."""
        return self._fitted.threshold

    @threshold_.setter
    def threshold_(self, threshold: Any) -> None:
        if isinstance(self._model, MultiOutputStack):
            return self._set_label_thresholds(self._model, threshold)
        stack = self._fitted
        if threshold is not None:
            is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
            if not (is_number and 0 <= (threshold := float(threshold)) <= 1):
                raise SettingError(f"threshold_ must be from 0 to 1, or None, not {threshold!r}.")
            if stack.target.n_classes != 2:
                raise SettingError(
                    f"threshold_ needs two classes, but the target has {stack.target.n_classes}."
                )
        if threshold == stack.threshold:
            return
        if self.summary_.fit_threshold is None:
            fit_threshold = 0.5 if stack.threshold is None else stack.threshold
            self._summary = replace(self.summary_, fit_threshold=fit_threshold)
        self._stack = stack.with_threshold(threshold)

    @available_if(_combiner_has("predict_proba"))
    def predict_proba(self, X: Matrix | Records) -> Prediction:
        """Predict the probability of each of ``classes_``, or of each label's second class."""
        columns = self._get_output_columns() or self.classes_.tolist()
        return self._call_method("predict_proba", X, columns)

    @available_if(_combiner_has("decision_function"))
    def decision_function(self, X: Matrix | Records) -> Prediction:
        """Return the combiner's scores: the log-odds for two classes, otherwise one per class."""
        is_multiclass = self.task_.kind == TaskKind.MULTICLASS
        columns = self.classes_.tolist() if is_multiclass else self._get_output_columns()
        return self._call_method("decision_function", X, columns)

    def _set_label_thresholds(self, stack: MultiOutputStack, thresholds: Any) -> None:
        """Set one threshold for all labels, or those in a dict by label."""
        outputs = list(self._split_outputs().values())
        if not isinstance(thresholds, Mapping):
            thresholds = dict.fromkeys(stack.task.output_keys, thresholds)
        for label, threshold in thresholds.items():
            outputs[find_output(stack.task, label)].threshold_ = threshold
        stacks = tuple(output._fitted for output in outputs)
        self._stack = replace(stack, outputs=stacks)
        self._summary = tuple(output.summary_ for output in outputs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
