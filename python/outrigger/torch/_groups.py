"""Reads an optimizer's `param_groups`, which schedulers and scripts edit between steps."""

import dataclasses
import operator
from typing import Any

import torch

from outrigger._errors import UsageError
from outrigger._tables import OptimizerSpec

# The options of PyTorch's optimizers that the pservers' optimizers lack.
_UNSUPPORTED = (
    "nesterov",
    "dampening",
    "maximize",
    "amsgrad",
    "lr_decay",
    "decoupled_weight_decay",
)
# The entries of a group that are fixed for a job's life.
_FIXED = ("params", "param_names", "optimizer", "schedule")


class Group:
    """What one of the `param_groups` was at the start, and what it asks for now."""

    def __init__(self, group: dict[str, Any]) -> None:
        """Applies the group's entries, such as `"lr"`, to its optimizer, and adds the missing ones."""
        spec = group["optimizer"]
        if not isinstance(spec, OptimizerSpec):
            raise UsageError(
                "the optimizer must be outrigger's SGD, Adagrad, RowWiseAdagrad, Adam or FTRL, "
                f"not {spec!r}"
            )
        for name, value in defaults_of(spec).items():
            group.setdefault(name, value)
        self._parameters = list(group["params"])
        self.spec = group["optimizer"] = self._spec_of(group, spec)

    def current(self, group: dict[str, Any]) -> OptimizerSpec:
        parameters = group["params"]
        if len(parameters) != len(self._parameters) or any(
            map(operator.is_not, parameters, self._parameters)
        ):
            raise fixed_parameters()
        if group["optimizer"] is not self.spec or group["schedule"] != self.spec.schedule:
            raise UsageError(
                "a group's optimizer and schedule are fixed; edit its other entries, such as 'lr', "
                "or make a second Optimizer, which continues with the same rows"
            )
        return self._spec_of(group, self.spec)

    def _spec_of(self, group: dict[str, Any], spec: OptimizerSpec) -> OptimizerSpec:
        for name in _UNSUPPORTED:
            if group.get(name):
                raise UsageError(
                    f"the pservers' optimizers have no {name!r}; leave it out, or give dense "
                    "parameters that need it to an optimizer of PyTorch's"
                )
        fields = {name: _plain(group[name]) for name in vars(spec)}
        return spec if fields == vars(spec) else dataclasses.replace(spec, **fields)


def defaults_of(spec: OptimizerSpec) -> dict[str, Any]:
    return dict(vars(spec))


def editable(group: dict[str, Any]) -> dict[str, Any]:
    """The entries of a group that may change, including those that schedulers add."""
    return {name: value for name, value in group.items() if name not in _FIXED}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def fixed_parameters() -> UsageError:
    return UsageError(
        "a job's tables are fixed; give all parameters at the start, frozen ones too, or make a "
        "second Optimizer, which continues with the same rows"
    )


def _plain(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
