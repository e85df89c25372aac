"""What a training script needs to go on from a checkpoint: its objects, its generators, its place."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, runtime_checkable

import torch

from outrigger._errors import UsageError

T = TypeVar("T")

_STEP_OUTSIDE = (
    "this script takes steps both inside and outside of remaining(), and could not be resumed; "
    "wrap the batches of every training loop in it"
)


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Kept: TypeAlias = Mapping[str, Stateful | dict[Any, Any]]


class _Saved(TypedDict):
    kept: dict[str, Any]
    generators: list[torch.Tensor]
    draws: list[int]
    mark: tuple[int, list[torch.Tensor]]


class Progress:
    """A lap is one call of `remaining`, which is usually an epoch.

    A script that resumes runs its earlier laps again with no batches in them. Those draw fewer
    random numbers, so the generators are put back twice: where the last whole lap ended, for the
    next shuffle, and at the checkpoint's own batch.
    """

    def __init__(self, kept: Kept, after_restoring: Callable[[], None]) -> None:
        for name, value in kept.items():
            if not isinstance(value, dict | Stateful):
                raise UsageError(f"keep[{name!r}] must be a dict, or have a state_dict")
        self._kept, self._after_restoring = dict(kept), after_restoring
        # For each lap, how often it has asked its iterable for a batch.
        self._draws: list[int] = []
        # The number of laps that were over at some moment, and the generators then.
        self._mark = (0, _generators())
        # A checkpoint whose batch `remaining` has yet to reach.
        self._awaited: bytes | None = None
        self._has_stepped_without_laps = False

    def note_step(self) -> None:
        """Refuses, from the first run on, a step that a resumed script would take a second time."""
        if self._awaited or 0 < len(self._draws) == self._mark[0]:
            raise UsageError(_STEP_OUTSIDE)
        self._has_stepped_without_laps = not self._draws

    def save(self) -> bytes:
        if self._awaited:
            # The script has not got as far again, as when a finished job is only tested.
            return self._awaited
        kept = {
            name: value if isinstance(value, dict) else value.state_dict()
            for name, value in self._kept.items()
        }
        saved = _Saved(kept=kept, generators=_generators(), draws=self._draws, mark=self._mark)
        buffer = io.BytesIO()
        torch.save(saved, buffer)
        return buffer.getvalue()

    def resume(self, state: bytes) -> None:
        saved = _load(state)
        self._draws, self._awaited = [], state if saved["draws"] else None
        self._has_stepped_without_laps = False
        self._restore(saved)
        self._pass_mark(saved)

    def remaining(self, batches: Iterable[T]) -> Iterator[T]:
        if self._has_stepped_without_laps:
            raise UsageError(_STEP_OUTSIDE)
        draws, lap, source = self._draws, len(self._draws), iter(batches)
        draws.append(0)
        if self._awaited:
            saved = _load(self._awaited)
            draws[lap] = saved["draws"][lap]
            for _ in itertools.islice(source, draws[lap]):
                pass
            if len(draws) < len(saved["draws"]):
                self._pass_mark(saved)
                return
            self._restore(saved)
            self._awaited = None
        while True:
            draws[lap] += 1
            try:
                batch = next(source)
            except StopIteration:
                self._mark = (len(draws), _generators())
                return
            yield batch

    def _pass_mark(self, saved: _Saved) -> None:
        laps, generators = saved["mark"]
        if self._awaited and laps == len(self._draws):
            _set_generators(generators)

    def _restore(self, saved: _Saved) -> None:
        if saved["kept"].keys() != self._kept.keys():
            raise UsageError(
                f"the checkpoint kept {sorted(saved['kept'])}, but this script keeps "
                f"{sorted(self._kept)}; keep the same, or use a new save_dir to start afresh"
            )
        for name, value in self._kept.items():
            if isinstance(value, dict):
                value.clear()
                value.update(saved["kept"][name])
            else:
                value.load_state_dict(saved["kept"][name])
        _set_generators(saved["generators"])
        self._mark = saved["mark"]
        self._after_restoring()


def _load(state: bytes) -> _Saved:
    try:
        # It comes from the network, so it may not run code.
        saved: _Saved = torch.load(io.BytesIO(state), weights_only=True)
    except pickle.UnpicklingError as cause:
        raise UsageError(
            "what is in keep= must load under torch.load(weights_only=True); "
            "keep only tensors, numbers, strings and containers of those"
        ) from cause
    return saved


def _generators() -> list[torch.Tensor]:
    has_gpu = torch.cuda.is_initialized()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if has_gpu else [])]


def _set_generators(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.cuda.set_rng_state(state)
