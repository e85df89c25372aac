"""The tensor in an embedding's `weight.grad`.

It behaves as a dense gradient does, and stores only the rows that were looked up. An operation on it
takes the first of these ways that applies:

1. Indexing selects rows by their keys.
2. Element-wise operators and common reductions work on the stored rows, and once on all the others.
3. Anything else gets the whole dense tensor. A table without `num_embeddings` has none, so there it
   gets the stored rows, in rising order of keys.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from outrigger._errors import UsageError
from outrigger.torch import _row_operators, _wrappers
from outrigger.torch._sparse_rows import PackedRows, SparseRows, union
from outrigger.torch._tensors import key_tensor, keys_of
from outrigger.torch._wrappers import Args, Kwargs, Operator, aten, call_with, instances, written

# A longer slice of a gradient that cannot be dense covers only its stored rows.
_MAX_SLICE_ROWS = 1 << 20
# More parts than this are summed, so that accumulating takes no more memory than the distinct rows.
_MAX_PACKED_PARTS = 64
_ADDITIONS = (aten.add.Tensor, aten.add_.Tensor)

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""The functions that are handled as a whole, and not as the operators which they run."""


class _NeedsStoredRows(UsageError):
    """An operator needs all of a gradient that has no length, so its caller is run again."""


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
        rows.move(self.device, self.dtype)
        return rows

    def whole(self) -> torch.Tensor:
        """The dense gradient, or the stored rows of one with no length. Edits change the gradient."""
        rows = self.ready()
        if rows.length is None:
            rows.sort()
        elif rows.fits_dense or rows.is_dense:
            rows.densify()
        else:
            raise UsageError(
                f"this would make a dense gradient of {rows.length} rows, which is over "
                "OUTRIGGER_COPY_LIMIT; work on grad.values(), whose keys are grad.indices()"
            )
        return rows.values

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
        rows.own = None
        return rows.values

    _indices, _values = indices, values

    def _nnz(self) -> int:
        return len(self.ready().keys)

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        values = self.whole()
        self.rows.own = None
        return values.numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __iter__(self) -> Iterator[torch.Tensor]:
        values = self.whole()
        self.rows.own = None
        return iter(values.unbind())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient(keys={key_tensor(self.rows.keys)}, values={self.rows.values})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        rows = self.ready()
        if rows.fits_dense:
            return self.whole().__reduce_ex__(protocol)
        return _unpickle, (rows.length, key_tensor(rows.keys), rows.values, rows.fill)

    def __getitem__(self, index: Any) -> Any:
        rows = self.ready()
        if rows.fits_dense or (self.requires_grad and torch.is_grad_enabled()):
            return super().__getitem__(index)
        rows.own = None
        if _selects_every_row(index, self.dim()):
            rows.fill = rows.fill_row()
            return RowGradient(rows.like(rows.values[index], rows.fill[index]))
        index = self._stored_index(index, may_skip_zeros=rows.length is None)
        return rows.values[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        rows, is_number = self.ready(), isinstance(value, int | float)
        if isinstance(index, RowGradient) and index.shape == self.shape and is_number:
            self.masked_fill_(index, value)
        elif rows.fits_dense:
            super().__setitem__(index, value)
        elif _selects_every_row(index, self.dim()):
            _row_operators.align([rows, *(it.ready() for it in instances(RowGradient, value))])
            self[index].copy_(torch.as_tensor(value))
        else:
            is_zero = is_number and value == 0 and rows.has_zero_fill()
            index = self._stored_index(index, may_skip_zeros=rows.length is None or is_zero)
            rows.values[index], rows.own = value, None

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
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if _wrappers.has_live_tensor(types):
            return NotImplemented
        if handler := FUNCTIONS.get(func):
            return handler(*args, **(kwargs or {}))
        try:
            return _wrappers.call_plain(func, args, kwargs or {})
        except _NeedsStoredRows:
            gradients = [it.ready() for it in instances(RowGradient, args, kwargs)]
        _row_operators.align(gradients)
        for rows in gradients:
            rows.own = None
        return call_with(func, RowGradient, RowGradient.whole, args, kwargs or {})

    @classmethod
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
    is_alike = (left.session, left.length, left.row_shape) == (
        right.session,
        right.length,
        right.row_shape,
    )
    is_local = torch._C._current_graph_task_id() >= 0 or not (left.before_use or right.before_use)
    if left.parts is None or right.parts is None or not is_alike or not is_local:
        return None
    parts = [*left.parts, *right.parts]
    if len(parts) > _MAX_PACKED_PARTS and left.session.is_usable:
        parts = [left.session.native.add(parts)]
    if operator is aten.add_.Tensor:
        left.parts = parts
        return first
    rows = PackedRows(left.length, left.row_shape[0], left.session, parts)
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
            raise _NeedsStoredRows(f"{name} needs the gradient of a table with num_embeddings")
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
    return RowGradient(SparseRows(gradient.rows.length, gradient.rows.keys[:0], values))


def _values_to_change(gradient: RowGradient) -> torch.Tensor:
    rows = gradient.ready()
    rows.own = None
    return rows.values


def _selects_every_row(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) and index else (index,)
    if parts[0] is Ellipsis:
        return sum(part is not None for part in parts[1:]) < dimensions
    return isinstance(parts[0], slice) and parts[0] == slice(None)


def _shape_as(values: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`view_as` and `reshape_as`, which undo the flattening of a gradient that has no length."""
    if isinstance(other, RowGradient) and other.rows.length is None:
        if isinstance(values, RowGradient):
            return values
        if values.numel() == other.whole().numel():
            return RowGradient(other.rows.like(values.reshape_as(other.rows.values)))
    return values.reshape(other.shape)


def _set_data(gradient: RowGradient, value: torch.Tensor) -> None:
    gradient.detach().copy_(value)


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
torch.serialization.add_safe_globals([_unpickle])
