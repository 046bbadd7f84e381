"""The settings of a fitted member, read from the model so that they are those it trained with."""

import re
from typing import Any

import numpy as np

from daskstack.formatting import escape_text, format_count
from daskstack.learners.base import Model
from daskstack.learners.builtin.dense_model import DenseModel
from daskstack.learners.least_squares import LinearModel
from daskstack.learners.lightgbm.model import BoosterModel
from daskstack.learners.sharded import AveragedModel
from daskstack.learners.sklearn_adapter.learner import EstimatorModel
from daskstack.learners.staged.network_model import EmbeddingNetwork
from daskstack.redaction import redact_credentials

# LightGBM's main names, and those of its scikit-learn interface.
_BOOSTER_PARAMETERS = {
    "objective": "objective",
    "learning_rate": "learning_rate",
    "num_leaves": "num_leaves",
    "max_depth": "max_depth",
    "min_data_in_leaf": "min_child_samples",
    "feature_fraction": "colsample_bytree",
    "bagging_fraction": "subsample",
    "lambda_l1": "reg_alpha",
    "lambda_l2": "reg_lambda",
    "max_bin": "max_bin",
    "extra_trees": "extra_trees",
}
_MAX_LENGTH = 700


def describe_member(model: Model) -> tuple[str, str]:
    """Return the model's type and size, and its settings."""
    match model:
        case AveragedModel():
            kind, settings = describe_member(model.shards[0])
            return f"Average of {format_count(len(model.shards), 'shard')}. First: {kind}", settings
        case BoosterModel():
            size = format_count(model.n_trees, "tree"), format_count(len(model.inputs), "input")
            return "LightGBM, {} on {}".format(*size), _describe_booster(model)
        case DenseModel():
            return _describe_dense_model(model)
        case EmbeddingNetwork():
            sizes = tuple(weight.shape[1] for weight in model.weights[:-2])
            settings = f"hidden_layer_sizes={sizes}, embedding_size={model.embeddings.shape[1]}"
            return f"Neural network on {format_count(len(model.transforms), 'input')}", settings
        case LinearModel():
            return type(
                model.estimator
            ).__name__, f"{_format_estimator(model.estimator)}, alpha={model.alpha:g}"
        case EstimatorModel():
            return type(model.estimator).__name__, _format_estimator(model.estimator)
    return type(model).__name__, ""


def _describe_booster(model: BoosterModel) -> str:
    if model.estimator is not None:
        return _format_estimator(model.estimator)
    section = model.text.rpartition("\nparameters:\n")[2]
    values = dict(re.findall(r"^\[(\w+): (.*)\]$", section, re.MULTILINE))
    if not values:  # the trees of several shards, joined without their parameters
        values = {"num_leaves": max(map(int, re.findall(r"\nnum_leaves=(\d+)", model.text)))}
    names = _BOOSTER_PARAMETERS
    settings = [f"{names[key]}={values[key]}" for key in names if key in values]
    return ", ".join([f"n_estimators={model.rounds}", *settings])


def _describe_dense_model(model: DenseModel) -> tuple[str, str]:
    kind, settings = "Additive model", dict[str, Any](terms=model.basis.width)
    if len(model.weights) > 1:
        kind = "Neural network"
        settings["hidden_layer_sizes"] = tuple(weight.shape[1] for weight in model.weights[:-1])
        settings |= {"ensemble_size": len(model.weights[0]), "epochs": model.rounds}
    elif model.rbf_features:
        kind = "Kernel ridge"
        settings["n_components"] = sum(len(rbf.centers) for rbf in model.rbf_features)
    text = ", ".join(f"{name}={value}" for name, value in settings.items())
    return f"{kind} on {format_count(len(model.basis.inputs), 'input')}", text


def _format_estimator(estimator: Any) -> str:
    with np.printoptions(threshold=10):
        text = re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(estimator).split()))
    return escape_text(redact_credentials(text), _MAX_LENGTH)
