"""Rows that this process holds, in memory or in a mapped file."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._session import rows_in_page
from outrigger._tables import Init
from outrigger.torch._tensors import Floats, Keys


@dataclasses.dataclass(frozen=True)
class Initializer:
    """Gives the values of every row that is not stored."""

    init: Init
    seed: int

    def values(self, keys: Keys, width: int) -> Floats:
        return _native.initial_values(self.init, self.seed, keys, width).reshape(-1, width)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Distinct keys in rising order, and a row of values for each."""

    keys: Keys
    values: Floats
    file: Path | None = None
    """The file from which the arrays are mapped, if they are."""

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(np.empty(0, np.uint64), np.empty((0, width), np.float32))

    @classmethod
    def sort(cls, keys: Keys, values: Floats) -> Self:
        """Copies rows that may come in any order."""
        if len(keys) != len(values):
            raise UsageError(f"there are {len(keys)} keys for {len(values)} rows")
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        if (repeated := keys[1:][keys[1:] == keys[:-1]]).size:
            raise UsageError(f"the rows hold a key twice: {repeated.view(np.int64)[0]}")
        return cls(keys, values[order])

    @classmethod
    def join(cls, pages: Iterable["Rows"], width: int) -> Self:
        parts: list[Rows] = [cls.empty(width), *pages]
        keys, values = [part.keys for part in parts], [part.values for part in parts]
        return cls(np.concatenate(keys), np.concatenate(values))

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: Keys) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """Returns which of `keys` have a row here, and the positions of those rows."""
        if not len(self):
            return np.zeros(len(keys), np.bool_), np.empty(0, np.intp)
        positions = np.searchsorted(self.keys, keys).clip(max=len(self) - 1)
        is_found = self.keys[positions] == keys
        return is_found, positions[is_found]

    def copy_into(self, keys: Keys, values: Floats) -> None:
        """Overwrites `values`, which has a row for each of `keys`, with the rows that are here."""
        is_found, positions = self.find(keys)
        values[is_found] = self.values[positions]

    def updated(self, newer: "Rows") -> "Rows":
        """The rows of both, with those of `newer` where both have a key."""
        if not len(newer):
            return self
        is_kept = ~newer.find(self.keys)[0]
        keys = np.concatenate([self.keys[is_kept], newer.keys])
        return Rows.sort(keys, np.concatenate([self.values[is_kept], newer.values]))

    def pages(self) -> Iterator["Rows"]:
        step = rows_in_page(self.values.shape[1])
        for start in range(0, len(self), step):
            yield Rows(self.keys[start : start + step], self.values[start : start + step])


def overlaid(pages: Iterable[Rows], newer: Rows) -> Iterator[Rows]:
    """The pages of a table in rising order of keys, with `newer` written over them."""
    for page in pages:
        end = np.searchsorted(newer.keys, page.keys[-1], side="right")
        yield page.updated(Rows(newer.keys[:end], newer.values[:end]))
        newer = Rows(newer.keys[end:], newer.values[end:])
    yield from newer.pages()
