"""Keeps each of an optimizer's parameters in step with its table on the pservers.

A script may change a parameter or its optimizer state at any time. Such a change is *pending* until
it travels as a write with the next push, where the pservers apply it before the gradients.
"""

import copy
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._options import copy_limit
from outrigger._session import Session
from outrigger._tables import SGD, Adagrad, Dense, OptimizerSpec, Sparse, Table
from outrigger.torch import _optimizer_state
from outrigger.torch._gradient import rows_of
from outrigger.torch._optimizer_state import Entries
from outrigger.torch._rows import Rows
from outrigger.torch._sparse_rows import PackedRows, SparseRows
from outrigger.torch._table import SMALL_BYTES, USE_FILES
from outrigger.torch._tensors import Floats, Keys, moved, staged_values, values_of
from outrigger.torch._weight import Weight


class _Parameter:
    """What dense parameters and tables have in common."""

    session: Session
    declared: Table

    def __init__(self, tensor: torch.Tensor, name: str, number: int, spec: OptimizerSpec) -> None:
        self.tensor, self.name, self.number, self.spec = tensor, name, number, spec
        self.pending_state: Entries | None = None

    def declare_as(self, earlier: "_Parameter") -> None:
        """Takes an earlier optimizer's table. This one's numbers then travel with each push."""
        self.declared, self.spec = earlier.declared, earlier.spec

    def _write(self, keys: Keys | None, values: Floats) -> _native.Write:
        if not np.isfinite(values).all():
            raise UsageError(f"the values of {self.name!r} are not all finite")
        return self.session.native.write(self.number, keys, values.reshape(-1))


class DenseParameter(_Parameter):
    """A plain parameter, which is pulled whole after each step."""

    def __init__(self, tensor: torch.Tensor, name: str, number: int, spec: OptimizerSpec) -> None:
        super().__init__(tensor, name, number, spec)
        self._shape = tensor.shape
        self._given: Floats | None = values_of(tensor).copy()
        # The parameter as the pservers have it. An edit through `data` shows in nothing else.
        self._remote: torch.Tensor | None = None
        self.declared = Dense(tuple(self._shape), spec)

    def initial_writes(self) -> Iterator[tuple[_native.Write, int]]:
        assert self._given is not None
        yield self._write(None, self._given), self._given.nbytes

    def forget_given(self) -> None:
        self._given = None

    def go_back_to_given(self, job_seed: int) -> None:
        assert self._given is not None
        self.tensor.detach().copy_(torch.from_numpy(self._given))

    def is_edited(self) -> bool:
        tensor, remote = self.tensor.detach(), self._remote
        if tensor.shape != self._shape:
            raise UsageError(f"{self.name!r} has changed its shape; make a second Optimizer for it")
        return remote is None or not torch.equal(tensor, remote.to(tensor))

    def writes(self) -> list[_native.Write]:
        writes = [self._write(None, values_of(self.tensor))] if self.is_edited() else []
        if self.pending_state is not None:
            writes += _optimizer_state.write_dense(
                self.session, self.number, self.spec, self._shape.numel(), self.pending_state
            )
        return writes

    def gradient(self, spec: OptimizerSpec) -> _native.Gradient | None:
        gradient = self.tensor.grad
        if gradient is None:
            return None
        return self.session.gradient(self.number, staged_values(gradient))

    def take(self, pulled: Floats) -> None:
        values = torch.from_numpy(pulled).view(self._shape)
        self._remote = moved(values, self.tensor.device, self.tensor.dtype)
        with torch.no_grad():
            self.tensor.copy_(self._remote)
        self.pending_state = None

    def state(self) -> Entries:
        if self.pending_state is not None:
            return copy.deepcopy(self.pending_state)
        return _optimizer_state.read_dense(self.session, self.number, self.spec, self._shape)

    def check_state(self, entries: Entries) -> None:
        _optimizer_state.check(entries, self.spec, tuple(self._shape), self.name)


class TableParameter(_Parameter):
    """An embedding's weight."""

    tensor: Weight

    def __init__(self, tensor: Weight, name: str, number: int, spec: OptimizerSpec) -> None:
        super().__init__(tensor, name, number, spec)
        if not tensor.is_whole:
            raise UsageError(f"{name!r} is a view of an embedding's weight; give the weight itself")
        self.table = table = tensor.table
        table.apply_state_dict_edits()
        self._given: tuple[Rows | None, Rows] | None = (table.local, table.edits)
        self._init, self._seed = table.init, table.seed
        self._moves_every_row(spec)
        self.declared = Sparse(
            table.width,
            self.spec,
            init=self._init,
            admit_after=table.admit_after,
            evict_after=table.evict_after,
        )

    def initial_writes(self) -> Iterator[tuple[_native.Write, int]]:
        assert self._given is not None
        local, edits = self._given
        if local is None:
            raise self.table.unavailable_error()
        if self._seed is not None:
            yield self.session.native.reset(self.number, False, (self._init, self._seed)), 0
        for page in itertools.chain(local.pages(), edits.pages()):
            yield self._write(page.keys, page.values), page.values.nbytes

    def forget_given(self) -> None:
        self._given = None

    def go_back_to_given(self, job_seed: int) -> None:
        assert self._given is not None
        local, edits = self._given
        if local is not None:
            seed = _native.initial_seed(job_seed, self.name) if self._seed is None else self._seed
            self.table.restore(local, edits, self._init, seed)

    def restore_table(self) -> None:
        """Leaves the table as it was, after the job could not be joined."""
        assert self._given is not None
        self.table.local, self.table.edits = self._given

    @property
    def file(self) -> Path | None:
        """The mapped file whose rows have yet to replace those on the pservers."""
        return None if self.table.local is None else self.table.local.file

    def forget_file(self) -> None:
        """Notes that the pservers have the file's rows. Later edits are still pending."""
        if self.file:
            edits = self.table.edits
            self.use_remote()
            self.table.edits = edits

    def is_edited(self) -> bool:
        self.table.apply_state_dict_edits()
        return self.table.local is not None or len(self.table.edits) > 0

    @property
    def has_state(self) -> bool:
        return bool(_optimizer_state.initial_state(self.spec)) or not self.table.keeps_every_row

    def check_replace(self, rows: Rows) -> None:
        """Refuses a replacement for which this process would have to list too many stored keys."""
        table = self.table
        needs_keys = self.has_state and len(rows) != table.length and not self.session.is_done
        if needs_keys and table.remote_bytes() > copy_limit():
            raise UsageError(f"{self.name!r} has too many rows to be replaced at once; {USE_FILES}")

    def writes(self) -> list[_native.Write]:
        table, native = self.table, self.session.native
        table.apply_state_dict_edits()
        if self.file:
            return []
        if self.pending_state is not None and self.has_state:
            return _optimizer_state.write_table(
                self.session, self.number, self.spec, table, self.pending_state
            )
        if table.local is None:
            return [self._write(table.edits.keys, table.edits.values)] if len(table.edits) else []

        rows, initializer = table.local.updated(table.edits), table.initializer()
        writes = [self._write(rows.keys, rows.values)]
        if len(rows) == table.length:
            return writes
        if self.has_state:
            # As in PyTorch, new weights leave the optimizer's state as it is. So the other stored
            # rows stay, and go back to the values of a key without a row.
            stored = Rows.join(table.remote_pages(), table.width).keys
            others = stored[~rows.find(stored)[0]]
            writes.append(self._write(others, table.read(others)))
        reset = native.reset(self.number, not self.has_state, (initializer.init, initializer.seed))
        return [reset, *writes]

    def file_pages(self) -> Iterator[list[_native.Write]]:
        """The writes that replace the table with its mapped file, a step's worth at a time."""
        table, is_sender = self.table, self.session.rank == 0
        assert table.local is not None
        initializer = table.initializer()
        reset = self.session.native.reset(self.number, True, (initializer.init, initializer.seed))
        no_keys, no_values = np.empty(0, np.uint64), np.empty(0, np.float32)
        yield [reset, self.session.native.write(self.number, no_keys, no_values, updates=0)]
        for page in table.local.pages():
            yield [self._write(page.keys, page.values)] if is_sender else []

    def gradient_rows(self) -> SparseRows | None:
        """The gradient that this rank would push. Under DDP, that may be its own, and not the mean."""
        with torch._C.DisableTorchFunctionSubclass():
            gradient = self.tensor.grad
        if gradient is None:
            return None
        rows = rows_of(gradient, self.table.length)
        return rows.own or rows

    def gradient(self, spec: OptimizerSpec) -> _native.Gradient | None:
        rows, native = self.gradient_rows(), self.session.native
        if rows is None:
            return None
        moves_every_row = self._moves_every_row(spec)
        is_packed = isinstance(rows, PackedRows) and rows.session is self.session
        if is_packed and not moves_every_row and (parts := rows.parts):  # type: ignore[attr-defined]
            return parts[0] if len(parts) == 1 else native.add(parts)
        if rows.length is not None and not rows.has_zero_fill():
            if not rows.fits_dense:
                raise UsageError(
                    f"the gradient of {self.name!r} is not zero in the rows that no lookup used, "
                    "which are too many to update; change only grad.values()"
                )
            rows.densify()
        elif rows.length is None and not len(rows.used_keys) and not rows.has_zero_fill():
            raise UsageError(
                f"the gradient of {self.name!r} is the same for every key, and comes from no lookup; "
                "set its rows with weight.grad[keys] = rows"
            )
        if moves_every_row:
            rows.densify()
            keys, values = rows.keys, rows.values
        else:
            keys, values = rows.rows_to_push()
        return native.gradient(native.route(keys), staged_values(values).reshape(-1))

    def state(self) -> Entries:
        if self.pending_state is not None:
            return copy.deepcopy(self.pending_state)
        return _optimizer_state.read_table(self.session, self.number, self.spec, self.table)

    def check_state(self, entries: Entries) -> None:
        width = _optimizer_state.state_width(self.spec, self.table.width)
        if self.file and entries and self.has_state:
            raise UsageError(
                f"load_rows() starts the optimizer state of {self.name!r} afresh; "
                "load both from state_dict() instead"
            )
        _optimizer_state.check(entries, self.spec, (-1, width), self.name)
        if self.has_state and self.table.local is None and self.table.remote_bytes() > copy_limit():
            raise UsageError(
                f"{self.name!r} has too many rows for its optimizer state to be replaced; "
                "load_rows(path) starts that state afresh, or raise OUTRIGGER_COPY_LIMIT"
            )

    def use_remote(self) -> None:
        self.table.use_remote()
        self.pending_state = None

    def _moves_every_row(self, spec: OptimizerSpec) -> bool:
        """Whether PyTorch's optimizer of this name would also move the rows that a step did not use."""
        table = self.table
        if table.length is None:
            return False
        has_momentum = isinstance(spec, SGD) and spec.momentum
        decays = spec.weight_decay and not table.is_sparse and isinstance(spec, SGD | Adagrad)
        if not (has_momentum or decays) or not table.keeps_every_row:
            return False
        if not table.is_small:
            remedy = "leave out num_embeddings" if has_momentum else "give the layer sparse=True"
            raise UsageError(
                f"with {'momentum' if has_momentum else 'weight_decay'}, PyTorch moves every row of "
                f"{self.name!r} in each step, which is done here for at most {SMALL_BYTES >> 20} MiB; "
                f"{remedy}, and only the rows that a step has used will move"
            )
        return True


Parameter = DenseParameter | TableParameter
