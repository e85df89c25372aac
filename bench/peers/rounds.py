"""Runs a contest: each contender runs once a round, in turn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from contests import Contender, Contest
from processes import Failure
from rig import Rig


@dataclass
class Record:
    """A contender's figure in each round, or why it has none."""

    figures: list[float] = field(default_factory=list)
    error: str | None = None


def run_contest(
    contest: Contest, rig: Rig, rounds: int, missing: Mapping[str, str]
) -> list[Record]:
    """Returns the records in the contenders' order. A contender that fails drops out."""
    records = [
        Record(error=next((missing[need] for need in contender.needs if need in missing), None))
        for contender in contest.contenders
    ]
    turns = list(zip(contest.contenders, records, strict=True))
    for _ in range(rounds):
        for contender, record in turns:
            if record.error is None:
                try:
                    record.figures.append(measure(contender, rig) * contest.unit.scale)
                except (Failure, OSError) as error:
                    record.figures, record.error = [], str(error)
        # Reverse the order, so that no contender always runs first or after the same neighbour.
        turns.reverse()
    return records


def measure(contender: Contender, rig: Rig) -> float:
    try:
        figure = contender.measure(rig)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise Failure(f"cannot read what it printed: {error!r}") from error
    if not 0 < figure < math.inf:
        raise Failure(f"it measured {figure}")
    return figure
