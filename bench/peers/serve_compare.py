#!/usr/bin/env python3
"""Compares `outrigger serve` on ctr.toml with ONNX Runtime behind a Python server.

Each server has one core, and wrk has another. The servers get the requests of serve_load.py, in
alternating rounds, after both have given the same scores for them. What is missing is installed.
"""

import argparse
import contextlib
import http.client
import json
import os
import statistics
import tempfile
from pathlib import Path

import install
import serve_load
from processes import Failure, exit_with
from rig import TUNED_MALLOC, Rig, free_port, two_cpus

PATH = "/v1/models/model:predict"
TOLERANCE = 1e-5
CHECKED_REQUESTS = 100
# The records in a request, and the connections that send such requests. uvloop accepts one
# connection in each turn of its loop. With many slow requests, that wait would become its p99.
LOADS = ((1, 16), (1, 64), (100, 16))
OURS, THEIRS = "outrigger serve", "ONNX Runtime"


def scores(port: int) -> list[float]:
    """A server's scores for the first requests."""
    headers = {"Authorization": f"Bearer {os.environ['SERVE_TOKEN']}"}
    found = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 60)) as connection:
        for body in Path("bodies.txt").read_bytes().splitlines()[:CHECKED_REQUESTS]:
            connection.request("POST", PATH, body, headers)
            answer = connection.getresponse()
            if answer.status != 200:
                raise Failure(f"a server answered {answer.status}: {answer.read()!r}")
            found += json.load(answer)["predictions"]
    return found


def check_scores(ports: dict[str, int]) -> None:
    pairs = zip(scores(ports[OURS]), scores(ports[THEIRS]), strict=True)
    for ours, theirs in pairs:
        if not abs(ours - theirs) < TOLERANCE:
            raise Failure(f"{OURS} scores a record as {ours}, and {THEIRS} as {theirs}")


def measure(rig: Rig, port: int, connections: int) -> tuple[float, float]:
    """Returns the requests a second, and the p99 latency in milliseconds."""
    command = serve_load.wrk(f"http://127.0.0.1:{port}{PATH}", connections, rig.seconds)
    result = json.loads(rig.client(command).splitlines()[-1])
    if result["refused"] or result["lost"]:
        raise Failure(f"some requests got no scores: {result}")
    return result["responses"] / result["seconds"], result["p99_ms"]


def compare(rig: Rig, ports: dict[str, int], connections: int, rounds: int) -> str:
    """Returns the cells of a row in the table."""
    rates: dict[str, list[float]] = {name: [] for name in ports}
    latencies: dict[str, list[float]] = {name: [] for name in ports}
    turns = list(ports.items())
    for _ in range(rounds):
        for name, port in turns:
            rate, latency = measure(rig, port, connections)
            rates[name].append(rate)
            latencies[name].append(latency)
        turns.reverse()
    median = statistics.median
    cells = [f"{median(rates[name]):,.0f}/s | {median(latencies[name]):.1f} ms" for name in ports]
    ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[THEIRS], strict=True)]
    return " | ".join([*cells, f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of outrigger")
    parser.add_argument("--rounds", type=int, default=5, help="(default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=4, help="a round (default: %(default)s)")
    flags = parser.parse_args()
    binary = flags.binary.resolve()
    install.program("wrk", "wrk")
    python = install.python_with_onnx_runtime()
    rig = Rig({}, flags.seconds, *two_cpus())
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        os.chdir(folder)
        serve_load.prepare(binary)
        serve_load.output_of(binary, "export", "--save_dir", "model", "--output", "model.onnx")
        commands = {
            OURS: [binary, "serve", "--model", "model", "--threads", 1, "--port"],
            THEIRS: [*TUNED_MALLOC, python, install.HERE / "onnx_server.py"],
        }
        ports = {}
        for name, command in commands.items():
            ports[name] = port = free_port()
            servers.enter_context(rig.serving([*command, port], port))
        print(f"| Records | Connections | `{OURS}` | p99 | {THEIRS} | p99 | Ratio |")
        print("|---|---|---|---|---|---|---|")
        for size, connections in LOADS:
            serve_load.write_bodies(size)
            check_scores(ports)
            print(
                f"| {size} | {connections} | {compare(rig, ports, connections, flags.rounds)} |",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    exit_with(main)
