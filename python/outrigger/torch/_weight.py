"""The parameter that stands for an embedding table.

It has no storage of its own, so PyTorch must ask this module for every operation. An operation takes
the first of these ways that applies, and none can pass unseen:

1. Lookups, and indexing by key, touch only their rows.
2. The initializers that pservers can run only record their distribution.
3. If the table has `num_embeddings` and fits in this process, the operation gets all its rows as one
   tensor, and what it changes is written back.
4. It is refused.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from outrigger._errors import UsageError
from outrigger._options import copy_limit
from outrigger.torch import _initializers, _lookup, _wrappers
from outrigger.torch._gradient import RowGradient, as_gradient, from_flat
from outrigger.torch._span import Span, UnknownLength
from outrigger.torch._sparse_rows import SparseRows
from outrigger.torch._table import USE_FILES, EmbeddingTable
from outrigger.torch._tensors import Keys, first_keys, keys_of
from outrigger.torch._wrappers import Args, Kwargs, Operator, aten, call_with, instances, written

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
# The operators that set every value without reading any.
_OVERWRITING = {*_initializers.FILLING, aten.copy_}


class Weight(torch.Tensor):
    """A table's weight, or a view of it. Without `num_embeddings`, its shape shows one row."""

    span: Span
    placement: tuple[torch.device, torch.dtype]
    """`device` and `dtype`, which are slow to get from a subclass."""
    is_whole: bool
    """Whether this is the table itself, and not a part or another arrangement of it."""
    averager: Any = None
    """Under DDP, what averages its gradient over the ranks."""

    def __new__(cls, span: Span, device: torch.device, layout: torch.Tensor | None = None) -> Self:
        """`layout` has the shape, the strides and the offset of a view of `span`."""
        whole = torch.empty(span.shape, device="meta")
        layout = whole if layout is None else layout
        weight: Self = torch.Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            device=device,
            dtype=span.dtype,
        )
        weight.span, weight.placement = span, (device, span.dtype)
        weight.is_whole = (
            span.keys is None and layout.shape == whole.shape and layout.stride() == whole.stride()
        )
        return weight

    @property
    def table(self) -> EmbeddingTable:
        return self.span.table

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """Changes where looked-up rows go. The table stays where it is."""
        if (device, dtype) == self.placement:
            return
        gradient = self.grad
        self.span, self.placement = Span(self.table, dtype), (device, dtype)
        self.grad = None
        _wrappers.call_plain(_SET_DATA, (self, Weight(self.span, device)), {})
        self.grad = None if gradient is None else gradient.to(device, dtype)

    def values(self) -> torch.Tensor:
        """A plain tensor with this one's values. Edits to it are not written back."""
        self.span.check_readable("reading it")
        return self.view_of(self.span.read(self.placement[0]))

    def view_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.as_strided(self.shape, self.stride(), self.storage_offset())

    def size(self, dim: Any = None) -> Any:
        if dim in (0, -2) and self.is_whole and self.table.length is None:
            return UnknownLength()
        return super().size() if dim is None else super().size(dim)

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[index] for index in range(len(self)))

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        values = self.values().clone().requires_grad_(self.requires_grad).numpy(force=force)
        # Writes to the array could not reach the table.
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.values().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        if self.span.keys is not None or self.table.is_small:
            return repr(self.values())
        return f"Weight(num_embeddings={self.table.length}, embedding_dim={self.table.width})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_whole:
            return self.values().clone()
        if id(self.table) not in memo:
            memo[id(self.table)] = self.table.copy()
        return _rebuild(memo[id(self.table)], *copy.deepcopy(self._attributes(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        if not self.is_whole or (self.table.fits_dense and not is_parameter):
            return self.values().clone().__reduce_ex__(protocol)
        return _unpickle, (self.table.pack(), *self._attributes())

    def _attributes(self) -> tuple[Any, ...]:
        """Among them is whether it is a parameter, and whatever a script has attached."""
        attached = {
            name: it for name, it in vars(self).items() if name not in Weight.__annotations__
        }
        # An empty tensor names the device, so that `map_location` applies to it.
        on_device = torch.empty(0, device=self.placement[0])
        return on_device, self.placement[1], self.requires_grad, attached

    @_wrappers.uncompiled
    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if not self.is_whole or _is_long(first, self):
            return super().__getitem__(index)
        if isinstance(first, slice) and first == slice(None) and not rest:
            return self
        keys = _wrappers.selected_keys(first, self.table.length)
        if keys is None or not all(isinstance(it, int | slice) or it is ... for it in rest):
            return super().__getitem__(index)
        # As in PyTorch, a number or a slice gives a view, and a list of keys gives a copy.
        if isinstance(first, slice) or not keys.dim():
            with torch._C.DisableTorchFunctionSubclass():
                rows = _SomeRows.apply(self, keys_of(keys))  # type: ignore[no-untyped-call]
            rows = rows if keys.dim() else rows.select(0, 0)
        else:
            rows = _lookup.embedding(keys, self)
        return rows[(*[slice(None)] * keys.dim(), *rest)] if rest else rows

    @_wrappers.uncompiled
    def __setitem__(self, index: Any, value: Any) -> None:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        is_trained = self.requires_grad and torch.is_grad_enabled()
        keys = None
        if self.is_whole and not is_trained and not _is_long(first, self):
            keys = _wrappers.selected_keys(first, self.table.length)
        if keys is None:
            super().__setitem__(index, value)
            return
        distinct, positions = np.unique(keys_of(keys), return_inverse=True)
        rows = Weight(Span(self.table, self.dtype, distinct), self.device)
        if isinstance(first, slice):
            rows[(slice(None), *rest)] = value
        else:
            rows[(torch.from_numpy(positions).view(keys.shape), *rest)] = value

    @classmethod
    @_wrappers.uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if _wrappers.has_live_tensor(types):
            return NotImplemented
        if handler := _FUNCTIONS.get(func):
            result = handler(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return _wrappers.call_plain(func, args, kwargs or {})

    @classmethod
    @_wrappers.uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, packet = kwargs or {}, operator.overloadpacket
        first = args[0] if args and isinstance(args[0], Weight) else None
        if first is not None:
            if packet in _wrappers.NEW or packet in _wrappers.CONSTANT_LIKE:
                return _from_shape(operator, args, kwargs)
            if operator.is_view:
                return _view(operator, args, kwargs)
            if first.is_whole and _change_lazily(operator, args, kwargs):
                return first
            if operator is aten.set_.source_Tensor and getattr(args[1], "span", None) is first.span:
                return first
            if packet is aten.clone and first.is_whole and not first.table.fits_dense:
                return Weight(Span(first.table.copy(), first.dtype), first.device)
        result = _with_gradient(operator, args, kwargs)
        return _on_values(operator, args, kwargs) if result is None else result


class _SomeRows(torch.autograd.Function):
    """A view of the rows of some keys, which must rise. Edits to it reach the table."""

    @staticmethod
    def forward(context: Any, weight: Weight, keys: Keys) -> Weight:
        context.weight, context.keys = weight, keys
        return Weight(Span(weight.table, weight.dtype, keys), weight.device)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        values = gradients[0].to("cpu", torch.float32, copy=True).contiguous()
        return _lookup.gradient_of_rows(values, context.keys, context.weight), None


def _is_long(index: object, weight: Weight) -> bool:
    """Whether `index` is a slice of most of the table, which is better taken as a whole."""
    length = weight.table.length
    if not isinstance(index, slice) or length is None:
        return False
    rows = len(range(*index.indices(length)))
    return 2 * rows > length or 4 * rows * weight.table.width > copy_limit()


def _rebuild(
    table: EmbeddingTable,
    device: torch.Tensor | torch.device,
    dtype: torch.dtype,
    requires_grad: bool,
    attached: dict[str, Any],
) -> torch.Tensor:
    """`device` is a tensor on the device, or in an earlier release's pickle the device itself."""
    if isinstance(device, torch.Tensor):
        device = device.device
    elif device.type == "cuda" and not torch.cuda.is_available():
        device = torch.device("cpu")
    weight = Weight(Span(table, dtype), device)
    vars(weight).update(attached)
    return weight.requires_grad_(requires_grad)


def _unpickle(table: dict[str, Any], *attributes: Any) -> torch.Tensor:
    return _rebuild(EmbeddingTable.unpack(table), *attributes)


def _from_shape(operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Runs an operator such as `zeros_like`, which reads no values."""
    weight: Weight = args[0]
    device, dtype = weight.placement
    if (
        weight.is_whole
        and not weight.table.fits_dense
        and operator.overloadpacket not in _wrappers.NEW
    ):
        # A script may add gradients into the result, so it has the same form as they have.
        values = torch.empty(0, weight.table.width, device=device, dtype=dtype)
        like: torch.Tensor = RowGradient(
            SparseRows(weight.table.length, first_keys(0), values, table=weight.table)
        )
    else:
        like = torch.empty((), device=device, dtype=dtype).expand(weight.shape)
    return operator(like, *args[1:], **kwargs)  # type: ignore[no-any-return]


def _view(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    weight: Weight = args[0]
    packet = operator.overloadpacket
    keeps_shape = packet in (aten.view, aten.expand) and args[1] == list(weight.shape)
    if packet not in (aten.detach, aten.alias) and not keeps_shape:
        weight.span.check_readable(f"{operator.overloadpacket.__name__}()")
    layout = weight.view_of(torch.empty(weight.span.shape, device="meta", dtype=weight.dtype))
    views = operator(layout, *args[1:], **kwargs)
    if any(view.dtype != weight.dtype for view in instances(torch.Tensor, views)):
        raise UsageError("an embedding's weight has no view of another type; clone() it first")
    return tree_map_only(torch.Tensor, lambda it: Weight(weight.span, weight.device, it), views)


def _with_gradient(operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    """Adds a gradient to its weight, or multiplies the two, which needs only the gradient's rows."""
    is_product = operator is aten.mul.Tensor
    if not is_product and operator not in (aten.add_.Tensor, aten.sub_.Tensor):
        return None
    weight, gradient = args[::-1] if is_product and isinstance(args[0], RowGradient) else args
    if not (isinstance(weight, Weight) and weight.is_whole and isinstance(gradient, RowGradient)):
        return None
    rows = gradient.ready()
    if gradient.shape != weight.shape or rows.is_dense or not rows.has_zero_fill():
        return None
    span = Span(weight.table, weight.dtype, rows.keys)
    values = operator(span.read(weight.device), rows.values, **kwargs)
    if is_product:
        return RowGradient(rows.like(values))
    span.write(values)
    return weight


def _on_values(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator on plain tensors in place of the weights, and writes its changes back."""
    weights, targets = instances(Weight, args, kwargs), list(written(operator, args, kwargs))
    name = f"{operator.overloadpacket.__name__}()"
    for weight in weights:
        weight.span.check_readable(name)
    changed = {target.span for target in instances(Weight, targets)}
    if changed and torch.Tag.inplace_view in operator.tags:
        raise UsageError(
            f"{name} would change the shape of an embedding's weight; clone() it first"
        )
    if any(span.keys is None and not span.table.keeps_every_row for span in changed):
        raise UsageError(
            f"{name} would give every key a row, despite admit_after or evict_after; "
            "set single rows with weight.data[keys] = rows"
        )
    is_overwritten = operator.overloadpacket in _OVERWRITING and len(weights) == 1
    rows = {}
    for weight in weights:
        device, dtype = weight.placement
        if device.type == "meta" or (is_overwritten and weight.is_whole and changed):
            rows[weight.span] = torch.empty(weight.span.shape, device=device, dtype=dtype)
        elif weight.span not in rows:
            rows[weight.span] = weight.span.read(device)
    result = call_with(operator, Weight, lambda it: it.view_of(rows[it.span]), args, kwargs)
    for span in changed:
        if not rows[span].is_meta:
            span.write(rows[span])
    if not targets or result is None:
        return result
    return targets[0] if len(targets) == 1 else tuple(targets)


def _change_lazily(operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Changes a whole table without making its rows, if the operator allows. Says whether it did."""
    weight: Weight = args[0]
    if weight.table.is_small and not weight.is_meta:
        # PyTorch's own initializer gives the very values that `torch.nn.Embedding` would get.
        return False
    if operator.overloadpacket is aten.copy_:
        return _copy_lazily(weight.table, args[1])
    return _initializers.apply(
        weight.table, operator, _wrappers.named_arguments(operator, args, kwargs)
    )


def _copy_lazily(table: EmbeddingTable, source: torch.Tensor) -> bool:
    if isinstance(source, Weight) and source.is_whole and not source.table.fits_dense:
        if source.table.length != table.length:
            raise UsageError("these two tables differ in num_embeddings; " + USE_FILES)
        other = source.table.copy()
        assert other.local is not None
        table.replace(other.local.updated(other.edits), other.initializer())
        return True
    return not table.fits_dense and _initializers.copy(table, source)


def _embedding(input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(weight, Weight) and weight.is_whole):
        return NotImplemented
    return _lookup.embedding(input, weight, *args, **kwargs)


def _embedding_bag(input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(weight, Weight) and weight.is_whole):
        return NotImplemented
    return _lookup.embedding_bag(input, weight, *args, **kwargs)


def _index_select(input: torch.Tensor, dim: int, index: torch.Tensor, **more: Any) -> Any:
    return NotImplemented if dim != 0 or more else _embedding(index.reshape(-1), input)


def _set_data(target: torch.Tensor, value: torch.Tensor) -> None:
    if not isinstance(target, Weight) or not target.is_whole:
        raise UsageError("only a whole table can be assigned to `data`; use copy_() or clone()")
    table = target.table
    if value.shape[1:] != target.shape[1:] or table.length not in (None, value.shape[0]):
        raise UsageError(
            f"this weight has the shape {tuple(target.shape)}, and cannot take "
            f"{tuple(value.shape)}; make a new layer with from_pretrained"
        )
    is_table = isinstance(value, Weight) and value.is_whole and value.table.length == table.length
    if isinstance(value, Weight) and is_table and (value.table is table or not table.link):
        # The two tensors share their rows from now on.
        value.table.last_owner = value.table.last_owner or table.last_owner
        target.span = value.span
    else:
        # As in PyTorch, an earlier `weight.data` that the script still holds keeps the earlier rows.
        earlier, target.span = weakref.ref(target.span), Span(table, target.span.dtype)
        if span := earlier():
            span.table = table.copy()
        target.detach().copy_(value.detach())
    target.move(value.device, value.dtype)


def _set_grad(weight: torch.Tensor, value: torch.Tensor | None) -> Any:
    is_plain = value is not None and not isinstance(value, RowGradient)
    if not (
        isinstance(weight, Weight) and weight.is_whole and weight.table.length is None and is_plain
    ):
        return NotImplemented
    assert value is not None
    is_first_zero = weight.grad is None and value.shape == weight.shape and not value.any()
    weight.grad = (
        torch.zeros_like(weight) if is_first_zero else as_gradient(value, None, weight.shape)
    )
    return None


def _shape_as(values: torch.Tensor, other: torch.Tensor) -> Any:
    """`view_as` and `reshape_as`, with which scripts turn a flat gradient back into rows."""
    if isinstance(values, Weight) or not isinstance(other, Weight) or other.table.fits_dense:
        return NotImplemented
    if type(values) is torch.Tensor and other.table.length is None:
        return from_flat(values, other.shape)
    return NotImplemented if other.grad is None else values.view_as(other.grad)


def _refuse_memory(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "an embedding's weight has no memory in this process; use weight.detach().clone(), "
        "or the layer's state_dict()"
    )


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    torch.index_select: _index_select,
    torch.Tensor.index_select: _index_select,
    _SET_DATA: _set_data,
    torch.Tensor.grad.__set__: _set_grad,  # type: ignore[union-attr]
    torch.Tensor.view_as: _shape_as,
    torch.Tensor.reshape_as: _shape_as,
    torch.Tensor.data_ptr: _refuse_memory,
    torch.Tensor.share_memory_: _refuse_memory,
    torch.Tensor.__dlpack__: _refuse_memory,
}
torch.serialization.add_safe_globals([_unpickle])


def sparse_parameters(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """The weights of Outrigger's embeddings among `module.named_parameters()`.

    Give the optimizer only these, and the other parameters stay in this process.
    """
    return ((name, it) for name, it in module.named_parameters() if isinstance(it, Weight))


def dense_parameters(module: torch.nn.Module) -> Iterator[torch.nn.Parameter]:
    """The rest of `module.parameters()`, for an optimizer of PyTorch's."""
    return (parameter for parameter in module.parameters() if not isinstance(parameter, Weight))
