"""LightGBM's training loop, its cost estimates, and the fast path for a user's `LGBMModel`."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import lightgbm as lgb
import numpy as np

from daskstack.data.block import BlockStream, Labels
from daskstack.features.base import FeatureCache, get_raw_columns
from daskstack.folds.inner import VALIDATION_FRACTION, make_inner_holdout
from daskstack.learners.base import FitOptions, Learner, Model, TaskSpec
from daskstack.learners.lightgbm.binning import BlockEncoder, DatasetBuilder, get_binning_parameters
from daskstack.learners.lightgbm.constraints import accepts_lightgbm_constraints, constrain_config
from daskstack.learners.lightgbm.model import (
    BoosterConfig,
    BoosterModel,
    resolve_aliases,
    sanitize_names,
)

# Column-wise histograms give the same trees on any number of threads, and need no second copy.
DETERMINISTIC_PARAMETERS = {"force_col_wise": True, "deterministic": True, "verbosity": -1}
_RANK_PROCESS_BYTES = 170_000_000  # a Python process with LightGBM loaded
_OVERRIDDEN = ("num_threads", "verbosity", "force_row_wise", "force_col_wise", "num_class")
# With any of these, the estimator's `fit` runs instead.
_UNSUPPORTED = (
    "categorical_feature",
    "device_type",
    "early_stopping_min_delta",
    "forcedbins_filename",
    "forcedsplits_filename",
    "linear_tree",
    "machines",
    "tree_learner",
    "use_quantized_grad",
)


class BoostingLearner(Learner):
    strategies: tuple[str, ...] = ("binned", "data-parallel", "sharded")
    is_multithreaded = True
    is_interruptible = True

    @abstractmethod
    def get_config(self, task: TaskSpec) -> BoosterConfig:
        """Return the configuration that follows from `task`, without reading any rows."""

    def estimate_memory(self, task: TaskSpec, row_count: int, strategy: str) -> int:
        return estimate_fit_bytes(self.get_config(task), task, row_count, strategy)

    def estimate_seconds(self, task: TaskSpec, row_count: int) -> float:
        return estimate_fit_seconds(self.get_config(task), task, row_count)


def train_booster(
    config: BoosterConfig,
    rows: BlockStream,
    options: FitOptions,
    labels: Labels | None = None,
    encode: BlockEncoder = lambda block: FeatureCache(block.features),
) -> BoosterModel:
    """Train on `rows`. The validation set for early stopping is a subset of them."""
    task, split = options.task_spec, None
    labels = rows.gather_labels() if labels is None else labels
    builder = DatasetBuilder(rows, config, options, encode)
    if config.patience is not None and options.rounds is None:
        split = make_inner_holdout(labels, VALIDATION_FRACTION, task.seed, task.time_gap)
    datasets = [builder.build_dataset(labels, indices) for indices in split or [None]]
    # With time order the validation rows are the most recent, so a built-in model retrains on all.
    should_retrain = split is not None and labels.time is not None and config.estimator is None
    del split
    if not should_retrain:
        del labels
        return run_boosting_rounds(config, options, *datasets)
    model = run_boosting_rounds(config, options, *datasets)
    del datasets
    options = replace(options, rounds=model.get_refit_rounds(len(labels)))
    retrained = run_boosting_rounds(config, options, builder.build_dataset(labels))
    is_complete = retrained.rounds >= model.rounds
    return replace(retrained, early_stopping_row_count=len(labels)) if is_complete else model


def run_boosting_rounds(
    config: BoosterConfig,
    options: FitOptions,
    dataset: lgb.Dataset,
    validation_set: lgb.Dataset | None = None,
) -> BoosterModel:
    def check_should_stop(state: lgb.callback.CallbackEnv) -> None:
        if state.iteration + 1 < state.end_iteration and options.should_stop():
            raise lgb.callback.EarlyStopException(state.iteration, [])

    callbacks: list[Any] = [check_should_stop]
    if validation_set is not None:
        assert config.patience is not None
        first_metric_only = config.parameters.get("first_metric_only", False)
        callbacks.append(lgb.early_stopping(config.patience, first_metric_only, verbose=False))
        # The bins are already equal; without this, LightGBM tries to rebuild the validation set.
        validation_set.reference = dataset
    # A derived feature takes the name of its first source column, with its index as a suffix.
    source_names = (next(iter(feature.columns), None) for feature in config.inputs)
    dataset.set_feature_name(sanitize_names(source_names))
    parameters = config.parameters | DETERMINISTIC_PARAMETERS | (dataset.params or {})
    rounds = options.rounds or config.rounds
    booster = lgb.train(
        parameters | {"num_threads": options.thread_count},
        dataset,
        min(rounds, config.max_rounds or rounds),
        valid_sets=None if validation_set is None else [validation_set],
        callbacks=callbacks,
        keep_training_booster=True,
    )
    rounds = booster.best_iteration or booster.current_iteration()
    return BoosterModel(
        booster.model_to_string(rounds),
        config.inputs,
        booster.feature_importance("gain", rounds),
        rounds * booster.num_model_per_iteration(),
        rounds,
        None if validation_set is None else dataset.num_data(),
        config.estimator,
    )


def get_max_validation_rows(config: BoosterConfig) -> int:
    """Return the size limit of a data-parallel validation set, which rank 0 holds alone."""
    return min(200_000, max(10_000, 2**22 // len(config.inputs)))


def estimate_fit_bytes(config: BoosterConfig, task: TaskSpec, row_count: int, strategy: str) -> int:
    width, max_bin = len(config.inputs), config.parameters.get("max_bin", 255)
    max_sample_size = get_binning_parameters(config.parameters)["bin_construct_sample_cnt"]
    sample_size = min(row_count, max_sample_size)
    binning_bytes = sample_size * max(task.row_bytes + 9 * width, 23 * width)
    histogram_bytes = 16 * config.parameters.get("num_leaves", 31) * width * max_bin
    row_bytes = width * (1 if max_bin <= 255 else 2) + 60 + 16 * task.n_outputs
    training_bytes = row_count * row_bytes + histogram_bytes + sample_size * width
    if strategy == "data-parallel":
        training_bytes += _RANK_PROCESS_BYTES + 24 * width * get_max_validation_rows(config)
    return int(max(binning_bytes, training_bytes))


def estimate_fit_seconds(config: BoosterConfig, task: TaskSpec, row_count: int) -> float:
    width, leaves = len(config.inputs), config.parameters.get("num_leaves", 31)
    tree_width = width * config.parameters.get("feature_fraction", 1.0)
    tree_ns = row_count * (tree_width + 8) * leaves.bit_length() * 0.4 + leaves * tree_width * 1_500
    rounds = config.rounds if config.patience is None else min(config.rounds, 500)
    return (row_count * width * 50 + rounds * task.n_outputs * tree_ns) * 1e-9


@dataclass(frozen=True, eq=False)
class LightGBMLearner(BoostingLearner):
    estimator: Any
    method: str = "predict"
    fit_labels: np.ndarray | None = None  # the key of each class code in `class_weight`

    @staticmethod
    def supports_estimator(estimator: Any, method: str, task: TaskSpec) -> bool:
        methods = {lgb.LGBMRegressor: "predict", lgb.LGBMClassifier: "predict_proba"}
        parameters = resolve_aliases(estimator.get_params())
        return (
            methods.get(type(estimator)) == method
            and task.schema.container in ("frame", "array")
            and not (task.n_classes == 2 and parameters.get("num_class", 1) > 1)
            and not (task.n_classes == 2 and "multi" in str(parameters.get("objective")))
            and not any(map(callable, parameters.values()))
            and isinstance(parameters.get("seed", 0), int)
            and all(parameters.get(name, False) is False for name in _UNSUPPORTED)
        )

    @property
    def stops_early(self) -> bool:  # type: ignore[override]
        return resolve_aliases(self.estimator.get_params()).get("early_stopping_round", 0) > 0

    @property
    def strategies(self) -> tuple[str, ...]:  # type: ignore[override]
        # Class weights are computed from all labels, which no data-parallel rank has.
        has_class_weight = self.estimator.class_weight is not None
        return ("binned", "sharded") if has_class_weight else BoostingLearner.strategies

    def get_config(self, task: TaskSpec) -> BoosterConfig:
        parameters = {
            # LightGBM compares the parameters of two datasets with ==, which fails on arrays.
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in resolve_aliases(self.estimator.get_params()).items()
            if name not in ("importance_type", "class_weight", *_OVERRIDDEN)
        }
        if self.method == "predict_proba":
            defaults = task.loss.get_lightgbm_objective()
            del defaults["metric"]
            parameters = defaults | parameters
        rounds = parameters.pop("num_iterations")
        patience = max(0, parameters.pop("early_stopping_round", 0)) or None
        inputs = get_raw_columns(task.schema)
        config = BoosterConfig(inputs, parameters, rounds, patience, estimator=self.estimator)
        return constrain_config(config, task)

    def enforces_constraints(self, task: TaskSpec) -> bool:
        return accepts_lightgbm_constraints(resolve_aliases(self.estimator.get_params()))

    def fit(self, rows: BlockStream, options: FitOptions) -> Model:
        # Imported here, because a data-parallel rank starts faster without scikit-learn.
        from sklearn.utils.class_weight import compute_sample_weight

        config, labels = self.get_config(options.task_spec), None
        if (class_weight := self.estimator.class_weight) is not None:
            labels = rows.gather_labels()
            if self.fit_labels is None:
                weight = compute_sample_weight(class_weight, labels.y)
            else:
                weight = np.array([class_weight.get(key, 1.0) for key in self.fit_labels])[labels.y]
            weight = weight if labels.weight is None else weight * labels.weight
            labels = replace(labels, weight=weight)
        options = replace(options, rounds=options.rounds and min(options.rounds, config.rounds))
        return train_booster(config, rows, options, labels)

    def estimate_model_memory(self, task: TaskSpec, row_count: int) -> int:
        """The model text and the booster that is parsed from it."""
        config = self.get_config(task)
        return config.rounds * task.n_outputs * (2_000 + 250 * config.parameters["num_leaves"])
