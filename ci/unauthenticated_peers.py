#!/usr/bin/env python3
"""Measures a job's speed beside peers that it refuses, against its speed alone, in one run.

usage: ci/unauthenticated_peers.py OUTRIGGER [ROUNDS]

The job has all cores but one, which stands for the host of the unauthenticated peers. Seconds with
and without those peers alternate, and each second with them is compared with the mean of its two
neighbours.
"""

import contextlib
import http.client
import os
import re
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

MODEL = Path(__file__).resolve().parents[1] / "examples" / "ctr.toml"
HOST = "127.0.0.1"
WINDOW_SECONDS = 1.0
# Makes unauthenticated connections until a deadline, and returns their number.
Peers = Callable[[float], int]


def frame(number: int, head: bytes) -> bytes:
    header = struct.pack("<4sBBHIQI", b"OTRG", 1, 1, number, len(head), 0, zlib.crc32(head))
    return header + struct.pack("<I", zlib.crc32(header)) + head


def field(number: int, value: bytes) -> bytes:
    return bytes([number << 3 | 2, len(value)]) + value


PROTOCOL_VERSION = 6
GREETING = field(1, bytes([1 << 3, PROTOCOL_VERSION]) + field(2, b"pserver") + field(4, bytes(32)))
WRONG_PROOF = frame(0, GREETING) + frame(1, field(3, field(1, bytes(32))))


def sleep_until(deadline: float) -> int:
    time.sleep(max(0.0, deadline - time.monotonic()))
    return 0


def refused_peers(port: int, request: bytes, refusal: bytes, period: float = 0.0) -> Peers:
    def connect_repeatedly(deadline: float) -> int:
        count, start = 0, time.monotonic()
        while time.monotonic() < deadline:
            with socket.create_connection((HOST, port), timeout=30) as connection:
                connection.sendall(request)
                answer = b""
                while refusal not in answer:
                    more = connection.recv(4096)
                    if not more:
                        sys.exit(f"port {port} answered {answer!r}, which is no refusal")
                    answer += more
            count += 1
            sleep_until(start + count * period)
        return count

    return connect_repeatedly


def silent_peers(port: int, count: int) -> Peers:
    def hold_open(deadline: float) -> int:
        with contextlib.ExitStack() as connections:
            for _ in range(count):
                connections.enter_context(socket.create_connection((HOST, port), timeout=30))
            sleep_until(deadline)
        return count

    return hold_open


class Job:
    """One pserver and two trainers, which never finish."""

    def __init__(self, binary: Path, folder: Path, stack: contextlib.ExitStack) -> None:
        self.binary, self.folder, self.stack = binary, folder, stack
        (folder / "token").write_text(self.output_of("token"))
        self.metrics_token = self.output_of("token", "--metrics", "--token_file=token")
        log = self.start("pserver", "pserver", "--port=0")
        self.shard_port = port_in(log, "listening on ")
        self.metrics_port = port_in(log, "http://")
        flags = [f"--config={MODEL}", "--train_data=generated:100000", "--num_passes=1000000"]
        flags += [f"--pservers={HOST}:{self.shard_port}", "--num_gradient_servers=2"]
        logs = [self.start(f"rank-{n}", "train", *flags, f"--trainer_id={n}") for n in (0, 1)]
        self.trainer_port = port_in(logs[0], "http://")
        wait_for(logs[0], "step=200 ")

    def output_of(self, *arguments: str) -> str:
        return subprocess.check_output(
            [self.binary, *arguments], cwd=self.folder, text=True
        ).strip()

    def start(self, name: str, *arguments: str) -> Path:
        log = self.folder / f"{name}.log"
        common = ["--save_dir=output", "--token_file=token", "--metrics_port=0"]
        with log.open("w") as file:
            command = [str(self.binary), *arguments, *common]
            process = subprocess.Popen(command, cwd=self.folder, stderr=file)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return log

    def steps(self) -> int:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.trainer_port)) as connection:
            connection.request(
                "GET", "/metrics", headers={"Authorization": f"Bearer {self.metrics_token}"}
            )
            metrics = connection.getresponse().read().decode()
        return int(re.findall(r"^outrigger_trainer_steps_total\S* (\d+)", metrics, re.MULTILINE)[0])

    def rates_beside(self, peers: Peers) -> tuple[float, float]:
        """The job's steps and the peers' connections, per second."""
        before, start = self.steps(), time.monotonic()
        connections = peers(start + WINDOW_SECONDS)
        steps, seconds = self.steps() - before, time.monotonic() - start
        return steps / seconds, connections / seconds


def wait_for(log: Path, pattern: str) -> re.Match[str]:
    deadline = time.monotonic() + 120
    while not (found := re.search(pattern, log.read_text())):
        if time.monotonic() > deadline:
            sys.exit(f"{log.stem} did not log {pattern!r}:\n{log.read_text()}")
        time.sleep(0.05)
    return found


def port_in(log: Path, words: str) -> int:
    return int(wait_for(log, rf"{words}{HOST}:(\d+)")[1])


def compare(job: Job, rounds: int) -> None:
    shard, scrape = job.shard_port, b"GET /metrics HTTP/1.1\r\n\r\n"
    kinds = {
        "nobody": sleep_until,
        "a wrong token, 100 times a second": refused_peers(
            shard, WRONG_PROOF, b"tokens differ", 0.01
        ),
        "a wrong token, without a pause": refused_peers(shard, WRONG_PROOF, b"tokens differ"),
        "scrapes with no token, without a pause": refused_peers(job.metrics_port, scrape, b" 401 "),
        "500 silent connections": silent_peers(shard, 500),
    }
    windows: dict[str, list[tuple[float, float]]] = {name: [] for name in kinds}
    alone = [job.rates_beside(sleep_until)[0]]
    for _ in range(rounds):
        for name, peers in kinds.items():
            speed, connections = job.rates_beside(peers)
            alone.append(job.rates_beside(sleep_until)[0])
            windows[name].append((speed / statistics.mean(alone[-2:]), connections))
    print(f"Alone: {statistics.median(alone):.0f} steps a second")
    print("| Beside | Connections a second | Speed | Quartiles |\n|---|---|---|---|")
    for name, found in windows.items():
        low, median, high = statistics.quantiles([ratio for ratio, _ in found])
        connections = statistics.mean(count for _, count in found)
        print(f"| {name} | {connections:.0f} | {median:.2f} | {low:.2f} to {high:.2f} |")


def main() -> None:
    *cores, own_core = sorted(os.sched_getaffinity(0))
    if len(sys.argv) not in (2, 3) or not cores:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, cores)
        job = Job(Path(sys.argv[1]).resolve(), Path(folder), stack)
        os.sched_setaffinity(0, [own_core])
        compare(job, int(sys.argv[2]) if len(sys.argv) == 3 else 30)


if __name__ == "__main__":
    main()
