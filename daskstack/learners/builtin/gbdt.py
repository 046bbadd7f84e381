"""The built-in LightGBM models."""

from dataclasses import dataclass, replace

import numpy as np

from daskstack.data.block import BlockStream
from daskstack.features.base import FeatureTransform, get_date_parts, get_raw_columns
from daskstack.features.selection import MAX_PAIRS
from daskstack.learners import builtin
from daskstack.learners.base import FitOptions, Model, TaskSpec
from daskstack.learners.builtin import feature_discovery, get_refit_factor
from daskstack.learners.builtin.boosting_parameters import BOOSTING_PARAMETERS, apply_overrides
from daskstack.learners.builtin.configurable import ConfigurableLearner
from daskstack.learners.builtin.link import Link, normalize_weights
from daskstack.learners.lightgbm.constraints import constrain_config
from daskstack.learners.lightgbm.model import BoosterConfig
from daskstack.learners.lightgbm.training import BoostingLearner, train_booster

_MAX_BASE_FEATURES = 300
# With more features than this, max_bin is reduced to bound the histogram memory.
_WIDE_FEATURE_COUNT = 300
# Each round grows one tree per class, and each tree takes several kilobytes.
_MAX_TREES = 40_000


@dataclass(frozen=True)
class GbdtLearner(ConfigurableLearner, BoostingLearner):
    """Trains on the raw columns and date parts only, so it supports every strategy."""

    method: str = "predict"
    num_leaves: int = 31
    min_data_in_leaf: int = 20
    feature_fraction: float = 1.0
    bagging_fraction: float = 1.0
    lambda_l2: float = 5.0
    max_bin: int = 255
    extra_trees: bool = False
    learning_rate_scale: float = 1.0  # multiplies the rate chosen from the table's size

    parameters = BOOSTING_PARAMETERS

    @property
    def stops_early(self) -> bool:  # type: ignore[override]
        return self.overrides.get("early_stopping_round") != 0

    def get_config(self, task: TaskSpec) -> BoosterConfig:
        features = (*get_raw_columns(task.schema), *get_date_parts(task.schema))
        return self._build_config(features, task)

    def enforces_constraints(self, task: TaskSpec) -> bool:
        return True

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        task, labels = options.task_spec, normalize_weights(rows.gather_labels())
        config, link = self.get_config(task), Link.from_booster_target(task.loss, labels)
        config.parameters["num_leaves"] = self._get_num_leaves(task, len(labels))
        labels = link.transform_labels(labels)
        return link.rescale_booster(
            train_booster(config, rows, builtin.extend_rounds(options), labels)
        )

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        # Serialization holds four copies of the text, and a native tree has a large fixed overhead.
        tree_bytes = 5 * self.estimate_model_memory(task, row_count)
        tree_bytes += 4_000 * self.get_config(task).rounds * task.n_outputs
        return super().estimate_memory(task, row_count, strategy) + tree_bytes

    def estimate_model_memory(self, task: TaskSpec, row_count: int) -> int:
        """Return the size of the model text if early stopping never triggers."""
        tree_count = self.get_config(task).rounds * task.n_outputs
        return tree_count * (450 + 110 * self._get_num_leaves(task, row_count))

    def _get_num_leaves(self, task: TaskSpec, row_count: int) -> int:
        """With many classes, a tree needs no more leaves than its class has rows."""
        if task.n_classes <= builtin.MANY_CLASSES or "num_leaves" in self.overrides:
            return self.num_leaves
        return min(self.num_leaves, max(4, row_count // task.n_classes))

    def _build_config(
        self, features: tuple[FeatureTransform, ...], task: TaskSpec
    ) -> BoosterConfig:
        learning_rate = self.learning_rate_scale * _choose_learning_rate(task)
        width, row_count = len(features), task.row_count
        min_data_in_leaf = self.min_data_in_leaf * (1 + row_count // 200_000)
        rounds = int(np.clip(1_200 * (300_000 / (row_count * task.n_outputs)) ** 0.5, 400, 3_000))
        if task.n_classes > builtin.MANY_CLASSES:
            rounds = min(rounds, _MAX_TREES // task.n_classes)
            learning_rate = max(learning_rate, min(0.3, 30 / rounds))
        parameters = {
            "learning_rate": learning_rate,
            "num_leaves": self.num_leaves,
            "min_data_in_leaf": max(1, min(min_data_in_leaf, row_count // 20)),
            "min_data_per_group": max(1, min(100, row_count // 20)),
            "min_data_in_bin": 3 if row_count >= 200 else 1,
            # A tree needs at least three features to learn interactions.
            "feature_fraction": min(1.0, max(self.feature_fraction, 3 / width)),
            "bagging_fraction": self.bagging_fraction if row_count >= 50 else 1.0,
            "bagging_freq": 1,
            "lambda_l2": self.lambda_l2 * min(1.0, row_count / 2_000),
            "max_bin": self.max_bin if width <= _WIDE_FEATURE_COUNT else 63,
            "extra_trees": self.extra_trees,
            "bin_construct_sample_cnt": max(2_000, min(50_000, 2_000_000 // width)),
            "seed": task.seed,
        } | task.loss.get_lightgbm_objective()
        patience = max(10, round(1.2 / self.overrides.get("learning_rate", learning_rate)))
        config = BoosterConfig(features, parameters, rounds, patience)
        return constrain_config(apply_overrides(config, self.overrides), task)


@dataclass(frozen=True)
class EncodedGbdtLearner(GbdtLearner):
    """Adds the features that feature discovery finds on the fit's training rows."""

    use_pairs: bool = True
    use_binned_encodings: bool = False
    use_log_link: bool = False  # if the target is right-skewed

    strategies = ("binned", "sharded")

    def get_config(self, task: TaskSpec) -> BoosterConfig:
        """For cost estimates only: placeholders represent the features yet to be discovered."""
        features = feature_discovery.get_base_features(task.schema)[:_MAX_BASE_FEATURES]
        added_count = feature_discovery.estimate_feature_count(task) + self.use_pairs * MAX_PAIRS
        return self._build_config(features + features[:1] * added_count, task)

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        task, discovery = options.task_spec, feature_discovery.discover_features(rows, options)
        best = set(discovery.ranked[:_MAX_BASE_FEATURES])
        ordered = dict.fromkeys(feature_discovery.get_base_features(task.schema) + discovery.ranked)
        features = [discovery.id_imputers.get(item, item) for item in ordered if item in best]
        features += discovery.cross_fitted.select_for_trees(self.use_binned_encodings)
        features += discovery.pairs if self.use_pairs else ()
        features += discovery.max_indicators if self.extra_trees else ()
        config = self._build_config(tuple(features), task)
        # One-vs-rest splits overfit less than subset splits on low-cardinality categoricals.
        parameters = config.parameters | {"max_cat_to_onehot": 4 if self.extra_trees else 256}
        is_schedule_fixed = self.overrides.keys() & {"learning_rate", "num_iterations"}
        learning_rate_divisor = 1 if is_schedule_fixed else get_refit_factor(options)
        parameters["learning_rate"] /= learning_rate_divisor
        options = builtin.extend_rounds(options, learning_rate_divisor)

        labels = normalize_weights(rows.gather_labels())
        link = Link.from_booster_target(task.loss, labels, self.use_log_link)
        labels = link.transform_labels(labels)
        parameters["num_leaves"] = self._get_num_leaves(task, len(labels))
        if link.loss.name != task.loss.name:
            parameters |= link.loss.get_lightgbm_objective() | {"metric": "l2"}
        config = apply_overrides(replace(config, parameters=parameters), self.overrides)
        encode = discovery.cross_fitted.create_cache
        # The inputs depend on this fit's labels, so other fits cannot share its bins.
        options = replace(options, cache=None)
        return link.rescale_booster(train_booster(config, rows, options, labels, encode))

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        fit_bytes = super().estimate_memory(task, row_count, strategy)
        return feature_discovery.estimate_peak_bytes(task, row_count, fit_bytes)


def _choose_learning_rate(task: TaskSpec) -> float:
    """Use a low rate where it is affordable, except on tiny tables, which gain little from it."""
    if task.row_count < 5_000:
        return 0.1 if task.row_count < 1_000 else 0.06
    return float(np.clip(0.04 * (task.row_count * task.n_outputs / 50_000) ** 0.8, 0.04, 0.15))
