"""Copies and restores the objects that a script keeps, and its schedulers."""

import copy
import weakref
from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch.optim.lr_scheduler import LRScheduler

from outrigger._errors import UsageError
from outrigger.torch import _groups, _saving
from outrigger.torch._generators import Generator
from outrigger.torch._saved_state import SavedState, SmallState
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._weight import Weight


@runtime_checkable
class Stateful(Protocol):
    """An object that saves and restores itself as PyTorch's modules and optimizers do."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Kept: TypeAlias = Mapping[str, Stateful | dict[Any, Any] | Generator]


class ScriptState:
    def __init__(
        self, ours: torch.optim.Optimizer, kept: Kept, tables: Collection[EmbeddingTable]
    ) -> None:
        """`tables` are left out, since the pservers checkpoint them."""
        self._ours, self._tables = ours, tables
        self.generators: dict[str, Generator] = {}
        self._schedulers: list[weakref.ref[LRScheduler]] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self._models: dict[str, Stateful] = {}
        self._others: dict[str, Stateful | dict[Any, Any]] = {}
        # The kept optimizers that have stepped since the last lookup.
        self._stepped: set[torch.optim.Optimizer] = set()
        for name, value in kept.items():
            if isinstance(value, Generator):
                self.generators[name] = value
            elif isinstance(value, torch.nn.Module | torch.optim.Optimizer):
                self._models[name] = value
            elif isinstance(value, dict | Stateful):
                self._others[name] = value
            else:
                raise UsageError(
                    f"keep[{name!r}] must be a dict or a random generator, or have a state_dict"
                )
            if isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(value)
                self._watch(value)

    @property
    def may_hold_a_place(self) -> bool:
        """Whether something kept could tell the script where in its data it is."""
        return any(
            not isinstance(it, LRScheduler | torch.GradScaler) for it in self._others.values()
        )

    @property
    def schedulers(self) -> list[LRScheduler]:
        """Our optimizer's schedulers that the script still has, in the order of their making."""
        return [scheduler for it in self._schedulers if (scheduler := it())]

    def add_scheduler(self, scheduler: LRScheduler) -> None:
        if scheduler not in (schedulers := self.schedulers):
            self._schedulers = list(map(weakref.ref, [*schedulers, scheduler]))

    def gradients(self) -> dict[int, torch.Tensor]:
        """The gradients that kept optimizers are accumulating over several of our steps."""
        waiting = {
            id(it)
            for own in self.optimizers
            if own not in self._stepped
            for it in _groups.parameters_of(own)
        }
        return {
            index: it.grad.clone()
            for index, it in enumerate(self._local_parameters())
            if id(it) in waiting and it.grad is not None
        }

    def restore_gradients(self, gradients: dict[int, torch.Tensor]) -> None:
        for index, parameter in enumerate(self._local_parameters()):
            parameter.grad = gradients.get(index)

    def note_lookup(self) -> None:
        self._stepped.clear()

    def models(self) -> dict[str, Any]:
        with _saving.leaving_out(self._tables):
            return copy.deepcopy({name: it.state_dict() for name, it in self._models.items()})

    def kept_values(self) -> dict[str, Any]:
        """The state of what is kept besides models and generators. It is not copied."""
        with _saving.leaving_out(self._tables):
            return {
                name: dict(it) if isinstance(it, dict) else it.state_dict()
                for name, it in self._others.items()
            }

    def small_state(self) -> SmallState:
        kept = self.kept_values()
        schedulers = [scheduler.state_dict() for scheduler in self.schedulers]
        groups = [_groups.editable(group) for group in self._groups()]
        is_trained = [parameter.requires_grad for parameter in self._parameters()]
        return SmallState(*copy.deepcopy((kept, groups, schedulers)), is_trained)

    def restore_models(self, saved: SavedState) -> None:
        with _saving.leaving_out(self._tables):
            for name, model in self._models.items():
                model.load_state_dict(saved.models[name])

    def restore_small_state(self, small: SmallState, *, needs_schedulers: bool) -> None:
        """Unless `needs_schedulers`, the script may not have made its schedulers yet."""
        small = copy.deepcopy(small)
        for name, value in self._others.items():
            if isinstance(value, dict):
                _restored(value, small.kept[name])
            else:
                with _saving.leaving_out(self._tables):
                    value.load_state_dict(small.kept[name])
        if needs_schedulers and len(small.schedulers) > len(self.schedulers):
            raise UsageError(
                f"the checkpoint has {len(small.schedulers)} schedulers, and this script has made "
                f"only {len(self.schedulers)} so far; make each of them outside the loops"
            )
        for scheduler, state in zip(self.schedulers, small.schedulers, strict=False):
            scheduler.load_state_dict(state)
        for group, entries in zip(self._groups(), small.groups, strict=False):
            group.update(entries)
        for parameter, is_trained in zip(self._parameters(), small.is_trained, strict=False):
            parameter.requires_grad_(is_trained)

    def unpack(self, packed: bytes) -> SavedState:
        return SavedState.unpack(packed, self._models)

    def check_names(self, saved: SavedState) -> None:
        stored = sorted([*saved.models, *saved.small.kept])
        if stored != (names := sorted([*self._models, *self._others])):
            raise UsageError(
                f"the checkpoint kept {stored}, but this script keeps {names}; "
                "keep the same, or use a new save_dir to start afresh"
            )

    def _groups(self) -> list[dict[str, Any]]:
        return [group for it in (self._ours, *self.optimizers) for group in it.param_groups]

    def _parameters(self) -> list[torch.Tensor]:
        modules = [it for it in self._models.values() if isinstance(it, torch.nn.Module)]
        in_groups = [it for group in self._groups() for it in group["params"]]
        return [*in_groups, *(it for module in modules for it in module.parameters())]

    def _local_parameters(self) -> list[torch.Tensor]:
        parameters = (it for own in self.optimizers for it in _groups.parameters_of(own))
        return [it for it in parameters if not isinstance(it, Weight)]

    def _watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Notes a kept optimizer's steps, and hides the job's tables from them.

        It has those tables if it was given `model.parameters()`, and they are ours to train.
        """
        parameters = _groups.parameters_of(optimizer)
        weights = [it for it in parameters if isinstance(it, Weight) and it.table in self._tables]
        hidden: list[tuple[Weight, torch.Tensor]] = []

        def before(*_: object) -> None:
            self._stepped.add(optimizer)
            for weight in weights:
                if weight.grad is not None:
                    hidden.append((weight, weight.grad))
                    weight.grad = None

        def after(*_: object) -> None:
            for weight, gradient in hidden:
                weight.grad = gradient
            hidden.clear()

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)


def _restored(current: object, saved: object) -> object:
    """Restores lists and dicts in place, since a script may have other names for them."""
    if isinstance(current, dict) and isinstance(saved, dict):
        entries = {key: _restored(current.get(key), it) for key, it in saved.items()}
        current.clear()
        current.update(entries)
        return current
    if isinstance(current, list) and isinstance(saved, list):
        current[:] = saved
        return current
    return saved
