"""The flattened form of a gradient that is too large to be dense: only its stored values."""

from typing import Any

import torch

from outrigger._errors import UsageError
from outrigger.torch._wrappers import Args, Kwargs, call_plain, call_with, instances

# The element-wise functions. A call is allowed if its arguments make it map zero to zero.
_ELEMENT_WISE = {
    *("abs", "neg", "sign", "square", "sqrt", "mul", "div", "true_divide", "clamp", "clip", "pow"),
    *("nan_to_num", "zero", "isnan", "isinf", "detach", "clone", "contiguous"),
    *("to", "cpu", "cuda", "float", "double", "half", "flatten", "ravel"),
    *("rmul", "imul", "truediv", "itruediv"),
}
_PAIRING = {"add", "sub", "iadd", "isub", "dot", "vdot", "inner", "matmul", "cosine_similarity"}
_JOINING = {"cat", "concat", "concatenate", "hstack"}
# The reductions that are allowed if their arguments make them ignore zeros.
_SUMMING = {"norm", "linalg_norm", "linalg_vector_norm", "sum", "count_nonzero", "any"}
# The reductions for which one value stands for all those that are left out.
_EXTREMES = {"max", "min", "amax", "amin", "all"}
_DESCRIBING = {"get", "repr", "dim", "is_floating_point", "is_complex", "element_size"}


class FlatGradient(torch.Tensor):
    """A gradient's stored values in one dimension, for scaling, norms, sums and concatenation."""

    layout_keys: tuple[bytes, ...]
    """The keys of each gradient in it. Two flat gradients can be paired only if these are equal."""
    fill: bool
    """The value that is left out: zero, or true in a mask such as that of `isfinite`."""

    @classmethod
    def of(
        cls, values: torch.Tensor, layout_keys: tuple[bytes, ...], fill: bool = False
    ) -> "FlatGradient":
        flat = values.as_subclass(cls)
        flat.layout_keys, flat.fill = layout_keys, fill
        return flat

    def plain(self) -> torch.Tensor:
        return call_plain(torch.Tensor.as_subclass, (self, torch.Tensor), {})  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name in ("view_as", "reshape_as"):
            return NotImplemented
        flats = instances(FlatGradient, args, kwargs)
        layouts, fill = [flat.layout_keys for flat in flats], flats[0].fill
        if any(flat.fill != fill for flat in flats):
            raise needs_other_rows(name)
        if name in _JOINING:
            return cls.of(call_plain(func, args, kwargs), sum(layouts, ()), fill)
        if name in _EXTREMES and len(args) == 1 and not kwargs:
            return func(torch.cat([flats[0].plain(), flats[0].plain().new_full([1], fill)]))
        if name == "isfinite":
            fill = True
        elif name not in _DESCRIBING and (fill or not _ignores_zeros(name, func, args, kwargs)):
            raise needs_other_rows(name)
        result = call_plain(func, args, kwargs)
        is_flat = type(result) is torch.Tensor and result.dim() > 0 and name not in _SUMMING
        return cls.of(result, layouts[0], fill) if is_flat else result


def needs_other_rows(name: str) -> UsageError:
    return UsageError(
        f"{name}() needs the rows that this flattened gradient leaves out, since it is too "
        "large to be dense; use the gradient itself, or grad.values() and grad.indices()"
    )


def _ignores_zeros(name: str, func: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call's result stays right although the zeros of the other rows are missing."""
    tensors = instances(torch.Tensor, args, kwargs)
    layouts = [it.layout_keys for it in tensors if isinstance(it, FlatGradient)]
    if len(set(layouts)) > 1 or any(it.dim() for it in tensors if not isinstance(it, FlatGradient)):
        return False

    def result_for(*values: int) -> torch.Tensor:
        with torch.no_grad():
            return call_with(  # type: ignore[no-any-return]
                func, FlatGradient, lambda it: it.plain().new_tensor(values), args, kwargs
            )

    if name in _SUMMING:
        return torch.equal(result_for(1), result_for(1, 0))
    is_known = name in _ELEMENT_WISE or (name in _PAIRING and len(layouts) == 2)
    return is_known and not result_for(0).any()
