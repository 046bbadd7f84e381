"""The fitted intervals: a model of the residual's scale, and quantiles of the scaled residual."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from daskstack.class_registry import register_dataclass
from daskstack.data.features import Features
from daskstack.data.schema import Column, ColumnName, Schema
from daskstack.errors import SettingError
from daskstack.features.base import FeatureCache, FeatureTransform, RawColumn
from daskstack.intervals.calibration import ResidualQuantiles
from daskstack.learners.lightgbm.model import BoosterModel
from daskstack.learners.multi_model_predictor import MultiModelPredictor
from daskstack.numerics.losses import Loss


@register_dataclass("stack_prediction")
@dataclass(frozen=True)
class StackPrediction(FeatureTransform):
    """The stack's prediction as an input of the scale model. It is always precomputed."""

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return ()

    def compute(self, cache: FeatureCache) -> np.ndarray:
        raise AssertionError("StackPrediction is missing from the FeatureCache.")


@register_dataclass("category_code")
@dataclass(frozen=True, eq=False)
class CategoryCode(FeatureTransform):
    """A text column's codes as they were in `fit`. `refit` renumbers the categories."""

    column: Column

    @property
    def columns(self) -> tuple[ColumnName, ...]:
        return (self.column.name,)

    def compute(self, cache: FeatureCache) -> np.ndarray:
        name = self.column.name
        if cache.features.schema.by_name[name].vocabulary == self.column.vocabulary:
            return cache(RawColumn(name))
        return self.column.to_float_array(cache.features.get_raw_column(name))

    def is_categorical(self, schema: Schema) -> bool:
        return self.column.is_categorical


@register_dataclass("intervals")
@dataclass(frozen=True, eq=False)
class IntervalModel:
    scale_model: BoosterModel | None  # None if there were too few rows to train one
    quantiles: ResidualQuantiles
    loss: Loss

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def columns(self) -> frozenset[ColumnName]:
        return frozenset() if self.scale_model is None else self.scale_model.columns

    def check_coverage(self, coverage: Any, parameter: str) -> None:
        if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
            raise SettingError(
                f"{parameter} must be above 0 and below 1, such as 0.9, not {coverage!r}."
            )
        if float(coverage) > (limit := self.quantiles.max_coverage) + 1e-12:
            raise SettingError(
                f"{parameter}={coverage} is above {math.floor(limit * 1e5) / 1e5:g}, the most that "
                f"this stack's {self.quantiles.row_counts[-1]:,.0f} calibration rows support. "
                f"Lower {parameter}, or fit on more rows."
            )

    def predict(self, features: Features, prediction: np.ndarray, coverage: float) -> np.ndarray:
        """Return the lower and upper bound of each row, around the stack's `prediction`."""
        scale = np.ones((len(prediction), 1))
        if self._predictor is not None and len(prediction):
            scale = self._predictor.predict(features, None, {StackPrediction(): prediction})[""]
        return self.compute_bounds(prediction, scale, coverage)

    def compute_bounds(
        self, prediction: np.ndarray, scale: np.ndarray, coverage: float
    ) -> np.ndarray:
        offsets = self.quantiles.get_bounds(prediction, coverage)
        if self.loss.predicts_mean:  # with skewed residuals, a narrow interval could exclude it
            offsets = offsets.clip([-np.inf, 0], [0, np.inf])
        return self.loss.clip_prediction(prediction[:, None] + scale * offsets)

    @cached_property
    def _predictor(self) -> MultiModelPredictor | None:
        return None if self.scale_model is None else MultiModelPredictor({"": self.scale_model})
