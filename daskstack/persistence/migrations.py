"""Loading models that were saved in format 1."""

import dataclasses
import pickle
import re
from typing import Any

from daskstack.class_registry import CLASSES_BY_TAG
from daskstack.learners.sklearn_adapter.inner_splits import RuleSplitter

# Format 1 to format 2: tag -> old field name -> new field name.
RENAMED_FIELDS: dict[str, dict[str, str]] = {
    "averaged": {"voting_classes": "voting_class_count"},
    "basis": {"levels": "one_hots"},
    "booster": {"stopped_on_rows": "early_stopping_row_count"},
    "bumps": {"centres": "centers", "heights": "coefficients"},
    "column": {"missing_share": "missing_fraction"},
    "estimator": {"known": "class_codes", "stopped_on_rows": "early_stopping_row_count"},
    "estimator_combination": {"known": "class_codes"},
    "figure": {"place": "index"},
    "layers": {
        "stopped_on_rows": "early_stopping_row_count",
        "bumps": "rbf_features",
        "influence": "term_importances",
    },
    "least_squares": {"spread": "feature_std"},
    "link": {"level": "offset"},
    "ratio": {"above": "numerator", "below": "denominator"},
    "roles": {"keys": "key_columns"},
    "rule_splitter": {"own_cv": "original_cv"},
    "schema": {"form": "container", "habits": "csv_formats"},
    "spline": {"centre": "center", "flags_missing": "has_missing_indicator"},
    "stack": {"widths": "column_counts", "combination": "combiner"},
    "summary": {"standings": "leaderboard_rows"},
    "transformed": {"place": "index"},
    "words": {"table": "coefficients"},
}
# Format-1 classes whose tag is not their name in snake case.
_TAGS = {"BoosterModel": "booster", "EstimatorModel": "estimator", "LinearModel": "least_squares"}


def migrate_fields(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the decoded fields of a format-1 dataclass to its current constructor arguments."""
    new_names = RENAMED_FIELDS.get(tag, {})
    return {new_names.get(name, name): value for name, value in fields.items()}


class Format1Unpickler(pickle.Unpickler):
    """Migrates daskstack objects in pickled estimators: a search's splitter, a nested stack."""

    def find_class(self, module: str, name: str) -> Any:
        tag = _TAGS.get(name) or re.sub(r"\B([A-Z])", r"_\1", name).lower()
        cls: Any = (CLASSES_BY_TAG | {"rule_splitter": RuleSplitter}).get(tag)
        if cls is None or not module.startswith("daskstack."):
            return super().find_class(module, name)
        field_names = {field.name for field in dataclasses.fields(cls)}

        def set_state(instance: Any, state: dict[str, Any]) -> None:
            object.__setattr__(instance, "__class__", cls)
            fields = migrate_fields(tag, state).items()  # includes cached properties
            cls.__init__(instance, **{k: value for k, value in fields if k in field_names})

        return type(name, (cls,), {"__setstate__": set_state}) if field_names else cls
