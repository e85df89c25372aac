#!/usr/bin/env python3
"""Writes a CSV shaped like Criteo's click log: a label, 13 counts and 26 skewed categories.

A hidden linear model draws the labels, so there is something to learn. The same seed gives the same
file.
"""

import argparse
import math
import random
from collections.abc import Iterator
from pathlib import Path

NUMBERS = 13
MISSING_SHARE = 0.1
# How many values each categorical column can take: from a handful to millions, as in real logs.
CARDINALITIES = [round(3 * 1.8**column) for column in range(26)]


def scrambled(column: int, rank: int) -> int:
    """28 bits that look random, and differ for the ranks of one column."""
    bits = (rank + 7919 * column) * 0x9E3779B % (1 << 28)
    return bits ^ bits >> 13


def lines(rows: int, seed: int) -> Iterator[str]:
    numbers = [f"I{column + 1}" for column in range(NUMBERS)]
    categories = [f"C{column + 1}" for column in range(len(CARDINALITIES))]
    yield ",".join(["label", *numbers, *categories]) + "\n"

    uniform = random.Random(seed).random
    for _ in range(rows):
        fields: list[str] = []
        logit = -1.3
        for column in range(NUMBERS):
            if uniform() < MISSING_SHARE:
                fields.append("")
                continue
            size = uniform()
            fields.append(str(int(math.expm1(size * (3 + column / 2)))))
            logit += (size - 0.5) * (column % 3 - 1)
        for column, cardinality in enumerate(CARDINALITIES):
            # A log-uniform rank: Zipf's law with an exponent of 1.
            bits = scrambled(column, int((cardinality + 1) ** uniform()))
            # The letter keeps a reader from taking the id for a number.
            fields.append(f"c{bits:07x}")
            logit += (bits % 256 / 255 - 0.5) * 0.8
        is_click = uniform() < 1 / (1 + math.exp(-logit))
        yield f"{is_click:d},{','.join(fields)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write")
    parser.add_argument("--rows", type=int, default=200_000, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="(default: %(default)s)")
    flags = parser.parse_args()
    with flags.file.open("w") as file:
        file.writelines(lines(flags.rows, flags.seed))


if __name__ == "__main__":
    main()
