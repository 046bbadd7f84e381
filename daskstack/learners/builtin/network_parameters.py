"""The parameters that users can set on a built-in network, named as in scikit-learn's MLPs."""

from typing import Any

from daskstack.learners.builtin.configurable import (
    COUNT,
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    POSITIVE,
    Domain,
    Parameter,
    create_integer_domain,
    create_real_domain,
)


def _to_sizes(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


_LAYER_SIZES = Domain(
    "a sequence of positive integers",
    lambda value: bool(_to_sizes(value)) and all(map(COUNT.contains, _to_sizes(value))),
    lambda value: tuple(map(int, _to_sizes(value))),
)
NETWORK_PARAMETERS = {
    "hidden_layer_sizes": Parameter(_LAYER_SIZES),
    "n_estimators": Parameter(COUNT, "ensemble_size"),
    "learning_rate_init": Parameter(POSITIVE, "learning_rate", aliases=("learning_rate",)),
    "weight_decay": Parameter(NON_NEGATIVE),
    "dropout": Parameter(create_real_domain("at least 0 and below 1", lambda rate: 0 <= rate < 1)),
    "batch_size": Parameter(COUNT),
    "max_iter": Parameter(COUNT, aliases=("epochs",)),
    "embedding_size": Parameter(NON_NEGATIVE_INTEGER),
    "max_samples": Parameter(create_integer_domain(20)),
    "random_state": Parameter(NON_NEGATIVE_INTEGER),
}
