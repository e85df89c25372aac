"""PyTorch's embedding layers, with their rows in a table that pservers can hold."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch

from outrigger._arrays import as_key
from outrigger._errors import UsageError
from outrigger.torch import _lookup, _row_file, _saving
from outrigger.torch._rows import Rows
from outrigger.torch._span import Span
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import first_keys, key_tensor, keys_of, values_of
from outrigger.torch._weight import Weight
from outrigger.torch._wrappers import uncompiled


class _TableLayer(torch.nn.Module):
    """What `Embedding` and `EmbeddingBag` share.

    A script may assign a plain parameter to `weight`. The layer is then PyTorch's own.
    """

    num_embeddings: Any
    embedding_dim: int
    padding_idx: int | None
    sparse: bool
    weight: torch.Tensor

    def _make_weight(
        self,
        sizes: tuple[int | None, int | None],
        padding_idx: int | None,
        retention: tuple[int, int | None],
        given: torch.Tensor | None,
        empty: torch.Tensor,
    ) -> None:
        """`sizes` are the first two arguments, and `empty` has the weight's device and type."""
        # A lone size is the width.
        length, width = (None, sizes[0]) if sizes[1] is None else sizes
        if width is None or width < 1 or (length is not None and length < 0):
            raise UsageError(f"give an embedding_dim of 1 or more, not the sizes {sizes}")
        if padding_idx is not None and length is not None:
            if not -length <= padding_idx < length:
                raise UsageError(f"padding_idx {padding_idx} is not within {length} embeddings")
            padding_idx %= length
        self.num_embeddings, self.embedding_dim, self.padding_idx = length, width, padding_idx

        table = EmbeddingTable(None if length is None else int(length), int(width), *retention)
        table.is_sparse = self.sparse
        if padding_idx is not None and length is None:
            table.zero_key = as_key(padding_idx)
        like = empty if given is None else given
        self.weight = torch.nn.Parameter(Weight(Span(table, like.dtype), like.device))
        if given is None:
            self.reset_parameters()
        elif isinstance(given, Weight) and given.is_whole and not given.table.fits_dense:
            table.length = self.num_embeddings = given.table.length
            self.weight.data.copy_(given.data)
        elif given.shape != (len(given) if length is None else length, width):
            raise UsageError(f"a _weight of {tuple(given.shape)} does not have the sizes {sizes}")
        else:
            table.replace(Rows(first_keys(len(given)), values_of(given.detach().clone())))

    @classmethod
    def from_pretrained(
        cls,
        embeddings: torch.Tensor,
        freeze: bool = True,
        *args: Any,
        keys: torch.Tensor | None = None,
        **options: Any,
    ) -> Self:
        """As PyTorch's. With `keys`, one for each row, the table has no `num_embeddings`.

        The rows are copied. With several ranks, those of rank 0 are used.
        """
        if embeddings.dim() != 2:
            raise UsageError(f"embeddings need two dimensions, not {embeddings.dim()}")
        options |= dict(zip(cls._PRETRAINED_ARGUMENTS, args, strict=False))
        if keys is None:
            layer = cls(*embeddings.shape, _weight=embeddings, **options)
        else:
            layer = cls(embeddings.shape[1], _weight=embeddings[:0], **options)
            layer._table().replace(Rows.sort(keys_of(keys), values_of(embeddings)))
        return layer.requires_grad_(not freeze)

    _PRETRAINED_ARGUMENTS: tuple[str, ...]

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight)
        if self.padding_idx is not None and self.num_embeddings is not None:
            self.weight.data[self.padding_idx] = 0

    def rows(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The stored int64 keys and float32 rows, up to 16 MiB at a time.

        Keys come in rising order, with the negative ones last.
        """
        for page in self._table().pages():
            yield key_tensor(page.keys.copy()), torch.tensor(page.values, device="cpu")

    def save_rows(self, path: str | os.PathLike[str]) -> None:
        """Writes a table of any size to a safetensors file, with the tensors `keys` and `rows`."""
        table = self._table()
        table.check_copy()
        _row_file.write(Path(path), table.pages(), table.width, table.initializer())

    def load_rows(self, path: str | os.PathLike[str]) -> None:
        """Replaces the table's rows with those of a file from `save_rows`.

        The file is mapped, not copied, so it must stay as it is until the pservers have the rows.
        """
        self._table().replace(*_row_file.read(Path(path)))

    def _table(self) -> EmbeddingTable:
        if not isinstance(self.weight, Weight):
            raise UsageError(
                "this layer's weight was replaced by a plain tensor; use from_pretrained or "
                "weight.data.copy_() to give rows to a table"
            )
        return self.weight.table

    def _own_weight(self) -> Weight | None:
        weight = self._parameters.get("weight")
        return weight if isinstance(weight, Weight) else None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows `to()` and its like by trying `fn` on a small tensor, and not on the rows."""
        weight = self._own_weight()
        if weight is not None:
            sample = fn(torch.zeros(1, 1, device=weight.device, dtype=weight.dtype))
            if sample.is_cpu and sample.is_shared():
                raise UsageError(
                    "processes cannot share a table's memory; give each one an "
                    "outrigger.torch.Optimizer, and the pservers share the rows"
                )
            self._move(weight, sample)
        with self._hiding(self._own_weight()):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _move(self, weight: Weight, like: torch.Tensor) -> None:
        if weight.is_meta == like.is_meta:
            weight.move(like.device, like.dtype)
            return
        # As in PyTorch, moving to or from the meta device makes a new parameter.
        moved = Weight(Span(weight.table, like.dtype), like.device)
        self.weight = torch.nn.Parameter(moved, weight.requires_grad)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = None if keep_vars else self._own_weight()
        if weight is not None and not _saving.is_left_out(weight.table):
            destination.update({prefix + name: it for name, it in _saving.save(weight).items()})
        with self._hiding(weight):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weight = self._own_weight()
        with self._hiding(weight):
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        if weight is None:
            return
        is_sparse = any(prefix + name in state_dict for name in _saving.SPARSE_NAMES)
        names = _saving.SPARSE_NAMES if is_sparse else ["weight"]
        entries = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        known = {prefix + name for name in ("weight", *names)}
        unexpected_keys[:] = [key for key in unexpected_keys if key not in known]
        if _saving.is_left_out(weight.table):
            return
        if 0 < len(entries) < len(names):
            raise UsageError(
                f"this state has only some of a table's entries {[prefix + it for it in names]}; "
                "their shapes follow the number of rows, so keep all of them in any filter"
            )
        if not entries:
            missing_keys.append(prefix + "weight")
            return
        values = entries["weight" if "weight" in entries else "weight_rows"]
        length = self.num_embeddings if "weight" in entries and values.shape[0] else None
        if values.shape[1:] != (self.embedding_dim,) or length not in (None, values.shape[0]):
            error_msgs.append(
                f"size mismatch for {prefix}weight: the checkpoint has the shape {values.shape}, "
                f"and the table has {self.num_embeddings} rows of {self.embedding_dim}"
            )
            return
        _saving.load(weight, entries)
        if local_metadata.get("assign_to_params_buffers"):
            self._move(weight, values)

    @contextlib.contextmanager
    def _hiding(self, weight: Weight | None) -> Iterator[None]:
        """Hides a table's weight from the methods of `Module`, which would touch all its rows."""
        if weight is not None:
            self._parameters["weight"] = None
        try:
            yield
        finally:
            if weight is not None:
                self._parameters["weight"] = weight  # type: ignore[assignment]


class Embedding(_TableLayer, torch.nn.Embedding):
    """A `torch.nn.Embedding` whose rows move to the pservers with `outrigger.torch.Optimizer`.

    It takes PyTorch's arguments. Without `num_embeddings`, as in `Embedding(embedding_dim=8)` or
    `Embedding(8)`, every int64 is a key, and the `padding_idx` reads as zeros until it is set.
    `admit_after` and `evict_after` are those of `outrigger.Sparse`.
    """

    _PRETRAINED_ARGUMENTS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")

    def __init__(
        self,
        num_embeddings: int | None = None,
        embedding_dim: int | None = None,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        admit_after: int = 1,
        evict_after: int | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        sizes, empty = (num_embeddings, embedding_dim), torch.empty(0, device=device, dtype=dtype)
        self._make_weight(sizes, padding_idx, (admit_after, evict_after), _weight, empty)
        self.weight.requires_grad_(not _freeze)

    @uncompiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not isinstance(weight, Weight):
            return super().forward(input)
        return _lookup.embedding(
            input, weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        )


class EmbeddingBag(_TableLayer, torch.nn.EmbeddingBag):
    """A `torch.nn.EmbeddingBag`, in the way that `Embedding` describes."""

    _PRETRAINED_ARGUMENTS = (
        *("max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse"),
        *("include_last_offset", "padding_idx"),
    )

    def __init__(
        self,
        num_embeddings: int | None = None,
        embedding_dim: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        admit_after: int = 1,
        evict_after: int | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        sizes, empty = (num_embeddings, embedding_dim), torch.empty(0, device=device, dtype=dtype)
        self._make_weight(sizes, padding_idx, (admit_after, evict_after), _weight, empty)

    @uncompiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weight = self.weight
        if not isinstance(weight, Weight):
            return super().forward(input, offsets, per_sample_weights)
        return _lookup.embedding_bag(
            input,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
