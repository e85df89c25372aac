"""Moves keys and values between tensors and NumPy arrays, without a copy where that is possible."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from outrigger._arrays import as_keys
from outrigger._errors import UsageError

Keys: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float32]

CPU = torch.device("cpu")


def keys_of(keys: torch.Tensor) -> Keys:
    """The keys in a tensor of any shape, as a flat array."""
    if not isinstance(keys, torch.Tensor):
        raise UsageError(f"keys must be a tensor, not {type(keys).__name__}")
    if torch._C._are_functorch_transforms_active() or keys.is_meta or keys.is_nested:
        raise UsageError(
            "a table needs plain keys, and cannot be used inside torch.func, on the meta device or "
            "with nested keys; look its rows up outside, and pass them in"
        )
    if keys.dtype is torch.int64:
        return keys.contiguous().numpy(force=True).view(np.uint64).reshape(-1)
    if keys.is_floating_point() or keys.is_complex() or keys.dtype == torch.bool:
        raise UsageError(f"keys must be integers, not {keys.dtype}")
    return as_keys(keys.numpy(force=True)).reshape(-1)


def key_tensor(keys: Keys) -> torch.Tensor:
    """The keys as int64, in which the upper half of all keys is negative."""
    return torch.from_numpy(keys.view(np.int64))


def first_keys(count: int) -> Keys:
    return np.arange(count, dtype=np.uint64)


def values_of(values: torch.Tensor) -> Floats:
    if not values.is_floating_point():
        raise UsageError(f"weights and gradients must be real numbers, not {values.dtype}")
    if values.layout is not torch.strided:
        values = values.detach().to_dense()
    if values.dtype is not torch.float32:
        values = values.detach().to(CPU, torch.float32)
    # PyTorch gathers a transposed or expanded tensor faster than NumPy does.
    return values.contiguous().numpy(force=True)


def staged_values(values: torch.Tensor) -> Floats:
    """`values_of`, for an array that is soon dropped. From a GPU it comes in pinned memory.

    PyTorch never gives pinned memory back to the system, so a table's rows must not lie in it.
    """
    if values.is_cuda and values.is_floating_point() and values.layout is torch.strided:
        values = moved(values.detach(), CPU, torch.float32)
    return values_of(values)


def spaced_rows(values: torch.Tensor) -> tuple[Floats, int]:
    """A flat array that holds a tensor's rows, and the distance from one row's start to the next.

    Some columns of a matrix, as the backward pass of `torch.cat` gives them, are not copied.
    """
    if values.dim() == 2 and values.dtype is torch.float32 and not values.is_contiguous():
        (count, width), (stride, step) = values.shape, values.stride()
        if step == 1 and values.is_cpu:
            return values.as_strided([(count - 1) * stride + width], [1]).numpy(force=True), stride
    return staged_values(values).reshape(-1), values.shape[-1]


def moved(values: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """`values.to(device, dtype)`, through pinned memory between the CPU and a GPU.

    A copy from a GPU has ended when this returns. A copy to a GPU may not have, but `values` may
    change at once, and PyTorch does not reuse the pinned memory until that copy has ended.
    """
    if device == CPU and values.is_cpu and values.dtype is dtype:
        return values
    if device.type == "cuda" and values.is_cpu:
        return _pinned_copy(values).to(device, non_blocking=True).to(dtype)
    if device == CPU and values.is_cuda:
        return _pinned_copy(values.to(dtype))
    return values.to(device, dtype)


def _pinned_copy(values: torch.Tensor) -> torch.Tensor:
    # The device is named, since a script may have made a GPU the default one.
    return torch.empty(values.shape, dtype=values.dtype, device=CPU, pin_memory=True).copy_(values)
