"""What the tensor subclasses share: access to the arguments of the operators that they intercept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
# Earlier releases of PyTorch cannot subscript this type at run time.
Operator: TypeAlias = "OpOverload[..., Any]"
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

aten = torch.ops.aten

# The operators that make a new tensor from only the shape of another.
CONSTANT_LIKE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
NEW = {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided}


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` out of a function that works with NumPy and the network."""
    return cast(F, torch.compiler.disable(function))


class LiveTensor(torch.Tensor):
    """A tensor that must be brought up to date before any other subclass sees it."""


def has_live_tensor(types: Sequence[type]) -> bool:
    return len(types) > 1 and any(issubclass(kind, LiveTensor) for kind in types)


def instances(kind: type[T], *arguments: object) -> list[T]:
    """The instances of `kind` among the arguments, and in their lists and dicts."""
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, kind)]


def call_with(
    function: Callable[..., Any],
    kind: type[T],
    convert: Callable[[T], Any],
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Calls `function` with each argument of type `kind` converted."""
    args, kwargs = tree_map_only(kind, convert, (tuple(args), dict(kwargs)))
    return function(*args, **kwargs)


def call_plain(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Calls `function` as if no argument had a `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def named_arguments(operator: Operator, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written(operator: Operator, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    """The tensors that an operator changes in place."""
    given = named_arguments(operator, args, kwargs)
    for argument in operator._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            yield from (it for it in tree_leaves(given.get(argument.name)) if it is not None)


def selected_keys(index: object, length: int | None) -> torch.Tensor | None:
    """The keys that an index of the first dimension names, or None if it is no list of keys.

    Without a `length`, a negative number is a key like any other.
    """
    if isinstance(index, slice):
        if length is None and (index.stop is None or index.stop < 0 or (index.start or 0) < 0):
            return None
        return torch.arange(*index.indices(index.stop if length is None else length), device="cpu")
    if index is None or index is Ellipsis or isinstance(index, bool):
        return None
    keys = torch.as_tensor(index, device="cpu")
    if type(keys) is not torch.Tensor:
        return None
    if keys.dtype == torch.bool:
        return (
            keys.nonzero().squeeze(1) if keys.dim() == 1 and length in (None, len(keys)) else None
        )
    if length is None:
        return keys
    if keys.numel() and not -length <= keys.min() <= keys.max() < length:
        raise IndexError(f"an index is out of bounds for dimension 0 with size {length}")
    return keys % length
