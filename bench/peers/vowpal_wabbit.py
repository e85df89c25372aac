"""Measures Vowpal Wabbit on logistic regression, from text to the saved model."""

import csv
import math
import re
import tempfile
import time
from pathlib import Path

from clicks import NUMBERS
from processes import Command, Failure
from rig import Rig

# AdaGrad, as in logistic.toml, is faster than the default update and reaches the same loss. Like
# ours, the saved model holds only the weights. The data has 8 million categories.
SETTINGS = (
    *("--loss_function", "logistic", "--adaptive", "--learning_rate", 0.05),
    *("--bit_precision", 24, "--predict_only_model"),
)


def convert(source: Path, target: Path) -> None:
    """Writes the rows of clicks.py in Vowpal Wabbit's text format, with short names.

    Outrigger takes the logarithms of the counts while it is timed. Here they are taken beforehand.
    """
    with source.open(newline="") as rows, target.open("w") as out:
        reader = csv.reader(rows)
        next(reader)
        for label, *fields in reader:
            counts = enumerate(fields[:NUMBERS])
            numbers = [f"{index}:{math.log1p(int(count)):.3g}" for index, count in counts if count]
            features = " ".join([*numbers, *fields[NUMBERS:]])
            out.write(f"{'1' if label == '1' else '-1'} | {features}\n")


def logistic_seconds(rig: Rig, rows: int, passes: int) -> float:
    """Times the whole process, less the time that Python takes to start and load the library."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [*SETTINGS, "--data", rig.tools["million_clicks_vw"], "-f", Path(folder) / "model"]
        if passes > 1:
            flags += ["--passes", passes, "--holdout_off", "--cache_file", Path(folder) / "cache"]
        seconds, log = run(rig, flags)
    samples = float(re.findall(r"weighted example sum = ([0-9.]+)", log)[0])
    if samples != rows * passes:
        raise Failure(f"it trained on {samples:.0f} samples, from {rows} rows")
    return seconds - run(rig, ["--version"])[0]


def run(rig: Rig, flags: Command) -> tuple[float, str]:
    """Returns the seconds that a run took, and its log."""
    command = [rig.tools["vowpal_wabbit"], "-m", "vowpalwabbit", *flags]
    start = time.perf_counter()
    with rig.start(command, rig.both_cpus) as child:
        printed = child.finish(rig.timeout)
        return time.perf_counter() - start, printed + child.stderr.read_text()
