"""What one run of a contender measures."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

Setting = TypeVar("Setting")

# A setting that has taken this many times as long as the best one is not tried again.
HOPELESS = 1.25


@dataclass(frozen=True)
class StepTimes:
    """The median and the mean step of one run, in microseconds. Only the mean counts pauses."""

    median: float
    mean: float

    @classmethod
    def of(cls, microseconds: Sequence[float]) -> Self:
        return cls(statistics.median(microseconds), statistics.mean(microseconds))

    @classmethod
    def from_report(cls, report: Mapping[str, float]) -> Self:
        return cls(report["p50_us"], report["mean_us"])

    @classmethod
    def parse(cls, printed: str) -> Self:
        return cls.from_report(json.loads(printed))


class BestOf(Generic[Setting]):
    """Measures a peer at each of its settings, where the best one depends on the machine."""

    def __init__(self, *settings: Setting) -> None:
        self.settings = list(settings)

    def times(self, run: Callable[[Setting], StepTimes]) -> StepTimes:
        """The lowest median and the lowest mean, which may come from different settings."""
        runs = [run(setting) for setting in self.settings]
        self.drop_hopeless([times.median for times in runs])
        return StepTimes(min(times.median for times in runs), min(times.mean for times in runs))

    def rate(self, run: Callable[[Setting], float]) -> float:
        rates = [run(setting) for setting in self.settings]
        self.drop_hopeless([1 / rate for rate in rates])
        return max(rates)

    def drop_hopeless(self, costs: list[float]) -> None:
        pairs = zip(self.settings, costs, strict=True)
        self.settings = [setting for setting, cost in pairs if cost < HOPELESS * min(costs)]
