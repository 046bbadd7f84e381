"""Hashes that depend only on values and row positions, not on dtypes or partitioning."""

import numpy as np
import pandas as pd
import xxhash
from scipy import sparse

from daskstack.data.tables import Table
from daskstack.data.values import factorize_as_text, infer_kind, to_floats, to_timestamps

_MISSING_KEY = np.uint64(0x6A09E667F3BCC909)
_BASE = 0x9E3779B97F4A7C15
_MODULUS = 2**64


def hash_integers(values: np.ndarray, *salt: object) -> np.ndarray:
    """Apply the SplitMix64 finalizer. Changing a `salt` changes folds or predictions."""
    mixed = values.astype(np.uint64)
    mixed ^= np.uint64(xxhash.xxh64_intdigest(repr(salt).encode()))
    mixed *= np.uint64(_BASE)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def hash_to_uniform(values: np.ndarray, *salt: object) -> np.ndarray:
    """Map each integer to a pseudorandom float in [0, 1)."""
    return (hash_integers(values, *salt) >> np.uint64(11)) * 2.0**-53


def hash_to_bucket(values: np.ndarray, bucket_count: int, *salt: object) -> np.ndarray:
    return (hash_integers(values, *salt) % np.uint64(bucket_count)).astype(np.intp)


def hash_strings(strings: pd.Index) -> np.ndarray:
    return pd.util.hash_array(strings.to_numpy(dtype=object), categorize=False)


def to_canonical_keys(values: pd.Series) -> np.ndarray:
    """Return a 64-bit key per row. Equal values share a key, as do all missing values."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        keys = to_canonical_keys(pd.Series(values.array.categories))
        return np.append(keys, _MISSING_KEY)[values.array.codes]
    kind = infer_kind(values)
    if kind in ("text", "duration", "empty"):
        codes, text = factorize_as_text(values)
        if not text.str.isascii().all():
            text = text.str.normalize("NFC")
        return np.append(hash_strings(text), _MISSING_KEY)[codes]
    if kind == "date":
        keys = to_timestamps(values).array.asi8.view(np.uint64)
    elif values.dtype.kind in "iu" or pd.api.types.infer_dtype(values) == "integer":
        # Casting to float would merge identifiers above 2**53.
        dtype = np.uint64 if values.dtype.kind == "u" else np.int64
        keys = values.to_numpy(dtype=dtype, na_value=0).view(np.uint64)
    else:
        numbers = to_floats(values).astype(np.float64)
        is_integer = (np.floor(numbers) == numbers) & (np.abs(numbers) < 2.0**63)
        integers = np.where(is_integer, numbers, 0).astype(np.int64)
        keys = np.where(is_integer, integers, numbers.view(np.int64)).view(np.uint64)
    return np.where(values.isna().to_numpy(), _MISSING_KEY, keys)


def hash_rows(table: Table) -> np.ndarray:
    """Hash each row of a frame, an array or a CSR matrix."""
    factors = hash_integers(np.arange(table.shape[1]), "column") | np.uint64(1)
    if sparse.issparse(table):
        entries = _mix_bits(table.data) * factors[table.indices]
        return np.diff(np.append(np.uint64(0), np.cumsum(entries))[table.indptr])
    hashes = np.zeros(table.shape[0], dtype=np.uint64)
    if isinstance(table, np.ndarray):
        step = max(1, 2**17 // max(1, table.shape[1]))
        for start in range(0, len(table), step):
            hashes[start : start + step] = _mix_bits(table[start : start + step]) @ factors
        return hashes
    for factor, (_, values) in zip(factors, table.items(), strict=True):
        if values.dtype.kind in "biuf":
            bits = _mix_bits(to_floats(values))
        else:
            bits = hash_integers(to_canonical_keys(values))
        bits *= factor
        hashes += bits
    return hashes


def compute_checksum(hashes: np.ndarray) -> int:
    """Return an order-sensitive polynomial checksum of row hashes."""
    powers = np.cumprod(np.full(len(hashes), _BASE, dtype=np.uint64))
    return int(hash_integers(hashes) @ powers)


def combine_checksums(checksums: list[int], lengths: list[int]) -> int:
    """Return the checksum of the concatenated partitions."""
    total = offset = 0
    for checksum, length in zip(checksums, lengths, strict=True):
        total += checksum * pow(_BASE, offset, _MODULUS)
        offset += length
    return total % _MODULUS


def _mix_bits(numbers: np.ndarray) -> np.ndarray:
    # A float that is a small integer has only high bits set, which multiplication would discard.
    bits = np.asarray(numbers, dtype=np.float64).view(np.uint64)
    bits_mixed = bits >> np.uint64(32)
    bits_mixed ^= bits
    return bits_mixed
