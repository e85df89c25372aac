"""Converts what a caller gives into the arrays that Rust reads, or refuses it.

An array that is already right is not copied.
"""

import operator
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrigger._errors import UsageError

_KEY_COUNT = 1 << 64
_LAYOUT: Final = ("C_CONTIGUOUS", "ALIGNED")


def as_key(key: object) -> int:
    """Returns the key as an unsigned number. A negative key keeps its 64 bits."""
    try:
        number = operator.index(key)  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(f"a key must be an integer, not {key!r}") from None
    if not -_KEY_COUNT // 2 <= number < _KEY_COUNT:
        raise UsageError(f"the key {number} does not fit in 64 bits")
    return number % _KEY_COUNT


def as_keys(keys: ArrayLike) -> NDArray[np.uint64]:
    array = _as_array(keys, "keys")
    if array.dtype.kind == "i":
        return np.require(array, np.int64, _LAYOUT).view(np.uint64)
    if array.dtype.kind == "u" or array.size == 0:
        return np.require(array, np.uint64, _LAYOUT)
    if hasattr(keys, "dtype") and array.dtype.kind != "O":
        raise UsageError(f"keys must be integers, not {array.dtype}")
    # NumPy rounds a list to floats if it holds both a key from 2**63 up and a smaller one.
    exact = [as_key(key) for key in np.asarray(keys, dtype=object).flat]
    return np.array(exact, dtype=np.uint64).reshape(array.shape)


def as_values(values: ArrayLike, shape: tuple[int, ...], table: str) -> NDArray[np.float32]:
    """Checks the shape, and returns the values as flat float32 in row-major order."""
    array = _as_array(values, f'the values for table "{table}"')
    if array.dtype.kind not in "fiu":
        raise UsageError(f'table "{table}" needs real numbers, and got {array.dtype}')
    if array.shape != shape:
        raise UsageError(f'table "{table}" needs the shape {shape}, and got {array.shape}')
    return np.require(array, np.float32, _LAYOUT).reshape(-1)


def _as_array(given: ArrayLike, what: str) -> NDArray[np.generic]:
    try:
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise UsageError(f"{what} make no array: {cause}") from None
