"""Draws a loop's next batch early, in a way that the script cannot notice.

A loader may use what the loop's body uses too: a random generator, the model, or something in `keep`.
The order of the two then decides the result. So the first batches are drawn on time and watched, and
the later ones are drawn early only if those used nothing of the kind.

An early draw may still use a generator: one of its own, or any at the start or the end of a pass. The
generator is then put back, and moved on again when the batch is due. That is exact unless the body
has used the same generator meanwhile, which is refused.
"""

import dataclasses
import gc
import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from outrigger._errors import UsageError
from outrigger.torch import _generators, _search
from outrigger.torch._batch_parts import fingerprint
from outrigger.torch._generators import Generator, States

_WATCHED_DRAWS = 2
# Of the generators that a loader holds and has not been seen to use, this many stay watched.
_MAX_IDLE_GENERATORS = 8
_WRAPPERS = (enumerate, zip, itertools.islice, itertools.cycle)
# The iterators that run none of the script's code.
_INERT = {*_WRAPPERS, type(iter([])), type(iter(())), type(iter(range(0)))}


class Script(Protocol):
    """What drawing a batch must leave alone."""

    generators: Mapping[str, Generator]
    """The kept generators."""

    def all_generators(self) -> Mapping[str, Generator]:
        """The generators that the process had when this was first called."""

    def activity(self) -> object:
        """A value that changes when the script uses the job's tables, steps or loops."""

    def kept(self) -> object:
        """What is in `keep`, apart from models and generators."""

    def report(self, line: str) -> None:
        """Logs a line, unless it has been logged before."""


@dataclasses.dataclass
class EarlyBatch:
    """The outcome of a draw that was made early."""

    batch: Any = None
    error: Exception | None = None
    """What the draw has raised, which is `StopIteration` at the loader's end."""
    before: States = dataclasses.field(default_factory=dict)
    after: States = dataclasses.field(default_factory=dict)
    """The states, before and after the draw, of the generators that it has used."""
    generators: Mapping[str, Generator] = dataclasses.field(default_factory=dict)
    """The generators that those states name."""


class Drawer:
    """Draws the batches of one loop."""

    def __init__(self, script: Script, loader: object, items: Iterator[Any]) -> None:
        self._script, self._items = script, items
        self._generators = {**script.generators, **_generators.of_loader(loader)}
        iterators = iterators_in(items)
        for number, inner in enumerate(iterators):
            # A `DataLoader`'s iterator has this attribute.
            found = _generators.of_loader(getattr(inner, "_index_sampler", None))
            self._generators |= {f"{name} {number}": it for name, it in found.items()}
        self._draws_to_watch, self._is_barred = _WATCHED_DRAWS, False
        self._is_inert = all(type(it) in _INERT for it in iterators)
        self._unkept: _UnkeptGenerators | None = None
        self.early: EarlyBatch | None = None

    @property
    def may_draw_early(self) -> bool:
        return not (self._draws_to_watch or self._is_barred)

    def draw(self, previous: object, *, is_watched: bool) -> Any:
        """The batch that is due, as `next` gives it. `previous` is the batch before it."""
        early, self.early = self.early, None
        if early:
            return self._release(early)
        if not (is_watched and self._draws_to_watch) or self._is_barred:
            return next(self._items)
        if not (self._unkept or self._is_inert):
            self._unkept = _UnkeptGenerators(self._script, self._items, self._generators)
        states, before = _generators.get_states(self._script.generators), self._observe(previous)
        batch = self._unkept.watch_draw(self._items) if self._unkept else next(self._items)
        after = self._observe(previous)
        causes = [cause for cause in before if before[cause] != after[cause]]
        if _generators.differing(states, _generators.get_states(self._script.generators)):
            self._bar("uses a global or kept random generator, and not one of its own")
        elif causes:
            self._bar(causes[0])
        elif self._unkept and (cause := self._unkept.conflict()):
            self._bar(cause)
        self._draws_to_watch -= 1
        if self._unkept and self.may_draw_early:
            self._generators |= self._unkept.of_loader()
        return batch

    def draw_early(self) -> EarlyBatch:
        if self._is_inert:
            return self._draw_and_hold()
        before, activity = _generators.get_states(self._generators), self._script.activity()
        early = self._draw_and_hold()
        after = _generators.get_states(self._generators)
        if used := _generators.differing(before, after):
            early.before, early.after = used, _generators.differing(after, before)
            early.generators = self._generators
            _generators.set_states(used, self._generators)
        if self._script.activity() != activity:
            raise UsageError(
                "lookahead() has drawn a batch early, and the loader then used the model or the "
                "optimizer, which were a step behind; leave lookahead() out of this loop"
            )
        return early

    def _draw_and_hold(self) -> EarlyBatch:
        self.early = early = EarlyBatch()
        try:
            early.batch = next(self._items)
        except StopIteration:
            # Its traceback would keep the loader alive.
            early.error = StopIteration()
        except Exception as error:  # noqa: BLE001 - it is raised when the batch is due
            early.error = error
        return early

    def _release(self, early: EarlyBatch) -> Any:
        if early.before:
            if _generators.differing(early.before, _generators.get_states(early.generators)):
                raise UsageError(
                    "lookahead() has drawn a batch early, and both the loader and the loop's body "
                    "then used the same random generator, so the result would change; give the "
                    "loader a generator of its own, or put lookahead() around each pass over it"
                )
            _generators.set_states(early.after, early.generators)
        if early.error:
            try:
                raise early.error
            finally:
                # The error's traceback holds `early`, and that cycle would keep the loader alive.
                early.error = None
        return early.batch

    def _observe(self, previous: object) -> dict[str, object]:
        """What a draw must not change, each under the cause to report if it does."""
        return {
            "uses the model or the optimizer": self._script.activity(),
            "changes something in keep=": fingerprint(self._script.kept()),
            "overwrites its previous batch": fingerprint(previous),
        }

    def _bar(self, cause: str) -> None:
        self._is_barred = True
        self._script.report(
            f"lookahead() draws no batch early, since the loader {cause}; "
            "it only fetches each batch's rows in one round trip"
        )


class _UnkeptGenerators:
    """Learns which of the process's other generators a loader uses, and which the loop's body does."""

    def __init__(self, script: Script, items: object, known: Mapping[str, Generator]) -> None:
        self._held = _search.generators_among(_search.near(items))
        self._all = {**script.all_generators(), **self._held}
        for name in _search.generators_among(known.values()):
            self._all.pop(name, None)
        self._states: States = {}
        self._used_by_loader: set[str] = set()
        self._used_by_body: set[str] = set()

    def watch_draw(self, items: Iterator[Any]) -> Any:
        self._used_by_body |= self._newly_used()
        batch = next(items)
        self._used_by_loader |= self._newly_used()
        return batch

    def conflict(self) -> str | None:
        """Why the loader must be drawn on time, if it must."""
        if self._used_by_loader & self._used_by_body:
            return "shares a random generator with the loop's body"
        if self._used_by_loader and _has_other_threads():
            return "uses a random generator that another thread may use too"
        return None

    def of_loader(self) -> dict[str, Generator]:
        """Those that the loader has used, and those that it may use later, such as for each pass."""
        # Putting a generator back would disturb a thread that draws from it.
        held = [] if _has_other_threads() else [it for it in self._held if it in self._all]
        return {it: self._all[it] for it in (*self._used_by_loader, *held[:_MAX_IDLE_GENERATORS])}

    def _newly_used(self) -> set[str]:
        earlier, self._states = self._states, _generators.get_states(self._all)
        return set(_generators.differing(earlier, self._states).get("own", ()))


def _has_other_threads() -> bool:
    """Whether a thread runs besides this one, tqdm's monitor and those that feed worker processes."""
    return any(
        it is not threading.current_thread()
        and it.name != "QueueFeederThread"
        and not type(it).__module__.startswith("tqdm")
        for it in threading.enumerate()
    )


def iterators_in(items: object) -> list[object]:
    """An iterator, and those that it draws from if it is a wrapper such as `enumerate`."""
    parts = gc.get_referents(items) if type(items) in _WRAPPERS else []
    if type(items) is zip:
        # A `zip` holds its sources in a tuple.
        parts = [it for part in parts if type(part) is tuple for it in part]
    return [
        items,
        *(it for part in parts if isinstance(part, Iterator) for it in iterators_in(part)),
    ]
