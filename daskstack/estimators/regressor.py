"""The stacking regressor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from daskstack.estimators.base import BaseStack
from daskstack.estimators.input_types import Matrix, Prediction, Records
from daskstack.estimators.outputs import split_columns
from daskstack.estimators.parameters import DEFAULT_POWER, DEFAULT_QUANTILE
from daskstack.model.multi_output import require_intervals
from daskstack.stacking.intervals import BOUND_NAMES, PredictInterval
from daskstack.stacking.output_functions import PerOutput


@dataclass(eq=False, repr=False, kw_only=True)
class StackingRegressor(RegressorMixin, BaseStack):
    """A stacked ensemble of regressors, trained on a Dask cluster or in this process.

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
    loss : {"squared_error", "poisson", "tweedie", "quantile"}
    power : float
        The Tweedie power. Changing it requires that loss.
    quantile : float or list of float
        The level of the quantile loss. A list gives one column per level, and they never cross.
    stack_method : {"auto", "predict"}
        A regressor's meta-feature is always its prediction.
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
        By feature: 1 if the prediction must never fall as it rises, -1 if it must never rise.
    max_train_rows : int, optional
        Train on a sample of this size.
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
    weights_, intercept_ : Series, float
        The coefficients of a linear combiner.
    oof_predictions_, fold_ids_ : dask.array.Array
        Each input row's out-of-fold meta-features and validation fold.
    task_, outputs_ : Task, dict
        What the stack predicts, and a single-output stack for each target or quantile.
    estimators_, named_estimators_, final_estimator_, stack_method_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from sklearn.linear_model import Ridge
    >>> from daskstack import StackingRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> stack = StackingRegressor([("ridge", Ridge()), "lightgbm"]).fit(X, y)
    >>> stack.weights_.idxmax()
    'lightgbm'
    >>> stack.predict(X[:3]).shape
    (3,)
    """

    loss: str = "squared_error"
    power: float = DEFAULT_POWER
    quantile: float | Sequence[float] = DEFAULT_QUANTILE

    _is_classifier = False
    score = BaseStack.score  # RegressorMixin.score would gather all predictions in the client

    def predict_interval(self, X: Matrix | Records, coverage: float = 0.9) -> Prediction:
        """Predict a range that contains the target with probability ``coverage``.

        The intervals are conformal, from the stack's out-of-fold residuals, and wider for rows
        with larger expected errors. The coverage holds on average over rows like those of the
        validation folds, and not after a shift in the data.

        Parameters
        ----------
        X : DataFrame, array, sparse matrix, dict or list of dicts
        coverage : float
            Between 0 and 1.

        Returns
        -------
        ndarray of shape (rows, 2), or a lazy collection
            A Dask DataFrame has the columns ``lower`` and ``upper``. With several outputs, the
            shape is (rows, outputs, 2), and the columns are ``lower_<output>`` and so on.
        """
        require_intervals(self._model, coverage, "coverage")
        function, names = PredictInterval(float(coverage)), self.task_.output_names
        if not self.task_.is_multi_output:
            return self._call_method(function, X, BOUND_NAMES)
        columns = [f"{bound}_{name}" for name in names for bound in BOUND_NAMES]
        bounds = self._call_method(PerOutput(function, tuple(range(len(names)))), X, columns)
        return split_columns(bounds, len(names))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
