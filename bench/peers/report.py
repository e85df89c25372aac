"""Turns a contest's records into ratios and verdicts, as text or for JSON."""

import statistics
import textwrap
from dataclasses import dataclass

from contests import Contender, Contest, Unit
from rounds import Record


@dataclass(frozen=True)
class Spread:
    """The median and the range of a figure over the rounds."""

    median: float
    lowest: float
    highest: float
    rounds: list[float]

    def __str__(self) -> str:
        return f"{self.median:7.2f} [{self.lowest:.2f}, {self.highest:.2f}]"


@dataclass(frozen=True)
class Comparison:
    """Outrigger is `ratio` times as fast as the peer, or takes `ratio` times as long."""

    ratio: Spread
    meaning: str
    goal: str | None
    is_met: bool | None


@dataclass(frozen=True)
class Row:
    """One contender's line in a contest's table."""

    name: str
    figure: Spread | None
    error: str | None
    outrigger: Comparison | None = None


@dataclass(frozen=True)
class Outcome:
    """The result of one contest, with a row for each contender."""

    name: str
    title: str
    unit: str
    # Outrigger's row comes first.
    rows: list[Row]


def spread(figures: list[float]) -> Spread:
    return Spread(statistics.median(figures), min(figures), max(figures), figures)


def compare(unit: Unit, peer: Contender, ours: list[float], theirs: list[float]) -> Comparison:
    # Runs that are close in time meet the same noise, so the ratio is taken round by round.
    pairs = zip(ours, theirs, strict=True)
    speeds = [their / our if unit.is_time else our / their for our, their in pairs]
    if peer.as_long is not None:
        ratio = spread([1 / speed for speed in speeds])
        is_met = ratio.median <= peer.as_long
        return Comparison(ratio, "times as long", f"at most {peer.as_long}", is_met)
    ratio = spread(speeds)
    if peer.as_fast is None:
        return Comparison(ratio, "times as fast", None, None)
    is_met = ratio.median >= peer.as_fast
    return Comparison(ratio, "times as fast", f"at least {peer.as_fast}", is_met)


def judge(name: str, contest: Contest, records: list[Record]) -> Outcome:
    ours = records[0].figures
    rows = []
    for contender, record in zip(contest.contenders, records, strict=True):
        figure = spread(record.figures) if record.figures else None
        comparison = None
        if ours and figure and contender is not contest.ours:
            comparison = compare(contest.unit, contender, ours, record.figures)
        rows.append(Row(contender.name, figure, record.error, comparison))
    return Outcome(name, contest.title, contest.unit.name, rows)


def as_text(outcome: Outcome) -> str:
    lines = [f"\n{outcome.name}: {outcome.title}, in {outcome.unit}"]
    for row in outcome.rows:
        if row.error is not None:
            reason = textwrap.indent(row.error, " " * 6).lstrip()
            lines.append(f"  {row.name:<12}COULD NOT RUN: {reason}")
            continue
        line = f"  {row.name:<12}{row.figure!s:<27}"
        if versus := row.outrigger:
            line += f"Outrigger: {versus.ratio!s:<23} {versus.meaning}"
            if versus.goal:
                line += f"; goal {versus.goal}: {'met' if versus.is_met else 'MISSED'}"
        lines.append(line.rstrip())
    return "\n".join(lines)


def conclusion(outcomes: list[Outcome]) -> tuple[str, int]:
    """Returns the last line, and the exit status."""
    rows = [(f"{outcome.name} ({row.name})", row) for outcome in outcomes for row in outcome.rows]
    goals = [(name, row.outrigger.is_met) for name, row in rows if row.outrigger]
    met = [name for name, is_met in goals if is_met]
    missed = [name for name, is_met in goals if is_met is False]
    failed = [name for name, row in rows if row.error is not None]
    line = f"Goals met: {len(met)}."
    if missed:
        line += f" Missed: {', '.join(missed)}."
    if failed:
        line += f" Could not run: {', '.join(failed)}."
    return line, 2 if failed else 1 if missed else 0
