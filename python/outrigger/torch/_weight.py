"""The parameter that stands for a sparse table, and the lookup that autograd sees."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._session import Session
from outrigger._tables import Init, Normal, Uniform
from outrigger.torch._tensors import values_of


@dataclasses.dataclass
class TableBinding:
    """Connects a weight to its table in a job, and collects the table's gradients of one step."""

    session: Session
    number: int
    gradients: list[_native.Gradient] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Declaration:
    """An embedding's description of its table, from which the optimizer makes the table."""

    init: Init
    admit_after: int
    evict_after: int | None
    first_rows: tuple[torch.Tensor, torch.Tensor] | None = None
    link: TableBinding | None = None


class Weight(torch.nn.Parameter):
    """An empty parameter that stands for a sparse table on the pservers.

    Being a parameter, it is found by `parameters()`, and follows `to`, `requires_grad_` and
    `zero_grad`. An initializer has no values to fill here, so it sets the table's `init`.
    """

    declaration: Declaration

    @classmethod
    def declare(cls, empty: torch.Tensor, requires_grad: bool, declaration: Declaration) -> Self:
        weight = cls(empty, requires_grad)
        weight.declaration = declaration
        return weight

    @property
    def link(self) -> TableBinding:
        if self.declaration.link is None:
            raise UsageError(
                "this embedding's rows live on pservers, and it is not connected; "
                "give its weight to an outrigger.torch.Optimizer first"
            )
        return self.declaration.link

    def look_up(self, keys: NDArray[np.uint64]) -> torch.Tensor:
        """Pulls a row for each key. The backward pass adds the rows' gradient to `link`."""
        rows: torch.Tensor = _Lookup.apply(self, keys)  # type: ignore[no-untyped-call, unused-ignore]
        return rows

    def take_gradient(self) -> _native.Gradient | None:
        """Returns and clears the sum of the gradients since the last step or `zero_grad`."""
        link = self.link
        parts, link.gradients = link.gradients, []
        if self.grad is None or not parts:
            return None
        return parts[0] if len(parts) == 1 else link.session.native.add(parts)

    def normal_(self, mean: float = 0, std: float = 1, *, generator: object = None) -> Self:
        return self._set_init(Normal(std) if mean == 0 else None)

    def uniform_(self, a: float = 0, b: float = 1, /, *, generator: object = None) -> Self:
        return self._set_init(Uniform(b) if a == -b else None)

    def fill_(self, value: Any) -> Self:
        return self._set_init(float(value))

    def zero_(self) -> Self:
        return self._set_init(0.0)

    def mul_(self, other: Any) -> Self:
        return self._set_init(None)

    @property
    def data(self) -> torch.Tensor:
        # Many scripts initialize a weight through `weight.data`.
        return Weight.declare(self.detach(), False, self.declaration)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise UsageError("this weight holds no rows; give first ones to from_pretrained")
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        declare, arguments = self.__reduce_ex__(0)
        return memo.setdefault(id(self), declare(*arguments))

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # A copy that shared the rows would go on changing with them, so it is not connected.
        declaration = dataclasses.replace(self.declaration, link=None)
        return Weight.declare, (self.detach().clone(), self.requires_grad, declaration)

    def _set_init(self, init: Init | None) -> Self:
        if init is None:
            raise UsageError(
                "an embedding's first values are a constant, or normal or uniform around zero; "
                "give other ones to from_pretrained"
            )
        if self.declaration.link:
            raise UsageError("this embedding is connected; initialize it before its optimizer")
        self.declaration.init = init
        return self


class _Lookup(torch.autograd.Function):
    """Pulls rows in the forward pass, and keeps their gradient for the next push."""

    @staticmethod
    def forward(context: Any, weight: Weight, keys: NDArray[np.uint64]) -> torch.Tensor:
        link = weight.link
        context.weight, context.keys = weight, link.session.native.route(keys.reshape(-1))
        [rows] = link.session.pull([(link.number, context.keys)])
        shaped = rows.reshape(*keys.shape, weight.shape[1])
        return torch.from_numpy(shaped).to(weight.device, weight.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        weight: Weight = context.weight
        link = weight.link
        if weight.grad is None:
            # A module's zero_grad() has cleared `grad`, but not the gradients in `link`.
            link.gradients.clear()
            weight.grad = torch.zeros_like(weight)
        values = values_of(gradient).reshape(-1)
        link.gradients.append(link.session.native.gradient(context.keys, values))
        return torch.zeros_like(weight), None


def sparse_parameters(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """The weights of Outrigger's embeddings among `module.named_parameters()`.

    Give the optimizer only these, and the other parameters stay in this process.
    """
    return (
        (name, parameter)
        for name, parameter in module.named_parameters()
        if isinstance(parameter, Weight)
    )
