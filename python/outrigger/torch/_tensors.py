"""Tensors as NumPy arrays. One that is float32 or an integer, and on the CPU, is not copied."""

import numpy as np
import torch
from numpy.typing import NDArray

from outrigger._arrays import as_keys
from outrigger._errors import UsageError


def keys_of(keys: torch.Tensor) -> NDArray[np.uint64]:
    if not isinstance(keys, torch.Tensor):
        raise UsageError(f"keys must be a tensor, not {type(keys).__name__}")
    if keys.is_floating_point() or keys.is_complex() or keys.dtype == torch.bool:
        raise UsageError(f"keys must be integers, not {keys.dtype}")
    return as_keys(keys.numpy(force=True))


def values_of(values: torch.Tensor) -> NDArray[np.float32]:
    if not values.is_floating_point():
        raise UsageError(f"weights and gradients must be real numbers, not {values.dtype}")
    # PyTorch gathers a transposed or expanded tensor faster than NumPy does.
    return values.detach().to_dense().to("cpu", torch.float32).contiguous().numpy(force=True)
