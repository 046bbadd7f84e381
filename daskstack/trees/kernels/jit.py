"""Compilation and caching of the kernels."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numba.extending
from numba.core.registry import cpu_target

_TARGET = cpu_target.target_context.codegen().magic_tuple()
CPU_FEATURES = frozenset(flag[1:] for flag in _TARGET[2].split(",") if flag.startswith("+"))

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _compute_digest() -> str:
    digest = hashlib.sha256(repr(_TARGET).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


_DIGEST = _compute_digest()


def jit_entry_point(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it on disk where that is possible."""
    # Numba names the cache files after the function, and detects changes only in its source file.
    # The digest covers the callees, and separates different CPUs on a shared disk.
    function.__qualname__ += f"_{_DIGEST}"
    uncached = numba.njit(**_OPTIONS)(function)
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        # No cache directory is writable, so each process compiles the function.
        return uncached

    def call_compiled(*arguments: Any) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments)
        except OSError:
            # The disk is full, or another user owns the cache. The function has not run yet.
            compiled = uncached
            return compiled(*arguments)

    return call_compiled


def jit_intrinsic(definition: Callable[..., Any]) -> Any:
    """Define a function by its LLVM code. Callers omit its first argument, the typing context."""
    return numba.extending.intrinsic(definition)


def jit_subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, and that allocates nothing."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, "_nrt": False}
    return numba.njit(**options)(function)
