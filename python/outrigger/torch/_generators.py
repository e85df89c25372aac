"""Saves and restores random generators, in a form that loads without running code."""

import random
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

Generator: TypeAlias = (
    torch.Generator
    | random.Random
    | np.random.Generator
    | np.random.BitGenerator
    | np.random.RandomState
)
States: TypeAlias = dict[str, Any]
"""Each generator's state by name. A generator without an entry is left as it is."""

_DEVICE_MODULES: dict[str, Any] = {"cuda": torch.cuda, "xpu": torch.xpu}


def get_states(own: Mapping[str, Generator]) -> States:
    """The states of Python's, NumPy's and PyTorch's global generators, and of a script's `own`."""
    states = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "own": {name: get_state(generator) for name, generator in own.items()},
    }
    for name, module in _DEVICE_MODULES.items():
        if module.is_initialized():
            states[name] = module.get_rng_state_all()
    return states


def set_states(states: States, own: Mapping[str, Generator]) -> None:
    if "torch" in states:
        torch.set_rng_state(states["torch"])
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    for name, module in _DEVICE_MODULES.items():
        if name in states and module.is_available():
            # Otherwise PyTorch would put this off, and then run an earlier `manual_seed` after it.
            module.init()
            module.set_rng_state_all(states[name][: module.device_count()])
    for name, state in states.get("own", {}).items():
        if name in own:
            _set_state(own[name], state)


def differing(states: States, others: States) -> States:
    """Those of `states` that have another value in `others`."""
    found = {
        name: state
        for name, state in states.items()
        if name != "own" and name in others and not _is_same(state, others[name])
    }
    own = states.get("own", {})
    if own := {name: it for name, it in own.items() if not _is_same(it, others["own"].get(name))}:
        found["own"] = own
    return found


def of_loader(loader: object) -> dict[str, Generator]:
    """The generators with which a `DataLoader` shuffles, if it was given any."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    holders = {"loader": loader, "sampler": getattr(loader, "sampler", None), "batches": sampler}
    found = {name: getattr(holder, "generator", None) for name, holder in holders.items()}
    return {f"the {name}'s": it for name, it in found.items() if isinstance(it, torch.Generator)}


def _is_same(state: Any, other: Any) -> bool:
    if type(state) is not type(other):
        return False
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes() == other.numpy().tobytes()  # type: ignore[no-any-return]
    if isinstance(state, np.ndarray):
        return state.tobytes() == other.tobytes()  # type: ignore[no-any-return]
    if isinstance(state, dict):
        return all(_is_same(it, other.get(name)) for name, it in state.items())
    if isinstance(state, list):
        return all(map(_is_same, state, other))
    return state == other  # type: ignore[no-any-return]


def get_state(generator: Generator) -> object:
    match generator:
        case torch.Generator():
            return generator.get_state()
        case random.Random():
            return generator.getstate()
        case np.random.Generator():
            return generator.bit_generator.state
        case np.random.BitGenerator():
            return generator.state
        case _:
            return generator.get_state(legacy=False)


def _set_state(generator: Generator, state: Any) -> None:
    match generator:
        case random.Random():
            generator.setstate(state)
        case np.random.Generator():
            generator.bit_generator.state = state
        case np.random.BitGenerator():
            generator.state = state
        case _:
            generator.set_state(state)
