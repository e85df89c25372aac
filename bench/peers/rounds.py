"""Runs contests: each contender runs once a round, in turn."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from contests import CONTESTS, Contender
from figures import StepTimes
from processes import Failure
from rig import Rig


@dataclass
class Record:
    """A contender's figure in each round, or why it has none."""

    # Microseconds or counts a second. For steps, these are the medians.
    figures: list[float] = field(default_factory=list)
    # The mean step of each round. It is empty unless the contest times steps.
    means: list[float] = field(default_factory=list)
    error: str | None = None
    # The time that all the rounds took, with their set-up.
    wall_seconds: float = 0


def in_groups(names: Iterable[str]) -> list[list[str]]:
    """Groups the contests that have a measurement in common, so that a round makes it once."""
    groups: list[list[str]] = []
    for name in names:
        measures = {contender.measure for contender in CONTESTS[name].contenders}
        for group in groups:
            if any(contender.measure in measures for contender in contenders_of(group)):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def contenders_of(names: Iterable[str]) -> list[Contender]:
    return [contender for name in names for contender in CONTESTS[name].contenders]


def run_group(
    names: list[str], rig: Rig, rounds: int, missing: Mapping[str, str]
) -> dict[str, list[Record]]:
    """Returns each contest's records in its contenders' order. A contender that fails drops out."""
    records = {
        contender.measure: Record(error=next(filter(None, map(missing.get, contender.needs)), None))
        for contender in contenders_of(names)
    }
    turns = list(records.items())
    for _ in range(rounds):
        for measure, record in turns:
            if record.error is not None:
                continue
            start = time.monotonic()
            try:
                add_figure(record, measure(rig))
            except (Failure, OSError) as error:
                record.error = str(error)
            except (ValueError, LookupError, ArithmeticError) as error:
                record.error = f"cannot read what it printed: {error!r}"
            record.wall_seconds += time.monotonic() - start
        # Reverse the order, so that no contender always runs first or after the same neighbour.
        turns.reverse()
    return {name: [records[one.measure] for one in CONTESTS[name].contenders] for name in names}


def add_figure(record: Record, figure: float | StepTimes) -> None:
    if isinstance(figure, StepTimes):
        record.figures.append(checked(figure.median))
        record.means.append(checked(figure.mean))
    else:
        record.figures.append(checked(figure))


def checked(figure: float) -> float:
    if not 0 < figure < math.inf:
        raise Failure(f"it measured {figure}")
    return figure
