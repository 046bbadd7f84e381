"""A small table, and a stack that trains on it in stages as it would on a large one."""

import numpy as np
import pandas as pd

from daskstack import BuiltinClassifier, BuiltinRegressor, StackingClassifier, StackingRegressor

STAGED = {"lightgbm": "staged", "network": "staged"}


def make_store_table(row_count=8_000, seed=0):
    """The target depends on a number, on one of 300 stores, and on a pair of categories."""
    effects, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    store, region, product = (rng.integers(0, count, row_count) for count in (300, 12, 15))
    price = rng.normal(size=row_count)
    mean = np.sin(2 * price) + effects.normal(size=300)[store]
    mean += effects.normal(size=(12, 15))[region, product]
    return pd.DataFrame(
        {
            "price": price,
            "sparse": np.where(rng.random(row_count) < 0.3, np.nan, rng.random(row_count)),
            "store": [f"s{code}" for code in store],
            "region": [f"r{code}" for code in region],
            "product": [f"p{code}" for code in product],
            "y": mean + rng.normal(0, 0.3, row_count),
        }
    )


def make_staged_stack(is_classifier=False, names=tuple(STAGED), **options):
    builtin_class = BuiltinClassifier if is_classifier else BuiltinRegressor
    models = {
        "lightgbm": builtin_class("lightgbm", n_estimators=24, num_leaves=7),
        "network": builtin_class(
            "network", hidden_layer_sizes=(16,), max_iter=6, batch_size=64, learning_rate_init=0.02
        ),
    }
    stack_class = StackingClassifier if is_classifier else StackingRegressor
    strategies = dict.fromkeys(names, "staged")
    options = {"cv": 0.2} | options
    return stack_class([(name, models[name]) for name in names], strategies=strategies, **options)
