"""Moves an `enumerate` or an `islice` around a resumed loop past the items that the loop skips.

Their counts decide when a script logs or breaks off, so they must go on where they were. Python
offers no way to find them but through the garbage collector. This runs once after a restart.
"""

import gc
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from outrigger._errors import UsageError

_ADVANCEABLE = (enumerate, itertools.islice)
_COUNTERS = (*_ADVANCEABLE, zip)
# A `zip` holds its sources in a tuple.
_WRAPPERS = (*_COUNTERS, map, filter, tuple)


def outermost(loop: Iterator[Any], *, must_find_all: bool) -> Iterator[Any] | None:
    """The last of the counters that lie directly around `loop`, which is being asked for an item.

    Any other counter that draws from the loop cannot be moved, and is refused if `must_find_all`.
    """
    counters = [it for it in gc.get_objects() if type(it) in _COUNTERS and _draws_from(it, loop)]
    found: list[Any] = [loop]
    while around := [it for it in counters if type(it) in _ADVANCEABLE and _holds(it, found[-1])]:
        found.append(around[0])
    if must_find_all and (others := [it for it in counters if it not in found]):
        name = type(others[0]).__name__
        raise UsageError(
            f"the {name}() around this loop would count from the start, while the loop goes on from "
            f"its checkpoint; move it inside, as in optimizer.remaining({name}(...)), or give "
            "resume='any_batches' if the count decides nothing"
        )
    return found[-1] if len(found) > 1 else None


def _holds(wrapper: object, source: object) -> bool:
    return any(part is source for part in gc.get_referents(wrapper))


def _draws_from(value: object, loop: object, depth: int = 4) -> bool:
    # A generator that is running, such as a progress bar's, is among the loop's callers.
    if value is loop or (inspect.isgenerator(value) and value.gi_running):
        return True
    parts = gc.get_referents(value) if depth and type(value) in _WRAPPERS else ()
    return any(_draws_from(part, loop, depth - 1) for part in parts)
