"""The built-in models, in descending order of their contribution, and their training budgets."""

from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from daskstack.class_registry import register_dataclass
from daskstack.errors import SettingError, format_suggestion
from daskstack.learners.base import FitOptions, Learner, TaskSpec
from daskstack.learners.builtin.configurable import ConfigurableLearner

# From this size, the default stack trains in stages across all workers.
MIN_STAGED_ROWS = 500_000
# Boosting grows one tree per class per round, whereas the cost of an MLP hardly changes.
MANY_CLASSES = 12
# The pilot model of feature discovery reads every column.
_MAX_DISCOVERY_COLUMNS = 2_000
# Only the refit is kept, so on small tables it gets a larger budget than the fold fits.
MAX_REFIT_FACTOR = 2
# Early stopping is optimal for a single model. A stack averages out part of the overfitting, and
# does best when its members train longer.
_EXTRA_ROUNDS_FACTOR = 1.3


@dataclass(frozen=True)
class BuiltinSpec:
    learner_path: str  # "module.Class" in this package, imported lazily to keep startup fast
    parameters: dict[str, Any]
    # Bounds for inclusion in the default stack. A model with min_rows=0 is always included.
    min_rows: int = 0
    max_scores: float = float("inf")  # rows times outputs
    # The learner under the strategy "staged". These models are the default stack of large tables.
    staged_path: str | None = None

    def is_default_for(self, task: TaskSpec) -> bool:
        if prefers_stages(task):
            return self.staged_path is not None
        is_gbdt = self.learner_path.startswith("gbdt.")
        return not self.min_rows or (
            task.row_count >= self.min_rows * (task.n_outputs if is_gbdt else 1)
            and task.row_count * task.n_outputs <= self.max_scores
            and task.n_features <= _MAX_DISCOVERY_COLUMNS
            and not (is_gbdt and task.n_classes > MANY_CLASSES)
        )


BUILTIN_MODELS = {
    "lightgbm": BuiltinSpec(
        "gbdt.GbdtLearner",
        {"feature_fraction": 0.6, "bagging_fraction": 0.8, "learning_rate_scale": 1.25},
        staged_path="boosting.StagedBoostingLearner",
    ),
    "linear": BuiltinSpec("gam.GamLearner", {}),
    "pairs": BuiltinSpec(
        "gbdt.EncodedGbdtLearner",
        {"num_leaves": 48, "min_data_in_leaf": 15, "feature_fraction": 0.3, "use_log_link": True},
        min_rows=1_000,
        max_scores=3e6,
    ),
    "deep": BuiltinSpec(
        "gbdt.EncodedGbdtLearner",
        {"num_leaves": 128, "min_data_in_leaf": 5, "feature_fraction": 0.45, "lambda_l2": 2.0}
        | {"bagging_fraction": 0.8, "use_binned_encodings": True},
        min_rows=5_000,
    ),
    "smooth": BuiltinSpec("kernel_ridge.KernelRidgeLearner", {}, min_rows=1_000, max_scores=1.5e5),
    "network": BuiltinSpec(
        "mlp.MlpLearner",
        {"hidden_size": 48, "ensemble_size": 4, "learning_rate": 2e-3, "weight_decay": 0.6}
        | {"segment_count": 6, "dropout": 0.04, "pair_count": 8, "use_binned_encodings": True},
        min_rows=1_000,
        max_scores=1.5e5,
        staged_path="network.StagedNetworkLearner",
    ),
    "shallow": BuiltinSpec(
        "gbdt.EncodedGbdtLearner",
        {"num_leaves": 5, "min_data_in_leaf": 10, "feature_fraction": 0.3, "bagging_fraction": 0.6}
        | {"learning_rate_scale": 1.5, "max_bin": 1_023}
        | {"use_pairs": False, "use_binned_encodings": True},
        min_rows=1_000,
        max_scores=1.5e5,
    ),
    "wide_network": BuiltinSpec(
        "mlp.MlpLearner",
        {"hidden_size": 96, "ensemble_size": 3, "learning_rate": 1e-2, "weight_decay": 0.1}
        | {"segment_count": 20, "embedding_size": 4},
        min_rows=10_000,
        max_scores=3e6,
    ),
    "random": BuiltinSpec(
        "gbdt.EncodedGbdtLearner",
        {"num_leaves": 48, "min_data_in_leaf": 10, "feature_fraction": 0.5, "extra_trees": True}
        | {"learning_rate_scale": 1.4, "use_log_link": True},
        min_rows=1_000,
        max_scores=1.5e5,
    ),
    "plain_random": BuiltinSpec(
        "gbdt.GbdtLearner",
        {"feature_fraction": 0.9, "lambda_l2": 1.0, "extra_trees": True}
        | {"learning_rate_scale": 1.5},
        min_rows=5_000,
        max_scores=1.5e5,
    ),
}
NAMES = tuple(BUILTIN_MODELS)


def prefers_stages(task: TaskSpec) -> bool:
    """Return whether the built-in models that can train in stages do so unless told otherwise."""
    is_dense = task.schema.container != "sparse" and task.n_features <= _MAX_DISCOVERY_COLUMNS
    return is_dense and task.training_row_count >= MIN_STAGED_ROWS


def get_default_names(task: TaskSpec) -> tuple[str, ...]:
    """Return the models of the default stack for a table of this shape."""
    names = [name for name, spec in BUILTIN_MODELS.items() if spec.is_default_for(task)]
    if task.monotone_constraints:
        names = [n for n in names if create_builtin_learner(n, task).enforces_constraints(task)]
    return tuple(names)


@register_dataclass("builtin")
@dataclass(frozen=True)
class BuiltinConfig:
    """A built-in model with the user's parameters."""

    name: str
    parameters: dict[str, Any] = field(default_factory=dict)

    def parse_overrides(self) -> dict[str, Any]:
        check_name(self.name)
        if not self.parameters:
            return {}  # without importing the learner
        return get_learner_class(self.name).parse_overrides(self.parameters, self.name)


def check_name(name: Any) -> None:
    if name not in NAMES:
        raise SettingError(
            f"There is no built-in model {name!r}.{format_suggestion(name, ('default', *NAMES))} "
            f"Choose from {', '.join(NAMES)}."
        )


def get_learner_class(name: str) -> type[ConfigurableLearner]:
    check_name(name)
    return _import_class(__name__, BUILTIN_MODELS[name].learner_path)


def _import_class(package: str, path: str) -> Any:
    module_name, class_name = path.split(".")
    return getattr(import_module(f"{package}.{module_name}"), class_name)


def create_builtin_learner(
    model: str | BuiltinConfig, task: TaskSpec, strategy: str | None = None
) -> Learner:
    config = BuiltinConfig(model) if isinstance(model, str) else model
    method = "predict_proba" if task.n_classes else "predict"
    path, overrides = BUILTIN_MODELS[config.name].staged_path, config.parse_overrides()
    if path and (strategy == "staged" or (strategy is None and prefers_stages(task))):
        staged_class = _import_class("daskstack.learners.staged", path)
        keys = {parameter.key or name for name, parameter in staged_class.parameters.items()}
        if strategy == "staged" or keys.issuperset(overrides):
            overrides = staged_class.parse_overrides(config.parameters, config.name)
            return staged_class(method=method).with_overrides(overrides)
    arguments: dict[str, Any] = BUILTIN_MODELS[config.name].parameters | {"method": method}
    return get_learner_class(config.name)(**arguments).with_overrides(overrides)


def get_refit_factor(options: FitOptions) -> int:
    """Return the divisor of a GBDT's learning rate, or the multiplier of an MLP's ensemble size."""
    task = options.task_spec
    is_cheap = task.row_count >= 5_000 and task.row_count * task.n_outputs <= 150_000
    return MAX_REFIT_FACTOR if is_cheap and options.rounds is not None else 1


def extend_rounds(options: FitOptions, learning_rate_divisor: int = 1) -> FitOptions:
    if options.rounds is None or get_refit_factor(options) == 1:
        return options
    rounds = round(options.rounds * learning_rate_divisor * _EXTRA_ROUNDS_FACTOR)
    return replace(options, rounds=rounds)
