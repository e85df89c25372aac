"""Writes the outcomes as the Markdown table of docs/performance.md."""

import math

from report import Outcome, Row

COLUMNS = ("Work", "Outrigger", "Compared with", "Speed ratio", "By mean step", "Goal")


def as_markdown(outcomes: list[Outcome]) -> str:
    lines = [line(*COLUMNS), "|---" * len(COLUMNS) + "|"]
    for outcome in outcomes:
        ours, *peers = outcome.rows
        first_cells = (outcome.title, amount(ours, outcome.unit))
        for peer in peers:
            lines.append(
                line(*first_cells, f"{peer.name} {amount(peer, outcome.unit)}", *verdict(peer))
            )
            first_cells = ("", "")
    return "\n".join(lines) + "\n"


def line(*cells: str) -> str:
    return "".join(f"| {cell} " if cell else "| " for cell in cells) + "|"


def amount(row: Row, unit: str) -> str:
    if row.figure is None:
        return "could not run"
    mean = f" (mean {rounded(row.mean.median)})" if row.mean else ""
    return f"{rounded(row.figure.median)} {unit}{mean}"


def rounded(figure: float) -> str:
    """Three significant digits, and all those before the point."""
    return f"{figure:,.{max(2 - math.floor(math.log10(figure)), 0)}f}"


def verdict(peer: Row) -> tuple[str, str, str]:
    versus = peer.outrigger
    if versus is None:
        return "", "", ""
    goal = f"{versus.goal:g}: {'met' if versus.is_met else '**missed**'}" if versus.goal else ""
    return str(versus.ratio), str(versus.ratio_of_means or ""), goal
