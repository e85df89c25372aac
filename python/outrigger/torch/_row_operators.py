"""Runs element-wise operators and reductions on `SparseRows`, without making them dense.

Each function gets an operator's arguments with `SparseRows` in place of gradients. It returns
`NotImplemented` if the operator needs the dense tensor after all.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from outrigger._errors import UsageError
from outrigger.torch._sparse_rows import SparseRows, union
from outrigger.torch._tensors import first_keys
from outrigger.torch._wrappers import (
    CONSTANT_LIKE,
    Args,
    Kwargs,
    Operator,
    aten,
    call_with,
    instances,
    named_arguments,
    written,
)

# The operators that treat each row alike, and that PyTorch does not tag as element-wise.
_ELEMENT_WISE = {
    *CONSTANT_LIKE,
    *(aten._to_copy, aten.copy_, aten.fill_, aten.masked_fill_, aten.where),
    *(aten.nan_to_num, aten.nan_to_num_),
}
# The reductions whose result is the same for one copy of a row as for many.
_IGNORING_REPEATS = {
    aten.max,
    aten.min,
    aten.amax,
    aten.amin,
    aten.aminmax,
    aten.any,
    aten.all,
    aten._is_any_true,
    aten._is_all_true,
}
# The reductions whose result is the same for one row of zeros as for many.
_IGNORING_ZEROS = {aten.sum, aten.nansum, aten.count_nonzero, aten.linalg_vector_norm, aten.norm}
_REDUCTIONS = {*_IGNORING_REPEATS, *_IGNORING_ZEROS, aten.mean, aten.var, aten.std}


def run(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    packet, first = operator.overloadpacket, instances(SparseRows, args, kwargs)[0]
    is_copy_of_one_row = packet is aten.copy_ and getattr(args[1], "shape", ())[:-1] == (1,)
    if is_copy_of_one_row and first.length is None:
        raise has_no_keys()
    if packet in _REDUCTIONS:
        return _reduce(operator, args, kwargs) if args[0] is first else NotImplemented
    if packet in (aten.renorm, aten.renorm_):
        return _element_wise(operator, args, kwargs) if args[2] == 0 else NotImplemented
    if packet in (aten.equal, aten.allclose):
        compare = torch.eq if packet is aten.equal else torch.isclose
        return _compare(compare, args, kwargs)
    if args[0] is first and (first.length is None or not first.fits_dense):
        by_row = _for_each_row(operator, first, args[1:])
        if by_row is not None:
            return first.like(by_row(first.values), by_row(first.fill_row()))
    if torch.Tag.nondeterministic_seeded in operator.tags:
        # Noise would differ in every row, so only a table with no other rows can take it.
        return _element_wise(operator, args, kwargs) if first.length is None else NotImplemented
    if torch.Tag.pointwise in operator.tags or packet in _ELEMENT_WISE or is_foreach(operator):
        return _element_wise(operator, args, kwargs)
    return NotImplemented


def _compare(compare: Callable[..., torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
    first, second = args[:2]
    if not (isinstance(first, SparseRows) and isinstance(second, SparseRows)):
        return NotImplemented
    if (first.length, first.row_shape) != (second.length, second.row_shape):
        return NotImplemented
    keys = union([first.keys, second.keys])
    pair = (torch.cat([it.gather(keys), it.fill_row()]) for it in (first, second))
    return bool(compare(*pair, *args[2:], **kwargs).all())


def _for_each_row(
    operator: Operator, rows: SparseRows, rest: Args
) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """The operator as a function of any number of rows, if it treats each row alone."""
    packet, shape = operator.overloadpacket, rows.row_shape
    if packet is aten.expand and len(rest[0]) == 1 + len(shape):
        return lambda values: values.expand(-1, *rest[0][1:])
    if packet is aten.unsqueeze and rest[0] % (2 + len(shape)):
        return lambda values: values.unsqueeze(rest[0])
    if (
        operator is aten.view.default
        and len(rest[0]) > 1
        and math.prod(rest[0][1:]) == math.prod(shape)
    ):
        return lambda values: values.view(len(values), *rest[0][1:])
    if operator is aten.mm.default and isinstance(rest[0], torch.Tensor):
        return lambda values: values @ rest[0]
    return None


def has_no_keys() -> UsageError:
    """For a plain tensor that a script has sized by the shape of a table with no length."""
    return UsageError(
        "a table without num_embeddings shows one row for all keys, so a tensor of its shape cannot "
        "be its gradient; compute with weight.grad itself, or give the table num_embeddings"
    )


def is_foreach(operator: Operator) -> bool:
    return str(operator.name()).startswith("aten::_foreach_")


def align(operands: list[SparseRows]) -> None:
    """Stores all operands under the same keys."""
    keys = union([operand.keys for operand in operands])
    is_sorted = operands[0].is_sorted and len(keys) == len(operands[0].keys)
    for operand in operands:
        operand.store_under(keys, is_sorted)
        operand.is_sorted = is_sorted


def _element_wise(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    gradients = instances(SparseRows, args, kwargs)
    length, dimensions = gradients[0].length, gradients[0].values.dim()
    tensors = instances(torch.Tensor, args, kwargs)
    if (
        any((it.length, it.values.dim()) != (length, dimensions) for it in gradients)
        or any(tensor.dim() > dimensions for tensor in tensors)
        or (length is not None and any(_has_rows(tensor, dimensions) for tensor in tensors))
    ):
        return NotImplemented
    targets = list(written(operator, args, kwargs))
    if any(isinstance(target, torch.Tensor) for target in targets):
        return NotImplemented if length is not None else _into_tensor(operator, args, kwargs)

    def convert(tensor: torch.Tensor) -> torch.Tensor | SparseRows:
        if _has_rows(tensor, dimensions):
            _check_covers(tensor, gradients)
            return SparseRows.from_dense(None, tensor)
        return tensor[:1] if tensor.dim() == dimensions else tensor

    if tensors:
        args, kwargs = tree_map_only(torch.Tensor, convert, (tuple(args), dict(kwargs)))
    operands = instances(SparseRows, args, kwargs)
    used = union([operand.used_keys for operand in operands])
    keys = union([operand.keys for operand in (*targets, *operands)])
    for target in targets:
        target.store_under(keys, is_sorted=False)
        target.fill, target.own = target.fill_row(), None
    model = targets[0] if targets else operands[0].with_keys(keys, is_sorted=False)

    values = call_with(
        operator, SparseRows, lambda it: it.with_keys(keys, False).values, args, kwargs
    )
    fill = call_with(operator, SparseRows, SparseRows.fill_row, args, kwargs)
    results = tree_map(lambda *pair: model.like(*pair), values, fill) if not targets else targets
    for rows in tree_leaves(results):
        rows.used = None if len(used) == len(keys) else used
    return results


def _has_rows(tensor: torch.Tensor, dimensions: int) -> bool:
    """Whether a plain operand differs from row to row, in place of being broadcast."""
    return tensor.dim() == dimensions and len(tensor) != 1 and tensor.stride(0) != 0


def _check_covers(tensor: torch.Tensor, gradients: list[SparseRows]) -> None:
    if any(len(it.keys) and it.keys.max() >= len(tensor) for it in gradients):
        raise UsageError(
            f"a tensor of {len(tensor)} rows stands for the keys below that, and this gradient has "
            "others; work on grad.values(), whose keys are grad.indices()"
        )


def _into_tensor(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operator that writes a gradient with no length into a plain tensor."""
    [target] = instances(torch.Tensor, list(written(operator, args, kwargs)))
    _check_covers(target, instances(SparseRows, args, kwargs))
    keys = first_keys(len(target))
    return call_with(operator, SparseRows, lambda rows: rows.gather(keys), args, kwargs)


def _reduce(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    rows: SparseRows = args[0]
    packet, given = operator.overloadpacket, named_arguments(operator, args, kwargs).get("dim")
    if list(written(operator, args, kwargs)):
        return NotImplemented

    def reduced(values: torch.Tensor) -> Any:
        return operator(values, *args[1:], **kwargs)

    dimensions = [given] if isinstance(given, int) else given or [0]
    if all(dimension % rows.values.dim() for dimension in dimensions):
        return tree_map(rows.like, reduced(rows.values), reduced(rows.fill_row()))
    is_complete = len(rows.keys) == rows.length
    if packet in _IGNORING_REPEATS and operator not in (aten.max.dim, aten.min.dim):
        return reduced(rows.values if is_complete else torch.cat([rows.values, rows.fill_row()]))
    if rows.length is None and packet in (aten.mean, aten.var, aten.std):
        # There is no number of other rows to count in.
        return reduced(rows.gather(np.sort(rows.used_keys)))
    if packet is aten.mean and rows.length is not None and not is_complete:
        stored = len(rows.keys) / rows.length
        padded = torch.cat([rows.values, torch.zeros_like(rows.fill_row())])
        return reduced(padded) * (len(padded) / rows.length) + reduced(rows.fill_row()) * (
            1 - stored
        )
    if packet is aten.sum and rows.length is not None and not rows.has_zero_fill():
        return reduced(rows.values) + reduced(rows.fill_row()) * (rows.length - len(rows.keys))
    if is_complete or not (rows.length is None or rows.has_zero_fill()):
        return NotImplemented
    if packet in _IGNORING_ZEROS:
        return reduced(torch.cat([rows.values, torch.zeros_like(rows.fill_row())]))
    return NotImplemented
