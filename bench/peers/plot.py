"""Draws Outrigger's speed over each peer's, with its spread and its goal, on a logarithmic axis."""

import math
from html import escape

from report import Outcome

WIDTH, LEFT, RIGHT, TOP, ROW = 1000, 600, 950, 44, 22
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
MET, MISSED, INK, RULE = "#1a8a4f", "#d42f2f", "#1b1f24", "#e3e6ea"


def x_position(speed: float) -> float:
    share = math.log(speed / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + min(max(share, 0), 1) * (RIGHT - LEFT), 1)


def line(left: float, top: float, right: float, bottom: float, colour: str) -> str:
    return f'<path d="M{left} {top}L{right} {bottom}" stroke="{colour}" stroke-width="2"/>'


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y + 4}" text-anchor="{anchor}">{escape(words)}</text>'


def as_svg(outcomes: list[Outcome]) -> str:
    marks, y = [], TOP
    for outcome in outcomes:
        for row in outcome.rows[1:]:
            versus = row.outrigger
            if versus is None or versus.goal is None:
                continue
            goal, colour = versus.goal, MET if versus.is_met else MISSED
            # The lower of the two ratios decides whether the goal is met.
            ratios = (versus.ratio, versus.ratio_of_means or versus.ratio)
            ratio = min(ratios, key=lambda ratio: ratio.median)
            first, median, last = ratio.lowest, ratio.median, ratio.highest
            y += ROW
            marks += [
                text(LEFT - 12, y, "end", f"{outcome.title}: {row.name}".replace("`", "")),
                line(x_position(goal), y - 8, x_position(goal), y + 8, INK),
                line(x_position(first), y, x_position(last), y, colour),
                f'<circle cx="{x_position(median)}" cy="{y}" r="4.5" fill="{colour}"/>',
                text(WIDTH - 8, y, "end", f"{median:.2f}"),
            ]
    title = "Outrigger's speed over the other's: the median and range of the rounds; | is the goal"
    return "\n".join(
        [
            (
                f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + ROW}" '
                f'font-family="sans-serif" font-size="12" fill="{INK}">'
            ),
            '<rect width="100%" height="100%" fill="white"/>',
            text(WIDTH / 2, 14, "middle", title),
            *(line(x_position(tick), TOP + 10, x_position(tick), y + 10, RULE) for tick in TICKS),
            *(text(x_position(tick), TOP, "middle", f"{tick:g}") for tick in TICKS),
            *marks,
            "</svg>\n",
        ]
    )
