"""The records of a comparison, and the file that keeps them while it is made in parts."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from contests import CONTESTS
from processes import Failure
from rounds import Record


@dataclass(frozen=True)
class Result:
    """The records of one contest, by the contenders' names."""

    name: str
    # The congestion control, unless it was the host's own.
    congestion: str | None
    seconds: int
    records: dict[str, Record]


class Results:
    """The latest result of each contest under each congestion control, all from this machine."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.latest: dict[tuple[str, str | None], Result] = {}
        if file and file.exists():
            try:
                self.load(file)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise Failure(f"{file} holds no results ({error!r}); name a new file") from error

    def load(self, file: Path) -> None:
        saved = json.loads(file.read_text())
        if saved["machine"] != machine():
            raise Failure(f"{file} is from another machine ({saved['machine']}); name a new file")
        for entry in saved["results"]:
            records = {name: Record(**record) for name, record in entry["records"].items()}
            result = Result(**{**entry, "records": records})
            # A contest whose contenders have changed since then must run again.
            contest = CONTESTS.get(result.name)
            if contest and list(records) == [contender.name for contender in contest.contenders]:
                self.latest[result.name, result.congestion] = result

    def is_complete(self, name: str, congestion: str | None) -> bool:
        result = self.latest.get((name, congestion))
        return result is not None and all(one.error is None for one in result.records.values())

    def add(self, result: Result) -> None:
        """Replaces the contest's earlier result, and saves at once."""
        self.latest[result.name, result.congestion] = result
        if self.file:
            saved = {"machine": machine(), "results": self.in_order()}
            part = self.file.with_name(f"{self.file.name}.part")
            part.write_text(json.dumps(saved, default=asdict, indent=2))
            part.replace(self.file)

    def in_order(self) -> list[Result]:
        names = list(CONTESTS)
        return sorted(
            self.latest.values(), key=lambda one: (names.index(one.name), one.congestion or "")
        )


def machine() -> str:
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", processor, re.MULTILINE)
    family = re.search(r"^cpu family\s*: (.*)", processor, re.MULTILINE)
    name = f"{model[1]} (family {family[1]})" if model and family else os.uname().machine
    return f"{name}, Linux {os.uname().release}"
