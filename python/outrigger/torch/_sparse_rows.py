"""A tall tensor of which only some rows are stored: the data behind a table's gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._options import copy_limit
from outrigger._session import Session
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import Keys, first_keys, key_tensor, moved

_MIN_DENSE_ROWS = 1024


@dataclasses.dataclass(eq=False)
class SparseRows:
    """The rows of `keys` are `values`, and every other row is `fill`.

    Several tensors may share one of these, as a tensor and its `detach()` share their storage.
    """

    length: int | None
    """The table's `num_embeddings`."""
    keys: Keys
    """Distinct keys, in any order."""
    values: torch.Tensor
    """It stays on the CPU, as float32, until an operation needs it elsewhere."""
    fill: torch.Tensor | None = None
    """One row, with a first dimension of 1. With none, the other rows are zeros."""
    used: Keys | None = None
    """The keys that lookups have used, if others have been added to `keys` since."""
    is_sorted: bool = False
    table: EmbeddingTable | None = None
    is_exposed: bool = False
    """Whether a script may hold views of `values`."""
    is_view: bool = False
    """Whether `values` and `fill` are some columns of another gradient's."""
    abandoned: tuple[tuple[torch.Tensor, int], ...] = ()
    """Earlier `values` that were exposed, each with its count of edits when it was replaced."""
    before_use: Callable[[], None] | None = None
    """Under DDP, this replaces the rows with their mean over the ranks."""
    own: "SparseRows | None" = None
    """Under DDP, this rank's own rows, as long as the mean that replaced them is unchanged."""

    @classmethod
    def from_dense(cls, length: int | None, dense: torch.Tensor) -> Self:
        """Takes a tensor's rows as those of the keys 0, 1, 2 and so on."""
        return cls(length, first_keys(len(dense)), dense, used=first_keys(0), is_sorted=True)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    @property
    def is_dense(self) -> bool:
        """Whether `values` is the whole tensor."""
        return self.is_sorted and len(self.keys) == self.length

    @property
    def dense_length(self) -> int:
        """Without `num_embeddings`, the dense tensor covers the highest key of this step.

        Its length is rounded up, so that the gradients of different batches tend to agree on it.
        """
        if self.length is not None:
            return self.length
        highest = int(self.keys.max()) if len(self.keys) else 0
        highest = max(highest, self.table.highest_key if self.table else 0)
        return max(_MIN_DENSE_ROWS, 1 << highest.bit_length())

    @property
    def dense_bytes(self) -> int:
        return 4 * self.dense_length * math.prod(self.row_shape)

    @property
    def fits_dense(self) -> bool:
        return self.dense_bytes <= copy_limit()

    @property
    def used_keys(self) -> Keys:
        return self.keys if self.used is None else self.used

    def fill_row(self) -> torch.Tensor:
        return self.values.new_zeros(1, *self.values.shape[1:]) if self.fill is None else self.fill

    def has_zero_fill(self) -> bool:
        return self.fill is None or not self.fill.any()

    def expose(self) -> torch.Tensor:
        """Gives `values` to a script, which may keep views of them and change them."""
        self.is_exposed, self.own = True, None
        return self.values

    def check_views(self) -> None:
        if any(values._version != version for values, version in self.abandoned):
            self.abandoned = ()
            raise UsageError(
                "a view of a table's gradient was changed after the gradient had gained rows, so the "
                "change is lost; take the view again, or write grad[keys] = values"
            )

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        self.values = moved(self.values, device, dtype)

    def like(self, values: torch.Tensor, fill: torch.Tensor | None = None) -> "SparseRows":
        """Other values under the same keys."""
        return SparseRows(
            self.length, self.keys, values, fill, self.used, self.is_sorted, self.table
        )

    def clear(self) -> None:
        """Makes every row zero, and forgets which ones were used."""
        if self.is_dense or self.is_exposed:
            self.values.zero_()
            self.fill_row().zero_()
            self.used = self.keys[:0]
        else:
            self.keys, self.values, self.used = self.keys[:0], self.values[:0], None
            self.fill = None
        self.before_use = self.own = None

    def with_keys(self, keys: Keys, is_sorted: bool) -> "SparseRows":
        """The same tensor, stored under `keys`, which must include every stored key."""
        if keys is self.keys or np.array_equal(keys, self.keys):
            return self
        values = self.fill_row().expand(len(keys), *self.values.shape[1:]).clone()
        values[self._index(positions_in(keys, self.keys))] = self.values
        return SparseRows(
            self.length, keys, values, self.fill, self.used_keys, is_sorted, self.table
        )

    def store_under(self, keys: Keys, is_sorted: bool) -> None:
        """`with_keys`, in place."""
        other = self.with_keys(keys, is_sorted)
        if other is not self and self.is_view:
            raise UsageError(
                "some columns of a gradient cannot gain rows; assign to grad[:, columns]"
            )
        if other is not self and self.is_exposed and not self.values.is_inference():
            self.abandoned += ((self.values, self.values._version),)
            self.is_exposed = False
        self.keys, self.values, self.used = other.keys, other.values, other.used
        self.is_sorted = is_sorted or other.is_sorted

    def sort(self) -> None:
        if not self.is_sorted:
            self.store_under(np.sort(self.keys), is_sorted=True)

    def densify(self) -> None:
        if not (self.is_sorted and len(self.keys) == self.dense_length):
            self.store_under(first_keys(self.dense_length), is_sorted=True)

    def positions(self, keys: Keys) -> torch.Tensor:
        """Where `values` has the rows of `keys`. Rows that are not stored yet are added."""
        self.store_under(union([self.keys, keys]), is_sorted=False)
        return self._index(positions_in(self.keys, keys))

    def gather(self, keys: Keys) -> torch.Tensor:
        """A copy of the rows of `keys`."""
        positions = positions_in(self.keys, keys).clip(max=len(self.keys))
        return torch.cat([self.values, self.fill_row()])[self._index(positions)]

    def sample(self, count: int) -> tuple[Keys, torch.Tensor]:
        """The used keys in rising order, and a copy of the rows of the first `count` of them."""
        keys = np.sort(self.used_keys)
        return keys, self.gather(keys[:count])

    def _index(self, positions: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(positions).to(self.values.device)

    def rows_to_push(self) -> tuple[Keys, torch.Tensor]:
        """The rows that were looked up, and any others that are not zero."""
        self.check_views()
        if self.used is None:
            return self.keys, self.values
        is_pushed = self.values.ne(0).any(dim=1).cpu()
        is_pushed |= torch.isin(key_tensor(self.keys), key_tensor(self.used))
        return self.keys[is_pushed.numpy()], self.values[is_pushed.to(self.values.device)]


class PackedRows(SparseRows):
    """Gradients from lookups, which stay in the form of a push for as long as nobody looks at them."""

    table: EmbeddingTable

    def __init__(
        self, table: EmbeddingTable, session: Session, parts: list[_native.Gradient]
    ) -> None:
        self.length, self._width, self.table, self.session = (
            table.length,
            table.width,
            table,
            session,
        )
        # The gradient is the sum of these. It is None once they have been unpacked.
        self.parts: list[_native.Gradient] | None = parts

    @functools.cached_property
    def keys(self) -> Keys:  # type: ignore[override]
        self._unpack()
        return self.keys

    @functools.cached_property
    def values(self) -> torch.Tensor:  # type: ignore[override]
        self._unpack()
        return self.values

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self._width,)

    def clear(self) -> None:
        if self.parts is None:
            super().clear()
        else:
            self.parts, self.before_use = [], None

    def sample(self, count: int) -> tuple[Keys, torch.Tensor]:
        if self.parts is None or len(self.parts) != 1:
            return super().sample(count)
        keys, values = self.parts[0].to_arrays()
        order = np.argsort(keys)
        return keys[order], torch.from_numpy(values.reshape(-1, self._width)[order[:count]])

    def _unpack(self) -> None:
        assert self.parts is not None
        parts = [(first_keys(0), np.empty(0, np.float32)), *(it.to_arrays() for it in self.parts)]
        keys, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        pooling = _native.Pooling(keys)
        sums = pooling.backward(values, self._width).reshape(-1, self._width)
        # A push's order follows the shards, which must not decide the bits of a norm.
        order = np.argsort(distinct := pooling.distinct())
        self.keys, self.values = distinct[order], torch.from_numpy(sums[order])
        self.parts, self.is_sorted = None, True


def union(key_sets: Sequence[Keys]) -> Keys:
    """The distinct keys of all sets, in order of appearance."""
    if all(keys is key_sets[0] for keys in key_sets):
        return key_sets[0]
    return _native.Pooling(np.concatenate(key_sets)).distinct()


def positions_in(distinct: Keys, keys: Keys) -> NDArray[np.int64]:
    """The position of each of `keys` in `distinct`, or a later one for a key that it lacks."""
    return _native.Pooling(np.concatenate([distinct, keys])).indices()[len(distinct) :]
