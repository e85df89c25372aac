"""Cuts TorchRec's `KeyedJaggedTensor` by feature, as arrays, which is quicker than as tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outrigger.torch._tensors import Keys, keys_of


def is_jagged(value: object) -> bool:
    """Whether `value` is a `KeyedJaggedTensor`. This needs no import of TorchRec."""
    return hasattr(type(value), "stride_per_key")


class Features:
    """A batch's features. A method that takes several names joins them, one after another."""

    def __init__(self, jagged: Any) -> None:
        self._jagged, self._keys = jagged, keys_of(jagged.values())
        self._offsets = keys_of(jagged.offsets()).view(np.int64)
        self.sizes: dict[str, int] = dict(zip(jagged.keys(), jagged.stride_per_key(), strict=True))
        """The number of bags in each feature."""
        first_bags = [0, *itertools.accumulate(self.sizes.values())]
        first_keys = self._offsets[first_bags].tolist()
        self._bag_ranges = dict(zip(self.sizes, itertools.pairwise(first_bags), strict=True))
        self._key_ranges = dict(
            zip(self.sizes, map(slice, first_keys, first_keys[1:]), strict=True)
        )

    def keys(self, names: Sequence[str]) -> Keys:
        if len(names) == 1:
            return self._keys[self._key_ranges[names[0]]]
        return np.concatenate([self._keys[self._key_ranges[name]] for name in names])

    def bounds(self, names: Sequence[str]) -> NDArray[np.int64]:
        """The start of each bag and the end of the last, counted from the first entry."""
        first, end = self._bag_ranges[names[0]]
        bounds = self._offsets[first : end + 1]
        if len(names) == 1:
            return bounds
        parts, last = [bounds], bounds[-1]
        for name in names[1:]:
            own = self.bounds([name])
            parts.append(own[1:] + (last - own[0]))
            last += own[-1] - own[0]
        return np.concatenate(parts)

    def factors(self, names: Sequence[str]) -> torch.Tensor:
        weights = self._jagged.weights()
        parts: list[torch.Tensor] = [weights[self._key_ranges[name]] for name in names]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
