"""Guesses the keys of a batch's lookups, and pulls their rows before the lookups come.

A lookup uses such rows only if it has the very keys that were guessed, and the rows are those of
the present step. So a wrong guess costs time, and changes no result.
"""

import collections
import functools
from typing import TypeAlias

from outrigger import _native
from outrigger._session import Session
from outrigger.torch._batch_parts import BatchParts, Part
from outrigger.torch._table import Prefetched
from outrigger.torch._tensors import Floats, Keys

Guess: TypeAlias = tuple[int, Part]
"""A table's number, and a part of the batch with which it will be called."""

# A guess is dropped when it has been wrong for this many batches in a row.
_MAX_UNUSED = 3
# After this many batches in a row with a miss, a table's keys are searched for less and less often.
_MAX_MISSES = 8
# The most searches for one table's keys in one batch.
_MAX_SEARCHES = 64
# All guesses go into one pull, which has at most this many parts.
_MAX_GUESSES = 1024


class Prefetch:
    """The guessed lookups of one batch, with all their rows in one pull."""

    def __init__(self, session: Session, parts: BatchParts, guesses: list[Guess]) -> None:
        self._session, self.parts = session, parts
        found = [(it, keys) for it in guesses if (keys := parts.keys_in(it[1])) is not None]
        self.guesses = [guess for guess, _ in found]
        # For each guess that has been right, the session's version when a lookup last took its rows.
        self._taken_at: dict[int, int] = {}
        self._routed = session.native.route_many([keys for _, keys in found]) if found else []
        self._indices: dict[int, list[int]] = {}
        for index, (table, _) in enumerate(self.guesses):
            self._indices.setdefault(table, []).append(index)
        self._pull: _native.PendingPull | None = None
        # The rows that no lookup has taken, and the session's version when they were received.
        self._rows: dict[int, Floats] = {}
        self._version: int | None = None

    def start(self, *, ahead: bool) -> None:
        """Starts the pull, for the next step if `ahead`."""
        if self.guesses:
            wanted = [(it[0], keys) for it, keys in zip(self.guesses, self._routed, strict=True)]
            self._pull = self._session.call(self._session.native.start_pull, wanted, ahead)

    def start_unless_started(self) -> None:
        """Makes sure that a pull of the present step is under way."""
        if not (self._pull and self._session.native.can_wait(self._pull)):
            self.start(ahead=False)

    def index_of(self, table: int, keys: Keys) -> int | None:
        """Which guess has these keys, if any."""
        for index in self._indices.get(table, ()):
            if self._routed[index].matches(keys):
                return index
        return None

    def take(self, index: int) -> Prefetched | None:
        """A guess's rows at the present step, unless an earlier lookup has taken those."""
        if self._taken_at.get(index) == self._session.version:
            return None
        self._taken_at[index] = self._session.version
        return self._routed[index], functools.partial(self._wait_for, index)

    def is_used(self, index: int) -> bool:
        return index in self._taken_at

    def is_all_used(self) -> bool:
        return len(self._taken_at) == len(self.guesses)

    def _wait_for(self, index: int) -> Floats:
        session = self._session
        if self._version != session.version:
            self.start_unless_started()
            assert self._pull
            self._rows = dict(enumerate(session.call(session.native.wait_for_distinct, self._pull)))
            self._pull, self._version = None, session.version
        return self._rows.pop(index)


class Guesses:
    """Learns, over one loop, which parts of a batch each table is called with."""

    def __init__(self) -> None:
        # For each guess, the batches in a row in which no lookup has had its keys.
        self._unused: dict[Guess, int] = {}
        # For each table, the batches in a row in which a lookup has not been guessed.
        self._misses: dict[int, int] = {}
        # For each table, the lookups in the present batch that were not guessed.
        self._missed: collections.Counter[int] = collections.Counter()

    def all(self) -> list[Guess]:
        return list(self._unused)

    def learn(self, table: int, keys: Keys, parts: BatchParts) -> None:
        """Notes a lookup that was not guessed, and searches the batch for its keys."""
        if not len(keys):
            return
        self._missed[table] += 1
        misses = self._misses.get(table, 0)
        is_due = misses < _MAX_MISSES or misses.bit_count() == 1
        may_search = self._missed[table] <= _MAX_SEARCHES and len(self._unused) < _MAX_GUESSES
        if is_due and may_search and (part := parts.find(keys)):
            self._unused.setdefault((table, part), 0)

    def end_batch(self, prefetch: Prefetch) -> list[int]:
        """Counts a batch's hits and misses. Returns the tables that have just missed too often."""
        if prefetch.is_all_used() and not (
            self._missed or self._misses or any(self._unused.values())
        ):
            return []
        for index, guess in enumerate(prefetch.guesses):
            if prefetch.is_used(index):
                self._unused[guess] = 0
                if guess[0] not in self._missed:
                    self._misses.pop(guess[0], None)
            elif guess in self._unused:
                self._unused[guess] += 1
                if self._unused[guess] == _MAX_UNUSED:
                    del self._unused[guess]
        missed, self._missed = self._missed, collections.Counter()
        for table in missed:
            self._misses[table] = self._misses.get(table, 0) + 1
        return [table for table in missed if self._misses[table] == _MAX_MISSES]
