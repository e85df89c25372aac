"""Looks rows up, and passes their gradients through autograd.

A lookup has two parts. `_Fetch` reads a row for each distinct key, and turns those rows' gradient
into the weight's. `_Pool` spreads or pools the rows into the output. Both run on the CPU in a fixed
order, so a lookup gives the same bits each time, also for a model on a GPU.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from outrigger import _native
from outrigger._arrays import as_key
from outrigger._errors import UsageError
from outrigger.torch._gradient import RowGradient, rows_of
from outrigger.torch._sparse_rows import SparseRows
from outrigger.torch._table import EmbeddingTable, Routed, read_together
from outrigger.torch._tensors import CPU, Floats, Keys, keys_of, moved, values_of


class HasTable(Protocol):
    """A weight, as far as a lookup needs it."""

    table: EmbeddingTable
    placement: tuple[torch.device, torch.dtype]


@dataclasses.dataclass
class Lookup:
    """One batch's keys for one table, with the options of PyTorch's layers."""

    weight: Any
    pooling: _native.Pooling
    keys: Keys
    """The distinct keys."""
    padding: int | None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    routed: Routed | None = None

    def pooled(self, rows: torch.Tensor) -> torch.Tensor:
        return _Pool.apply(rows, self.pooling, False)  # type: ignore[no-any-return, no-untyped-call]

    def renorm(self, rows: Floats) -> None:
        """Scales the rows that are longer than `max_norm`, here and in the table."""
        assert self.max_norm is not None
        norms = torch.linalg.vector_norm(torch.from_numpy(rows), self.norm_type, dim=1).numpy()
        if (is_long := norms > self.max_norm).any():
            rows[is_long] *= (self.max_norm / (norms[is_long] + 1e-7))[:, None]
            self.weight.table.write(self.keys[is_long], rows[is_long])

    def gradient(self, values: torch.Tensor) -> torch.Tensor:
        """The weight's gradient, from that of the distinct keys' rows."""
        keys, routed = self.keys, self.routed
        if self.scale_grad_by_freq:
            values = values / torch.from_numpy(np.bincount(self.pooling.indices()))[:, None]
        if self.padding is not None and not (is_trained := keys != self.padding).all():
            keys, values, routed = keys[is_trained], values[torch.from_numpy(is_trained)], None
        if values.requires_grad:
            return _Scatter.apply(values, keys, self.weight)  # type: ignore[no-any-return, no-untyped-call]
        rows = SparseRows(self.weight.table.length, keys, values, routed=routed)
        return RowGradient(rows, *self.weight.placement)


def fetch(lookups: Sequence[Lookup]) -> tuple[torch.Tensor, ...]:
    """Each lookup's distinct rows, from one round trip."""
    if torch._C._is_tracing():
        raise UsageError(
            "a trace would hold this batch's rows as constants; load the table's state_dict() or "
            "rows() into a torch.nn.Embedding, and trace that"
        )
    if torch.is_grad_enabled():
        for lookup in lookups:
            if link := lookup.weight.table.link:
                link.owner.note_lookup()
    return _Fetch.apply(lookups, *(lookup.weight for lookup in lookups))  # type: ignore[no-any-return, no-untyped-call]


def embedding(
    input: torch.Tensor,
    weight: HasTable,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.embedding` for a table."""
    pooling, padding = _native.Pooling(keys_of(input)), _padding_key(padding_idx, weight.table)
    lookup = Lookup(
        weight, pooling, pooling.distinct(), padding, max_norm, norm_type, scale_grad_by_freq
    )
    [rows] = fetch([lookup])
    device, dtype = weight.placement
    if device != CPU:
        # Only distinct rows travel. Unlike `embedding`, indexing sums its gradient in a fixed order.
        indices = torch.from_numpy(pooling.indices()).view(input.shape)
        return moved(rows, device, dtype)[indices.to(device)]
    return lookup.pooled(rows).view(*input.shape, weight.table.width).to(dtype)


def embedding_bag(
    input: torch.Tensor,
    weight: HasTable,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.embedding_bag` for a table."""
    if scale_grad_by_freq:
        raise UsageError(
            "an EmbeddingBag has no scale_grad_by_freq; use an Embedding, and pool its output"
        )
    if per_sample_weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', not {mode!r}")
    if isinstance(input, torch.Tensor) and input.is_nested:
        offsets, input, include_last_offset = input.offsets(), input.values(), True  # type: ignore[attr-defined]
        per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
    keys = keys_of(input)
    if per_sample_weights is not None and per_sample_weights.shape != input.shape:
        raise UsageError("per_sample_weights must have the shape of the input")
    bounds = _bounds(input, offsets, include_last_offset)
    bags = Bags(weight, keys, bounds, mode, per_sample_weights, padding_idx)
    bags.lookup.max_norm, bags.lookup.norm_type = max_norm, norm_type
    [rows] = fetch([bags.lookup])
    return moved(bags.pooled(rows), *weight.placement)


class Bags:
    """A lookup whose keys are pooled. Bag `n` has the keys from `bounds[n]` to `bounds[n + 1]`."""

    def __init__(
        self,
        weight: HasTable,
        keys: Keys,
        bounds: NDArray[np.int64],
        mode: str,
        factors: torch.Tensor | None = None,
        padding_idx: int | None = None,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f"mode must be sum, mean or max, not {mode!r}")
        self._bounds, self._mode, self._factors = bounds, mode, factors
        padding = _padding_key(padding_idx, weight.table)
        plain = None if factors is None else values_of(factors).reshape(-1)
        pooling = _native.Pooling(keys, bounds, padding, plain, mode == "mean")
        self.lookup = Lookup(weight, pooling, pooling.distinct(), padding)

    def pooled(self, rows: torch.Tensor) -> torch.Tensor:
        lookup, factors = self.lookup, self._factors
        if self._mode != "max" and (factors is None or not factors.requires_grad):
            return lookup.pooled(rows)
        # These are not linear in the rows alone, so PyTorch pools them.
        end = int(self._bounds[-1])
        padding = np.flatnonzero(lookup.keys == lookup.padding).tolist()
        return functional.embedding_bag(
            torch.from_numpy(lookup.pooling.indices())[:end],
            rows,
            torch.from_numpy(self._bounds),
            mode=self._mode,
            per_sample_weights=None if factors is None else factors.reshape(-1)[:end].to(rows),
            include_last_offset=True,
            padding_idx=padding[0] if padding else None,
        )


def _bounds(
    input: torch.Tensor, offsets: torch.Tensor | None, include_last_offset: bool
) -> NDArray[np.int64]:
    if input.dim() == 2 and offsets is None:
        return np.arange(len(input) + 1) * input.shape[1]
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise UsageError("bags are either a 2D input, or a 1D input with 1D offsets")
    bounds = keys_of(offsets).view(np.int64)
    return bounds.copy() if include_last_offset else np.append(bounds, len(input))


def _padding_key(padding_idx: int | None, table: EmbeddingTable) -> int | None:
    if padding_idx is None:
        return None
    return as_key(padding_idx) if table.length is None else padding_idx % table.length


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lookups: Sequence[Lookup], *_: object) -> tuple[torch.Tensor, ...]:
        context.lookups = lookups
        context.set_materialize_grads(False)
        found = read_together([(lookup.weight.table, lookup.keys) for lookup in lookups])
        for lookup, (rows, routed) in zip(lookups, found, strict=True):
            lookup.routed = routed
            if lookup.max_norm is not None:
                lookup.renorm(rows)
        return tuple(torch.from_numpy(rows) for rows, _ in found)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        each = zip(context.lookups, gradients, context.needs_input_grad[1:], strict=True)
        return None, *(
            lookup.gradient(values) if is_needed and values is not None else None
            for lookup, values, is_needed in each
        )


class _Pool(torch.autograd.Function):
    """Applies a pooling or its transpose. Each is the other's derivative."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, pooling: _native.Pooling, is_transposed: bool
    ) -> torch.Tensor:
        context.pooling, context.is_transposed = pooling, is_transposed
        return _pool(rows, pooling, is_transposed)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        pool = _Pool.apply if torch.is_grad_enabled() else _pool
        return pool(gradients[0], context.pooling, not context.is_transposed), None, None


def _pool(rows: torch.Tensor, pooling: _native.Pooling, is_transposed: bool) -> torch.Tensor:
    apply, width = pooling.backward if is_transposed else pooling.forward, rows.shape[1]
    return torch.from_numpy(apply(values_of(rows).reshape(-1), width).reshape(-1, width))


class _Scatter(torch.autograd.Function):
    """Makes a weight's gradient from its rows, under `create_graph=True`."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, keys: Keys, weight: HasTable) -> torch.Tensor:
        context.keys, context.length = keys, weight.table.length
        rows = SparseRows(weight.table.length, keys, values.detach().clone())
        return RowGradient(rows, *weight.placement)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        rows = rows_of(gradients[0], context.length).gather(context.keys)
        return rows.to(CPU, torch.float32), None, None
