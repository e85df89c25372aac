"""The part of a table that a weight or one of its views covers."""

import dataclasses
from typing import NoReturn

import torch

from outrigger._errors import UsageError
from outrigger.torch._rows import Rows
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import Keys, first_keys, values_of


@dataclasses.dataclass(eq=False)
class Span:
    """The rows in which a weight or one of its views lies, and their type."""

    table: EmbeddingTable
    dtype: torch.dtype
    keys: Keys | None = None
    """Distinct keys, or None for the whole table."""

    def read(self, device: torch.device) -> torch.Tensor:
        values = self.table.dense() if self.keys is None else self.table.read(self.keys)
        return torch.from_numpy(values).to(device, self.dtype)

    def write(self, values: torch.Tensor) -> None:
        if self.keys is None:
            self.table.replace(Rows(first_keys(len(values)), values_of(values)))
        else:
            self.table.write(self.keys, values_of(values))

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.table.length if self.keys is None else len(self.keys)
        return 1 if rows is None else rows, self.table.width

    def check_readable(self, what: str) -> None:
        table = self.table
        if self.keys is None and not table.fits_dense:
            problem = (
                "without num_embeddings has no end"
                if table.length is None
                else f"of {table.dense_bytes} bytes is over OUTRIGGER_COPY_LIMIT"
            )
            raise UsageError(
                f"{what} needs every row of an embedding's weight, and a table {problem}. Give "
                "this code only outrigger.torch.dense_parameters(model). For the table, read "
                "weight[keys], set weight.data[keys], initialize with normal_, uniform_ or "
                "constant_, penalize with weight_decay, and train with outrigger.torch.Optimizer"
            )


class UnknownLength:
    """The `size(0)` of a table without `num_embeddings`. It may be passed on, but not used."""

    def __mul__(self, factor: object) -> "UnknownLength":
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError("this table has no number of rows; give it num_embeddings")

    __index__ = __int__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __eq__ = __ne__ = _refuse
    __rmul__ = __mul__
