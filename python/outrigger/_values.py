"""Reads an option's value, given as itself or as text. A wrong one raises what it should be."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def whole(least: int, most: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = least - 1
        if not least <= number <= most:
            raise ValueError(f"give a whole number from {least} to {most}")
        return number

    return read


def byte_count(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,20}) *([a-z]*)", str(value).lower())
    if not match or match[2] not in _UNITS or int(match[1]) * _UNITS[match[2]] >= 1 << 64:
        raise ValueError("give a whole number of bytes, such as 64, 4K, 1MiB or 2GB")
    return int(match[1]) * _UNITS[match[2]]


def seconds(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0.001 <= number <= 10 * 365 * 86_400:
        raise ValueError("give a number of seconds, from 0.001 up to ten years")
    return number


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("give a string")
    return value


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("give a path")
    return Path(value).absolute()


def addresses(value: Any) -> list[str]:
    entries = value.split(",") if isinstance(value, str) else value
    if not isinstance(entries, Iterable):
        raise TypeError("give HOST or HOST:PORT, in a list or with commas between")
    return [text(entry) for entry in entries]
