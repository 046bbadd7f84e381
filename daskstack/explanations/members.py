"""Selects the method that explains each base model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
from scipy.special import expit
from sklearn import linear_model

from daskstack.data.background import QUANTILE_COUNT, Background
from daskstack.data.features import Features
from daskstack.data.schema import ColumnName, Schema
from daskstack.errors import DataError
from daskstack.explanations.attribution import Attribution, OutputFunction
from daskstack.explanations.deep_shap import DeepShap, Network
from daskstack.explanations.permutation import compute_permutation_shap, count_references
from daskstack.explanations.source_columns import SourceMapper
from daskstack.features.base import FeatureCache
from daskstack.learners.base import KernelTrees, Model, PriorModel
from daskstack.learners.builtin.dense_model import DenseModel
from daskstack.learners.builtin.link import Link
from daskstack.learners.least_squares import LinearModel
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.learners.sharded import AveragedModel
from daskstack.learners.sklearn_adapter.learner import EstimatorModel
from daskstack.learners.staged.network_model import EmbeddingNetwork

_NETWORK_REFERENCES = 16
# On the general path, centering a wider model would delay its first explanation by minutes.
_MAX_CENTERED_FEATURES = 256
_LINEAR_REGRESSORS = {"LinearRegression", "Ridge", "Lasso", "ElasticNet", "BayesianRidge"}
_LINEAR_REGRESSORS |= {"HuberRegressor", "QuantileRegressor", "SGDRegressor"}


class References:
    """The reference rows of one stack, by their count.

    A few references misrepresent a skewed feature, which would offset its contribution in every
    row. So contributions are centered on their means over `QUANTILE_COUNT` synthetic rows.
    """

    def __init__(self, schema: Schema, background: Background | None) -> None:
        self.schema, self.background = schema, background
        self._rows: dict[int, Features] = {}

    def require_background(self, subject: str) -> Background:
        if self.background is None:
            raise DataError(
                f"Explaining {subject} needs the distribution of the training features, which "
                "the version that saved this stack did not store. Fit it again, or refit it."
            )
        return self.background

    def get_rows(self, count: int, subject: str) -> Features:
        if count not in self._rows:
            background = self.require_background(subject)
            self._rows[count] = background.create_references(self.schema, count)
        return self._rows[count]


class MemberExplainer(ABC):
    evaluations_per_row = 0  # of the model's `predict`

    @abstractmethod
    def attribute(self, batch: SourceMapper, convert: OutputFunction) -> Attribution:
        """Attribute ``convert(meta-features)`` to the columns of the schema."""


class StructuredExplainer(MemberExplainer):
    """Reads the model's parameters. Such a model's `convert` is always elementwise."""

    @abstractmethod
    def attribute_meta_features(self, batch: SourceMapper) -> Attribution: ...

    def attribute(self, batch: SourceMapper, convert: OutputFunction) -> Attribution:
        return self.attribute_meta_features(batch).apply_elementwise(convert)


class TreeExplainer(StructuredExplainer):
    def __init__(self, trees: KernelTrees) -> None:
        from daskstack.trees.kernels.tree_shap import TreeShapKernel  # loads Numba

        self.forest, self._kernel = trees.forest, TreeShapKernel(trees.forest)
        self._inputs = [trees.inputs[index] for index in trees.forest.used_features]

    def attribute_raw_scores(self, batch: SourceMapper) -> Attribution:
        matrix = np.empty((len(batch.cache.features), len(self._inputs)), order="F")
        for index, transform in enumerate(self._inputs):
            matrix[:, index] = batch.cache(transform)
        values = batch.map_to_columns(self._kernel.compute_contributions(matrix), self._inputs)
        return Attribution(self._kernel.base, values).apply_affine(self.forest.scale)

    def attribute_meta_features(self, batch: SourceMapper) -> Attribution:
        raw, forest = self.attribute_raw_scores(batch), self.forest
        if forest.inverse_link == "softmax":
            return raw.apply_softmax()
        link = replace(forest, scale=1.0, output_offset=0.0, output_scale=1.0)
        linked = raw.apply_elementwise(lambda scores: link.to_predictions(scores.T))
        return linked.apply_affine(forest.output_scale, forest.output_offset)


class NetworkExplainer(StructuredExplainer):
    def __init__(self, network: Network, link: Link, references: References, subject: str) -> None:
        is_additive = not (network.weights or network.rbf_features)
        rows = references.get_rows(QUANTILE_COUNT if is_additive else _NETWORK_REFERENCES, subject)
        self._inputs, self._link, self._deep_shap = network.inputs, link, DeepShap(network, rows)
        typical = FeatureCache(references.get_rows(QUANTILE_COUNT, subject))
        self._means = self._deep_shap.compute_attribution(typical).values.mean(axis=1)

    def attribute_meta_features(self, batch: SourceMapper) -> Attribution:
        raw, link = (
            self._deep_shap.compute_attribution(batch.cache).center(self._means),
            self._link,
        )
        raw = replace(raw, values=batch.map_to_columns(raw.values, self._inputs))
        if link.loss.n_classes > 2:
            return raw.apply_affine(1.0, link.offset).apply_softmax()
        if link.loss.n_classes or link.loss.requires_positive:
            return raw.apply_elementwise(link.to_meta_features)
        return raw.apply_affine(link.scale, link.offset)


class LinearExplainer(StructuredExplainer):
    """Each term is a coefficient times the feature's distance from its training mean."""

    def __init__(self, coef: np.ndarray, intercept: object, means: np.ndarray, is_logit: bool):
        self._coef, self._means, self._is_logit = np.atleast_2d(coef).astype(float), means, is_logit
        self._base = self._coef @ means + intercept

    def attribute_meta_features(self, batch: SourceMapper) -> Attribution:
        centered = batch.cache.features.to_matrix() - self._means
        centered[:, ~self._coef.any(axis=0)] = 0  # such a column may hold NaN
        raw = Attribution(self._base, self._coef[:, None] * centered)
        if not self._is_logit:
            return raw
        return raw.apply_elementwise(expit) if len(self._base) == 1 else raw.apply_softmax()


class ConstantExplainer(StructuredExplainer):
    def __init__(self, meta: np.ndarray) -> None:
        self._meta = meta

    def attribute_meta_features(self, batch: SourceMapper) -> Attribution:
        features = batch.cache.features
        return Attribution.from_constant(self._meta, len(features), len(features.schema.columns))


class AverageExplainer(StructuredExplainer):
    def __init__(self, shards: list[StructuredExplainer]) -> None:
        self._shards = shards

    def attribute_meta_features(self, batch: SourceMapper) -> Attribution:
        total = reduce(add, (shard.attribute_meta_features(batch) for shard in self._shards))
        return total.apply_affine(1 / len(self._shards))


class FunctionExplainer:
    """The general path, for one function of the rows. It reads `columns`, or with None any."""

    def __init__(
        self,
        columns: frozenset[ColumnName] | None,
        references: References,
        subject: str,
        max_evaluations: int,
    ) -> None:
        names, self._subject = references.schema.names, subject
        self._indices = [i for i, name in enumerate(names) if columns is None or name in columns]
        self._names = None if columns is None else [names[index] for index in self._indices]
        count = count_references(len(self._indices), max_evaluations)
        self.evaluations_per_row = 2 * count * len(self._indices)
        self._references = references.get_rows(count, subject)
        is_centered = len(self._indices) <= _MAX_CENTERED_FEATURES
        self._typical = references.get_rows(QUANTILE_COUNT, subject) if is_centered else None
        self._means: np.ndarray | None = None

    def attribute(
        self, function: Callable[[Features], np.ndarray], features: Features
    ) -> Attribution:
        part = self._compute_shapley_values(function, features)
        if self._typical is not None:
            if self._means is None:
                typical = self._compute_shapley_values(function, self._typical)
                self._means = typical.values.mean(axis=1)
            part = part.center(self._means)
        result = Attribution.from_constant(part.base, len(features), len(features.schema.columns))
        result.values[:, :, self._indices] = part.values
        return result

    def _compute_shapley_values(
        self, function: Callable[[Features], np.ndarray], features: Features
    ) -> Attribution:
        try:
            with np.errstate(all="ignore"):
                return compute_permutation_shap(function, features, self._references, self._names)
        except (ValueError, LookupError, ArithmeticError) as error:
            raise DataError(
                f"Cannot explain {self._subject}. It must accept rows that mix the values of "
                f"different training rows, but failed with {type(error).__name__}: {error}"
            ) from error


class PermutationExplainer(MemberExplainer):
    """Explains any model, from `Model.predict` and `Model.columns` alone."""

    def __init__(self, model: Model, explainer: FunctionExplainer) -> None:
        self._predictor, self._explainer = MultiModelPredictor({"": model}), explainer
        self.evaluations_per_row = explainer.evaluations_per_row

    def attribute(self, batch: SourceMapper, convert: OutputFunction) -> Attribution:
        def predict(rows: Features) -> np.ndarray:
            return convert(self._predictor.predict(rows)[""])

        return self._explainer.attribute(predict, batch.cache.features)


def create_member_explainer(
    name: str, model: Model, references: References, max_evaluations: int
) -> MemberExplainer:
    subject = f"model {name!r}"
    return _create_structured_explainer(model, references, subject) or PermutationExplainer(
        model, FunctionExplainer(model.columns, references, subject, max_evaluations)
    )


def _create_structured_explainer(
    model: Model, references: References, subject: str
) -> StructuredExplainer | None:
    if (trees := model.kernel_trees) is not None:
        # The outputs of a pipeline's transformers have no known source columns.
        has_sources = all(transform.columns for transform in trees.inputs)
        return TreeExplainer(trees) if has_sources and trees.forest.cover is not None else None
    # Exact types, because a subclass may predict differently.
    if type(model) is AveragedModel and not model.voting_class_count:
        shards = [_create_structured_explainer(each, references, subject) for each in model.shards]
        return AverageExplainer(list(filter(None, shards))) if all(shards) else None
    if type(model) is DenseModel:
        return NetworkExplainer(Network.from_dense_model(model), model.link, references, subject)
    if type(model) is EmbeddingNetwork:
        network = Network.from_embedding_network(model)
        return NetworkExplainer(network, model.link, references, subject)
    if type(model) is PriorModel:
        return ConstantExplainer(model.meta)
    if type(model) is LinearModel:
        means = references.require_background(subject).means
        return LinearExplainer(model.coef, model.intercept, means, is_logit=False)
    if type(model) is EstimatorModel and references.schema.is_numeric and _is_linear(model):
        means, estimator = references.require_background(subject).means, model.estimator
        return LinearExplainer(estimator.coef_, estimator.intercept_, means, bool(model.n_classes))
    return None


def _is_linear(model: EstimatorModel) -> bool:
    name = type(model.estimator).__name__
    if getattr(linear_model, name, None) is not type(model.estimator):
        return False
    if not model.n_classes:
        return name.removesuffix("CV") in _LINEAR_REGRESSORS
    has_all_classes = np.array_equal(np.asarray(model.class_codes), np.arange(model.n_classes))
    is_logistic = name.removesuffix("CV") == "LogisticRegression"
    return is_logistic and model.method == "predict_proba" and has_all_classes
