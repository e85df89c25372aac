"""The optimizer, which is also a rank's connection to its job."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._options import Options, resolve
from outrigger._rank import RankBase
from outrigger._session import Session, Values
from outrigger._tables import Dense, OptimizerSpec, Sparse, Table
from outrigger.torch._script_state import Kept, ScriptState
from outrigger.torch._tensors import keys_of, values_of
from outrigger.torch._weight import TableBinding, Weight

T = TypeVar("T")


class Optimizer(torch.optim.Optimizer, RankBase):
    """Puts parameters on the pservers, and trains them there. The constructor joins the job.

    Dense parameters begin as rank 0's, and hold the job's weights after each `step`. Parameters
    that are not given stay in this process, for DDP and another optimizer.

    If the job has a checkpoint, the weights, `steps`, what is in `keep` and PyTorch's random
    generators come back from it.

    Args:
        params: Parameters, named ones, or groups of either. A parameter's name becomes its
            table's name. A group may have an `"optimizer"` of its own, or change a field
            such as `"lr"`.
        optimizer: What the pservers run, such as `outrigger.Adagrad(lr=0.05)`.
        keep: Dicts, and objects with a `state_dict`, to save with each checkpoint and restore in
            place: whatever changes in this process, such as a model with buffers or under DDP,
            and its own optimizer. They are saved in `step`, so call that last.
        options: See `outrigger.Options`.
    """

    # This makes a GradScaler set `found_inf` before `step`, so that `step` can refuse it. A scaler
    # would leave the rows' gradients scaled.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        optimizer: OptimizerSpec,
        *,
        keep: Kept | None = None,
        **options: Unpack[Options],
    ) -> None:
        settings = resolve(options)
        super().__init__(params, {"optimizer": optimizer})
        self._fields = [_merge_group_fields(group) for group in self.param_groups]
        tables, initial_values = self._declare()
        self._script_state = ScriptState(keep or {}, self._restore_weights)
        initial_state = self._script_state.save()
        self._session = session = Session(tables, settings, has_initial=bool(initial_values))
        session.join(
            initial_values, initial_state, lambda: self._script_state.resume(session.state)
        )
        for number, weight in self._sparse.items():
            weight.declaration.link = TableBinding(session, number)
        self._warn_if_not_last(keep or {})

    def remaining(self, batches: Iterable[T]) -> Iterator[T]:
        """`batches`, without those that this rank had taken before its checkpoint.

        Wrap the whole run or each epoch, and take every step inside. A resumed script must make the
        same calls. The batches that it skips are still loaded.
        """
        return self._script_state.remaining(batches)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes this rank's gradients, whose mean over the ranks the pservers apply.

        With dense parameters it then waits for the other ranks, and pulls. A gradient that is not
        finite ends the job.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_unchanged()
        self._script_state.check_step()
        gradients: dict[int, _native.Gradient] = {}
        for number, weight in self._sparse.items():
            if gradient := weight.take_gradient():
                gradients[number] = gradient
        for number, parameter in self._dense.items():
            if parameter.grad is not None:
                gradients[number] = self._session.gradient(number, values_of(parameter.grad))
        self._session.push(gradients, self._script_state.save)
        self._pull(
            [
                number
                for number, parameter in self._dense.items()
                if parameter.requires_grad or number in gradients
            ]
        )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's `zero_grad`. Also drops the gradients of the embeddings' rows."""
        super().zero_grad(set_to_none)
        for weight in self._sparse.values():
            weight.link.gradients.clear()

    def finish(self) -> None:
        """Waits until every rank has called it, and the last weights are on every pserver's disk.

        Ranks may have taken different numbers of steps. The model can still be tested afterwards.
        """
        self._session.finish(self._script_state.save)
        self._pull(list(self._dense))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Always raises after the constructor, since a job's tables are fixed."""
        if hasattr(self, "_session"):
            raise UsageError("a job's tables are fixed; give all parameters at the start")
        super().add_param_group(param_group)

    def _declare(self) -> tuple[dict[str, Table], dict[int, Values]]:
        """Returns a table for each parameter, and the tables' initial values by number."""
        tables: dict[str, Table] = {}
        initial_values: dict[int, Values] = {}
        self._sparse: dict[int, Weight] = {}
        self._dense: dict[int, torch.Tensor] = {}
        for group in self.param_groups:
            names = group.get("param_names") or [None] * len(group["params"])
            for name, parameter in zip(names, group["params"], strict=True):
                number, spec = len(tables), group["optimizer"]
                name = name or f"parameter {number}"
                if name in tables:
                    raise UsageError(f"two parameters are named {name!r}; give each its own name")
                if isinstance(parameter, Weight):
                    declared = parameter.declaration
                    if declared.link and not declared.link.session.is_closed:
                        raise UsageError(f"{name} has an optimizer already; close that one first")
                    tables[name] = Sparse(
                        parameter.shape[1],
                        spec,
                        init=declared.init,
                        admit_after=declared.admit_after,
                        evict_after=declared.evict_after,
                    )
                    self._sparse[number] = parameter
                    if declared.first_rows:
                        keys, rows = declared.first_rows
                        initial_values[number] = (keys_of(keys), values_of(rows))
                elif parameter.numel():
                    tables[name] = Dense(tuple(parameter.shape), spec)
                    self._dense[number] = parameter
                    initial_values[number] = values_of(parameter)
        return tables, initial_values

    def _restore_weights(self) -> None:
        """Pulls the dense weights after `keep` is restored, since a kept model is a step behind."""
        for parameter in (*self._sparse.values(), *self._dense.values()):
            parameter.grad = None
        self._pull(list(self._dense))

    def _pull(self, numbers: list[int]) -> None:
        """Copies these dense tables from the pservers into their parameters."""
        if not numbers:
            return
        pulled = self._session.pull([(number, None) for number in numbers])
        with torch.no_grad():
            for number, values in zip(numbers, pulled, strict=True):
                parameter = self._dense[number]
                parameter.copy_(torch.from_numpy(values).view(parameter.shape))

    def _check_unchanged(self) -> None:
        """Refuses a GradScaler, and any change to a group's fields, such as by a scheduler."""
        if hasattr(self, "found_inf"):
            raise UsageError("a GradScaler cannot unscale the rows' gradients; train in bfloat16")
        for group, fields in zip(self.param_groups, self._fields, strict=True):
            for name, value in fields.items():
                if group[name] != value:
                    raise UsageError(
                        f"{name} was {value} and is now {group[name]}, but the pservers' optimizer "
                        "is fixed for a job's life; to change the rate, give it an outrigger.Schedule"
                    )

    def _warn_if_not_last(self, keep: Kept) -> None:
        """Has each optimizer in `keep` warn if it steps after this one."""

        def check(*_: object) -> None:
            is_trained = any(weight.grad is not None for weight in self._sparse.values())
            if is_trained and not any(weight.link.gradients for weight in self._sparse.values()):
                warnings.warn(
                    "an optimizer in keep= steps after outrigger's, so a checkpoint would miss "
                    "that update; call outrigger's step() last",
                    stacklevel=3,
                )

        for value in keep.values():
            if isinstance(value, torch.optim.Optimizer):
                value.register_step_pre_hook(check)


def _merge_group_fields(group: dict[str, Any]) -> dict[str, Any]:
    """Applies a group's keys, such as `"lr"`, to its optimizer, and returns the merged fields."""
    spec = group["optimizer"]
    if not isinstance(spec, OptimizerSpec):
        raise UsageError(
            f"the optimizer must be outrigger's SGD, Adagrad, Adam or FTRL, not {spec!r}"
        )
    fields = {
        field.name: group.get(field.name, getattr(spec, field.name))
        for field in dataclasses.fields(spec)
    }
    fields["optimizer"] = dataclasses.replace(spec, **fields)
    group.update(fields)
    return fields
