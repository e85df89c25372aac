"""Follows a script through its loops, and leads a restarted script back to the same place.

`epochs` and `remaining` make the same kind of loop, and loops may nest or follow each other. A place
in a script is a `Level` for each depth of nesting. A restarted script *catches up*: its finished loops
and iterations are skipped, and any step that it takes on the way does nothing.
"""

import copy
import dataclasses
import gc
import inspect
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from outrigger._errors import UsageError
from outrigger.torch import _generators
from outrigger.torch._generators import States

T = TypeVar("T")

USE_EPOCHS = (
    "loop with `for epoch in optimizer.epochs(n)`, which skips a finished epoch's whole body"
)


@dataclasses.dataclass
class OpenLoop:
    """A loop that has begun and not ended."""

    start: States
    """The generators when it began."""
    is_epochs: bool = False
    had_workers: bool = False
    """Whether its source was a `DataLoader` whose persistent workers were running already."""
    taken: int = 0
    """The items whose iterations are over."""


@dataclasses.dataclass
class Level:
    """How far the script has come at its top level, or in one iteration of a loop."""

    start: States
    """The generators at the start of the script or the iteration."""
    ended: list[int] = dataclasses.field(default_factory=list)
    """For each loop that has ended here, how often it asked its source for an item."""
    after: States = dataclasses.field(default_factory=dict)
    """The generators when the last of those loops ended."""
    loop: OpenLoop | None = None
    steps: int = 0
    """The steps since the level began, or since its last loop ended."""


Place = list[Level]
"""Its last level has an open loop between two iterations, or else has just taken a step."""


class Listener(Protocol):
    def at_boundary(self) -> None:
        """A loop is about to take an item, so the script can be resumed from here."""

    def at_skipped_loop(self) -> None:
        """The script goes on after a loop that it has skipped."""

    def at_target(self, *, with_generators: bool) -> None:
        """The script has caught up, and needs the checkpoint's state."""


class Loops:
    def __init__(self, listener: Listener, own: Mapping[str, _generators.Generator]) -> None:
        self._listener, self._own = listener, own
        self.levels = [Level(self._states())]
        # Where the script left its last loop, for a later run to go on from.
        self.exit: Place | None = None
        self.exit_states: States = {}
        self._was_exhausted = False
        self.has_begun = False
        self._target: Place | None = None
        self._is_paused = False
        self._skips_all = False

    def reset(
        self, target: Place | None, *, is_paused: bool = False, is_over: bool = False
    ) -> None:
        """Starts the script again. It must catch up with `target`, or skip everything if `is_over`."""
        self._target, self._is_paused, self._skips_all = target, is_paused, is_over
        if target and not is_over:
            self._set_states(target[0].start)
        self.levels, self.exit, self.has_begun = [Level(self._states())], None, False
        self._was_exhausted = False

    @property
    def is_catching_up(self) -> bool:
        return self._target is not None

    @property
    def has_skipped_a_loop(self) -> bool:
        """Whether the script is running code that followed a loop before the checkpoint."""
        is_resuming = self.is_catching_up and not self._is_paused
        return is_resuming and any(level.ended for level in self.levels)

    @property
    def has_run_to_its_end(self) -> bool:
        """Whether the outermost loop has run out of items, and nothing has been trained since."""
        return self._was_exhausted and len(self.exit or []) == 1 and len(self.levels) == 1

    @property
    def steps_to_skip(self) -> int:
        """How many of the script's next steps were taken before the checkpoint, in this very body."""
        target, depth = self._target, len(self.levels) - 1
        if target is None or depth != len(target) - 1 or target[depth].loop:
            return 0
        level = self.levels[depth]
        return target[depth].steps - level.steps if level.ended == target[depth].ended else 0

    def place(self) -> Place:
        return _copied(self.levels)

    def skips_step(self) -> bool:
        """Counts a step, and says whether it is one that the job has taken already."""
        if self._target and self._is_paused and self._is_past_paused_loop():
            self._arrive(with_generators=False)
        is_skipped, is_last = self.is_catching_up, self.steps_to_skip == 1
        self.levels[-1].steps += 1
        if is_last:
            self._arrive(with_generators=True)
        elif not is_skipped:
            self.exit = None
        return is_skipped

    def check_caught_up(self) -> None:
        """Refuses to end a script that has left its loops before it got back to its checkpoint."""
        if self._target and self._is_paused and self.has_begun:
            self._arrive(with_generators=False)
        elif self._target and self.has_begun:
            raise _lost("ended before it had reached its checkpoint")

    def stop_skipping(self) -> None:
        self._target, self._skips_all = None, False

    def run(self, source: Iterable[T], *, is_epochs: bool = False) -> Iterator[T]:
        return _Loop(lambda loop: self._run(source, is_epochs, loop))

    def _run(
        self, source: Iterable[T], is_epochs: bool, wrapper: "_Loop[T]"
    ) -> Generator[T, None, None]:
        self.has_begun = True
        if self._skips_all:
            return
        if self._target and self._is_paused and self._is_past_paused_loop():
            self._arrive(with_generators=False)
        depth, level = len(self.levels) - 1, self.levels[-1]
        own = {**self._own, **_generators.of_loader(source)}
        goal = self._goal(depth, is_epochs)
        if goal and len(level.ended) < len(goal.ended):
            self._skip_loop(source, level, goal)
            return
        if goal is None:
            had_workers = getattr(source, "_iterator", None) is not None
            loop = OpenLoop(_generators.get_states(own), is_epochs, had_workers)
            items, level.loop = iter(source), loop
            self._listener.at_boundary()
        else:
            level.loop = loop = self._open_loop_of(goal)
            items = _skip_items(source, loop, own)
            wrapper.advance_counters(loop.taken)
        yield from self._iterate(items, depth, level, loop)

    def _iterate(
        self, items: Iterator[T], depth: int, level: Level, loop: OpenLoop
    ) -> Generator[T, None, None]:
        def is_current() -> bool:
            return depth < len(self.levels) and self.levels[depth] is level and level.loop is loop

        target, is_exhausted = self._target, False
        is_innermost = target is not None and depth == len(target) - 1
        if is_innermost:
            # A paused script arrives only if its last loop has more items now.
            self._listener.at_target(with_generators=True)
            if not self._is_paused:
                self._target = None
                self._listener.at_boundary()
        try:
            for item in items:
                if is_innermost:
                    self._target = None
                elif self._target:
                    self._set_states(self._target[depth + 1].start)
                self.levels.append(Level(self._states()))
                yield item
                if not is_current():
                    raise UsageError(
                        "this loop was overtaken by another, or by a Restart; let each loop over "
                        "remaining() end before the next one, as in remaining(zip(a, b))"
                    )
                if self._target and self._is_paused:
                    self._arrive(with_generators=False)
                elif self._target:
                    raise _lost("finished an iteration in which its checkpoint should have been")
                del self.levels[depth + 1 :]
                loop.taken += 1
                self._listener.at_boundary()
            is_exhausted = True
        finally:
            if is_current():
                self._end(depth, loop, is_exhausted)

    def _end(self, depth: int, loop: OpenLoop, is_exhausted: bool) -> None:
        level, inner_exit = self.levels[depth], self.exit
        is_inner_unfinished = inner_exit and len(inner_exit) > depth + 1 and not self._was_exhausted
        del self.levels[depth + 1 :]
        loop.taken += not is_exhausted
        if is_exhausted or not is_inner_unfinished:
            self.exit, self._was_exhausted = self.place(), is_exhausted
            self.exit_states = self._states()
        level.ended.append(loop.taken + is_exhausted)
        level.after, level.loop, level.steps = self._states(), None, 0

    def _goal(self, depth: int, is_epochs: bool) -> Level | None:
        """The level of the checkpoint's place in which a loop that begins now lies."""
        target = self._target
        if target is None:
            return None
        first, is_first_loop = target[0], depth == 0 and not self.levels[0].ended
        had_plain_epochs = (
            len(target) == 1 and first.ended and first.loop and not first.loop.is_epochs
        )
        if is_epochs and is_first_loop and had_plain_epochs and not self._is_paused:
            # The script had a `remaining` in each round of a plain loop, and has `epochs` now.
            epochs = OpenLoop(first.start, is_epochs=True, taken=len(first.ended))
            target[:] = [Level(first.start, loop=epochs), Level(first.after, loop=first.loop)]
        if depth >= len(target):
            raise _lost("began a loop that it had not begun before its checkpoint")
        return target[depth]

    def _open_loop_of(self, goal: Level) -> OpenLoop:
        if goal.loop is None:
            raise _lost("began a loop where it had taken a step")
        return dataclasses.replace(goal.loop)

    def _skip_loop(self, source: Iterable[Any], level: Level, goal: Level) -> None:
        # Taking the items moves a shared stream on, as it did the first time.
        level.ended.append(goal.ended[len(level.ended)])
        for _ in itertools.islice(source, level.ended[-1]):
            pass
        level.steps = 0
        self._listener.at_skipped_loop()
        if len(level.ended) == len(goal.ended):
            level.after = goal.after
            self._set_states(goal.after)

    def _is_past_paused_loop(self) -> bool:
        """Whether the last loop of a paused script has ended again, or the script has no loops."""
        assert self._target
        return self.exit is not None or not self.has_begun

    def _arrive(self, *, with_generators: bool) -> None:
        self._target = None
        self._listener.at_target(with_generators=with_generators)

    def _states(self) -> States:
        return _generators.get_states(self._own)

    def _set_states(self, states: States) -> None:
        _generators.set_states(states, self._own)


class _Loop(Generic[T]):
    """The iterator of one loop."""

    def __init__(self, run: Callable[["_Loop[T]"], Iterator[T]]) -> None:
        self._is_counting = False
        # The generator must not keep this object alive, or `break` would not end it at once.
        self._items = run(weakref.proxy(self))

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return None if self._is_counting else next(self._items)  # type: ignore[return-value]

    def advance_counters(self, count: int) -> None:
        """Moves an `enumerate` or an `islice` around this loop past the items that it skips.

        Their counts decide when a script breaks off or logs, so they must go on where they were.
        Python offers no way to find them but through the garbage collector.
        """
        if not count:
            return
        counters = [it for it in gc.get_objects() if type(it) in (enumerate, itertools.islice, zip)]
        outermost: Any = self
        while around := [it for it in counters if _draws_from(it, lambda x: x is outermost)]:  # noqa: B023
            outermost = around[0]
            if type(outermost) is zip:
                raise _miscounted("zip")
        if any(_draws_from(it, _is_running_generator) for it in counters):
            raise _miscounted("enumerate")
        self._is_counting = True
        try:
            for _ in itertools.islice(outermost, 0 if outermost is self else count):
                pass
        finally:
            self._is_counting = False


def _draws_from(counter: object, is_source: Callable[[object], bool]) -> bool:
    parts = gc.get_referents(counter)
    if type(counter) is zip:
        parts = [it for part in parts if isinstance(part, tuple) for it in part]
    return any(map(is_source, parts))


def _is_running_generator(value: object) -> bool:
    return inspect.isgenerator(value) and value.gi_running


def _skip_items(
    source: Iterable[T], loop: OpenLoop, own: Mapping[str, _generators.Generator]
) -> Iterator[T]:
    """Starts `source` as it was started before the checkpoint, and takes the finished items."""
    if loop.had_workers:
        # Starting the workers draws a random number, which must not count.
        iter(source)
    _generators.set_states(loop.start, own)
    items = iter(source)
    if sum(1 for _ in itertools.islice(items, loop.taken)) < loop.taken:
        raise _lost(f"has a loop that ends before the {loop.taken} items which it had taken")
    return items


def _copied(levels: Place) -> Place:
    return [
        dataclasses.replace(level, ended=level.ended.copy(), loop=copy.copy(level.loop))
        for level in levels
    ]


def _lost(what: str) -> UsageError:
    return UsageError(
        f"the restarted script {what}, so it has not run as it did before; {USE_EPOCHS}, and put "
        "whatever decides when a loop ends into keep="
    )


def _miscounted(wrapper: str) -> UsageError:
    return UsageError(
        f"a {wrapper}() around this loop would start again from its first item, while the loop goes "
        f"on from its checkpoint; move it inside, as in optimizer.remaining({wrapper}(...))"
    )
