"""scikit-learn's least-squares models, solved exactly from moments that all folds share."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from scipy.linalg.blas import daxpy
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV

from daskstack.class_registry import register_dataclass
from daskstack.data.block import Block, BlockStream, RowFilter
from daskstack.data.features import Features
from daskstack.data.schema import ColumnName, Schema
from daskstack.errors import DataError
from daskstack.features.base import aggregate_importances, get_raw_columns
from daskstack.learners.base import FitOptions, Learner, Model, TaskSpec
from daskstack.numerics.moments import LeaveOneOut, Moments, ScatterFactor

T = TypeVar("T")
_BATCH_VALUES = 2**18  # fits in the CPU cache
_MAX_FEATURES = 2_000
_MAX_CACHED_VALUES = 2**22
_SUPPORTED_PARAMETERS: dict[type, dict[str, tuple[Any, ...]]] = {
    LinearRegression: {"positive": (False,)},
    Ridge: {"positive": (False,), "solver": ("auto", "cholesky", "svd")},
    RidgeCV: {"cv": (None,), "scoring": (None,), "store_cv_results": (False,)},
}


@dataclass(frozen=True)
class LeastSquaresLearner(Learner):
    estimator: Any

    strategies = ("moments",)

    @staticmethod
    def supports_estimator(estimator: Any, task: TaskSpec) -> bool:
        supported, schema = _SUPPORTED_PARAMETERS.get(type(estimator)), task.schema
        return (
            supported is not None
            and all(getattr(estimator, name) in values for name, values in supported.items())
            and _get_alphas(estimator) is not None
            and schema.is_numeric
            and schema.container != "sparse"
            and not any(column.missing_fraction for column in schema.columns)
            and task.n_features <= min(_MAX_FEATURES, task.row_count // 2)
        )

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        moments, names = _compute_moments(rows, options), options.task_spec.schema.names
        if not np.isfinite(moments.scatter).all():
            raise _create_non_finite_error(names[np.isfinite(moments.scatter.diagonal()).argmin()])
        fit_intercept, alphas = self.estimator.fit_intercept, _get_alphas(self.estimator)
        assert alphas is not None
        moments = moments if fit_intercept else moments.to_uncentered()
        alpha, factor = alphas.min(), None
        if (coef := moments.solve_ridge(alpha)) is None:
            # Nearly collinear features need a second pass, with a stable factorization.
            factorize = partial(ScatterFactor.from_matrix, mean=moments.mean)
            factor = rows.sum_blocks(partial(_sum_batches, factorize))
        if len(alphas) > 1:
            loo = LeaveOneOut(moments, factor or moments.factorize_scatter(), alphas, fit_intercept)
            errors = rows.sum_blocks(partial(_sum_batches, loo.compute_squared_errors))
            alpha = alphas[errors.argmin()]
            coef = moments.solve_ridge(alpha)
        if coef is None:
            coef = (factor or moments.factorize_scatter()).solve_ridge(alpha, moments)
        intercept = float(moments.mean[-1] - moments.mean[:-1] @ coef)
        feature_std = np.sqrt(moments.scatter.diagonal()[:-1] / moments.weight)
        return LinearModel(self.estimator, coef, intercept, float(alpha), feature_std)

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        return 8 * (4 * _BATCH_VALUES + 16 * task.n_features**2)

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        return row_count * task.n_features * (5 + 0.1 * task.n_features) * 1e-9


@register_dataclass("least_squares")
@dataclass(frozen=True, eq=False)
class LinearModel(Model):
    estimator: Any  # unfitted
    coef: np.ndarray
    intercept: float
    alpha: float
    feature_std: np.ndarray

    def predict(self, features: Features) -> np.ndarray:
        prediction, columns = np.full(len(features), self.intercept), features.schema.by_name
        for name, coef in zip(columns, self.coef, strict=True):
            if coef and len(prediction):
                prediction = daxpy(features.get_column(name), prediction, a=coef)
        if not np.isfinite(prediction).all():
            name = min(columns, key=lambda name: np.isfinite(features.get_column(name)).all())
            raise _create_non_finite_error(name)
        return prediction[:, None]

    @property
    def scoring_cost(self) -> float:
        return float(len(self.coef))

    def get_importances(self, schema: Schema) -> dict[ColumnName, float]:
        return aggregate_importances(get_raw_columns(schema), (self.coef * self.feature_std) ** 2)

    def to_estimator(self, schema: Schema) -> Any:
        fitted = clone(self.estimator)
        fitted.coef_, fitted.intercept_ = self.coef, self.intercept
        fitted.n_features_in_ = len(self.coef)
        if isinstance(fitted, RidgeCV):
            fitted.alpha_ = self.alpha
        if all(isinstance(name, str) for name in schema.names):
            fitted.feature_names_in_ = np.array(schema.names, dtype=object)
        return fitted


class _BucketMoments(dict[int, Moments]):
    """Moments by fold bucket. Each fold sums its training buckets, so one pass serves all."""

    @classmethod
    def from_block(cls, block: Block) -> "_BucketMoments":
        buckets = block.labels.fold_bucket
        indices = {int(bucket): np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)}
        return cls({key: _compute_block_moments(block.take(rows)) for key, rows in indices.items()})

    def __add__(self, other: "_BucketMoments") -> "_BucketMoments":
        sums = {bucket: self[bucket] + other[bucket] for bucket in self.keys() & other.keys()}
        return _BucketMoments(self | other | sums)


def _compute_moments(rows: BlockStream, options: FitOptions) -> Moments:
    mask, cache = rows.row_filter.bucket_mask, options.cache
    if cache is None or mask is None or rows.row_filter.sampling_rates is not None:
        return rows.sum_blocks(_compute_block_moments)
    if len(mask) > 64 or len(mask) * options.task_spec.n_features**2 > _MAX_CACHED_VALUES:
        return rows.sum_blocks(_compute_block_moments)
    all_rows = replace(rows, row_filter=RowFilter())
    by_bucket = cache.get("moments", lambda: all_rows.sum_blocks(_BucketMoments.from_block))
    return reduce(operator.add, (by_bucket[bucket] for bucket in sorted(by_bucket) if mask[bucket]))


def _sum_batches(summarize: Callable[[np.ndarray, np.ndarray | None], T], block: Block) -> T:
    """Sum ``summarize([X, y], weight)`` over the batches. An empty block is one empty batch."""

    def summarize_batch(batch: Block) -> T:
        matrix = batch.features.to_matrix(spare_columns=1)
        matrix[:, -1] = batch.labels.y
        return summarize(matrix, batch.labels.weight)

    batch_size = max(256, _BATCH_VALUES // len(block.features.schema.columns))
    batches = block.iter_batches(batch_size) if len(block) else [block]
    with np.errstate(invalid="ignore"):
        return reduce(operator.add, map(summarize_batch, batches))


_compute_block_moments: Callable[[Block], Moments] = partial(_sum_batches, Moments.from_matrix)


def _get_alphas(estimator: Any) -> np.ndarray | None:
    """Return the candidate penalties, or None to leave invalid values to scikit-learn."""
    if isinstance(estimator, RidgeCV):
        alphas = np.atleast_1d(estimator.alphas)
        return alphas.astype(float) if alphas.dtype.kind in "iuf" and (alphas > 0).all() else None
    alpha = getattr(estimator, "alpha", 0.0)
    return np.array([float(alpha)]) if isinstance(alpha, Real) and float(alpha) >= 0 else None


def _create_non_finite_error(name: ColumnName) -> DataError:
    return DataError(
        f"Column {name!r} contains NaN or infinity, which a least-squares model does not accept. "
        "Correct the values, or put the model in a pipeline with an imputer."
    )
