"""The flattened form of a gradient that is too large to be dense: only its stored values."""

from typing import Any

import torch

from outrigger._errors import UsageError
from outrigger.torch._wrappers import Args, Kwargs, call_plain, instances

# The functions whose results stay right although the zeros of the other rows are missing.
_KEEPING_ZEROS = {
    *("abs", "neg", "sign", "square", "sqrt", "mul", "div", "true_divide", "clamp", "clip", "pow"),
    *("nan_to_num", "zero", "isnan", "isinf", "isfinite", "detach", "clone", "contiguous"),
    *("to", "cpu", "cuda", "float", "double", "half", "flatten", "ravel"),
    *("rmul", "imul", "truediv", "itruediv"),
}
_PAIRING = {"add", "sub", "iadd", "isub", "dot", "vdot", "inner", "matmul", "cosine_similarity"}
_JOINING = {"cat", "concat", "concatenate", "hstack"}
_REDUCING = {"norm", "linalg_norm", "linalg_vector_norm", "sum", "count_nonzero", "any", "all"}
_EXTREMES = {"max", "min", "amax", "amin"}
_DESCRIBING = {"get", "repr", "dim", "is_floating_point", "is_complex", "element_size"}


class FlatGradient(torch.Tensor):
    """A gradient's stored values in one dimension, for scaling, norms, sums and concatenation."""

    layout_keys: tuple[bytes, ...]
    """The keys of each gradient in it. Two flat gradients can be paired only if these are equal."""

    @classmethod
    def of(cls, values: torch.Tensor, layout_keys: tuple[bytes, ...]) -> "FlatGradient":
        flat = values.as_subclass(cls)
        flat.layout_keys = layout_keys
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
        layouts = [flat.layout_keys for flat in flats]
        if name in _DESCRIBING:
            result = call_plain(func, args, kwargs)
        elif name in _JOINING:
            return cls.of(call_plain(func, args, kwargs), sum(layouts, ()))
        elif name in _EXTREMES and len(args) == 1 and not kwargs:
            return func(torch.cat([flats[0].plain(), flats[0].plain().new_zeros(1)]))
        elif _is_allowed(name, args, kwargs, layouts):
            result = call_plain(func, args, kwargs)
        else:
            raise UsageError(
                f"{name}() needs the rows that this flattened gradient leaves out, since it is too "
                "large to be dense; use the gradient itself, or grad.values() and grad.indices()"
            )
        is_flat = type(result) is torch.Tensor and result.dim() > 0
        return cls.of(result, layouts[0]) if is_flat else result


def _is_allowed(name: str, args: Args, kwargs: Kwargs, layouts: list[tuple[bytes, ...]]) -> bool:
    others = [
        it for it in instances(torch.Tensor, args, kwargs) if not isinstance(it, FlatGradient)
    ]
    if len(set(layouts)) > 1 or any(other.dim() for other in others):
        return False
    return name in _KEEPING_ZEROS or name in _REDUCING or (name in _PAIRING and len(layouts) == 2)
