"""Looks rows up, and passes their gradients through autograd.

A lookup reads a row for each distinct key, and spreads or pools those rows into its output. The sums
of both passes run on the CPU in a fixed order, so a model on a GPU gets the same bits each time.

A lookup's own node of the graph moves its output to the GPU. Autograd has one thread for the CPU and
one for each GPU, and with nodes on both, their timing would decide the order in which gradients add up.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from outrigger import _native
from outrigger._arrays import as_key
from outrigger._errors import UsageError
from outrigger._session import Session
from outrigger.torch._gradient import RowGradient, rows_of
from outrigger.torch._sparse_rows import PackedRows, SparseRows
from outrigger.torch._table import EmbeddingTable, Reading
from outrigger.torch._tensors import (
    CPU,
    Floats,
    Keys,
    keys_of,
    moved,
    spaced_rows,
    staged_values,
    values_of,
)
from outrigger.torch._wrappers import uncompiled

# When repeated keys make up more of an output than this, a GPU gets each row once and repeats it.
_MAX_REPEATED_BYTES = 1 << 20
# The number for mode="max" in `torch.embedding_bag`.
_MAX_MODE = 2
_BAD_OFFSETS = "offsets must start at 0, never fall, and end within the input"


class HasTable(Protocol):
    """A weight, as far as a lookup needs it."""

    placement: tuple[torch.device, torch.dtype]

    @property
    def table(self) -> EmbeddingTable: ...


class Lookup:
    """One batch's keys for one table, with the options of PyTorch's layers."""

    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = False
    device = CPU
    """Where the output goes."""

    pooling: _native.Pooling
    """This and `session` are set when the reading of the rows starts."""
    session: Session | None
    """The session that has routed the keys, unless the table was in this process."""

    def __init__(
        self,
        weight: HasTable,
        keys: Keys,
        padding: int | None,
        shape: tuple[int, ...] | None,
        bags: "_native.BagOptions | None" = None,
    ) -> None:
        """`shape` is that of the output. With none, the output is the distinct keys' rows."""
        self.weight, self.table, self.padding, self.shape = weight, weight.table, padding, shape
        self.wanted = self.table, keys, bags

    def output(self, flat: Floats) -> torch.Tensor:
        """Turns the distinct keys' rows into the output."""
        if self.max_norm is not None:
            rows = flat.reshape(-1, self.table.width)
            norms = torch.linalg.vector_norm(torch.from_numpy(rows), self.norm_type, dim=1).numpy()
            if (is_long := norms > self.max_norm).any():
                rows[is_long] *= (self.max_norm / (norms[is_long] + 1e-7))[:, None]
                self.table.write(self.pooling.distinct()[is_long], rows[is_long])
        if self.device == CPU:
            return self._combined(flat)
        _, keys, bags = self.wanted
        repeated_bytes = len(keys) * self.table.width * flat.itemsize - flat.nbytes
        if self.shape and not bags and repeated_bytes > _MAX_REPEATED_BYTES:
            indices = torch.from_numpy(self.pooling.indices().reshape(self.shape[:-1]))
            distinct = torch.from_numpy(flat.reshape(-1, self.table.width))
            return functional.embedding(_on(self.device, indices), _on(self.device, distinct))
        return _on(self.device, self._combined(flat))

    def _combined(self, flat: Floats) -> torch.Tensor:
        """The output, on the CPU."""
        if self.shape is None:
            return torch.from_numpy(flat.reshape(-1, self.table.width))
        if not self.pooling.is_identity():
            flat = self.pooling.forward(flat, self.table.width)
        return torch.from_numpy(flat.reshape(self.shape))

    def packed(self, gradient: _native.Gradient) -> RowGradient:
        """The weight's gradient, from one in the form of a push."""
        assert self.session
        return RowGradient(PackedRows(self.table, self.session, [gradient]), *self.weight.placement)

    def gradient(self, values: torch.Tensor) -> torch.Tensor:
        """Turns the output's gradient into the weight's."""
        pooling, table = self.pooling, self.table
        _refuse_batched(values)
        values = _on(CPU, values)
        has_padding = self.padding is not None and pooling.has_key(self.padding)
        is_plain = not (has_padding or self.scale_grad_by_freq or values.requires_grad)
        if is_plain and self.session and self.shape is not None:
            flat, stride = spaced_rows(values)
            return self.packed(pooling.gradient(flat, table.width, stride))

        if self.shape is not None:
            values = _Pool.apply(values.reshape(-1, table.width), pooling, True)  # type: ignore[no-untyped-call]
        if self.scale_grad_by_freq:
            values = values / torch.from_numpy(np.bincount(pooling.indices()))[:, None]
        keys = pooling.distinct()
        # The pooling's order follows the shards, which must not decide the bits of a norm.
        order = np.argsort(keys)
        order = order[keys[order] != self.padding] if has_padding else order
        values = values.index_select(0, torch.from_numpy(order))
        return gradient_of_rows(values, keys[order], self.weight)


class _MaxLookup(Lookup):
    """Bags that take the maximum of each column. On a GPU, PyTorch would use atomics for those."""

    def __init__(
        self, weight: HasTable, keys: Keys, padding: int | None, bounds: NDArray[np.int64]
    ) -> None:
        super().__init__(weight, keys, padding, None, (bounds, padding, None, False))
        self._bounds = bounds

    def _combined(self, flat: Floats) -> torch.Tensor:
        rows = super()._combined(flat)
        indices, offsets, padding = _bag_arguments(self, self.pooling.indices(), self._bounds)
        maxima, _, sizes, places = torch.embedding_bag(
            rows, indices, offsets, False, _MAX_MODE, False, None, True, padding
        )
        self._is_filled, self._distinct = sizes[: len(maxima)] > 0, len(rows)
        # For each bag that is not empty, the distinct row from which each column has come.
        self._places = places[self._is_filled]
        return maxima

    def gradient(self, values: torch.Tensor) -> torch.Tensor:
        _refuse_batched(values)
        values = _on(CPU, values)[self._is_filled]
        sums = values.new_zeros(self._distinct, self.table.width)
        return super().gradient(sums.scatter_add_(0, self._places, values))


def _on(device: torch.device, values: torch.Tensor) -> torch.Tensor:
    return moved(values, device, values.dtype)


def gradient_of_rows(values: torch.Tensor, keys: Keys, weight: HasTable) -> torch.Tensor:
    """The weight's gradient, from that of some rows. It takes `values`, whose keys must rise."""
    return _Scatter.apply(values, keys, weight)  # type: ignore[no-any-return, no-untyped-call]


def run(lookups: Sequence[Lookup]) -> tuple[torch.Tensor, ...]:
    """Each lookup's output, from one round trip."""
    reading = _start_reading(lookups)
    with torch._C.DisableTorchFunctionSubclass():
        return _look_up(lookups, reading, *[it.weight for it in lookups])  # type: ignore[no-any-return, no-untyped-call]


def run_side_by_side(lookups: Sequence[Lookup], height: int, device: torch.device) -> torch.Tensor:
    """The outputs of bags without options, pooled straight into one matrix of `height` rows.

    A lookup with more bags than that, as for features that share a table, continues to the right.
    """
    reading, weights = _start_reading(lookups), [it.weight for it in lookups]
    with torch._C.DisableTorchFunctionSubclass():
        return _LookUpSideBySide.apply(lookups, reading, (height, device), *weights)  # type: ignore[no-any-return, no-untyped-call]


def _start_reading(lookups: Sequence[Lookup]) -> Reading:
    if torch._C._is_tracing():
        raise UsageError(
            "a trace would hold this batch's rows as constants; load the table's state_dict() or "
            "rows() into a torch.nn.Embedding, and trace that"
        )
    is_training, noted = torch.is_grad_enabled(), None
    for lookup in lookups if is_training else ():
        if (link := lookup.table.link) and link.owner is not noted:
            noted = link.owner
            noted.note_lookup()
    reading = Reading([lookup.wanted for lookup in lookups], is_lookup=True)
    for lookup, pooling in zip(lookups, reading.poolings, strict=True):
        table, lookup.pooling = lookup.table, pooling
        lookup.session = table.link.session if table.link and table.local is None else None
        if is_training and table.length is None:
            table.highest_key = max(table.highest_key, pooling.max_key())
    return reading


def _refuse_batched(gradient: torch.Tensor) -> None:
    if torch._C._functorch.is_legacy_batchedtensor(gradient):
        raise UsageError("a table's gradient cannot be batched; call autograd.grad for each one")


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
    keys, (device, dtype) = keys_of(input), weight.placement
    shape = (*input.shape, weight.table.width)
    lookup = Lookup(weight, keys, _padding_key(padding_idx, weight.table), shape)
    lookup.max_norm, lookup.norm_type = max_norm, norm_type
    lookup.scale_grad_by_freq, lookup.device = scale_grad_by_freq, device
    [rows] = run([lookup])
    return rows if dtype is torch.float32 else rows.to(dtype)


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
    device, dtype = weight.placement
    bags = Bags(weight, keys, bounds, mode, per_sample_weights, padding_idx, device)
    bags.lookup.max_norm, bags.lookup.norm_type = max_norm, norm_type
    [rows] = run([bags.lookup])
    pooled = bags.pooled(rows)
    return pooled if dtype is torch.float32 else pooled.to(dtype)


class Bags:
    """A lookup whose keys are pooled.

    Bag `n` has the keys from `bounds[n]` to `bounds[n + 1]`, which count from `bounds[0]`.
    """

    def __init__(
        self,
        weight: HasTable,
        keys: Keys,
        bounds: NDArray[np.int64],
        mode: str,
        factors: torch.Tensor | None = None,
        padding_idx: int | None = None,
        device: torch.device = CPU,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f"mode must be sum, mean or max, not {mode!r}")
        # Factors that are trained need a gradient of their own, so PyTorch pools with those.
        self._trained = factors if factors is not None and factors.requires_grad else None
        self._bounds = bounds
        padding, width = _padding_key(padding_idx, weight.table), weight.table.width
        if mode == "max":
            self.lookup: Lookup = _MaxLookup(weight, keys, padding, bounds)
        elif self._trained is None:
            plain = None if factors is None else staged_values(factors).reshape(-1)
            options = bounds, padding, plain, mode == "mean"
            self.lookup = Lookup(weight, keys, padding, (len(bounds) - 1, width), options)
        elif device == CPU:
            self.lookup = Lookup(weight, keys, padding, None, (bounds, padding, None, False))
        elif not len(bounds) or (np.diff(bounds) < 0).any() or bounds[-1] - bounds[0] > len(keys):
            raise UsageError(_BAD_OFFSETS)
        else:
            # With a row for each key, the GPU adds up no gradients of rows, and needs no atomics.
            self.lookup = Lookup(weight, keys, padding, (len(keys), width))
        self.lookup.device = device

    def pooled(self, rows: torch.Tensor) -> torch.Tensor:
        """Finishes the lookup's output."""
        lookup, factors = self.lookup, self._trained
        if factors is None:
            return rows
        places = lookup.pooling.indices() if lookup.shape is None else np.arange(len(rows))
        indices, offsets, padding = _bag_arguments(lookup, places, self._bounds)
        return functional.embedding_bag(
            _on(lookup.device, indices),
            rows,
            _on(lookup.device, offsets),
            mode="sum",
            per_sample_weights=factors.reshape(-1)[: len(indices)].to(rows),
            include_last_offset=True,
            padding_idx=padding,
        )


def _bag_arguments(
    lookup: Lookup, places: NDArray[np.int64], bounds: NDArray[np.int64]
) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """The input, offsets and `padding_idx` of PyTorch's bags, from the place of each key's row."""
    (_, keys, _), padding = lookup.wanted, None
    if lookup.padding is not None and (is_padding := keys == lookup.padding).any():
        places[is_padding] = padding = int(places[is_padding.argmax()])
    offsets = bounds - bounds[0]
    return torch.from_numpy(places[: offsets[-1]]), torch.from_numpy(offsets), padding


def _bounds(
    input: torch.Tensor, offsets: torch.Tensor | None, include_last_offset: bool
) -> NDArray[np.int64]:
    if input.dim() == 2 and offsets is None:
        return np.arange(len(input) + 1) * input.shape[1]
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise UsageError("bags are either a 2D input, or a 1D input with 1D offsets")
    bounds = keys_of(offsets).view(np.int64)
    if not include_last_offset:
        bounds = np.concatenate((bounds, input.shape))
    if len(bounds) and bounds[0]:
        raise UsageError(_BAD_OFFSETS)
    return bounds


def _padding_key(padding_idx: int | None, table: EmbeddingTable) -> int | None:
    if padding_idx is None:
        return None
    return as_key(padding_idx) if table.length is None else padding_idx % table.length


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, lookups: Sequence[Lookup], reading: Reading, *_: object
    ) -> tuple[torch.Tensor, ...]:
        context.lookups = lookups
        context.set_materialize_grads(False)
        return tuple(map(Lookup.output, lookups, reading.rows()))

    @staticmethod
    @uncompiled
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        each = zip(context.lookups, gradients, context.needs_input_grad[2:], strict=True)
        return (
            None,
            None,
            *[
                lookup.gradient(values) if is_needed and values is not None else None
                for lookup, values, is_needed in each
            ],
        )


# `_LookUp.apply` without its preparations for `torch.func`, which `keys_of` has refused already.
_look_up = super(torch.autograd.Function, _LookUp).apply


class _LookUpSideBySide(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        lookups: Sequence[Lookup],
        reading: Reading,
        output: tuple[int, torch.device],
        *_: object,
    ) -> torch.Tensor:
        context.lookups = lookups
        context.set_materialize_grads(False)
        height, device = output
        widths = [lookup.table.width for lookup in lookups]
        parts = list(zip(reading.poolings, reading.rows(), widths, strict=True))
        matrix = _native.pool_side_by_side(parts, height).reshape(height, -1)
        return _on(device, torch.from_numpy(matrix))

    @staticmethod
    @uncompiled
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        [matrix], lookups = gradients, context.lookups
        results: list[torch.Tensor | None] = [None] * len(lookups)
        if matrix is None:
            return None, None, None, *results
        _refuse_batched(matrix)
        matrix = _on(CPU, matrix)
        height, is_plain, end = len(matrix), not matrix.requires_grad, 0
        parts: dict[int, tuple[_native.Pooling, int, int]] = {}
        for index, is_needed in enumerate(context.needs_input_grad[3:]):
            lookup = lookups[index]
            bags, width = lookup.shape
            start, end = end, end + bags // height * width
            if is_needed and is_plain and lookup.session:
                parts[index] = lookup.pooling, start, width
            elif is_needed:
                results[index] = lookup.gradient(torch.cat(matrix[:, start:end].split(width, 1)))
        if parts:
            flat, stride = spaced_rows(matrix)
            summed = _native.gradients_side_by_side(list(parts.values()), flat, height, stride)
            for index, gradient in zip(parts, summed, strict=True):
                results[index] = lookups[index].packed(gradient)
        return None, None, None, *results


class _Pool(torch.autograd.Function):
    """Applies a pooling or its transpose. Each is the other's derivative."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, pooling: _native.Pooling, is_transposed: bool
    ) -> torch.Tensor:
        context.pooling, context.is_transposed = pooling, is_transposed
        apply, width = pooling.backward if is_transposed else pooling.forward, rows.shape[1]
        return torch.from_numpy(apply(values_of(rows).reshape(-1), width).reshape(-1, width))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Pool.apply(gradients[0], context.pooling, not context.is_transposed), None, None  # type: ignore[no-untyped-call]


class _Scatter(torch.autograd.Function):
    """Makes a weight's gradient from the rows of keys in rising order."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, keys: Keys, weight: HasTable) -> torch.Tensor:
        context.keys, context.length = keys, weight.table.length
        rows = SparseRows(
            weight.table.length, keys, values.detach(), is_sorted=True, table=weight.table
        )
        return RowGradient(rows, *weight.placement)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        rows = rows_of(gradients[0], context.length).gather(context.keys)
        return rows.to(CPU, torch.float32), None, None
