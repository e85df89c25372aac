"""Copies and restores the objects that a script keeps, and its schedulers."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch.optim.lr_scheduler import LRScheduler

from outrigger._errors import UsageError
from outrigger.torch import _groups, _saving
from outrigger.torch._generators import Generator
from outrigger.torch._saved_state import SavedState, SmallState, keep_only
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._weight import Weight


@runtime_checkable
class Stateful(Protocol):
    """An object that saves and restores itself as PyTorch's modules and optimizers do."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Kept: TypeAlias = Mapping[str, Stateful | dict[Any, Any] | Generator]


class ScriptState:
    def __init__(self, kept: Kept, tables: Collection[EmbeddingTable]) -> None:
        """`tables` are left out, since the pservers checkpoint them."""
        self._tables = tables
        self.generators: dict[str, Generator] = {}
        self.schedulers: list[LRScheduler] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self._models: dict[str, Stateful] = {}
        self._others: dict[str, Stateful | dict[Any, Any]] = {}
        # For each kept optimizer, where the tables were among its parameters.
        self._table_positions: dict[str, set[int]] = {}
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
                self._table_positions[name] = self._take_tables_from(value)

    @property
    def may_hold_a_place(self) -> bool:
        """Whether something kept could tell the script where in its data it is."""
        return any(
            not isinstance(it, LRScheduler | torch.GradScaler) for it in self._others.values()
        )

    def models(self) -> dict[str, Any]:
        with _saving.leaving_out(self._tables):
            return copy.deepcopy({name: it.state_dict() for name, it in self._models.items()})

    def small_state(self, groups: list[dict[str, Any]]) -> SmallState:
        with _saving.leaving_out(self._tables):
            kept = {
                name: dict(it) if isinstance(it, dict) else it.state_dict()
                for name, it in self._others.items()
            }
        schedulers = [scheduler.state_dict() for scheduler in self.schedulers]
        return SmallState(*copy.deepcopy((kept, groups, schedulers)))

    def restore_models(self, saved: SavedState) -> None:
        with _saving.leaving_out(self._tables):
            for name, model in self._models.items():
                model.load_state_dict(saved.models[name])

    def restore_small_state(self, small: SmallState, *, needs_schedulers: bool) -> None:
        """Restores all but the groups. A script may not have made its schedulers yet."""
        small = copy.deepcopy(small)
        for name, value in self._others.items():
            if isinstance(value, dict):
                value.clear()
                value.update(small.kept[name])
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

    def unpack(self, packed: bytes) -> SavedState:
        return SavedState.unpack(packed, self._models, self._table_positions)

    def check_names(self, saved: SavedState) -> None:
        stored = sorted([*saved.models, *saved.small.kept])
        if stored != (names := sorted([*self._models, *self._others])):
            raise UsageError(
                f"the checkpoint kept {stored}, but this script keeps {names}; "
                "keep the same, or use a new save_dir to start afresh"
            )

    def _take_tables_from(self, optimizer: torch.optim.Optimizer) -> set[int]:
        """Removes the job's tables from a kept optimizer, which was given `model.parameters()`."""

        def is_table(parameter: torch.Tensor) -> bool:
            return isinstance(parameter, Weight) and parameter.table in self._tables

        parameters = _groups.parameters_of(optimizer)
        for group in optimizer.param_groups:
            keep_only(group, [not is_table(it) for it in group["params"]])
        for parameter in filter(is_table, parameters):
            optimizer.state.pop(parameter, None)
        return {position for position, it in enumerate(parameters) if is_table(it)}
