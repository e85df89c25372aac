"""A script's state as checkpoints store it. The names of the fields never change."""

import collections
import contextlib
import dataclasses
import io
import threading
from collections.abc import Collection, Iterator
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch

from outrigger._errors import UsageError
from outrigger.torch._generators import States
from outrigger.torch._loops import Level, OpenLoop, Place

Kind: TypeAlias = Literal["running", "paused", "finished"]
"""A paused script has closed its optimizer without `finish`, so a later run may go on in any way."""

_FORMAT = 2
# A state comes from the network, so loading it must not run code. These only hold data.
_PLAIN_TYPES: list[Any] = [
    *(np.ndarray, np.dtype, np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]),
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"},
    collections.Counter,
]
_ALLOW_LIST_LOCK = threading.Lock()


@dataclasses.dataclass
class SmallState:
    """All of a script's state but its modules, its other optimizers and its generators."""

    kept: dict[str, Any]
    groups: list[dict[str, Any]]
    """The groups of our optimizer, and then of the kept ones."""
    schedulers: list[dict[str, Any]]
    is_trained: list[bool]
    """Each parameter's `requires_grad`."""


@dataclasses.dataclass
class SavedState:
    kind: Kind
    models: dict[str, Any]
    """The states of the kept modules and optimizers."""
    small: SmallState
    generators: States
    place: Place | None
    """None if the script had no loop over `epochs` or `remaining`."""
    stage: int = 0
    """The number of optimizers that had these tables before."""
    gradients: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The gradients that kept optimizers are accumulating."""
    next_small: SmallState | None = None
    """The small state when the next step began, if this one is from the end of a step."""
    next_batch: str | None = None
    """A digest of the next step's keys and random numbers."""
    next_gradients: torch.Tensor | None = None
    """A sketch of the next step's gradients."""
    files: dict[int, str] = dataclasses.field(default_factory=dict)
    """The row files that are being loaded, by table."""
    loaded_pages: int = 0

    def pack(self) -> bytes:
        fields: dict[str, Any] = {
            **vars(self),
            "format": _FORMAT,
            "small": vars(self.small),
            "next_small": self.next_small and vars(self.next_small),
            "place": self.place and [_level_fields(level) for level in self.place],
        }
        buffer = io.BytesIO()
        torch.save(fields, buffer)
        buffer.seek(0)
        with _allowing_plain_types():
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
        if unsafe:
            raise UsageError(
                f"schedulers, and what is in keep=, must load under torch.load(weights_only=True), and {unsafe[0]} "
                "does not; keep only tensors, arrays, numbers, strings, and lists and dicts of those"
            )
        return buffer.getvalue()

    @classmethod
    def unpack(cls, packed: bytes, models: Collection[str]) -> Self:
        """`models` names the kept modules and optimizers, which format 1 does not set apart."""
        with _allowing_plain_types():
            fields = torch.load(io.BytesIO(packed), weights_only=True)
        if fields.pop("format", 1) == 1:
            return cls._from_format_1(fields, models)
        for name in ("small", "next_small"):
            fields[name] = fields[name] and SmallState(**fields[name])
        fields["place"] = fields["place"] and [_level(level) for level in fields["place"]]
        return cls(**fields)

    @classmethod
    def _from_format_1(cls, fields: dict[str, Any], models: Collection[str]) -> Self:
        """Format 1 has only PyTorch's generators, and loops that do not nest."""

        def generators(states: list[torch.Tensor]) -> States:
            devices = torch.cuda.device_count()
            return {"torch": states[0]} | ({"cuda": states[1:] * devices} if states[1:] else {})

        kept, draws, (ended, after) = fields["kept"], fields["draws"], fields["mark"]
        place = None
        if draws:
            start, loop = {} if ended else generators(after), OpenLoop({}, taken=draws[-1])
            place = [Level(start, draws[:-1], generators(after), loop)]
        states = {name: kept.pop(name) for name in kept.keys() & models}
        return cls(
            "running", states, SmallState(kept, [], [], []), generators(fields["generators"]), place
        )


@contextlib.contextmanager
def _allowing_plain_types() -> Iterator[None]:
    """PyTorch has one list of allowed types for the whole process, which must end up as it was."""
    with _ALLOW_LIST_LOCK:
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([it for it in _PLAIN_TYPES if it not in allowed]):
            yield


def _level_fields(level: Level) -> dict[str, Any]:
    return vars(level) | {"loop": level.loop and vars(level.loop)}


def _level(fields: dict[str, Any]) -> Level:
    fields["loop"] = fields["loop"] and OpenLoop(**fields["loop"])
    return Level(**fields)
