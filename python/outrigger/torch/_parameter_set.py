"""All of an optimizer's parameters, as a job sees them."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from outrigger import _native
from outrigger._session import Session, Writes
from outrigger.torch import _row_file
from outrigger.torch._parameters import DenseParameter, Parameter, TableParameter
from outrigger.torch._tensors import CPU

_LOAD_STEP_BYTES = 16 << 20
_SKETCHED_VALUES = 4096
# Another processor, or sums in half precision, may change a gradient by a little.
_SKETCH_TOLERANCE = 0.03


class ParameterSet:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        """A parameter's place in `parameters` is the number of its table."""
        self._all = parameters
        self.dense = [it for it in parameters if isinstance(it, DenseParameter)]
        self.tables = {it.table: it for it in parameters if isinstance(it, TableParameter)}
        self._weights: list[torch.Tensor] = [it.tensor for it in self.tables.values()]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._all)

    def connect(self, session: Session) -> None:
        self._session = session
        for parameter in self:
            parameter.session = session

    def initial_pages(self) -> Iterator[Writes]:
        """The writes that give a new job the script's weights, a step's worth at a time."""
        page, size = [], 0
        for parameter in self:
            if self._session.native.continues(parameter.number):
                continue
            for write, write_size in parameter.initial_writes():
                page.append(write)
                size += write_size
                if size >= _LOAD_STEP_BYTES:
                    yield page
                    page, size = [], 0
        if page:
            yield page

    def is_edited(self) -> bool:
        return any(parameter.is_edited() for parameter in self)

    def writes(self) -> list[_native.Write]:
        """The pending changes, apart from mapped files."""
        return [write for parameter in self for write in parameter.writes()]

    def use_remote(self, dense: Sequence[DenseParameter] | None = None) -> None:
        """Drops what is pending in the tables, and pulls `dense`, or else all dense parameters."""
        for parameter in self.tables.values():
            parameter.use_remote()
        torch.autograd.graph.increment_version(self._weights)
        self._pull(self.dense if dense is None else dense)

    def refresh(self) -> None:
        """Notes that other ranks have stepped, and pulls the dense parameters that are not edited."""
        for table in self.tables:
            table.forget_copies()
        self._pull([it for it in self.dense if not it.is_edited()])

    def files(self) -> dict[int, str]:
        """The files that `load_rows` has mapped and the pservers have yet to get, by table."""
        return {it.number: str(it.file) for it in self.tables.values() if it.file}

    def map_files(self, files: Mapping[int, str]) -> None:
        for table, parameter in self.tables.items():
            if parameter.number in files:
                table.replace(*_row_file.read(Path(files[parameter.number])))

    def file_pages(self) -> Iterator[Writes]:
        loading = (it for it in self.tables.values() if it.file)
        return itertools.chain.from_iterable(it.file_pages() for it in loading)

    def summarize_gradients(self) -> tuple[str, torch.Tensor]:
        """A digest of the keys that the gradients come from, and a sketch of their values.

        For each parameter, the sketch has the norm of the gradient's first values, and projections
        of them.
        """
        digest = hashlib.sha256()
        firsts = torch.zeros(len(self._all), _SKETCHED_VALUES, dtype=torch.float64, device=CPU)
        for index, parameter in enumerate(self):
            if isinstance(parameter, DenseParameter):
                values = parameter.tensor.grad
            elif rows := parameter.gradient_rows():
                keys, values = rows.sample(math.ceil(_SKETCHED_VALUES / parameter.table.width))
                digest.update(keys.tobytes())
            else:
                continue
            if values is not None and not values.is_sparse:
                values = values.detach().flatten()[:_SKETCHED_VALUES]
                firsts[index, : len(values)] = values
        sketch = torch.cat([firsts.norm(dim=1, keepdim=True), firsts @ _projections()], dim=1)
        return digest.hexdigest(), sketch

    def _pull(self, dense: Sequence[DenseParameter]) -> None:
        if dense:
            pulled = self._session.pull([(it.number, None) for it in dense])
            for each, values in zip(dense, pulled, strict=True):
                each.take(values)


def are_alike(sketch: torch.Tensor, earlier: torch.Tensor) -> bool:
    """Whether two sketches of gradients differ by no more than rounding could."""
    return not (sketch - earlier).norm() > _SKETCH_TOLERANCE * earlier[:, 0].norm()


@functools.cache
def _projections() -> torch.Tensor:
    angles = np.arange(1.0, 1 + _SKETCHED_VALUES) ** 2
    return torch.from_numpy(np.stack([np.sin(angles), np.cos(angles)], axis=1))
