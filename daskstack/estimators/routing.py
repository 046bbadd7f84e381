"""scikit-learn's metadata routing: which member gets which of the arguments of ``fit``."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import sklearn
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

from daskstack.data.metadata import METADATA_PREFIX, MetadataColumns
from daskstack.errors import InputTypeError, SettingError
from daskstack.estimators.builtin_models import BuiltinEstimator
from daskstack.execution.arrow_input import convert_arrow_input
from daskstack.execution.dask_input import is_dask_collection
from daskstack.execution.file_input import Files
from daskstack.execution.inputs import FitInputs
from daskstack.learners.sklearn_adapter import wrappers
from daskstack.learners.sklearn_adapter.routed import SAMPLE_WEIGHT, RoutedArguments, RowValues
from daskstack.stacking.preparation import FitSettings

if TYPE_CHECKING:
    from daskstack.estimators.parameters import StackParameters

# The stack itself consumes these, so they need no member's request.
_STACK_METADATA = ("sample_weight", "groups")


def check_routing_enabled(metadata: Mapping[str, Any]) -> None:
    if metadata and not sklearn.get_config()["enable_metadata_routing"]:
        raise SettingError(
            f"Passing {', '.join(metadata)} to fit is only supported if "
            "enable_metadata_routing=True. Set it with sklearn.set_config, and call "
            "set_fit_request on the members that take these arguments."
        )


def build_router(stack: StackParameters) -> MetadataRouter:
    """Return what an enclosing estimator must pass: the stack's requests and its members'."""
    router, stack_requests = MetadataRouter(stack), deepcopy(stack._get_metadata_request())
    for name, model in _get_routed_models(stack).items():
        if _lists_requests(model):
            router.add(
                method_mapping=MethodMapping().add(caller="fit", callee="fit"), **{name: model}
            )
    for name in router.consumes("fit", _STACK_METADATA):
        if stack_requests.fit.requests.get(name) is None:
            stack_requests.fit.add_request(param=name, alias=True)
    if _lists_requests(final := stack.final_estimator, "predict"):
        mapping = MethodMapping().add(caller="predict", callee="predict")
        router.add(final_estimator=final, method_mapping=mapping)
    return router.add_self_request(stack_requests)


def _lists_requests(model: Any, method: str = "fit") -> bool:
    """Return whether the model, or any estimator inside it, requests metadata for `method`."""
    routing = get_routing_for_object(model)
    names = routing._get_param_names(method=method, return_alias=True, ignore_self_request=False)
    return bool(routing.consumes(method, names))


def _get_routed_models(stack: StackParameters) -> dict[str, Any]:
    models = stack.named_estimators.items()
    return {k: v for k, v in models if not isinstance(v, str | BuiltinEstimator)}


def route_metadata(
    stack: StackParameters, inputs: FitInputs, settings: FitSettings, metadata: Mapping[str, Any]
) -> tuple[FitInputs, FitSettings]:
    """Add the per-row metadata to `inputs`, and each member's arguments to `settings`."""
    if not sklearn.get_config()["enable_metadata_routing"]:
        return inputs, settings
    routings = {k: get_routing_for_object(v) for k, v in _get_routed_models(stack).items()}
    row_values = {name: _to_row_values(value, inputs) for name, value in metadata.items()}
    values = {k: v if row_values[k] is None else RowValues(k) for k, v in metadata.items()}
    if inputs.sample_weight is not None:
        values = {"sample_weight": SAMPLE_WEIGHT} | values
    arguments = {}
    for name, routing in routings.items():
        offered = dict(values)
        if inputs.groups is not None and routing.consumes("fit", ["groups"]):
            row_values["groups"] = _to_row_values(inputs.groups, inputs, is_per_row=True)
            offered["groups"] = RowValues("groups")
        model = stack.named_estimators[name]
        # Without other metadata, weights reach a member that has not stated a request.
        with suppress(*() if metadata else (UnsetMetadataPassedError,)):
            routed = _route_to_model(stack, model, offered)
            if not _is_default_routing(model, routed, inputs.sample_weight is not None):
                arguments[name] = RoutedArguments(routed, inputs.sample_weight is not None)
    for name in metadata:
        if not any(routing.consumes("fit", [name]) for routing in routings.values()):
            raise InputTypeError(
                f"fit got the argument {name!r}, which no member requests. Check its spelling, "
                f"or call set_fit_request({name}=True) on a member."
            )
    return replace(inputs, metadata=row_values), replace(settings, fit_arguments=arguments)


def _route_to_model(stack: StackParameters, model: Any, values: dict[str, Any]) -> dict[str, Any]:
    mapping = MethodMapping().add(caller="fit", callee="fit")
    router = MetadataRouter(stack).add(model=model, method_mapping=mapping)
    return dict(router.route_params(caller="fit", params=values)["model"]["fit"])


def _is_default_routing(model: Any, routed: Mapping[str, Any], is_weighted: bool) -> bool:
    """Such a member keeps its fast path and all its strategies."""
    if not is_weighted:
        return not routed
    if wrappers.get_weight_parameter(model) is None:
        return not routed  # and it is refused, as without routing
    is_weight_only = routed.keys() == {"sample_weight"} and routed["sample_weight"] is SAMPLE_WEIGHT
    return is_weight_only and wrappers.get_weight_parameter(model) == "sample_weight"


def _to_row_values(value: Any, inputs: FitInputs, is_per_row: bool = False) -> Any:
    """Return a column's name or an array with one entry per row, or None for any other value."""
    X, value = inputs.X, convert_arrow_input(value)
    if is_dask_collection(value) or (is_per_row and np.isscalar(value)):
        return value
    if isinstance(value, str):
        columns = X.open([], {}).columns if isinstance(X, Files) else getattr(X, "columns", ())
        return value if value in columns else None
    if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) not in (1, 2):
        return None
    # The length of a Dask collection is unknown, unless the target is in memory.
    reference = inputs.y if is_dask_collection(X) and not is_dask_collection(inputs.y) else X
    is_sized = not (is_dask_collection(reference) or isinstance(reference, Files | str))
    if not (is_per_row or (is_sized and _count_rows(reference) == _count_rows(value))):
        return None
    return value if hasattr(value, "iloc") else np.asarray(value)


def _count_rows(values: Any) -> int:
    return values.shape[0] if hasattr(values, "shape") else len(values)


def apply_saved_metadata(saved: MetadataColumns, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """For a refit: default to the columns that ``fit`` got by name, and require the others."""
    metadata = dict(metadata)
    for name, columns in saved:
        if name in metadata or name in _STACK_METADATA:
            continue
        if not columns or str(columns[0]).startswith(METADATA_PREFIX):
            raise SettingError(f"refit needs the argument {name}, because fit got it as a value.")
        metadata[name] = columns[0]
    return metadata
