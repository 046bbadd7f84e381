"""Scoring several models on the same rows, with one kernel pass for all of their trees."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from daskstack.data.features import Features
from daskstack.data.records import RecordFeatures
from daskstack.features.base import FeatureCache
from daskstack.features.text import BagOfWordsScore, compute_word_scores
from daskstack.learners.base import KernelTrees, Model
from daskstack.learners.sharded import AveragedModel
from daskstack.trees import Scorer

# Below this product of rows and trees, the libraries finish before the kernel would load.
_MIN_KERNEL_WORK = 300_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class MultiModelPredictor:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._is_serving = False
        self._models = models
        self._submodels = [
            submodel
            for model in models.values()
            for submodel in (model.shards if isinstance(model, AveragedModel) else [model])
        ]

    def predict(
        self,
        features: Features,
        job_rows: int | None = None,
        precomputed: Mapping[Any, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """Return meta-features by model name. `job_rows` is the row count of the whole job."""
        row_count = len(features) if job_rows is None else job_rows
        work = row_count * sum(model.n_trees for model in self._submodels)
        # Dicts come from a server, whose requests amortize the kernel's loading however small.
        if isinstance(features, RecordFeatures):
            self._is_serving = True
        uses_kernel = self._is_serving or work >= _MIN_KERNEL_WORK
        cache = FeatureCache(features, precomputed)
        cache.update(compute_word_scores(self._word_scores, cache))
        kernel_outputs = self._predict_with_kernel(cache) if uses_kernel else {}

        # A recursive closure would be a reference cycle that keeps the partition in memory.
        def predict(model: Model) -> np.ndarray:
            return kernel_outputs[model] if model in kernel_outputs else model.predict_cached(cache)

        return {
            name: model.merge(map(predict, model.shards))
            if isinstance(model, AveragedModel)
            else predict(model)
            for name, model in self._models.items()
        }

    @cached_property
    def _word_scores(self) -> list[BagOfWordsScore]:
        transforms = (transform for model in self._submodels for transform in model.transforms)
        return [transform for transform in transforms if isinstance(transform, BagOfWordsScore)]

    @cached_property
    def _kernel(self) -> tuple[dict[Model, KernelTrees], Scorer]:
        trees = {model: model.kernel_trees for model in self._submodels if model.kernel_trees}
        forests, inputs = [t.forest for t in trees.values()], [t.inputs for t in trees.values()]
        return trees, Scorer(forests, inputs)

    def _predict_with_kernel(self, cache: FeatureCache) -> dict[Model, np.ndarray]:
        trees, scorer = self._kernel
        if not trees:
            return {}
        outputs = zip(trees, scorer.predict(cache, len(cache.features)), strict=True)
        return {model: output for model, output in outputs if _accepts_values(trees[model], cache)}


def _accepts_values(trees: KernelTrees, cache: FeatureCache) -> bool:
    """Return False if the model's library rejects a value, so that it raises its own error."""
    forest = trees.forest
    if forest.accepts_nan and forest.accepts_inf:
        return True
    maximum = np.fmax if forest.accepts_nan else np.maximum
    for feature in forest.used_features:
        largest = maximum.reduce(np.abs(cache(trees.inputs[feature])), initial=0)
        if np.isnan(largest) or (largest > _FLOAT32_MAX and not forest.accepts_inf):
            return False
    return True
