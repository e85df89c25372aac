"""Turns PyTorch's initializers into a table's `Init`, so that no row is made before it is used."""

import numbers
from typing import Any

import numpy as np
import torch

from outrigger._errors import UsageError
from outrigger._tables import Init, Normal, Uniform
from outrigger.torch._gradient import RowGradient
from outrigger.torch._rows import Initializer, Rows
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import first_keys, values_of
from outrigger.torch._wrappers import Operator, aten

FILLING = {aten.normal_, aten.uniform_, aten.fill_, aten.zero_}


def apply(table: EmbeddingTable, operator: Operator, given: dict[str, Any]) -> bool:
    """Runs an in-place operator with these arguments on a whole table. Says whether it could."""
    packet = operator.overloadpacket
    if packet in (aten.mul_, aten.div_) and table.local is not None and not table.local.file:
        factor = _number(given["other"])
        if factor is None or given.get("rounding_mode") or (packet is aten.div_ and factor == 0):
            return False
        return _scale(table, factor if packet is aten.mul_ else 1 / factor)
    init: Init | None = None
    if packet is aten.zero_:
        init = 0.0
    elif packet is aten.fill_:
        init = _number(given["value"])
    elif packet is aten.normal_ and given.get("mean", 0) == 0:
        init = Normal(given.get("std", 1.0))
    elif packet is aten.uniform_ and given.get("from", 0) == -given.get("to", 1):
        init = Uniform(given.get("to", 1.0))
    if init is None:
        if packet in FILLING and not table.fits_dense:
            raise UsageError(
                "the initial values of this table must be a constant, or normal or uniform around "
                "zero; give other ones to from_pretrained, or give it a num_embeddings that fits"
            )
        return False
    table.initialize(init)
    if (generator := given.get("generator")) is not None:
        table.seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
    return True


def copy(table: EmbeddingTable, source: torch.Tensor) -> bool:
    """Runs `copy_` into a whole table that cannot be dense. Says whether it could."""
    if isinstance(source, RowGradient) and not len(source.ready().keys):
        source = source.rows.fill_row()
    if source.dim() < 2 or source.shape[0] == 1 or source.stride(0) == 0:
        # The source is broadcast to every row.
        if len(constants := (source[0] if source.dim() == 2 else source).unique()) != 1:
            raise UsageError(
                "this would give every key the same row, and only a constant can be; initialize "
                "the table with normal_ or uniform_, or set weight.data[keys]"
            )
        table.initialize(float(constants))
        return True
    if isinstance(source, RowGradient) or table.length not in (None, len(source)):
        return False
    rows = Rows(first_keys(len(source)), values_of(source.detach().clone()))
    table.replace(rows, table.initializer())
    return True


def _scale(table: EmbeddingTable, factor: float) -> bool:
    if factor < 0 and not table.is_complete():
        return False
    rows = Rows.join(table.pages(), table.width)
    init, seed = table.init, table.seed
    match init:
        case Normal(std):
            init = Normal(std * factor)
        case Uniform(bound):
            init = Uniform(bound * factor)
        case _:
            init *= factor
    table.replace(Rows(rows.keys, rows.values * np.float32(factor)), Initializer(init, 0))
    table.seed = seed
    return True


def _number(value: object) -> float | None:
    if isinstance(value, numbers.Real) or (type(value) is torch.Tensor and value.dim() == 0):
        return float(value)
    return None
