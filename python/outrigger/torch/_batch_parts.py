"""Finds a lookup's keys among the parts of a batch, and takes the same part of later batches."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from outrigger._errors import UsageError
from outrigger.torch._features import Features, is_jagged
from outrigger.torch._tensors import Keys

Path: TypeAlias = tuple[tuple[bool, Hashable], ...]
"""The way to a leaf of a batch. Each step is whether it is an attribute, and its name or index."""
Leaf: TypeAlias = NDArray[Any] | Features

_KEY_TYPE = np.dtype(np.uint64)
_MAX_DEPTH = 6
_MAX_LEAVES = 4096
# How many slices of one array that begin and end with the right keys are compared in full.
_MAX_CANDIDATES = 16


class Slice(NamedTuple):
    """A range along one dimension of an array, such as a column."""

    axis: int
    start: int
    stop: int


class Part(NamedTuple):
    """A part of a batch: all of an array, a slice of it, or some features of a jagged tensor."""

    path: Path
    slice: Slice | None = None
    features: tuple[str, ...] = ()


class BatchParts:
    def __init__(self, batch: object) -> None:
        self._batch = batch
        # The leaves that have been asked for, or None for those that cannot hold keys.
        self._leaves: dict[Path, Leaf | None] = {}
        self._paths: list[Path] | None = None

    def keys_in(self, part: Part) -> Keys | None:
        """A part's values as keys, or None if this batch has no such part."""
        leaf = self._leaf(part.path)
        if isinstance(leaf, Features):
            has_all = part.features and all(name in leaf.sizes for name in part.features)
            return leaf.keys(part.features) if has_all else None
        if leaf is None or (part.slice and part.slice.axis >= leaf.ndim):
            return None
        return _as_keys(_sliced(leaf, part.slice) if part.slice else leaf)

    def find(self, keys: Keys) -> Part | None:
        """A part that holds exactly these keys, of which there must be some."""
        if self._paths is None:
            self._paths = [path for path, _ in _leaves_of(self._batch)]
        for path in self._paths:
            leaf = self._leaf(path)
            if isinstance(leaf, Features):
                if names := _find_features(leaf, keys):
                    return Part(path, features=names)
            elif leaf is not None and leaf.size == len(keys):
                if np.array_equal(_as_keys(leaf), keys):
                    return Part(path)
            elif leaf is not None and leaf.size > len(keys) and (found := _find_slice(leaf, keys)):
                return Part(path, found)
        return None

    def _leaf(self, path: Path) -> Leaf | None:
        if path not in self._leaves:
            self._leaves[path], value = None, self._batch
            # This batch may have another structure than the one in which the path was found.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                for is_attribute, name in path:
                    value = getattr(value, str(name)) if is_attribute else value[name]  # type: ignore[index]
                self._leaves[path] = _as_leaf(value)
        return self._leaves[path]


def fingerprint(value: object) -> list[object]:
    """A summary of the numbers, strings and tensors in `value`, to see whether any has changed."""
    return [(path, _summary(leaf)) for path, leaf in _leaves_of(value)]


def _summary(leaf: Any) -> object:
    if is_jagged(leaf):
        return _summary(leaf.values())
    if _is_plain_tensor(leaf):
        # NumPy lacks some of the short floating-point types.
        is_short = leaf.is_floating_point() and leaf.element_size() < 4
        leaf = (leaf.detach().float() if is_short else leaf).numpy(force=True)
    if isinstance(leaf, np.ndarray | np.generic):
        return zlib.crc32(leaf.tobytes())
    return repr(leaf) if isinstance(leaf, int | float | str | bytes | list | tuple) else None


def _leaves_of(value: object) -> Iterator[tuple[Path, object]]:
    return itertools.islice(_walk(value, ()), _MAX_LEAVES)


def _walk(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(value, torch.Tensor) or is_jagged(value) or _is_list_of_ints(value):
        yield path, value
    elif len(path) == _MAX_DEPTH:
        yield path, None
    elif isinstance(value, Mapping | list | tuple):
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(child, (*path, (False, name)))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _walk(getattr(value, field.name, None), (*path, (True, field.name)))
    elif hasattr(value, "__dict__") and not callable(value):
        for name, child in vars(value).items():
            yield from _walk(child, (*path, (True, name)))
    else:
        yield path, value


def _is_list_of_ints(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(type(it) is int for it in value)


def _is_plain_tensor(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) is not torch.Tensor:
        return False
    return value.layout is torch.strided and not (
        value.is_nested or value.is_meta or value.is_quantized
    )


def _as_leaf(value: Any) -> Leaf | None:
    if is_jagged(value):
        with contextlib.suppress(UsageError):
            return Features(value) if value.values().is_cpu else None
    if _is_plain_tensor(value) and value.is_cpu:
        value = value.numpy(force=True)
    elif _is_list_of_ints(value):
        value = np.array(value)
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.flags.aligned):
        return None
    return np.asarray(value).view(np.uint64) if value.dtype == np.int64 else np.asarray(value)


def _as_keys(array: NDArray[Any]) -> Keys:
    if array.dtype == _KEY_TYPE:
        return array.ravel()
    # Some scripts hold all columns in one matrix of floats, and convert those with keys.
    with np.errstate(invalid="ignore"):
        return array.astype(np.int64).ravel().view(np.uint64)


def _sliced(array: NDArray[Any], part: Slice) -> NDArray[Any]:
    return array[(slice(None),) * part.axis + (slice(part.start, part.stop),)]


def _find_slice(array: NDArray[Any], keys: Keys) -> Slice | None:
    for axis in reversed(range(array.ndim)):
        count, rest = divmod(len(keys), array.size // array.shape[axis])
        if rest:
            continue
        along = np.moveaxis(array, axis, -1)
        firsts, lasts = (_as_keys(along[(corner,) * (array.ndim - 1)]) for corner in (0, -1))
        could_start = (firsts[: len(firsts) - count + 1] == keys[0]) & (
            lasts[count - 1 :] == keys[-1]
        )
        for start in np.flatnonzero(could_start)[:_MAX_CANDIDATES].tolist():
            candidate = Slice(axis, start, start + count)
            if np.array_equal(_as_keys(_sliced(array, candidate)), keys):
                return candidate
    return None


def _find_features(features: Features, keys: Keys) -> tuple[str, ...]:
    """The features whose keys, one after another, are `keys`. There are none if that fails."""
    unused, found = {name: features.keys([name]) for name in features.sizes}, []
    while len(keys):
        fitting = [name for name, own in unused.items() if np.array_equal(own, keys[: len(own)])]
        name = max(fitting, key=lambda name: len(unused[name]), default=None)
        if name is None or not len(unused[name]):
            return ()
        found.append(name)
        keys = keys[len(unused.pop(name)) :]
    return tuple(found)
