"""A hash of values and code that is identical in every process, for checkpoint keys.

A pickle is unsuitable: it refers to user code by name, and its bytes depend on memory layout and
set order. Instead, each value is reduced recursively to primitives. Files and environment
variables that the code reads at run time are not covered.
"""

import copyreg
import dis
import importlib
import inspect
import logging
import sys
import threading
import types
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import resolve_name
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from daskstack.persistence.versions import get_library_version

log = logging.getLogger("daskstack")
# The repr of these types is exact and unambiguous.
_PRIMITIVE_TYPES = {type(None), bool, int, float, complex, str}
_HEAP_TYPE_FLAG = 1 << 9
# Source locations, documentation, and caches that Python fills on first use.
_IGNORED_ATTRIBUTES = {
    *("__cached__", "__file__", "__firstlineno__", "__loader__", "__module__", "__path__"),
    *("__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__", "__doc__"),
    *("__builtins__", "__dict__", "__slotnames__", "__spec__", "__warningregistry__"),
    *("__weakref__", "_abc_impl"),
}


def compute_fingerprint(*values: object) -> str:
    """Return 32 hex digits that change with any data, parameter, state or user code in `values`.

    If a value cannot be inspected, the result is random, so it never matches a stored key.
    """
    try:
        return _RecursiveHasher().hash_value(values).hex()
    # Reducing an object runs its code, which can raise any exception.
    except Exception as error:
        log.info("A model has no fingerprint, so its checkpoint is never reused: %r", error)
        return uuid.uuid4().hex


class _RecursiveHasher:
    def __init__(self) -> None:
        # The reference to each value prevents the reuse of its id.
        self._digests: dict[int, tuple[object, bytes]] = {}
        self._depth = 0
        self._search_depth = 0

    def hash_value(self, value: Any) -> bytes:
        cls = type(value)
        if cls in _PRIMITIVE_TYPES:
            return _hash_bytes(b"plain", repr(value).encode())
        if id(value) not in self._digests:
            # The placeholder that a reference cycle resolves to.
            self._digests[id(value)] = value, _hash_bytes(b"cycle", b"%d" % self._depth)
            self._depth += 1
            self._digests[id(value)] = value, self._hash_compound(value, cls)
            self._depth -= 1
        return self._digests[id(value)][1]

    def _hash_compound(self, value: Any, cls: type) -> bytes:
        tag = cls.__name__.encode()
        if cls in (bytes, bytearray):
            return _hash_bytes(tag, value)
        if cls in (list, tuple):
            return self._hash_sequence(tag, value)
        if cls in (dict, types.MappingProxyType):
            return self._hash_sequence(tag, [*value, *value.values()])
        if cls in (set, frozenset):
            return _hash_bytes(tag, b"".join(sorted(map(self.hash_value, value))))
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            tag = b"scalar" if np.isscalar(value) else b"array"
            return self._hash_array(tag, np.asarray(value))
        if isinstance(value, type):
            return self._hash_sequence(b"class", _describe_class(value))
        if isinstance(value, types.ModuleType):
            return self._hash_sequence(b"module", _describe_module(value))
        if cls in _DESCRIBERS:
            return self._hash_sequence(tag, _DESCRIBERS[cls](value))
        if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
            return self._hash_sequence(b"pandas", _describe_column(value))
        return self._hash_instance(value, cls)

    def _hash_sequence(self, tag: bytes, items: list | tuple) -> bytes:
        if _PRIMITIVE_TYPES.issuperset(map(type, items)):
            return _hash_bytes(tag + b" of plain", repr(items).encode())
        return _hash_bytes(tag, b"".join(map(self.hash_value, items)))

    def _hash_array(self, tag: bytes, array: np.ndarray) -> bytes:
        content: object
        if array.dtype.names:
            # The padding between fields, as in the nodes of a tree, is uninitialized memory.
            content = [array[name] for name in array.dtype.names]
        elif array.dtype.hasobject:
            content = array.ravel().tolist()
        else:
            content = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).ravel().view("u1").data)
        return self._hash_sequence(tag, (str(array.dtype), str(array.shape), content))

    def _hash_instance(self, value: Any, cls: type) -> bytes:
        # The global generator differs in every process, and is equivalent to random_state=None.
        if value is np.random.mtrand._rand:
            return _hash_bytes(b"global", b"random state")
        description = _describe_instance(value, cls)
        # A search samples a distribution with the search's generator. The distribution's
        # generator is unused, and after a clone it is an arbitrary copy of the global one.
        if self._search_depth and _is_distribution(value):
            description = cls, _sort_state(value.__getstate__(), exclude="_random_state")
        is_search = any(base.__name__.endswith("SearchCV") for base in cls.__mro__)
        self._search_depth += is_search
        digest = self._hash_sequence(b"instance", description)
        self._search_depth -= is_search
        return digest


def _hash_bytes(tag: bytes, data: bytes) -> bytes:
    state = xxhash.xxh3_128(tag + b"\0")
    state.update(data)
    return state.digest()


def _describe_instance(value: Any, cls: type) -> tuple:
    """Reduce an object with the pickle protocol."""
    if cls.__module__.startswith("numba.") and hasattr(value, "py_func"):
        return cls, value.py_func, value.targetoptions
    reducer = copyreg.dispatch_table.get(cls)
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    is_user_class = not get_library_version(cls.__module__)
    # The user's __getstate__ can omit attributes that affect training.
    attributes = _sort_state(getattr(value, "__dict__", None)) if is_user_class else None
    if isinstance(reduced, str):
        module = getattr(value, "__module__", cls.__module__)
        if version := get_library_version(module):
            return cls, module, reduced, version
        if not is_user_class and not hasattr(value, "__wrapped__"):
            raise FingerprintError(f"{reduced} is pickled by name and has no version")
        return cls, reduced, attributes, getattr(value, "__wrapped__", None)
    factory, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if cls.__module__.startswith("daskstack.") and type(state) is dict:
        # Which caches are filled depends on what has run in this process.
        cached = {n for n in state if isinstance(getattr(cls, n, None), cached_property)}
        state = {name: item for name, item in state.items() if name not in cached}
    contents = list(items or ()), list(pairs or ())
    return cls, factory, arguments, _sort_state(state), contents, attributes


def _sort_state(state: Any, exclude: str | None = None) -> Any:
    """The order in which attributes were set must not affect the hash."""
    if type(state) is dict and all(type(name) is str for name in state):
        return {name: state[name] for name in sorted(state) if name != exclude}
    return state


def _is_distribution(value: object) -> bool:
    stats = sys.modules.get("scipy.stats")
    return stats is not None and isinstance(value, stats.rv_continuous | stats.rv_discrete)


def _describe_column(column: Any) -> tuple:
    """Describe labels, types and values, but not chunking, offsets or masked values."""
    if isinstance(column, pd.MultiIndex):
        return "levels", [column.get_level_values(level) for level in range(column.nlevels)]
    if isinstance(column, pd.Index):
        return "index", column.name, column.array
    if isinstance(column, pd.Categorical):
        return "categories", column.categories, column.ordered, column.codes
    if isinstance(column, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        return str(column.dtype), column.asi8
    if isinstance(column.dtype, pd.StringDtype):
        return str(column.dtype), column.to_numpy(dtype=object, na_value=None)
    if isinstance(column, pd.arrays.NumpyExtensionArray):
        return (np.asarray(column),)
    missing = np.asarray(column.isna())
    return repr(column.dtype), missing, np.asarray(column[~missing])


class FingerprintError(Exception):
    """The behavior of a value cannot be determined by inspecting it."""


def _describe_function(function: types.FunctionType) -> tuple:
    version = get_library_version(function.__module__)
    if version and _is_importable(function):
        return function.__module__, function.__qualname__, version
    # A library's decorator copies the name of the user's function, but keeps the library's globals.
    globals_version = get_library_version(function.__globals__.get("__name__"))
    return (
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        [_read_cell(cell) for cell in function.__closure__ or ()],
        _list_members(function),
        globals_version or list(_iter_references(function.__code__, function.__globals__)),
    )


def _describe_code(code: types.CodeType) -> tuple:
    return (
        sys.implementation.cache_tag,
        code.co_name,
        code.co_code,
        code.co_exceptiontable,
        code.co_consts,
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        code.co_flags & ~inspect.CO_NESTED,
    )


def _describe_class(cls: type) -> tuple:
    version = get_library_version(cls.__module__)
    if version and (_is_importable(cls) or not cls.__flags__ & _HEAP_TYPE_FLAG):
        return cls.__module__, cls.__qualname__, version
    if not version:
        _check_not_compiled(sys.modules.get(cls.__module__))
    return cls.__name__, version, type(cls), cls.__bases__, _list_members(cls)


def _describe_module(module: types.ModuleType) -> tuple:
    if version := get_library_version(module.__name__):
        return module.__name__, version
    _check_not_compiled(module)
    return (_list_members(module),)


def _is_importable(value: Any) -> bool:
    """Return whether the qualified name resolves to `value`, unlike for one created at run time."""
    try:
        module = sys.modules[value.__module__]
        return reduce(getattr, value.__qualname__.split("."), module) is value
    except (AttributeError, KeyError):
        return False


def _list_members(owner: object) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(owner).items() if item[0] not in _IGNORED_ATTRIBUTES)


def _read_cell(cell: types.CellType) -> tuple:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _iter_references(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the globals that the code reads, and the modules that it imports."""
    opcodes = [opcode for opcode in dis.get_instructions(code) if opcode.opname != "EXTENDED_ARG"]
    for index, opcode in enumerate(opcodes):
        name = opcode.argval
        if opcode.opname == "IMPORT_NAME":
            level, members = opcodes[index - 2].argval, opcodes[index - 1].argval
            package = namespace.get("__package__")
            yield name, _describe_import("." * level + name, members or (), package)
        elif opcode.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            if name in namespace and name not in ("__name__", "__file__"):
                yield name, _resolve_attributes(namespace[name], opcodes[index + 1 :])
            elif name in ("eval", "exec", "globals", "__import__"):
                raise FingerprintError(f"{code.co_name} calls {name}()")
        if name == "import_module" and opcode.opname.startswith("LOAD_"):
            raise FingerprintError(f"{code.co_name} imports a module by a computed name")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_references(constant, namespace)


def _resolve_attributes(value: Any, next_opcodes: list[dis.Instruction]) -> Any:
    """Resolve `module.name` in user code, so that the module's other members are ignored."""
    for opcode in next_opcodes:
        if (
            not isinstance(value, types.ModuleType)
            or get_library_version(value.__name__)
            or opcode.opname not in ("LOAD_ATTR", "LOAD_METHOD")
            or opcode.argval not in vars(value)
        ):
            break
        value = vars(value)[opcode.argval]
    return value


def _describe_import(name: str, members: tuple[str, ...], package: str | None) -> object:
    name = resolve_name(name, package)
    if version := get_library_version(name):
        return version
    try:
        # `from package import module` loads the submodule only if `fromlist` names it.
        module = importlib.__import__(name, fromlist=members)
    except ImportError:
        return None
    if members and all(hasattr(module, member) for member in members):
        return [getattr(module, member) for member in members]
    return module


def _check_not_compiled(module: types.ModuleType | None) -> None:
    file = getattr(module, "__file__", None) or ""
    if file.endswith(tuple(EXTENSION_SUFFIXES)):
        raise FingerprintError(f"{file} is compiled and has no version")


_DESCRIBERS: dict[type, Callable[[Any], tuple]] = {
    types.FunctionType: _describe_function,
    types.CodeType: _describe_code,
    types.MethodType: lambda method: (method.__func__, method.__self__),
    types.GetSetDescriptorType: lambda slot: (slot.__objclass__, slot.__name__),
    types.ClassMethodDescriptorType: lambda slot: (slot.__objclass__, slot.__name__),
    staticmethod: lambda method: (method.__func__,),
    classmethod: lambda method: (method.__func__,),
    property: lambda attribute: (attribute.fget, attribute.fset, attribute.fdel),
    cached_property: lambda attribute: (attribute.func,),
    type(threading.Lock()): lambda lock: (),
    type(threading.RLock()): lambda lock: (),
    pd.DataFrame: lambda df: (df.columns, df.index, df.attrs, [c.array for _, c in df.items()]),
    pd.Series: lambda series: (series.name, series.index, series.attrs, series.array),
}
