"""Follows a script through its loops, and leads a restarted script back to the same place.

`epochs` and `remaining` make the same kind of loop, and loops may nest or follow each other. A place
in a script is a `Level` for each depth of nesting. A restarted script *catches up*: its finished loops
and iterations are skipped, and any step that it takes on the way does nothing.
"""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from outrigger._errors import UsageError
from outrigger.torch import _counters, _generators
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
    """The steps in this body itself, apart from those in its loops."""
    steps_at_loop_end: int = 0
    """Those of them that came before the last loop ended."""
    has_epochs: bool = False
    """Whether one of its loops so far was over `epochs`."""
    earlier_steps: int | None = None
    """The job's steps before this iteration."""
    epoch_state: Any = None
    """What the listener saved when this iteration began, if it is an epoch."""


Place = list[Level]
"""Its last level is between two iterations of a loop, right after a loop, or right after a step."""


class Listener(Protocol):
    def steps(self) -> int:
        """The steps that the job has taken."""

    def at_boundary(self) -> None:
        """A loop is about to take an item, so the script can be resumed from here."""

    def at_epoch(self, earlier: Any) -> Any:
        """An epoch begins. Restores `earlier` if it has begun before, and returns what to save."""

    def at_exit(self, place: Place) -> None:
        """An outermost loop has ended. A later run could go on from `place`."""

    def at_skipped_loop(self) -> None:
        """The script goes on after a loop that it has skipped."""

    def at_target(self) -> None:
        """The script has caught up, and needs the checkpoint's state."""


class Loops:
    def __init__(
        self, listener: Listener, own: Mapping[str, _generators.Generator], *, is_exact: bool
    ) -> None:
        """`own` are the script's kept generators."""
        self._listener, self._own, self._is_exact = listener, own, is_exact
        self.reset(None)

    def reset(self, target: Place | None, *, is_over: bool = False) -> None:
        """Starts the script again. It must catch up with `target`, or skip every loop if `is_over`."""
        self._target, self._skips_all = target, is_over
        if target:
            self._set_states(target[0].start)
        self.levels, self.has_begun = [Level(self._states())], False
        # The unkept generators of data loaders, each one once, with the latest used last.
        self._loader_generators: list[_generators.Generator] = []

    @property
    def is_catching_up(self) -> bool:
        return self._target is not None

    @property
    def is_repeating_earlier_code(self) -> bool:
        """Whether the script is running code in or after a loop that it ran before its checkpoint."""
        if self._target is None:
            return False
        has_come_later = any(level.ended or level.steps for level in self._target[1:]) or any(
            level.loop and level.loop.taken for level in self._target[1:]
        )
        return bool(self.levels[0].ended) or (len(self.levels) > 1 and has_come_later)

    @property
    def steps(self) -> int:
        """The job's steps as the script saw them when it first came here."""
        level = self.levels[-1]
        if self._target and not level.ended and level.earlier_steps is not None:
            return level.earlier_steps + level.steps
        return self._listener.steps() - self._steps_to_skip

    @property
    def _steps_to_skip(self) -> int:
        """How many of the script's next steps were taken before the checkpoint, in this very body."""
        target, depth = self._target, len(self.levels) - 1
        if target is None or depth != len(target) - 1 or target[depth].loop:
            return 0
        level = self.levels[depth]
        return target[depth].steps - level.steps if level.ended == target[depth].ended else 0

    def place(self) -> Place:
        return [
            dataclasses.replace(level, ended=level.ended.copy(), loop=copy.copy(level.loop))
            for level in self.levels
        ]

    def is_new_step(self) -> bool:
        """Whether a step here would be one that the checkpoint does not have."""
        target, depth = self._target, len(self.levels) - 1
        return not target or depth >= len(target) or self.levels[depth].steps >= target[depth].steps

    def skips_step(self) -> bool:
        """Counts a step, and says whether it is one that the job has taken already."""
        is_skipped, is_last = self.is_catching_up, self._steps_to_skip == 1
        if is_skipped and self.is_new_step():
            raise _lost("took a step that it had not taken before its checkpoint")
        self.levels[-1].steps += 1
        if is_last:
            self._arrive()
        return is_skipped

    def end_all(self) -> None:
        """Notes that the script trains no more, and refuses that if it has not caught up."""
        if self._target and self.has_begun:
            raise _lost("ended before it had reached its checkpoint")
        if self.levels[0].loop:
            # The script has broken off, and still holds the loop's iterator.
            self._end(0, is_exhausted=False)

    def stop_skipping(self) -> None:
        self._target, self._skips_all = None, False

    def run(self, source: Iterable[T], *, is_epochs: bool = False) -> Iterator[T]:
        return _Loop(lambda loop: self._run(source, is_epochs, loop), None if is_epochs else source)

    def _run(
        self, source: Iterable[T], is_epochs: bool, wrapper: "_Loop[T]"
    ) -> Generator[T, None, None]:
        if self._target and is_epochs and not self.has_begun:
            self._target = _with_epochs(self._target)
        self.has_begun = True
        if self._skips_all:
            return
        depth, level = len(self.levels) - 1, self.levels[-1]
        level.has_epochs |= is_epochs
        loader = getattr(source, "__wrapped__", source)
        own = {**self._own, **self._generators_of(loader)}
        if self._target is None:
            had_workers = getattr(loader, "_iterator", None) is not None
            loop = OpenLoop(_generators.get_states(own), is_epochs, had_workers)
            items, level.loop = iter(source), loop
            self._listener.at_boundary()
            yield from self._iterate(items, depth, loop)
            return

        goal = self._target[depth] if depth < len(self._target) else Level({})
        if len(level.ended) < len(goal.ended):
            self._skip_loop(source, level, goal)
            return
        if goal.loop is None:
            raise _lost("began a loop that it had not begun before its checkpoint")
        level.loop = loop = copy.copy(goal.loop)
        items = _skip_items(source, loop, own)
        wrapper.advance_counters(loop.taken, must_find_all=self._is_exact)
        if depth == len(self._target) - 1:
            self._arrive()
            self._listener.at_boundary()
        yield from self._iterate(items, depth, loop)

    def _iterate(self, items: Iterator[T], depth: int, loop: OpenLoop) -> Generator[T, None, None]:
        def is_current() -> bool:
            return depth < len(self.levels) and self.levels[depth].loop is loop

        is_exhausted = False
        try:
            for item in items:
                self._begin_iteration(loop)
                yield item
                if not is_current():
                    raise UsageError(
                        "this loop was overtaken by another, or by a Restart; let each loop over "
                        "remaining() end before the next one, as in remaining(zip(a, b))"
                    )
                if self._target:
                    raise _lost("finished an iteration in which its checkpoint should have been")
                del self.levels[depth + 1 :]
                loop.taken += 1
                self._listener.at_boundary()
            is_exhausted = True
        finally:
            if is_current():
                self._end(depth, is_exhausted=is_exhausted)

    def _begin_iteration(self, loop: OpenLoop) -> None:
        goal = self._target[len(self.levels)] if self._target else None
        if goal:
            self._set_states(goal.start)
        level = Level(self._states())
        level.earlier_steps = goal.earlier_steps if goal else self._listener.steps()
        if loop.is_epochs:
            level.epoch_state = self._listener.at_epoch(goal and goal.epoch_state)
        self.levels.append(level)

    def _end(self, depth: int, *, is_exhausted: bool) -> None:
        level = self.levels[depth]
        assert level.loop
        del self.levels[depth + 1 :]
        # A later run may give a loop more items. One that the script broke off is over for good.
        reopened = self.place() if is_exhausted and not depth else None
        level.ended.append(level.loop.taken + 1)
        level.after, level.loop, level.steps_at_loop_end = self._states(), None, level.steps
        if not depth and not self._target:
            self._listener.at_exit(reopened or self.place())

    def _skip_loop(self, source: Iterable[Any], level: Level, goal: Level) -> None:
        # Taking the items moves a shared stream on, as it did the first time.
        level.ended.append(goal.ended[len(level.ended)])
        for _ in itertools.islice(source, level.ended[-1]):
            pass
        level.steps_at_loop_end = level.steps
        self._listener.at_skipped_loop()
        if len(level.ended) == len(goal.ended):
            level.after = goal.after
            self._set_states(goal.after)
            if goal.loop is None and goal.steps == goal.steps_at_loop_end:
                self._arrive()
                self._listener.at_exit(self.place())

    def _generators_of(self, source: object) -> dict[str, _generators.Generator]:
        """A data loader's generators. Only those of the checkpoint's own loop are restored."""
        found, seen = _generators.of_loader(source), self._loader_generators
        unkept = [it for it in found.values() if it not in self._own.values()]
        if unkept and unkept[0] not in seen[-1:]:
            if unkept[0] in seen and self._is_exact and len(self.levels) > 1:
                raise UsageError(
                    "several data loaders take turns with generators of their own, which a restart "
                    "could not restore; put each generator into keep="
                )
            seen[:] = [*seen[-7:], unkept[0]]
        return found

    def _arrive(self) -> None:
        self._target = None
        self._listener.at_target()

    def _states(self) -> States:
        return _generators.get_states(self._own)

    def _set_states(self, states: States) -> None:
        _generators.set_states(states, self._own)


class _Loop(Generic[T]):
    """The iterator of one loop."""

    def __init__(
        self, run: Callable[["_Loop[T]"], Iterator[T]], batches: Iterable[T] | None
    ) -> None:
        # What `remaining` was given, until the loop begins.
        self.batches = batches
        self._is_counting = False
        # The generator must not keep this object alive, or `break` would not end it at once.
        self._items = run(weakref.proxy(self))

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        self.batches = None
        return None if self._is_counting else next(self._items)  # type: ignore[return-value]

    def advance_counters(self, count: int, *, must_find_all: bool) -> None:
        """Passes `count` dummy items through the counters around this loop."""
        counter = _counters.outermost(self, must_find_all=must_find_all) if count else None
        self._is_counting = True
        for _ in itertools.islice(counter or (), count):
            pass
        self._is_counting = False


def batches_of(loop: Iterable[T]) -> Iterable[T] | None:
    """If `loop` is a loop over `remaining` that has not begun, what it would loop over."""
    return loop.batches if isinstance(loop, _Loop) else None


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


def _with_epochs(place: Place) -> Place:
    """The place in a script that begins with `epochs`, and may have had a plain loop for them.

    Such a script is taken to have had one `remaining` in each round of that loop.
    """
    first = place[0]
    if len(place) > 1 or first.has_epochs or not first.loop:
        return place
    epochs = OpenLoop(first.start, is_epochs=True, taken=len(first.ended))
    return [Level(first.start, loop=epochs), Level(first.after or first.start, loop=first.loop)]


def _lost(what: str) -> UsageError:
    return UsageError(
        f"the restarted script {what}, so it has not run as it did before; {USE_EPOCHS}, and put "
        "whatever decides when a loop ends into keep="
    )
