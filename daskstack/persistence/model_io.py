"""Saves a fitted stack as JSON and NumPy arrays, with pickle only for unregistered types."""

import dataclasses
import datetime
import enum
import importlib
import inspect
import io
import pickle
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import cloudpickle
import numpy as np

from daskstack.class_registry import CLASSES_BY_TAG
from daskstack.errors import StorageError
from daskstack.learners import stored_classes  # noqa: F401
from daskstack.model.multi_output import AnyStack
from daskstack.model.summary import FitReport
from daskstack.persistence.bundle import read_bundle, write_bundle
from daskstack.persistence.directory import Directory
from daskstack.persistence.migrations import Format1Unpickler, migrate_fields
from daskstack.persistence.versions import get_library_versions

_MAX_INLINE_TEXT_LENGTH = 2_000
_MAX_INLINE_ARRAY_SIZE = 256
# An unfitted instance of these classes is fully described by its constructor parameters.
_LIBRARY_CLASSES = {
    "lightgbm": ("LGBMClassifier", "LGBMRegressor"),
    "sklearn.linear_model": ("LinearRegression", "Ridge", "RidgeCV"),
    "sklearn.model_selection": ("GroupKFold", "KFold", "StratifiedKFold", "TimeSeriesSplit"),
}
_MODULE_BY_CLASS = {name: module for module, names in _LIBRARY_CLASSES.items() for name in names}


class SkippedPickle:
    """Placeholder for a pickled parameter of a model that was loaded with allow_pickle=False."""


def save_model(
    directory: Directory,
    stack: AnyStack,
    summaries: tuple[FitReport, ...],
    parameters: dict[str, Any],
) -> None:
    encoder = ModelEncoder()
    summary = summaries if stack.task.is_multi_output else summaries[0]
    sections = {"stack": stack, "summary": summary, "parameters": parameters}
    header = {name: encoder.encode(value) for name, value in sections.items()}
    header["versions"] = get_library_versions(include_optional=bool(encoder.pickled))
    write_bundle(directory, header, encoder.files)


def load_model(
    directory: Directory, allow_pickle: bool
) -> tuple[AnyStack, tuple[FitReport, ...], dict[str, Any]]:
    header, files, format_version = read_bundle(directory)
    unpickler_class = Format1Unpickler if format_version == 1 else pickle.Unpickler

    @cache
    def unpickle_file(name: str, type_name: str) -> Any:
        if not allow_pickle:
            raise StorageError(
                f"The model in {directory} contains a pickled {type_name}, and unpickling can run "
                "arbitrary code. If you trust its source, pass --allow-pickle (allow_pickle=True)."
            )
        mismatch = _describe_version_mismatch(header["versions"])
        try:
            value = unpickler_class(io.BytesIO(files[name])).load()
        except Exception as error:
            raise StorageError(
                f"The pickled {type_name} in {directory} cannot be loaded: {error}. "
                f"{mismatch or 'Make its module importable'}, or fit the stack again."
            ) from error
        if mismatch:
            warnings.warn(f"The pickled {type_name} may predict wrongly. {mismatch}.", stacklevel=2)
        return value

    decoder = ModelDecoder(files, unpickle_file, format_version)
    stack, summary = decoder.decode(header["stack"]), decoder.decode(header["summary"])
    if not allow_pickle:
        # Prediction does not need a pruned estimator, which appears only in the parameters.
        decoder.unpickle = lambda *_: SkippedPickle()
    summaries = summary if stack.task.is_multi_output else (summary,)
    return stack, summaries, decoder.decode(header["parameters"])


def _describe_version_mismatch(saved_versions: dict[str, str]) -> str:
    installed = get_library_versions(include_optional=True)
    mismatches = ", ".join(
        f"{name} {version} (installed: {installed[name]})"
        for name, version in saved_versions.items()
        if installed.get(name, version) != version and name != "daskstack"
    )
    return mismatches and f"The model was saved with {mismatches}: install those versions"


class ModelEncoder:
    """Converts values to JSON nodes, and collects their large payloads in `files`."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        # Keyed by id, so that each object is stored once. The reference keeps the id unique.
        self.pickled: dict[int, tuple[str, Any]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.StrEnum):
            value = value.value
        if isinstance(value, str) and len(value) > _MAX_INLINE_TEXT_LENGTH:
            return {"text": self._add_file("text", value.encode())}
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return value if np.isfinite(value) else {"float": repr(value)}
        if isinstance(value, datetime.timedelta):
            return {"seconds": value.total_seconds()}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.encode(item) for item in value]}
        if type(value) is dict:
            return {"dict": [[self.encode(k), self.encode(v)] for k, v in value.items()]}
        if isinstance(value, np.ndarray):
            return self._encode_array(value)
        for tag, cls in CLASSES_BY_TAG.items():
            if type(value) is cls:
                names = (field.name for field in dataclasses.fields(cls))
                return {"class": tag, "fields": {n: self.encode(getattr(value, n)) for n in names}}
        if (parameters := _get_constructor_parameters(value)) is not None:
            node = {"library": type(value).__name__, "parameters": self.encode(parameters)}
            return node | {"fit_requests": _get_fit_requests(value)}
        if id(value) not in self.pickled:
            self.pickled[id(value)] = self._add_file("pickle", cloudpickle.dumps(value)), value
        return {"pickle": self.pickled[id(value)][0], "type": type(value).__name__}

    def _encode_array(self, array: np.ndarray) -> Any:
        if array.dtype == object and array.ndim == 1:
            return {"objects": [self.encode(item) for item in array.tolist()]}
        is_small = array.size <= _MAX_INLINE_ARRAY_SIZE and array.dtype.kind in "biuf"
        if is_small or array.dtype == object:
            values = [self.encode(item) for item in array.ravel().tolist()]
            return {"values": values, "dtype": array.dtype.name, "shape": list(array.shape)}
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        return {"array": self._add_file("array", buffer.getvalue())}

    def _add_file(self, prefix: str, data: bytes) -> str:
        name = f"{prefix}{len(self.files)}"
        self.files[name] = data
        return name


@dataclasses.dataclass
class ModelDecoder:
    files: dict[str, bytes]
    unpickle: Callable[[str, str], Any]  # takes the file name and the name of the pickled type
    format_version: int

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match node:
            case {"text": name}:
                return self.files[name].decode()
            case {"float": text}:
                return float(text)
            case {"seconds": seconds}:
                return datetime.timedelta(seconds=seconds)
            case {"list": items}:
                return [self.decode(item) for item in items]
            case {"tuple": items}:
                return tuple(self.decode(item) for item in items)
            case {"dict": pairs}:
                return {self.decode(key): self.decode(value) for key, value in pairs}
            case {"objects": items}:
                return np.fromiter(map(self.decode, items), object, len(items))
            case {"values": values, "dtype": dtype, "shape": shape}:
                return np.array([self.decode(item) for item in values], dtype).reshape(shape)
            case {"array": name}:
                return np.load(io.BytesIO(self.files[name]), allow_pickle=False)
            case {"class": tag, "fields": fields} if cls := CLASSES_BY_TAG.get(tag):
                fields = {name: self.decode(value) for name, value in fields.items()}
                fields = migrate_fields(tag, fields) if self.format_version == 1 else fields
                if fields.keys() <= {field.name for field in dataclasses.fields(cls)}:
                    return cls(**fields)
            case {"library": name, "parameters": parameters} if name in _MODULE_BY_CLASS:
                value = _create_library_object(name, self.decode(parameters))
                return _set_fit_requests(value, node.get("fit_requests", {}))
            case {"pickle": name, "type": type_name}:
                return self.unpickle(name, type_name)
        raise StorageError(
            f"The model contains a component, {node.get('class')!r}, in a form that this version "
            "cannot read. Upgrade daskstack."
        )


def _get_constructor_parameters(value: Any) -> dict[str, Any] | None:
    """Return None unless `value` is an unfitted instance of one of `_LIBRARY_CLASSES`."""
    cls = type(value)
    is_library_class = cls.__module__.partition(".")[0] in ("lightgbm", "sklearn")
    if not is_library_class or cls.__name__ not in _MODULE_BY_CLASS:
        return None
    if any(name.endswith("_") for name in vars(value)):
        return None
    if hasattr(value, "get_params"):
        return value.get_params(deep=False)
    return {name: getattr(value, name) for name in inspect.signature(cls).parameters}


def _get_fit_requests(value: Any) -> dict[str, bool | str]:
    """Return what `set_fit_request` has set, which decides the weights that a refit passes."""
    if not (hasattr(value, "set_fit_request") and "_metadata_request" in vars(value)):
        return {}
    requests = value._metadata_request.fit.requests
    return {name: alias for name, alias in requests.items() if alias is not None}


def _set_fit_requests(value: Any, requests: dict[str, bool | str]) -> Any:
    if not requests:
        return value
    with importlib.import_module("sklearn").config_context(enable_metadata_routing=True):
        return value.set_fit_request(**requests)


def _create_library_object(name: str, parameters: dict[str, Any]) -> Any:
    cls = getattr(importlib.import_module(_MODULE_BY_CLASS[name]), name)
    # A later scikit-learn may have removed a parameter. LightGBM accepts any keyword.
    accepted = parameters if name.startswith("LGBM") else inspect.signature(cls).parameters
    return cls(**{key: value for key, value in parameters.items() if key in accepted})
