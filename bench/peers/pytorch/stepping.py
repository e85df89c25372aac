"""What the programs that time steps share. Of two ranks, 0 serves and 1 prints the times."""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch

# With small whole gradients every weight is exact, so results are compared for equality.
RATE = 0.5
MIN_STEPS = 3
KEY_SETS = 200


def parse_flags(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rank", type=int, choices=(0, 1), required=True)
    parser.add_argument("--store", required=True, help="a new file, in which the ranks meet")
    parser.add_argument("--seconds", type=float, required=True)
    for shape in ("--dense", "--rows", "--width", "--table_rows"):
        parser.add_argument(shape, type=int, help="as in outrigger bench step")
    return parser.parse_args()


def gradient_of(*shape: int) -> torch.Tensor:
    return torch.randint(1, 8, shape, generator=torch.Generator().manual_seed(1)).float()


def key_sets_of(rows: int, table_rows: int) -> list[torch.Tensor]:
    draw = random.Random(1).sample
    return [torch.tensor(draw(range(table_rows), rows)) for _ in range(KEY_SETS)]


def summed_rows(
    key_sets: list[torch.Tensor], gradient: torch.Tensor, steps: int, table_rows: int
) -> torch.Tensor:
    """The sum of all gradients pushed to a table, by steps that took the key sets in turn."""
    summed = torch.zeros(table_rows, gradient.shape[1])
    for index, keys in enumerate(key_sets):
        summed.index_add_(0, keys, gradient, alpha=len(range(index, steps, KEY_SETS)))
    return summed


def time_steps(step: Callable[[], float], seconds: float, warm_up: int = MIN_STEPS) -> list[float]:
    """Repeats `step`, which returns the seconds that it took, after a warm-up of half as long.

    The warm-up also takes at least `warm_up` steps.
    """
    for duration, fewest in ((seconds / 2, warm_up), (seconds, MIN_STEPS)):
        times: list[float] = []
        end = time.perf_counter() + duration
        while len(times) < fewest or time.perf_counter() < end:
            times.append(step())
    return times


def print_times(seconds: list[float]) -> None:
    """Prints the median and the mean step, under the keys that `outrigger bench step` uses."""
    median, mean = statistics.median(seconds), statistics.mean(seconds)
    print(json.dumps({"p50_us": median * 1e6, "mean_us": mean * 1e6}))


def verify(weights: torch.Tensor, summed_gradients: torch.Tensor) -> None:
    if not torch.equal(weights, -RATE * summed_gradients):
        sys.exit("the weights are not what SGD should have made them")
