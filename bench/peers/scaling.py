#!/usr/bin/env python3
"""Measures what ten times the job costs in time and memory, and what a sparse row costs.

Exits 1 if ten times the job takes over twelve times either, or a row over 24 bytes beyond its values.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
from dataclasses import dataclass

import install
from compare import executable, positive
from processes import Child, Command, exit_with, started
from rig import GRACE_SECONDS, free_port, listens_on_tcp, wait_until

MAX_GROWTH, MAX_ROW_BYTES = 12, 24
ROW_WIDTH = 8
# These table sizes lie at different points between two growths of the index.
TABLE_ROWS = (4_000_000, 5_200_000, 7_000_000, 10_400_000)
BASE_ROWS = 500_000


@dataclass(frozen=True)
class Job:
    """The `bench step` flags and the number of shards of one measurement."""

    flags: Command
    shards: int = 1


@dataclass(frozen=True)
class Cost:
    """A job's median step time, and the peak memory of its trainers and of its pservers."""

    step_us: float
    trainer_bytes: int
    pserver_bytes: int


def sparse(rows: int, table_rows: int, trainers: int = 1, shards: int = 1) -> Job:
    shape = ["--rows", rows, "--width", ROW_WIDTH, "--table_rows", table_rows]
    return Job([*shape, "--num_trainers", trainers], shards)


PAIRS = {
    "rows in the table, 1 to 10 million": (sparse(10_000, 10**6), sparse(10_000, 10**7)),
    "rows in a step, 10 to 100 thousand": (sparse(10_000, 10**6), sparse(100_000, 10**6)),
    "dense values, 16 to 160 million": (Job(["--dense", "16MB"]), Job(["--dense", "160MB"])),
    "trainers, 2 to 20": (sparse(10_000, 10**6, trainers=2), sparse(10_000, 10**6, trainers=20)),
    "shards, 2 to 20": (sparse(10_000, 10**6, shards=2), sparse(10_000, 10**6, shards=20)),
}


def peak_bytes(child: Child) -> int:
    """Waits for the child to succeed, and returns its peak resident memory."""
    child.wait(GRACE_SECONDS)
    _, status, usage = os.wait4(child.process.pid, os.WNOHANG)
    if usage.ru_maxrss == 0 or status != 0:
        raise child.failure("did not succeed")
    child.process.returncode = 0
    return usage.ru_maxrss << 10


def measure(binary: str, job: Job, seconds: float) -> Cost:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start_pserver(port: int) -> tuple[str, Child]:
            command = [binary, "pserver", "--port", port, "--save_dir", f"{folder}/{port}"]
            child = stack.enter_context(started(command))
            wait_until(child, "listen", lambda: listens_on_tcp(child, port))
            return f"127.0.0.1:{port}", child

        pservers = dict(start_pserver(free_port()) for _ in range(job.shards))
        step = [binary, "bench", "step", "--pservers", ",".join(pservers), "--json"]
        trainers = stack.enter_context(started([*step, "--seconds", seconds, *job.flags]))
        trainer_bytes = peak_bytes(trainers)
        result = json.loads(trainers.stdout.read_text())["results"][0]
        return Cost(result["p50_us"], trainer_bytes, sum(map(peak_bytes, pservers.values())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=executable, help="an outrigger (default: a release build)")
    parser.add_argument("--rounds", type=positive, default=3, help="of each job (default: 3)")
    flags = parser.parse_args()
    binary, is_met = flags.binary or str(install.build()), True

    print(f"{'Ten times the':<38}{'median step':>12}{'trainers':>10}{'pservers':>10} (peak memory)")
    for title, jobs in PAIRS.items():
        rounds = [[measure(binary, job, 2) for job in jobs] for _ in range(flags.rounds)]
        growths = [
            statistics.median(
                getattr(large, name) / getattr(small, name) for small, large in rounds
            )
            for name in ("step_us", "trainer_bytes", "pserver_bytes")
        ]
        print(f"{title:<40}" + "".join(f"{growth:10.1f}" for growth in growths), flush=True)
        is_met &= max(growths) <= MAX_GROWTH

    print("\nA pserver's peak bytes for each further row, beyond its values")
    base = measure(binary, sparse(100, BASE_ROWS), 0.1).pserver_bytes
    for rows in TABLE_ROWS:
        grown = measure(binary, sparse(100, rows), 0.1).pserver_bytes - base
        row_bytes = grown / (rows - BASE_ROWS) - 4 * ROW_WIDTH
        print(f"{rows:>12,} rows{row_bytes:8.1f}", flush=True)
        is_met &= row_bytes <= MAX_ROW_BYTES
    return 0 if is_met else 1


if __name__ == "__main__":
    exit_with(main)
