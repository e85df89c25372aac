"""The tensor in an embedding's `weight.grad`.

It behaves as a dense gradient does, and stores only the rows that were looked up. An operation on it
takes the first of these ways that applies:

1. Indexing selects rows by their keys.
2. Element-wise operators and common reductions work on the stored rows, and once on all the others.
3. Anything else gets the dense tensor, if that is within the copy limit. Without `num_embeddings`, the
   dense tensor covers the keys up to the highest that this step has looked up.
4. Flattening gives a `FlatGradient`, and the rest is refused.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from outrigger._errors import UsageError
from outrigger.torch import _row_operators, _wrappers
from outrigger.torch._flat_gradient import FlatGradient, needs_other_rows
from outrigger.torch._sparse_rows import PackedRows, SparseRows, union
from outrigger.torch._table import SMALL_BYTES
from outrigger.torch._tensors import first_keys, key_tensor, keys_of
from outrigger.torch._wrappers import Args, Kwargs, Operator, aten, call_with, instances, written

# A longer slice of a gradient that cannot be dense covers only its stored rows.
_MAX_SLICE_ROWS = 1 << 20
# More parts than this are summed, so that accumulating takes no more memory than the distinct rows.
_MAX_PACKED_PARTS = 64
_ADDITIONS = (aten.add.Tensor, aten.add_.Tensor)

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""The functions that are handled as a whole, and not as the operators which they run."""


class _NeedsDense(UsageError):
    """An operator needs a dense tensor that differs from the gradient's shape, or is too large.

    The function that has called the operator is then run again, with other arguments.
    """


class RowGradient(torch.Tensor):
    """A table's gradient. Without `num_embeddings`, its shape shows one row for all of them."""

    rows: SparseRows

    def __new__(
        cls,
        rows: SparseRows,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        gradient: Self = torch.Tensor._make_wrapper_subclass(
            cls,
            (1 if rows.length is None else rows.length, *rows.row_shape),
            device=device or rows.values.device,
            dtype=dtype or rows.values.dtype,
        )
        gradient.rows = rows
        return gradient

    def ready(self) -> SparseRows:
        """The rows, prepared for an operation."""
        rows = self.rows
        # As under DDP, hooks in the backward pass see this rank's own gradient.
        if rows.before_use and torch._C._current_graph_task_id() < 0:
            rows.before_use()
        rows.check_views()
        rows.move(self.device, self.dtype)
        return rows

    def whole(self) -> torch.Tensor:
        """The dense gradient, whose edits change this one."""
        rows = self.ready()
        if not (rows.is_dense or rows.fits_dense):
            raise _NeedsDense(
                f"this would make a dense gradient of {rows.dense_length} rows, which is over "
                "OUTRIGGER_COPY_LIMIT; index it by key, or work on grad.values() and grad.indices()"
            )
        rows.densify()
        return rows.values

    def exposed(self) -> torch.Tensor:
        self.whole()
        return self.rows.expose()

    # The next methods are those of a sparse gradient, as `sparse=True` gives it in PyTorch.

    def coalesce(self) -> "RowGradient":
        return self

    def is_coalesced(self) -> bool:
        return True

    def indices(self) -> torch.Tensor:
        rows = self.ready()
        rows.sort()
        return key_tensor(rows.keys.copy())[None].to(self.device)

    def values(self) -> torch.Tensor:
        rows = self.ready()
        rows.sort()
        return rows.expose()

    _indices, _values = indices, values

    def _nnz(self) -> int:
        return len(self.ready().keys)

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        return self.exposed().numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.exposed().unbind())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient(keys={key_tensor(self.rows.keys)}, values={self.rows.values})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        rows = self.ready()
        if rows.length is not None and rows.fits_dense:
            return self.whole().__reduce_ex__(protocol)
        return _unpickle, (rows.length, key_tensor(rows.keys), rows.values, rows.fill)

    @_wrappers.uncompiled
    def __getitem__(self, index: Any) -> Any:
        rows = self.ready()
        if self._has_dense_shape() or (self.requires_grad and torch.is_grad_enabled()):
            return super().__getitem__(index)
        if _selects_every_row(index, self.dim()):
            rows.fill = rows.fill_row()
            columns = rows.like(rows.expose()[index], rows.fill[index])
            columns.is_exposed = columns.is_view = True
            return RowGradient(columns)
        if rows.is_view:
            return self.clone()[index]
        if rows.dense_bytes <= SMALL_BYTES:
            # Later indexing then adds no rows, which would leave this view behind.
            rows.densify()
        index = self._stored_index(index, may_skip_zeros=rows.length is None)
        return rows.expose()[index]

    @_wrappers.uncompiled
    def __setitem__(self, index: Any, value: Any) -> None:
        rows, is_number = self.ready(), isinstance(value, int | float)
        if isinstance(index, RowGradient) and index.shape == self.shape and is_number:
            self.masked_fill_(index, value)
        elif self._has_dense_shape():
            super().__setitem__(index, value)
        elif _selects_every_row(index, self.dim()):
            _row_operators.align([rows, *(it.ready() for it in instances(RowGradient, value))])
            self[index].copy_(torch.as_tensor(value))
        else:
            is_zero = is_number and value == 0 and rows.has_zero_fill()
            index = self._stored_index(index, may_skip_zeros=rows.length is None or is_zero)
            rows.values[index], rows.own = value, None

    def _has_dense_shape(self) -> bool:
        return self.rows.length is not None and self.rows.fits_dense

    def _stored_index(self, index: Any, may_skip_zeros: bool) -> Any:
        """Turns an index of keys into an index of the stored rows, and adds rows that it needs."""
        rows = self.rows
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, RowGradient) and (may_skip_zeros or first.ready().has_zero_fill()):
            _row_operators.align([rows, first.ready()])
            return (first.rows.values, *rest)
        if isinstance(first, slice):
            start, stop, step = first.indices(rows.length or (1 << 63) - 1)
            if stop - start <= _MAX_SLICE_ROWS:
                rows.positions(np.arange(start, max(start, stop), dtype=np.uint64))
            elif step != 1 or not may_skip_zeros:
                raise UsageError("this slice is too long to be dense; work on grad.values()")
            rows.sort()
            # An open slice includes the negative keys, which come last.
            begin, end = np.searchsorted(rows.keys, np.array([start, stop], np.uint64)).tolist()
            return (slice(begin, None if first.stop is None else end, step), *rest)
        keys = _wrappers.selected_keys(first, rows.length)
        if keys is None:
            self.whole()
            return index
        positions = rows.positions(keys_of(keys)).view(keys.shape)
        return (positions if keys.dim() else int(positions), *rest)

    @classmethod
    @_wrappers.uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if _wrappers.has_live_tensor(types):
            return NotImplemented
        if handler := FUNCTIONS.get(func):
            return handler(*args, **(kwargs or {}))
        if FlatGradient in types:
            return NotImplemented
        try:
            return _wrappers.call_plain(func, args, kwargs or {})
        except _NeedsDense:
            pass
        gradients = [it.ready() for it in instances(RowGradient, args, kwargs)]
        if not gradients[0].fits_dense and _flattens(func, args):
            return _flattened(args[0])
        _row_operators.align(gradients)
        result = call_with(func, RowGradient, RowGradient.exposed, args, kwargs or {})
        is_new = type(result) is torch.Tensor and not (result._is_view() or result.is_sparse)
        if is_new and result.shape == gradients[0].values.shape:
            # It may become a gradient again, so it must show the table's shape.
            return (
                args[0] if result is gradients[0].values else RowGradient(gradients[0].like(result))
            )
        return result

    @classmethod
    @_wrappers.uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, packet = kwargs or {}, operator.overloadpacket
        if packet is aten.detach or packet is aten.alias:
            with torch._C.DisableTorchFunctionSubclass():
                return RowGradient(args[0].rows, args[0].device, args[0].dtype)
        if len(types) > 1:
            # The other subclass, such as a table's weight, goes first.
            return NotImplemented
        if (
            operator in _ADDITIONS
            and not kwargs
            and (total := _add_packed(operator, *args)) is not None
        ):
            return total
        if packet is aten.zero_:
            args[0].rows.clear()
            return args[0]
        if packet in _wrappers.NEW:
            return _new(operator, args, kwargs)
        if packet is aten._amp_foreach_non_finite_check_and_unscale_:
            # A scale is finite, so the rows that are not stored stay zero.
            return call_with(operator, RowGradient, _values_to_change, args, kwargs)
        if packet is aten._foreach_norm:
            return [torch.linalg.vector_norm(it, *args[1:2], **kwargs) for it in args[0]]
        if packet is aten._foreach_max:
            return [it.max() for it in args[0]]
        if _row_operators.is_foreach(operator) and len(args[0]) > 1:
            return _for_each_tensor(operator, args, kwargs)
        return _run(operator, args, kwargs)


def _add_packed(operator: Operator, first: object, second: object) -> RowGradient | None:
    """Adds two gradients without unpacking them, if both are packed, as when autograd adds them."""
    if not (isinstance(first, RowGradient) and isinstance(second, RowGradient)):
        return None
    left, right = first.rows, second.rows
    if not (isinstance(left, PackedRows) and isinstance(right, PackedRows)):
        return None
    is_alike = left.session is right.session and left.table is right.table
    is_local = torch._C._current_graph_task_id() >= 0 or not (left.before_use or right.before_use)
    if left.parts is None or right.parts is None or not is_alike or not is_local:
        return None
    parts = [*left.parts, *right.parts]
    if len(parts) > _MAX_PACKED_PARTS and left.session.is_usable:
        parts = [left.session.native.add(parts)]
    if operator is aten.add_.Tensor:
        left.parts = parts
        return first
    rows = PackedRows(left.table, left.session, parts)
    return RowGradient(rows, first.device, first.dtype)


def _run(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator on the stored rows if it can, and else on the dense gradient."""
    gradients = [it.ready() for it in instances(RowGradient, args, kwargs)]
    targets = list(written(operator, args, kwargs))
    result = NotImplemented
    if not any(rows.is_dense for rows in gradients):
        on_rows = tree_map_only(RowGradient, lambda it: it.rows, (tuple(args), dict(kwargs)))
        result = _row_operators.run(operator, *on_rows)
    if result is NotImplemented:
        if gradients[0].length is None:
            name = operator.overloadpacket.__name__
            raise _NeedsDense(f"{name} needs the gradient of a table with num_embeddings")
        result = call_with(operator, RowGradient, RowGradient.whole, args, kwargs)
        changed = (
            gradients if operator.is_view else [it.rows for it in instances(RowGradient, targets)]
        )
        for rows in changed:
            rows.own = None
            if not operator.is_view:
                # A row that lookups have used takes its step even if its gradient is zero.
                rows.used = union([it.used_keys for it in gradients])
    if not targets:
        return tree_map_only(SparseRows, RowGradient, result)
    if not operator._schema.returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _for_each_tensor(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator of the `_foreach` family on one tensor of its lists at a time."""
    results = [
        operator(*(it[n : n + 1] if isinstance(it, list | tuple) else it for it in args), **kwargs)
        for n in range(len(args[0]))
    ]
    return None if results[0] is None else [result for [result] in results]


def _new(operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Runs an operator such as `new_zeros`. Autograd copies a gradient into `new_empty_strided`."""
    gradient, size = args[0], args[1]
    plain = torch.empty(0, device=gradient.device, dtype=gradient.dtype)
    if operator.overloadpacket is not aten.new_empty_strided or tuple(size) != gradient.shape:
        return operator(plain, *args[1:], **kwargs)  # type: ignore[no-any-return]
    values = aten.new_empty(plain, [0, *size[1:]], **kwargs)
    rows = gradient.rows
    return RowGradient(SparseRows(rows.length, first_keys(0), values, table=rows.table))


def _values_to_change(gradient: RowGradient) -> torch.Tensor:
    rows = gradient.ready()
    rows.own = None
    return rows.values


def _selects_every_row(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) and index else (index,)
    if parts[0] is Ellipsis:
        return sum(part is not None for part in parts[1:]) < dimensions
    return isinstance(parts[0], slice) and parts[0] == slice(None)


def _flattens(func: Any, args: Args) -> bool:
    if func in (torch.flatten, torch.ravel, torch.Tensor.flatten, torch.Tensor.ravel):
        return len(args) == 1
    is_reshape = func in (torch.reshape, torch.Tensor.reshape, torch.Tensor.view)
    return is_reshape and list(args[1:]) in ([-1], [(-1,)], [[-1]])


def _flattened(gradient: RowGradient) -> FlatGradient:
    values, rows = gradient.values().view(-1), gradient.rows
    is_mask = values.dtype is torch.bool and bool(rows.fill_row().all())
    if not (is_mask or rows.has_zero_fill()):
        raise needs_other_rows("flatten")
    return FlatGradient.of(values, (rows.keys.tobytes(),), is_mask)


def _shape_as(values: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`view_as` and `reshape_as`, which undo the flattening of a gradient."""
    if isinstance(values, FlatGradient):
        rows = other.ready() if isinstance(other, RowGradient) else None
        if rows is None or values.layout_keys != (rows.keys.tobytes(),):
            raise UsageError(
                "this flattened gradient has other keys; shape it like its own gradient"
            )
        stored = values.plain().view_as(rows.values)
        fill = stored.new_ones(1, *rows.row_shape) if values.fill else None
        return RowGradient(rows.like(stored, fill))
    if isinstance(other, RowGradient) and other.rows.length is None:
        if isinstance(values, RowGradient):
            return values
        return from_flat(values, other.shape)
    return values.reshape(other.shape)


def from_flat(values: torch.Tensor, shape: torch.Size) -> RowGradient:
    """Turns the values of the keys from 0 on into a gradient that has no length."""
    return as_gradient(values.reshape(-1, *shape[1:]), None, shape)


def _set_data(gradient: RowGradient, value: torch.Tensor) -> None:
    """As in PyTorch, earlier views of the gradient keep the earlier values."""
    gradient.rows = as_gradient(value, gradient.rows.length, gradient.shape).rows


def as_gradient(value: torch.Tensor, length: int | None, shape: torch.Size) -> RowGradient:
    """Takes a tensor as a table's gradient. A plain one's rows are those of the keys from 0."""
    if isinstance(value, RowGradient):
        return value
    if value.shape[1:] != shape[1:] or length not in (None, len(value)):
        raise UsageError(f"a gradient of the shape {tuple(shape)} cannot be {tuple(value.shape)}")
    if length is None and len(value) == 1 and not value.is_sparse:
        raise _row_operators.has_no_keys()
    return RowGradient(
        rows_of(value, length) if value.is_sparse else SparseRows.from_dense(length, value.detach())
    )


def _memory(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda gradient, *args, **kwargs: method(gradient.exposed(), *args, **kwargs)


def _unpickle(
    length: int | None, keys: torch.Tensor, values: torch.Tensor, fill: torch.Tensor | None
) -> RowGradient:
    return RowGradient(SparseRows(length, keys_of(keys), values, fill))


def rows_of(gradient: torch.Tensor, length: int | None) -> SparseRows:
    """The rows of whatever autograd or a script has put into a table's `grad`."""
    if isinstance(gradient, RowGradient):
        return gradient.rows
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        gradient = gradient.detach().coalesce()
        return SparseRows(length, keys_of(gradient.indices()), gradient.values())
    gradient = gradient.detach().to_dense()
    if length is None:
        return SparseRows(None, np.empty(0, np.uint64), gradient[:0], gradient)
    return SparseRows.from_dense(length, gradient)


FUNCTIONS[torch.Tensor.view_as] = FUNCTIONS[torch.Tensor.reshape_as] = _shape_as
FUNCTIONS[torch.Tensor.data.__set__] = _set_data  # type: ignore[attr-defined]
for _method in (torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__):
    FUNCTIONS[_method] = _memory(_method)
torch.serialization.add_safe_globals([_unpickle])
