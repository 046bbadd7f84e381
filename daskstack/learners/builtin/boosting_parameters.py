"""The LightGBM parameters that users can set on a built-in boosting model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from daskstack.learners.builtin.configurable import (
    BOOLEAN,
    COUNT,
    FRACTION,
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    POSITIVE,
    Domain,
    Parameter,
    create_integer_domain,
)
from daskstack.learners.lightgbm.model import BoosterConfig, get_parameter_aliases

# Under the names of LightGBM's scikit-learn interface.
_DOMAINS = {
    "n_estimators": COUNT,
    "early_stopping_rounds": NON_NEGATIVE_INTEGER,
    "learning_rate": POSITIVE,
    "num_leaves": create_integer_domain(2, 131_072),
    "max_depth": create_integer_domain(-1),
    "min_child_samples": NON_NEGATIVE_INTEGER,
    "min_child_weight": NON_NEGATIVE,
    "min_split_gain": NON_NEGATIVE,
    "subsample": FRACTION,
    "subsample_freq": NON_NEGATIVE_INTEGER,
    "colsample_bytree": FRACTION,
    "colsample_bynode": FRACTION,
    "reg_alpha": NON_NEGATIVE,
    "reg_lambda": NON_NEGATIVE,
    "max_delta_step": NON_NEGATIVE,
    "path_smooth": NON_NEGATIVE,
    "extra_trees": BOOLEAN,
    "max_bin": create_integer_domain(2, 65_535),
    "min_data_in_bin": COUNT,
    "subsample_for_bin": COUNT,
    "cat_smooth": NON_NEGATIVE,
    "cat_l2": NON_NEGATIVE,
    "max_cat_threshold": COUNT,
    "max_cat_to_onehot": COUNT,
    "min_data_per_group": COUNT,
    "random_state": NON_NEGATIVE_INTEGER,
}


def _declare_parameter(name: str, domain: Domain) -> Parameter:
    main_names = get_parameter_aliases()
    aliases = tuple(alias for alias in main_names if main_names[alias] == main_names[name])
    return Parameter(domain, main_names[name], aliases)


BOOSTING_PARAMETERS = {name: _declare_parameter(name, domain) for name, domain in _DOMAINS.items()}


def apply_overrides(config: BoosterConfig, overrides: Mapping[str, Any]) -> BoosterConfig:
    """Return `config` with the user's values, which are keyed by LightGBM's main names."""
    parameters = config.parameters | dict(overrides)
    max_rounds = parameters.pop("num_iterations", None)
    patience = parameters.pop("early_stopping_round", config.patience) or None
    rounds = max_rounds or config.rounds
    return replace(
        config, parameters=parameters, rounds=rounds, patience=patience, max_rounds=max_rounds
    )
