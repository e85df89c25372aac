"""Turns a contest's records into ratios and verdicts, as text or for JSON."""

import statistics
import textwrap
from dataclasses import dataclass

from contests import CONTESTS, Unit
from results import Result
from rounds import Record


@dataclass(frozen=True)
class Spread:
    """The median and the range of a figure over the rounds."""

    median: float
    lowest: float
    highest: float
    rounds: list[float]

    def __str__(self) -> str:
        return f"{self.median:.2f} [{self.lowest:.2f}, {self.highest:.2f}]"


@dataclass(frozen=True)
class Comparison:
    """Outrigger's speed over a peer's. For steps, `ratio` compares the medians."""

    ratio: Spread
    ratio_of_means: Spread | None
    goal: float | None
    # Whether both ratios reach the goal.
    is_met: bool | None


@dataclass(frozen=True)
class Row:
    """One contender's line in a contest's table."""

    name: str
    figure: Spread | None = None
    mean: Spread | None = None
    error: str | None = None
    outrigger: Comparison | None = None


@dataclass(frozen=True)
class Outcome:
    """The result of one contest, with a row for each contender."""

    name: str
    title: str
    unit: str
    seconds_per_round: float
    # Outrigger's row comes first.
    rows: list[Row]


def spread(figures: list[float]) -> Spread:
    return Spread(statistics.median(figures), min(figures), max(figures), figures)


def compare(unit: Unit, goal: float | None, ours: Record, theirs: Record) -> Comparison:
    def speeds(our_figures: list[float], their_figures: list[float]) -> Spread:
        # Runs that are close in time meet the same noise, so the ratio is taken round by round.
        pairs = zip(our_figures, their_figures, strict=True)
        return spread([their / our if unit.is_time else our / their for our, their in pairs])

    ratio = speeds(ours.figures, theirs.figures)
    of_means = speeds(ours.means, theirs.means) if ours.means else None
    is_met = None if goal is None else min(ratio.median, (of_means or ratio).median) >= goal
    return Comparison(ratio, of_means, goal, is_met)


def judge(result: Result) -> Outcome:
    contest = CONTESTS[result.name]
    ours = result.records[contest.ours.name]

    def in_unit(figures: list[float]) -> Spread | None:
        return spread([figure * contest.unit.scale for figure in figures]) if figures else None

    rows = []
    for contender in contest.contenders:
        record = result.records[contender.name]
        if record.error is not None:
            rows.append(Row(contender.name, error=record.error))
            continue
        versus = None
        if ours.error is None and contender is not contest.ours:
            versus = compare(contest.unit, contender.goal, ours, record)
        figure, mean = in_unit(record.figures), in_unit(record.means)
        rows.append(Row(contender.name, figure, mean, outrigger=versus))
    title = contest.title
    if result.congestion:
        title += f", under `{result.congestion}` congestion control"
    seconds = sum(one.wall_seconds / max(len(one.figures), 1) for one in result.records.values())
    return Outcome(result.name, title, contest.unit.name, seconds, rows)


def as_text(outcome: Outcome) -> str:
    title, seconds = outcome.title.replace("`", ""), outcome.seconds_per_round
    lines = [f"\n{outcome.name}: {title}, in {outcome.unit} ({seconds:.0f} s a round)"]
    for row in outcome.rows:
        if row.error is not None:
            reason = textwrap.indent(row.error, " " * 6).lstrip()
            lines.append(f"  {row.name:<19}COULD NOT RUN: {reason}")
            continue
        line = f"  {row.name:<19}{with_mean(row.figure, row.mean)}"
        if versus := row.outrigger:
            line += f"; speed ratio {with_mean(versus.ratio, versus.ratio_of_means)}"
            if versus.goal:
                line += f"; goal {versus.goal:g}: {'met' if versus.is_met else 'MISSED'}"
        lines.append(line)
    return "\n".join(lines)


def with_mean(figure: Spread | None, mean: Spread | None) -> str:
    return f"{figure}, by mean {mean}" if mean else str(figure)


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
