"""A table's entries in a `state_dict`.

A table that fits in one tensor has the entry `weight`, as PyTorch's layers do. In any other,
that entry is empty, and it has
`weight_keys` and `weight_rows` for its stored rows, and `weight_initializer` for all the others.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from outrigger._errors import UsageError
from outrigger.torch import _row_file
from outrigger.torch._rows import Rows
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import first_keys, key_tensor, keys_of, values_of
from outrigger.torch._weight import Weight
from outrigger.torch._wrappers import Args, Kwargs, LiveTensor, call_with, instances

SPARSE_NAMES = ("weight_keys", "weight_rows", "weight_initializer")

_left_out: contextvars.ContextVar[Collection[EmbeddingTable]] = contextvars.ContextVar(
    "left_out", default=()
)
# Each table's entries, for as long as a script holds one of them.
_entries: weakref.WeakValueDictionary[int, "_Entries"] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def leaving_out(tables: Collection[EmbeddingTable]) -> Iterator[None]:
    """Makes `state_dict` and `load_state_dict` pass over these tables."""
    token = _left_out.set(tables)
    try:
        yield
    finally:
        _left_out.reset(token)


def is_left_out(table: EmbeddingTable) -> bool:
    return table in _left_out.get()


def save(weight: Weight) -> dict[str, torch.Tensor]:
    table = weight.table
    table.check_copy()
    entries = _entries.get(id(table))
    if entries is None or entries.placement != weight.placement:
        entries = _entries[id(table)] = _Entries(table, weight.placement)
    return {name: entries.wrap(name) for name in entries.tensors()}


def load(weight: Weight, entries: Mapping[str, Any]) -> None:
    """Replaces the table's rows with the entries that `save` or a PyTorch layer has made."""
    table = weight.table
    if "weight_keys" not in entries:
        values = entries["weight"]
        if values.shape == (0, table.width):
            raise UsageError(
                "this state has an empty weight, and none of the table's rows; keep the entries "
                f"{SPARSE_NAMES} with it or, if an earlier release saved it, delete it, load with "
                "strict=False, and get the rows with init_model_path"
            )
        if isinstance(values, Weight) and not values.table.fits_dense:
            weight.detach().copy_(values)
            return
        rows = Rows(first_keys(len(values)), values_of(values.detach().clone()))
        table.replace(rows, None if len(rows) == table.length else table.initializer())
        return
    keys, values, numbers = (entries[name] for name in SPARSE_NAMES)
    try:
        if keys.dtype != torch.int64 or numbers.dtype != torch.int64:
            raise ValueError("its keys and its initializer must stay int64")
        initializer = _row_file.decode(numbers.tolist())
    except ValueError as problem:
        raise UsageError(
            f"cannot load this table: {problem}; change only its rows, and mix only rows with equal keys"
        ) from None
    table.replace(Rows.sort(keys_of(keys), values_of(values)), initializer)


class _Entries:
    """Keeps a table's entries and the table in step, as if they shared their memory.

    In PyTorch, a `state_dict` follows its model's training, and an edit to it changes the model.
    """

    def __init__(self, table: EmbeddingTable, placement: tuple[torch.device, torch.dtype]) -> None:
        self._table, self.placement = table, placement
        self._tensors: dict[str, torch.Tensor] = {}
        # The table's version when the tensors were read, and the tensors' own versions then.
        self._version = -1
        self._tensor_versions: list[int] = []

    def wrap(self, name: str) -> "SavedTensor":
        with torch.inference_mode(False):
            saved = self._tensors[name].as_subclass(SavedTensor)
        saved.entries, saved.entry = self, name
        return saved

    def tensors(self) -> dict[str, torch.Tensor]:
        table = self._table
        table.apply_state_dict_edits()
        if self._version != table.version:
            # A tensor that is made in inference mode does not count its edits.
            with torch.inference_mode(False):
                self._tensors = self._read()
            self._note_versions()
        table.before_use = self._take_edits
        return self._tensors

    def _read(self) -> dict[str, torch.Tensor]:
        table, (device, dtype) = self._table, self.placement
        if table.fits_dense and table.keeps_every_row:
            return {"weight": torch.from_numpy(table.dense()).to(device, dtype)}
        rows = table.stored("state_dict()")
        return {
            # A script that picks entries by the parameters' names gets only this, which is refused.
            "weight": torch.empty(0, table.width, device="cpu"),
            "weight_keys": key_tensor(rows.keys),
            "weight_rows": torch.from_numpy(rows.values),
            "weight_initializer": torch.tensor(_row_file.encode(table.initializer()), device="cpu"),
        }

    def _note_versions(self) -> None:
        self._version = self._table.version
        self._tensor_versions = [tensor._version for tensor in self._tensors.values()]

    def _take_edits(self) -> None:
        table, tensors = self._table, self._tensors
        if self._tensor_versions == [tensor._version for tensor in tensors.values()]:
            return
        was_current = self._version == table.version
        self._note_versions()
        if not was_current:
            self._version = -1
            return
        if "weight_keys" not in tensors:
            table.replace(Rows(first_keys(len(tensors["weight"])), values_of(tensors["weight"])))
        else:
            stored = table.stored("an edit of state_dict()")
            initializer = table.initializer()
            if not torch.equal(tensors["weight_keys"], key_tensor(stored.keys)) or (
                tensors["weight_initializer"].tolist() != _row_file.encode(initializer)
            ):
                self._version = -1
                raise UsageError(
                    "the keys or the initializer in a table's state_dict were changed in place; "
                    "change only tensors of floating point, and only between tables with equal keys"
                )
            table.replace(Rows(stored.keys, values_of(tensors["weight_rows"])), initializer)
        self._version = table.version


class SavedTensor(LiveTensor):
    """An entry of a table in a `state_dict`. Its copies and its pickle are plain tensors."""

    entries: _Entries
    entry: str

    def current(self) -> torch.Tensor:
        return self.entries.tensors()[self.entry]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.current().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.current().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        saved = instances(SavedTensor, args, kwargs)
        if func in (torch.Tensor.detach, torch.Tensor.data.__get__):  # type: ignore[attr-defined]
            return args[0]
        if func is torch.Tensor.__getitem__ and saved[0].entry == "weight" and not saved[0].numel():
            raise UsageError("this table's rows are in other entries; index its weight by key")
        result = call_with(func, SavedTensor, SavedTensor.current, args, kwargs or {})
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            # Writes to an array would go unseen.
            result.flags.writeable = False
        # An operation that returns its argument, such as `cpu()` or `mul_()`, keeps it live.
        return next((it for it in saved if result is it.current()), result)
