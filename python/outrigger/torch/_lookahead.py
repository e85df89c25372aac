"""The loops of `Optimizer.lookahead`, which pull a batch's rows while the one before is computed.

Between two iterations, a loop draws the batch after the one that is due, and starts the pull of its
guessed keys. `_drawing` says when a batch may be drawn early, and `_prefetch` makes the guesses.
"""

import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._session import Session
from outrigger.torch import _generators, _search
from outrigger.torch._batch_parts import BatchParts
from outrigger.torch._checkpoints import Checkpoints
from outrigger.torch._drawing import Drawer, EarlyBatch, iterators_in
from outrigger.torch._prefetch import Guesses, Prefetch
from outrigger.torch._table import Prefetched
from outrigger.torch._tensors import Keys

T = TypeVar("T")

_SAME_ITERATOR = (
    "give both the very same iterator, as in enumerate(lookahead(iterator)), or end the loop with "
    "lookahead(itertools.islice(iterator, n))"
)


class Lookahead:
    """All of one job's loops that look ahead. It is the `Script` of their drawers."""

    def __init__(self, session: Session, checkpoints: Checkpoints) -> None:
        self.session, self._checkpoints = session, checkpoints
        self.generators: Mapping[str, _generators.Generator] = checkpoints.script.generators
        # Counts the script's lookups, and the times that it has asked for the job's steps.
        self.uses = 0
        # The loops that are under way, with the innermost first.
        self._loops: list[_Loop] = []
        # The iterators whose loops were broken off, each with the batch that had been drawn early.
        self._leftovers: list[tuple[object, EarlyBatch]] = []
        # The loaders whose persistent workers have loaded a batch that no loop has taken.
        self._overdrawn: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reported: set[str] = set()
        self._all_generators: Mapping[str, _generators.Generator] | None = None

    def take(self, table: int, keys: Keys) -> Prefetched | None:
        """A lookup's rows, if a loop has started their pull."""
        self.uses += 1
        if not self._loops:
            return None
        for loop in self._loops:
            if loop.current and (index := loop.current.index_of(table, keys)) is not None:
                return loop.current.take(index)
        for loop in self._loops:
            if loop.current:
                loop.guesses.learn(table, keys, loop.current.parts)
        return None

    def run(
        self, source: Iterable[T], items: Iterator[T], keys: Callable[[T], object] | None
    ) -> Generator[T, None, None]:
        """Loops over `items`, which is the iterator of `source`."""
        has_workers = getattr(source, "persistent_workers", False)
        if has_workers and source in self._overdrawn:
            raise UsageError(
                "the last lookahead() over this loader was broken off, so its persistent workers have "
                "loaded one batch more, which moves their random generators on; turn "
                "persistent_workers off, or write lookahead(itertools.islice(loader, n))"
            )
        self._check_for_lost_batch(items)
        drawer = Drawer(self, source, items)
        drawer.early = next((early for it, early in self._leftovers if it is items), None)
        self._leftovers = [it for it in self._leftovers if it[0] is not items]
        loop = _Loop(self, drawer, keys)
        self._loops.insert(0, loop)
        try:
            while True:
                try:
                    batch = loop.next_batch()
                except StopIteration:
                    return
                yield batch
        finally:
            if loop in self._loops:
                self._loops.remove(loop)
                if drawer.early and not has_workers and _outlives_loop(items, source):
                    self._leftovers.append((items, drawer.early))
                elif drawer.early and drawer.early.error:
                    # Its traceback is part of a cycle, which would keep the loader alive.
                    drawer.early.error = None
                elif drawer.early and has_workers:
                    self._overdrawn.add(source)

    def _check_for_lost_batch(self, items: object) -> None:
        """Objects to a loop that would skip the batch which an earlier loop has drawn early."""
        for earlier, early in self._leftovers:
            if earlier is items or isinstance(early.error, StopIteration):
                continue
            if _share_an_iterator(iterators_in(earlier), iterators_in(items)):
                raise UsageError(
                    "an earlier lookahead() was broken off after it had drawn one more batch from the "
                    f"iterator that this one draws from, so that batch would be lost; {_SAME_ITERATOR}"
                )
            if _share_an_iterator(_search.near(earlier), _search.near(items)):
                warnings.warn(
                    "an earlier lookahead() was broken off after it had drawn one more batch; if this "
                    f"one goes on with the same stream, that batch is lost; {_SAME_ITERATOR}",
                    stacklevel=3,
                )

    def after_step(self) -> None:
        if self._leftovers:
            self._leftovers = [it for it in self._leftovers if _is_held(iterators_in(it[0]))]
        if self._leftovers:
            self.report(
                "a loop over lookahead() was broken off after it had drawn one more batch from its "
                "iterator; only another lookahead() over the same iterator gets that batch"
            )

    def reset(self) -> None:
        """Forgets all loops, since the script starts again or has left the job."""
        self._loops, self._leftovers = [], []
        self._overdrawn.clear()

    def all_generators(self) -> Mapping[str, _generators.Generator]:
        if self._all_generators is None:
            self._all_generators = _search.all_generators()
        return self._all_generators

    def activity(self) -> object:
        levels = self._checkpoints.loops.levels
        return self.uses, [(len(it.ended), it.loop and it.loop.taken) for it in levels]

    def kept(self) -> object:
        return self._checkpoints.script.kept_values()

    def report(self, line: str) -> None:
        if line not in self._reported:
            self._reported.add(line)
            _native.info(line)

    def report_misses(self, table: int) -> None:
        if "misses" not in self._reported:
            self._reported.add("misses")
            _native.info(
                f"lookahead() keeps missing keys of {self.session.names[table]!r}, so those lookups "
                "wait for their rows; if the script computes them from the batch, give keys="
            )


class Batches(Generic[T]):
    """What `Optimizer.lookahead` returns. It can be looped over as often as its source."""

    def __init__(
        self, lookahead: Lookahead, source: Iterable[T], keys: Callable[[T], object] | None
    ) -> None:
        self._lookahead, self.__wrapped__, self._keys = lookahead, source, keys

    def __iter__(self) -> Iterator[T]:
        return self._lookahead.run(self.__wrapped__, iter(self.__wrapped__), self._keys)

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)


class _Loop:
    def __init__(
        self, lookahead: Lookahead, drawer: Drawer, keys: Callable[[Any], object] | None
    ) -> None:
        self._lookahead, self._session = lookahead, lookahead.session
        self._drawer, self._keys = drawer, keys
        self.guesses = Guesses()
        self._batch: object = None
        # The pulls for the batch that the script has, and for the one that was drawn early.
        self.current: Prefetch | None = None
        self._upcoming: Prefetch | None = None
        self._rhythm = _Rhythm(self._session.steps)
        # The session's version at the last pull ahead.
        self._pulled_ahead_at: int | None = None

    def next_batch(self) -> Any:
        if self.current:
            for table in self.guesses.end_batch(self.current):
                self._lookahead.report_misses(table)
            self._rhythm.end_iteration(self._session.steps)
        current, self.current, self._upcoming = self._upcoming, None, None
        guesses = self.guesses.all()
        self._batch = self._drawer.draw(self._batch, is_watched=bool(guesses))
        if not self._session.is_usable:
            return self._batch
        current = current or Prefetch(self._session, self._parts_of(self._batch), guesses)
        current.start_unless_started()
        if guesses and self._drawer.may_draw_early:
            early = self._drawer.draw_early()
            if not early.error:
                self._upcoming = Prefetch(self._session, self._parts_of(early.batch), guesses)
                self._start(self._upcoming)
        self.current = current
        return self._batch

    def _parts_of(self, batch: object) -> BatchParts:
        return BatchParts(self._keys(batch) if self._keys else batch)

    def _start(self, upcoming: Prefetch) -> None:
        """Starts the pull of the batch after this one, for the step at which it is expected."""
        session, steps = self._session, self._rhythm.expected_steps()
        if steps == 0:
            upcoming.start(ahead=False)
        # Before a checkpoint there is a filler step, so the batch is then two steps away.
        elif steps == 1 and not (
            self._pulled_ahead_at == session.version
            or session.is_done
            or session.native.needs_state()
        ):
            upcoming.start(ahead=True)
            self._pulled_ahead_at = session.version


class _Rhythm:
    """Expects a loop to step as it did before: after each batch, after every few, or never."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        # The iterations that the last step took, and the steps that the last of those made.
        self._period = self._steps_at_once = 0
        self._iterations_since_step = 0

    def end_iteration(self, steps: int) -> None:
        self._iterations_since_step += 1
        if steps != self._steps:
            self._period, self._steps_at_once = self._iterations_since_step, steps - self._steps
            self._steps, self._iterations_since_step = steps, 0

    def expected_steps(self) -> int:
        """The steps that the coming iteration will probably take."""
        return self._steps_at_once if self._iterations_since_step + 1 == self._period else 0


def _outlives_loop(items: object, source: object) -> bool:
    """Whether a source's iterator is the source itself, or one that the source stores."""
    return any(it is items for it in (source, *getattr(source, "__dict__", {}).values()))


def _share_an_iterator(objects: list[object], others: list[object]) -> bool:
    known = set(map(id, others))
    return any(id(it) in known and hasattr(type(it), "__next__") for it in objects)


def _is_held(iterators: list[object]) -> bool:
    """Whether the script can still reach a leftover's iterator, or one that it draws from."""
    # Otherwise each has three references: its wrapper's or the leftover's, the list's and the call's.
    return any(sys.getrefcount(iterators[index]) > 3 for index in range(len(iterators)))
