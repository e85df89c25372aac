"""Converts the optimizer state on the pservers to and from the entries of a `state_dict`.

The entries have the names of PyTorch's optimizers. Those of a table have a row for each of its
`keys`, and also hold its last-update stamps and admission counters.
"""

from typing import Any, TypeAlias

import numpy as np
import torch

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._options import copy_limit
from outrigger._session import Session
from outrigger._tables import FTRL, SGD, Adagrad, Adam, OptimizerSpec, RowWiseAdagrad
from outrigger.torch._rows import Rows
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import Floats, first_keys, key_tensor, keys_of, values_of

Entries: TypeAlias = dict[str, Any]
"""One parameter's optimizer state. If it is empty, the state is that of a new optimizer."""

# A stamp takes the place of this many values.
_STAMP_WIDTH = 2


def initial_state(spec: OptimizerSpec) -> dict[str, float]:
    """The name and the initial value of each array of state, in the pservers' order."""
    match spec:
        case SGD():
            return {"momentum_buffer": 0.0} if spec.momentum else {}
        case Adagrad() | RowWiseAdagrad():
            return {"sum": spec.initial_accumulator_value}
        case Adam():
            return {"exp_avg": 0.0, "exp_avg_sq": 0.0}
        case FTRL():
            return {"z": 0.0, "n": 0.0}


def check(entries: Entries, spec: OptimizerSpec, shape: tuple[int, ...], name: str) -> None:
    """Refuses the state of another optimizer or parameter. A length of -1 in `shape` is any."""
    for array in initial_state(spec) if entries else ():
        given = entries.get(array)
        found = tuple(given.shape) if isinstance(given, torch.Tensor) else ()
        if (
            given is None
            or len(found) != len(shape)
            or any(length not in (-1, other) for length, other in zip(shape, found, strict=True))
        ):
            raise UsageError(
                f"the state of {name!r} has no {array!r} of the shape {shape}; load the state of the "
                "same kind of optimizer, for the same model"
            )


def read_dense(session: Session, number: int, spec: OptimizerSpec, shape: torch.Size) -> Entries:
    arrays = session.call(session.native.dense_state, number)
    named = zip(initial_state(spec), arrays, strict=True)
    return _step(session, number) | {name: torch.tensor(it).view(shape) for name, it in named}


def write_dense(
    session: Session, number: int, spec: OptimizerSpec, size: int, entries: Entries
) -> list[_native.Write]:
    writes = []
    contents: tuple[_native.Content, ...] = ("first_state", "second_state")
    for (name, initial), content in zip(initial_state(spec).items(), contents, strict=False):
        values = values_of(entries[name]) if entries else np.full(size, initial, np.float32)
        updates = int(entries.get("step", 0))
        writes.append(session.native.write(number, None, values.reshape(-1), content, updates))
    return writes


def state_width(spec: OptimizerSpec, width: int) -> int:
    """The values that one array of state has for each row."""
    return 1 if isinstance(spec, RowWiseAdagrad) else width


def read_table(
    session: Session, number: int, spec: OptimizerSpec, table: EmbeddingTable
) -> Entries:
    names, width = list(initial_state(spec)), state_width(spec, table.width)
    if not names and table.keeps_every_row:
        return _step(session, number)
    if (size := table.remote_bytes()) > copy_limit():
        raise UsageError(
            f"the optimizer's state_dict() would copy the state of {size} bytes of rows, and the "
            f"limit is {copy_limit()}; the pservers' checkpoints hold it, so resume from those or "
            "start from them with init_model_path, or raise OUTRIGGER_COPY_LIMIT"
        )

    def read(content: "_native.Content", row_width: int) -> Rows:
        return Rows.join((Rows(*page) for page in session.rows(number, content)), row_width)

    start = _STAMP_WIDTH + table.width
    rows = read("whole_rows", start + len(names) * width)
    entries = _step(session, number) | {"keys": key_tensor(rows.keys)}
    for index, name in enumerate(names):
        entries[name] = torch.tensor(rows.values[:, start + index * width :][:, :width])
    if not table.keeps_every_row:
        counters = read("counters", _STAMP_WIDTH)
        entries["stamps"] = _stamps(rows.values)
        entries["counter_keys"] = key_tensor(counters.keys)
        entries["counters"] = _stamps(counters.values)
    return entries


def write_table(
    session: Session, number: int, spec: OptimizerSpec, table: EmbeddingTable, entries: Entries
) -> list[_native.Write]:
    """Writes all of a table anew: the weights that it has now, with the state in `entries`."""
    initial, width = initial_state(spec), state_width(spec, table.width)
    if "keys" in entries:
        given = keys_of(entries["keys"])
    else:
        # PyTorch's own optimizers have state for every row.
        given = first_keys(max((len(entries[name]) for name in initial if entries), default=0))
    keys = table.stored("replacing the optimizer's state").keys
    if table.keeps_every_row:
        keys = np.union1d(keys, given)

    def column(name: str, values: Floats, default: float) -> Floats:
        filled = np.full((len(keys), values.shape[1]), default, np.float32)
        if name in entries:
            Rows.sort(given, values).copy_into(keys, filled)
        return filled

    stamps = entries.get("stamps", torch.empty(0, dtype=torch.int64))
    columns = [column("stamps", _stamp_values(stamps), 0), table.read(keys)]
    for name, default in initial.items():
        array = entries[name] if entries else torch.empty(0, width)
        columns.append(column(name, values_of(array), default))
    native, initializer = session.native, table.initializer()
    rows, updates = np.concatenate(columns, axis=1).reshape(-1), int(entries.get("step", 0))
    writes = [
        native.reset(number, True, (initializer.init, initializer.seed)),
        native.write(number, keys, rows, "whole_rows", updates),
    ]
    if "counters" in entries and table.admit_after > 1:
        counted = keys_of(entries["counter_keys"])
        is_waiting = ~np.isin(counted, keys)
        counters = _stamp_values(entries["counters"])[is_waiting].reshape(-1)
        writes.append(native.write(number, counted[is_waiting], counters, "counters"))
    return writes


def _step(session: Session, number: int) -> Entries:
    updates = session.call(session.native.updates, number)
    return {"step": torch.tensor(updates, dtype=torch.float64, device="cpu")}


def _stamps(values: Floats) -> torch.Tensor:
    return torch.from_numpy(values[:, :_STAMP_WIDTH].copy().reshape(-1).view(np.int64))


def _stamp_values(stamps: torch.Tensor) -> Floats:
    return keys_of(stamps).view(np.float32).reshape(-1, _STAMP_WIDTH)
