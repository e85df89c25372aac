"""The state that a training script needs, besides its weights, to resume from a checkpoint."""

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
    """An object that saves and restores itself as PyTorch's modules and optimizers do."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Kept: TypeAlias = Mapping[str, Stateful | dict[Any, Any]]


class _Saved(TypedDict):
    """A `ScriptState` as checkpoints store it. The keys never change."""

    kept: dict[str, Any]
    generators: list[torch.Tensor]
    draws: list[int]
    """The batch count of each epoch."""
    mark: tuple[int, list[torch.Tensor]]
    """The number of complete epochs, and the generators at the end of the last one."""


class ScriptState:
    """Saves and restores a script's kept objects, its random generators and its place in the data.

    An epoch here is one call of `remaining`. A script that resumes runs its earlier epochs again
    with no batches in them. Those draw fewer random numbers, so the generators are restored twice:
    where the last complete epoch ended, for the next shuffle, and at the checkpoint's own batch.
    """

    def __init__(self, kept: Kept, after_restoring: Callable[[], None]) -> None:
        for name, value in kept.items():
            if not isinstance(value, dict | Stateful):
                raise UsageError(f"keep[{name!r}] must be a dict, or have a state_dict")
        self._kept, self._after_restoring = dict(kept), after_restoring
        # For each epoch, how often `remaining` has asked its iterable for a batch.
        self._batch_counts: list[int] = []
        # The number of complete epochs, and the generators at the end of the last one.
        self._epoch_end = (0, _generators())
        # The state of a checkpoint whose batch `remaining` has yet to reach.
        self._pending: bytes | None = None
        self._has_stepped_without_epochs = False

    def check_step(self) -> None:
        """Refuses, from the first run on, a step that a resumed script would take a second time."""
        epochs_begun, epochs_ended = len(self._batch_counts), self._epoch_end[0]
        is_after_an_epoch = epochs_begun > 0 and epochs_begun == epochs_ended
        if self._pending or is_after_an_epoch:
            raise UsageError(_STEP_OUTSIDE)
        self._has_stepped_without_epochs = not self._batch_counts

    def save(self) -> bytes:
        if self._pending:
            # The script has not reached the checkpoint again, as when it only tests a finished job.
            return self._pending
        kept = {
            name: value if isinstance(value, dict) else value.state_dict()
            for name, value in self._kept.items()
        }
        saved = _Saved(
            kept=kept, generators=_generators(), draws=self._batch_counts, mark=self._epoch_end
        )
        buffer = io.BytesIO()
        torch.save(saved, buffer)
        return buffer.getvalue()

    def resume(self, state: bytes) -> None:
        saved = _load(state)
        self._batch_counts = []
        self._pending = state if saved["draws"] else None
        self._has_stepped_without_epochs = False
        self._restore(saved)
        self._restore_epoch_end(saved)

    def remaining(self, batches: Iterable[T]) -> Iterator[T]:
        if self._has_stepped_without_epochs:
            raise UsageError(_STEP_OUTSIDE)
        counts, epoch, source = self._batch_counts, len(self._batch_counts), iter(batches)
        counts.append(0)
        if self._pending:
            saved = _load(self._pending)
            counts[epoch] = saved["draws"][epoch]
            for _ in itertools.islice(source, counts[epoch]):
                pass
            if len(counts) < len(saved["draws"]):
                self._restore_epoch_end(saved)
                return
            self._restore(saved)
            self._pending = None
        while True:
            counts[epoch] += 1
            try:
                batch = next(source)
            except StopIteration:
                self._epoch_end = (len(counts), _generators())
                return
            yield batch

    def _restore_epoch_end(self, saved: _Saved) -> None:
        """Restores the generators if a resumed script has just skipped its last complete epoch."""
        epochs, generators = saved["mark"]
        if self._pending and epochs == len(self._batch_counts):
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
        self._epoch_end = saved["mark"]
        self._after_restoring()


def _load(state: bytes) -> _Saved:
    try:
        # The state comes from the network, so loading it must not run code.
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
