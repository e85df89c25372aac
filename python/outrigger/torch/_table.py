"""An embedding table's rows, wherever they are: on the pservers, in this process, or both."""

import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
import torch

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._options import copy_limit
from outrigger._session import Session
from outrigger._tables import Init, Normal, Uniform
from outrigger.torch import _row_file
from outrigger.torch._rows import Initializer, Rows, overlaid
from outrigger.torch._tensors import Floats, Keys, first_keys, key_tensor, keys_of, values_of

SMALL_BYTES = 32 << 20
"""A table with `num_embeddings` and at most this size gets every row when it is initialized."""

USE_FILES = "use save_rows(path) and load_rows(path), which stream, or raise OUTRIGGER_COPY_LIMIT"
_PICKLED = ("length", "width", "admit_after", "evict_after", "zero_key", "is_sparse")

Prefetched: TypeAlias = tuple[_native.Keys, Callable[[], Floats]]
"""A lookup's routed keys, and a function that waits for the rows of the distinct ones."""


class Owner(Protocol):
    """What a table asks of the optimizer that has put it on the pservers."""

    def check_copy(self) -> None:
        """Raises if the table's rows are not those that the script expects at this point."""

    def check_replace(self, table: "EmbeddingTable", rows: Rows) -> None:
        """Raises if `rows` could not replace those on the pservers."""

    def note_new_file(self) -> None:
        """Records that a mapped file has replaced a table's rows."""

    def note_lookup(self) -> None:
        """Records that rows were looked up for training."""

    def take_prefetched(self, number: int, keys: Keys) -> Prefetched | None:
        """A lookup's rows, if their pull was started early."""


@dataclasses.dataclass(frozen=True)
class Link:
    """Connects a table to its number in a job."""

    session: Session
    number: int
    owner: Owner


class EmbeddingTable:
    """The rows behind an embedding's `weight`.

    A key's row is the first that exists of: an edited row, a row of the base, and the key's initial
    values. The base is `local` if that is set, and else the table on the pservers. So a script may
    edit or replace a connected table at any time and sees the result at once. The optimizer sends
    such changes with its next push.
    """

    def __init__(
        self,
        length: int | None,
        width: int,
        admit_after: int = 1,
        evict_after: int | None = None,
    ) -> None:
        self.length, self.width = length, width
        self.admit_after, self.evict_after = admit_after, evict_after
        self.link: Link | None = None
        self.local: Rows | None = Rows.empty(width)
        self.edits = Rows.empty(width)
        self.init: Init = Normal(1.0)
        # Until something depends on the initial values, the job is left to choose their seed.
        self.seed: int | None = None
        # Without `num_embeddings`, the padding key reads as zeros until it is given a row.
        self.zero_key: int | None = None
        # Whether the layer has `sparse=True`, so that weight decay leaves unused rows alone.
        self.is_sparse = False
        # The highest key that has been looked up for training since the last step.
        self.highest_key = 0
        # Counts the changes to the rows.
        self.version = 0
        # The optimizer that last had this table.
        self.last_owner: Any = None
        # Called before each use of the rows, to take over edits to the tensors of a `state_dict`.
        self.before_use: Callable[[], None] | None = None
        self._dense: Floats | None = None

    @property
    def keeps_every_row(self) -> bool:
        return self.admit_after == 1 and self.evict_after is None

    @property
    def dense_bytes(self) -> int | None:
        return None if self.length is None else 4 * self.length * self.width

    @property
    def fits_dense(self) -> bool:
        """Whether all rows may be held as one tensor."""
        return self.dense_bytes is not None and self.dense_bytes <= copy_limit()

    @property
    def is_small(self) -> bool:
        return self.fits_dense and self.keeps_every_row and (self.dense_bytes or 0) <= SMALL_BYTES

    def check_range(self, keys: Keys) -> None:
        """Raises what PyTorch raises for a key that `num_embeddings` does not cover."""
        if self.length is not None and len(keys) and keys.max() >= self.length:
            key = keys[keys >= self.length].view(np.int64)[0]
            raise IndexError(f"index {key} is out of range for {self.length} embeddings")

    def initializer(self) -> Initializer:
        if self.local is None:
            link = self._connected()
            return Initializer(*link.session.initializer(link.number))
        if self.is_complete() or not isinstance(self.init, Normal | Uniform):
            return Initializer(self.init, self.seed or 0)
        if self.seed is None:
            self.seed = int(torch.randint(1 << 62, (), device="cpu"))
        return Initializer(self.init, self.seed)

    def read(self, keys: Keys) -> Floats:
        reading = Reading([(self, keys, None)], is_lookup=False)
        [pooling], [rows] = reading.poolings, reading.rows()
        if not pooling.is_identity():
            rows = pooling.forward(rows, self.width)
        return rows.reshape(-1, self.width)

    def write(self, keys: Keys, values: Floats) -> None:
        """Sets the rows of distinct keys."""
        self.apply_state_dict_edits()
        self.check_range(keys)
        self._set(self.local, self.edits.updated(self._checked(Rows.sort(keys, values))))

    def replace(self, rows: Rows, initializer: Initializer | None = None) -> None:
        """Replaces every row. `initializer` may be left out if `rows` has every key."""
        self.apply_state_dict_edits()
        self.check_range(rows.keys[-1:])
        if self.link and not rows.file:
            self.link.owner.check_replace(self, rows)
        if initializer:
            self.init, self.seed = initializer.init, initializer.seed
        elif self.local is None:
            self.seed = None
        self._set(self._checked(rows), Rows.empty(self.width))
        if self.link and rows.file:
            self.link.owner.note_new_file()

    def initialize(self, init: Init) -> None:
        """Replaces every row with new initial values."""
        self.replace(Rows.empty(self.width))
        self.init, self.seed = init, None

    def dense(self) -> Floats:
        """Every row of a table that `fits_dense`. The array is valid until the table changes."""
        self.apply_state_dict_edits()
        if self._dense is None:
            assert self.length is not None
            if self.local is not None and len(self.local) == self.length and not self.local.file:
                self.edits.copy_into(self.local.keys, self.local.values)
                self._dense, self.edits = self.local.values, Rows.empty(self.width)
            else:
                self._dense = self.read(first_keys(self.length))
        return self._dense

    def pages(self) -> Iterator[Rows]:
        """The stored rows, in rising order of keys."""
        self.apply_state_dict_edits()
        return overlaid(
            self.remote_pages() if self.local is None else self.local.pages(), self.edits
        )

    def remote_pages(self) -> Iterator[Rows]:
        link = self._connected()
        return (Rows(*page) for page in link.session.rows(link.number))

    def remote_bytes(self) -> int:
        link = self._connected()
        return link.session.count_rows(link.number) * (8 + 4 * self.width)

    def stored(self, purpose: str) -> Rows:
        """A copy of the stored rows. `purpose` names the caller, for the refusal of too many."""
        rows = len(self.edits) + len(self.local or ())
        size = rows * (8 + 4 * self.width) + (self.remote_bytes() if self.local is None else 0)
        if size > copy_limit():
            raise UsageError(
                f"{purpose} would copy {size} bytes of rows, and the limit is {copy_limit()}; "
                + USE_FILES
            )
        return Rows.join(self.pages(), self.width)

    def check_copy(self) -> None:
        if self.link:
            self.link.owner.check_copy()

    def copy(self) -> Self:
        """A table with the same rows, in this process."""
        self.check_copy()
        self.apply_state_dict_edits()
        initializer = self.initializer()
        other = copy.copy(self)
        other.link = other.last_owner = other.before_use = other._dense = None
        if self.local is None or not self.local.file:
            other.local, other.edits = self.stored("a copy of this table"), Rows.empty(self.width)
        other.init, other.seed = initializer.init, initializer.seed
        return other

    def pack(self) -> dict[str, Any]:
        """The table as numbers and tensors, for a pickle. The names never change."""
        self.check_copy()
        rows = self.stored("pickling this table")
        return {
            **{name: getattr(self, name) for name in _PICKLED},
            "keys": key_tensor(rows.keys),
            "rows": torch.from_numpy(rows.values),
            "initializer": _row_file.encode(self.initializer()),
        }

    @classmethod
    def unpack(cls, packed: dict[str, Any]) -> Self:
        table = cls(packed["length"], packed["width"])
        vars(table).update({name: packed[name] for name in _PICKLED})
        rows = Rows.sort(keys_of(packed["keys"]), values_of(packed["rows"]))
        table.replace(rows, _row_file.decode(packed["initializer"]))
        return table

    def is_complete(self) -> bool:
        """Whether this process holds a row for every key."""
        return self.local is not None and len(self.local) == self.length

    def use_remote(self) -> None:
        """Drops the rows in this process, now that the pservers have them or newer ones."""
        self.before_use = None
        self.local, self.highest_key = None, 0
        if len(self.edits):
            self.edits = Rows.empty(self.width)
        self.forget_copies()

    def forget_copies(self) -> None:
        self.version += 1
        self._dense = None

    def fetch_rows(self, may_spill: bool) -> None:
        """Copies the rows into this process before their job ends.

        Too many rows go into a temporary file if `may_spill`, and else stay behind.
        """
        self.apply_state_dict_edits()
        if self.local is not None:
            return
        initializer = self.initializer()
        if self.remote_bytes() <= copy_limit():
            self.local = Rows.join(self.remote_pages(), self.width)
        elif may_spill:
            with tempfile.TemporaryDirectory(prefix="outrigger-") as folder:
                _row_file.write(Path(folder, "rows"), self.remote_pages(), self.width, initializer)
                self.local, _ = _row_file.read(Path(folder, "rows"))
        self.init, self.seed = initializer.init, initializer.seed

    def restore(self, local: Rows, edits: Rows, init: Init, seed: int | None) -> None:
        """Goes back to rows that this table had before it was connected."""
        self.init, self.seed = init, seed
        self._set(local, edits)

    def unavailable_error(self) -> UsageError:
        return UsageError(
            "this table's rows stayed on the pservers when its optimizer was closed, since they "
            "were too many or the job had failed; call save_rows(path) before closing and "
            "load_rows(path) afterwards, or start a job with init_model_path"
        )

    def apply_state_dict_edits(self) -> None:
        """Applies what a script has changed in place in the tensors of a `state_dict`."""
        if self.before_use:
            self.before_use()

    def _set(self, local: Rows | None, edits: Rows) -> None:
        self.local, self.edits, self._dense = local, edits, None
        self.version += 1

    def _checked(self, rows: Rows) -> Rows:
        if rows.values.shape[1] != self.width:
            raise UsageError(f"this table has rows of {self.width}, not {rows.values.shape[1]}")
        if self.zero_key is not None and rows.find(np.array([self.zero_key], np.uint64))[0][0]:
            self.zero_key = None
        return rows

    def _connected(self) -> Link:
        if self.link is None:
            raise self.unavailable_error()
        return self.link

    def _read_local(self, local: Rows, keys: Keys) -> Floats:
        is_found, positions = local.find(keys)
        if len(positions) == len(keys):
            return local.values[positions]
        if self.admit_after > 1:
            values = np.zeros((len(keys), self.width), np.float32)
        else:
            values = self.initializer().values(keys, self.width)
        values[is_found] = local.values[positions]
        return values


class Reading:
    """Reads the rows of some batches' distinct keys, in one round trip for each job.

    Rows that were pulled ahead are waited for last, so that all else overlaps the pservers' step.
    """

    def __init__(
        self,
        wanted: Sequence[tuple[EmbeddingTable, Keys, "_native.BagOptions | None"]],
        *,
        is_lookup: bool,
    ) -> None:
        """Only a layer's lookups use rows that were pulled ahead."""
        self._wanted = wanted
        # For each table on the pservers, its routed keys, and its rows or a function that gives them.
        self._found: dict[int, tuple[_native.Keys, Floats | Callable[[], Floats]]] = {}
        pulls: dict[Session, dict[int, tuple[int, Keys]]] = {}
        for index, (table, keys, _) in enumerate(wanted):
            table.apply_state_dict_edits()
            if table.local is None:
                link = table._connected()
                if is_lookup and (prefetched := link.owner.take_prefetched(link.number, keys)):
                    self._found[index] = prefetched
                else:
                    pulls.setdefault(link.session, {})[index] = link.number, keys
        for session, requests in pulls.items():
            pulled = session.call(session.native.look_up, list(requests.values()))
            self._found.update(zip(requests, pulled, strict=True))

        self.poolings: list[_native.Pooling] = []
        for index, (table, keys, bags) in enumerate(wanted):
            found = self._found.get(index)
            pooling = found[0].pooling(bags) if found else _native.Pooling(keys, bags)
            if table.length is not None and pooling.max_key() >= table.length:
                table.check_range(keys)
            self.poolings.append(pooling)

    def rows(self) -> list[Floats]:
        """Each batch's rows, as a flat array that is the caller's own. Call this once."""
        rows = []
        for index, pooling in enumerate(self.poolings):
            table = self._wanted[index][0]
            if table.local is None:
                _, found = self._found[index]
                values = found() if callable(found) else found
            else:
                values = table._read_local(table.local, pooling.distinct()).reshape(-1)
            if len(table.edits.keys):
                table.edits.copy_into(pooling.distinct(), values.reshape(-1, table.width))
            if table.zero_key is not None:
                values.reshape(-1, table.width)[pooling.distinct() == table.zero_key] = 0
            rows.append(values)
        return rows
