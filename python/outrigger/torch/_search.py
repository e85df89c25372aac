"""Finds the random generators and the iterators that a loader may use."""

import collections
import contextlib
import gc
import random
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from outrigger.torch import _generators
from outrigger.torch._generators import Generator

_GENERATORS = (torch.Generator, random.Random, np.random.BitGenerator, np.random.RandomState)
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "outrigger"}
# A search from a loader ends after this many objects, and takes a longer collection for data.
_MAX_OBJECTS, _MAX_LENGTH = 2000, 200
# A search of the whole process lists the referents of this many objects at a time.
_CHUNK = 1024


def all_generators() -> dict[str, Generator]:
    """The generators of the whole process. This takes about as long as a garbage collection."""
    objects = gc.get_objects()
    found: list[object] = []
    # The collector does not track a `torch.Generator`, so each is found through what holds it.
    for start in range(0, len(objects), _CHUNK):
        held = gc.get_referents(*objects[start : start + _CHUNK])
        if kinds := {it for it in set(map(type, held)) if issubclass(it, _GENERATORS)}:
            found += [it for it in held if type(it) in kinds]
    return generators_among(found)


def generators_among(objects: Iterable[Any]) -> dict[str, Generator]:
    """The generators that have a state and are not global, each under a name of its own."""
    are_global = (
        torch.default_generator,
        random.random.__self__,  # type: ignore[attr-defined]
        np.random.mtrand._rand,
        np.random.get_bit_generator(),
    )
    found = {}
    for it in objects:
        if issubclass(type(it), _GENERATORS) and not any(it is other for other in are_global):
            # A `random.SystemRandom`, for one, has no state.
            with contextlib.suppress(Exception):
                _generators.get_state(it)
                found[f"at {id(it)}"] = it
    return found


def near(loader: object) -> list[object]:
    """What a loader holds, and the globals that its code names, with the nearest first."""
    found, queue = {id(loader): loader}, collections.deque([loader])
    while queue and len(found) < _MAX_OBJECTS:
        for part in _parts_of(queue.popleft()):
            if id(part) not in found:
                found[id(part)] = part
                queue.append(part)
    return list(found.values())


def _parts_of(holder: Any) -> list[object]:
    kind = type(holder)
    if kind is types.FunctionType:
        if _package_of(holder) in _LIBRARIES:
            return []
        named = [holder.__globals__.get(name) for name in holder.__code__.co_names]
        return [*(holder.__closure__ or ()), *(holder.__defaults__ or ()), *named]
    if issubclass(kind, type):
        is_library = _package_of(holder) in _LIBRARIES
        return [] if is_library else [*vars(holder).values(), *holder.__bases__]
    if issubclass(kind, types.ModuleType | torch.Tensor) or _package_of(kind) == "outrigger":
        return []
    if kind in (list, tuple, dict, set, collections.deque) and len(holder) > _MAX_LENGTH:
        return []
    return gc.get_referents(holder)


def _package_of(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]
