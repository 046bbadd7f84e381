"""Score several forests over shared columns."""

from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from threading import Lock
from typing import Any

import numpy as np

from daskstack.errors import DataError, SettingError
from daskstack.trees.forest import Forest, ForestEntry, Method

# Up to this many rows, per-row traversal is faster than scanning a whole block.
_MAX_WALK_ROWS = 4

# Takes the columns, and adds each row's leaves to sums of shape (outputs of all forests, rows).
Kernel = Callable[[Sequence[np.ndarray], np.ndarray], None]


class Scorer:
    """Predicts with several forests at once. It is thread-safe and releases the GIL.

    Parameters
    ----------
    forests : sequence of Forest
    inputs : sequence of sequences of keys
        ``inputs[f][i]`` names feature ``i`` of forest ``f``. Each key is read and binned once.
    """

    def __init__(self, forests: Sequence[Forest], inputs: Sequence[Sequence[Hashable]]) -> None:
        self._arguments = (tuple(forests), tuple(inputs))
        self._keys: dict[Hashable, int] = {}
        self._entries: list[ForestEntry] = []
        first_output = 0
        for forest, keys in zip(forests, inputs, strict=True):
            if len(keys) != forest.n_features:
                raise SettingError(
                    f"inputs has {len(keys)} keys for a forest with {forest.n_features} features. "
                    "Pass one key per feature."
                )
            columns = np.zeros(forest.n_features, np.uint32)
            for feature in forest.used_features.tolist():
                columns[feature] = self._keys.setdefault(keys[feature], len(self._keys))
            self._entries.append(ForestEntry(forest, columns, first_output))
            first_output += forest.n_outputs
        self._start = np.concatenate([np.empty(0), *(forest.start for forest in forests)])
        self._kernels: dict[bool, list[Kernel]] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # The kernels' tables are specific to this CPU, so they are not pickled.
        return Scorer, self._arguments

    def predict(self, column: Callable[[Hashable], np.ndarray], n_rows: int) -> list[np.ndarray]:
        """Return each forest's float64 predictions, of shape (n_rows, n_outputs).

        ``column(key)`` is called once for each key that some tree splits on. It returns that
        column as floats, with categories as codes and NaN where a value is missing.
        """
        arrays = [_validate_column(key, column(key), n_rows) for key in self._keys]
        sums = np.empty((len(self._start), n_rows))
        sums[:] = self._start[:, None]
        if n_rows:
            for kernel in self._get_kernels(n_rows <= _MAX_WALK_ROWS):
                kernel(arrays, sums)
        return [
            forest.to_predictions(sums[first : first + forest.n_outputs])
            for forest, _, first in self._entries
        ]

    def _get_kernels(self, is_small_batch: bool) -> list[Kernel]:
        with self._lock:
            if is_small_batch not in self._kernels:
                groups: dict[Method, list[ForestEntry]] = {}
                for entry in self._entries:
                    method = "walk" if is_small_batch else entry.forest.method
                    groups.setdefault(method, []).append(entry)
                kernels = [_build_kernel(method, entries) for method, entries in groups.items()]
                self._kernels[is_small_batch] = kernels
            return self._kernels[is_small_batch]


def _build_kernel(method: Method, entries: list[ForestEntry]) -> Kernel:
    module = import_module(f"daskstack.trees.kernels.{method}")  # loads Numba
    return getattr(module, f"{method.title()}Kernel")(entries).add_sums


def _validate_column(key: Hashable, values: np.ndarray, n_rows: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (n_rows,):
        raise DataError(
            f"Column {key!r} has shape {array.shape}. Return one value for each of {n_rows} rows."
        )
    return array if array.dtype in (np.float64, np.float32) else array.astype(np.float64)
