"""Readers for option values, which may be given as Python values or as text.

A reader that refuses a value raises a `ValueError` or `TypeError` that says what to give instead.
"""

import operator
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from outrigger import _native


def whole(minimum: int, maximum: int) -> Callable[[Any], int]:
    """Makes a reader of whole numbers from `minimum` to `maximum`."""

    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = minimum - 1
        if not minimum <= number <= maximum:
            raise ValueError(f"give a whole number from {minimum} to {maximum}")
        return number

    return read


def byte_count(value: Any) -> int:
    return _native.parse_bytes(str(value))


def seconds(value: Any) -> float:
    return _native.parse_seconds(str(value))


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("give a string")
    return value


def switch(value: Any) -> str:
    """A word such as `on`, for which a bool may stand."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return text(value)


def truth(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError("give True or False")
    return word in ("true", "on", "yes", "1")


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("give a path")
    return Path(value).absolute()


def path_or_url(value: Any) -> Path | str:
    """A URL stays text, since `Path` would drop one of the slashes after its scheme."""
    return value if isinstance(value, str) and re.match(r"[a-zA-Z0-9]+://", value) else path(value)


def checkpoint_url(value: Any) -> str:
    return _native.parse_checkpoint_url(text(value))


def names(form: str) -> Callable[[Any], list[str]]:
    """Makes a reader of a list whose entries have this form."""

    def read(value: Any) -> list[str]:
        entries = value.split(",") if isinstance(value, str) else value
        if not isinstance(entries, Iterable):
            raise TypeError(f"give {form}, in a list or with commas between")
        return [text(entry) for entry in entries]

    return read
