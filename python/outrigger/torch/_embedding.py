"""Replacements for PyTorch's embedding layers."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np
import torch
from torch.nn import functional

from outrigger._arrays import as_key
from outrigger._errors import UsageError
from outrigger._tables import Normal
from outrigger.torch._tensors import keys_of
from outrigger.torch._weight import Declaration, Weight

F = TypeVar("F", bound=Callable[..., Any])


def _uncompiled(function: F) -> F:
    return cast(F, torch.compiler.disable(function))


class _EmbeddingBase(torch.nn.Module):
    """A module whose `weight` is a sparse table on the pservers."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        admit_after: int = 1,
        evict_after: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_dim, self.padding_idx = embedding_dim, padding_idx
        empty = torch.empty(0, embedding_dim, device=device, dtype=dtype)
        self.weight = Weight.declare(
            empty, True, Declaration(Normal(1.0), admit_after, evict_after)
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: torch.Tensor,
        freeze: bool = True,
        *,
        keys: torch.Tensor | None = None,
        **options: Any,
    ) -> Self:
        """A table that begins with these rows, under `keys` or else under 0, 1, 2 and so on.

        Rank 0's rows are used. A frozen table must be given to the optimizer too, which connects it.
        """
        if embeddings.dim() != 2:
            raise UsageError(f"embeddings need two dimensions, not {embeddings.dim()}")
        table = cls(
            embeddings.shape[1], device=embeddings.device, dtype=embeddings.dtype, **options
        )
        keys = torch.arange(len(embeddings)) if keys is None else keys
        table.weight.declaration.first_rows = (keys, embeddings.detach())
        return table.requires_grad_(not freeze)

    def rows(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The stored int64 keys and float32 rows, up to 16 MiB at a time. `state_dict` has none.

        Keys come in rising order, with the negative ones last.
        """
        link = self.weight.link
        for keys, rows in link.session.rows(link.number):
            yield torch.from_numpy(keys.view(np.int64)), torch.from_numpy(rows)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.embedding_dim}{padding}"

    @_uncompiled
    def _each_row(self, keys: torch.Tensor) -> torch.Tensor:
        return self.weight.look_up(keys_of(keys))

    @_uncompiled
    def _distinct_rows(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Pulls each distinct key once. Returns the keys' indices, the rows and the padding's index."""
        padding = None if self.padding_idx is None else as_key(self.padding_idx)
        distinct, positions = self.weight.link.session.native.deduplicate(
            keys_of(keys).reshape(-1), padding
        )
        rows = self.weight.look_up(distinct)
        indices = torch.from_numpy(positions).view(keys.shape).to(rows.device)
        if padding is None:
            return indices, rows, None
        return indices, functional.pad(rows, (0, 0, 0, 1)), len(distinct)


class Embedding(_EmbeddingBase):
    """As `torch.nn.Embedding(..., sparse=True)`, with a row for any int64 and no `num_embeddings`.

    It works once its `weight` has been given to an `Optimizer`. Before that, `torch.nn.init`'s
    `normal_`, `uniform_`, `constant_` and `zeros_` on `weight` choose the rows' initial values.

    Args:
        embedding_dim: The values in a row.
        padding_idx: A key that reads as zeros and is never trained. -1 is a key like any other.
        admit_after: As for `outrigger.Sparse`.
        evict_after: As for `outrigger.Sparse`.
        device: Where the rows that are looked up go.
        dtype: The type that those rows are converted to. The pservers hold float32.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.padding_idx is None:
            return self._each_row(input)
        return functional.embedding(*self._distinct_rows(input))


class EmbeddingBag(_EmbeddingBase):
    """As `torch.nn.EmbeddingBag(..., sparse=True)`, in the way that `Embedding` describes."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        admit_after: int = 1,
        evict_after: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embedding_dim,
            padding_idx=padding_idx,
            admit_after=admit_after,
            evict_after=evict_after,
            device=device,
            dtype=dtype,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        indices, rows, padding = self._distinct_rows(input)
        return functional.embedding_bag(
            indices,
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
