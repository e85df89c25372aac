#!/usr/bin/env python3
"""Runs Outrigger's TCP benchmarks in turn with sockperf and iperf3, on loopback.

Every server is pinned to one core and every client to another, and all use the same congestion
control. Exits 1 if a goal is missed, and 2 if the comparison could not be made.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"
CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")
PACKAGES = {"sockperf": "sockperf", "iperf3": "iperf3", "ip": "iproute2"}
SMALL, LARGE = 64, 1 << 20
GRACE_SECONDS = 30


class Failure(Exception):
    """The comparison cannot go on."""


@dataclass(frozen=True)
class Rig:
    """What every contender is given."""

    binary: Path
    server_cpu: int
    client_cpu: int
    seconds: int

    @contextlib.contextmanager
    def serving(self, command: str | Path, arguments: str) -> Iterator[int]:
        """Runs a server, with a free port for `{port}`, and gives that port."""
        with socket.create_server((HOST, 0)) as probe:
            port: int = probe.getsockname()[1]
        line = pinned(self.server_cpu, command, arguments.format(port=port))
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(line, stdout=log, stderr=log) as server,
        ):
            try:
                deadline = time.monotonic() + GRACE_SECONDS
                while not is_listening(port):
                    if server.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise Failure(f"{command} did not start to listen: {log.read().strip()}")
                    time.sleep(0.01)
                yield port
            finally:
                server.kill()

    def client(self, command: str | Path, arguments: str) -> str:
        """Runs a client, and gives what it printed."""
        line = pinned(self.client_cpu, command, arguments)
        timeout = self.seconds + GRACE_SECONDS
        done = subprocess.run(line, capture_output=True, text=True, timeout=timeout, check=False)
        if done.returncode != 0:
            raise Failure(f"{command} failed: {done.stderr.strip() or done.stdout.strip()}")
        return done.stdout


def pinned(cpu: int, command: str | Path, arguments: str) -> list[str]:
    return ["taskset", "-c", str(cpu), str(command), *arguments.split()]


def is_listening(port: int) -> bool:
    """Asks the kernel, since iperf3 would take a trial connection for a client."""
    rows = (row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def outrigger(rig: Rig, benchmark: str, size: int, key: str, both: str = "") -> float:
    with rig.serving(rig.binary, f"bench serve --port {{port}} {both}") as port:
        flags = f"--peer {HOST}:{port} --size {size} --seconds {rig.seconds} --json {both}"
        report = json.loads(rig.client(rig.binary, f"bench {benchmark} {flags}"))
    return float(report["results"][0][key])


def sockperf(rig: Rig) -> float:
    with rig.serving("sockperf", f"server --tcp -i {HOST} -p {{port}}") as port:
        flags = f"--tcp -i {HOST} -p {port} -m {SMALL} -t {rig.seconds} --full-rtt"
        report = rig.client("sockperf", f"ping-pong {flags}")
    median = re.search(r"percentile 50\.000 =\s*([\d.]+)", report)
    if not median:
        raise Failure(f"sockperf printed no median: {report}")
    return float(median[1])


def iperf3(rig: Rig) -> float:
    with rig.serving("iperf3", f"--server --bind {HOST} --port {{port}}") as port:
        flags = f"--port {port} --length {LARGE} --time {rig.seconds} --omit 1 --json"
        report = json.loads(rig.client("iperf3", f"--client {HOST} {flags}"))
    if "error" in report:
        raise Failure(f"iperf3 failed: {report['error']}")
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8e9


@dataclass(frozen=True)
class Contest:
    """One figure, measured by us and by a peer. The goal is on ours divided by theirs."""

    title: str
    peer: str
    ours: Callable[[Rig], float]
    theirs: Callable[[Rig], float]
    goal: str = ""
    is_met: Callable[[float], bool] = lambda _: True


CONTESTS = {
    "latency": Contest(
        title="64-byte round trip, median, in microseconds",
        peer="sockperf",
        ours=lambda rig: outrigger(rig, "latency", SMALL, "p50_us"),
        theirs=sockperf,
        goal="at most 1.2",
        is_met=lambda ratio: ratio <= 1.2,
    ),
    "sleeping": Contest(
        title="The same with --spin_us 0, so that both ends sleep as sockperf's do",
        peer="sockperf",
        ours=lambda rig: outrigger(rig, "latency", SMALL, "p50_us", "--spin_us 0"),
        theirs=sockperf,
    ),
    "throughput": Contest(
        title="1 MiB messages, one stream, in GB/s",
        peer="iperf3",
        ours=lambda rig: outrigger(rig, "throughput", LARGE, "bytes_per_second") / 1e9,
        theirs=iperf3,
        goal="at least 0.8",
        is_met=lambda ratio: ratio >= 0.8,
    ),
}


def hold(contest: Contest, rig: Rig, rounds: int) -> bool:
    """Prints the contest, and says whether its goal was met."""
    print(f"\n{contest.title}", flush=True)
    ours: list[float] = []
    theirs: list[float] = []
    turns = [(ours, contest.ours), (theirs, contest.theirs)]
    for _ in range(rounds):
        for figures, measure in turns:
            figures.append(measure(rig))
        # Neither side always goes first.
        turns.reverse()
    # Neighbours in time met the same noise, so the ratio is taken round by round.
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    met = contest.is_met(statistics.median(ratios))
    print(summary("outrigger", ours))
    print(summary(contest.peer, theirs))
    verdict = f"  goal: {contest.goal}, {'met' if met else 'MISSED'}" if contest.goal else ""
    print(summary("ratio", ratios) + verdict)
    return met


def summary(name: str, figures: list[float]) -> str:
    return (
        f"  {name:<10}{statistics.median(figures):7.2f}  [{min(figures):.2f}, {max(figures):.2f}]"
    )


def install_missing() -> None:
    missing = [package for tool, package in PACKAGES.items() if not shutil.which(tool)]
    if not missing:
        return
    if not shutil.which("apt-get"):
        raise Failure(f"install {' and '.join(missing)}, and run this again")
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]
    subprocess.run([*apt, "update"], check=True, stdout=sys.stderr)
    subprocess.run([*apt, "install", "-y", *missing], check=True, stdout=sys.stderr)


def build() -> Path:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    programs = (json.loads(line).get("executable") for line in built.stdout.splitlines())
    return Path(next(filter(None, programs)))


def rerun_in_namespace(congestion: str, arguments: list[str]) -> None:
    """Becomes this script in a network namespace of its own, so the host's setting is untouched."""
    script = (
        f'ip link set lo up && echo "$0" > {CONGESTION} && exec "$@"; '
        'echo "error: cannot use $0; see sysctl net.ipv4.tcp_allowed_congestion_control" >&2; exit 2'
    )
    unshare = ["unshare", "--map-root-user", "--net", "sh", "-c", script, congestion]
    os.execvp(unshare[0], [*unshare, sys.executable, __file__, *arguments])


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CONTESTS, help="hold one contest")
    parser.add_argument("--rounds", type=positive, default=7, help="runs of each (default: 7)")
    parser.add_argument("--seconds", type=positive, default=2, help="of each run (default: 2)")
    parser.add_argument("--congestion", help="such as reno or bbr (default: the host's)")
    parser.add_argument("--binary", type=Path, help="an outrigger (default: a release build)")
    flags = parser.parse_args()

    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise Failure("the comparison needs two cores")
    install_missing()
    rig = Rig((flags.binary or build()).resolve(), cpus[0], cpus[1], flags.seconds)
    congestion = CONGESTION.read_text().strip()
    if flags.congestion not in (None, congestion):
        rerun_in_namespace(flags.congestion, [*sys.argv[1:], "--binary", str(rig.binary)])

    print(
        f"Linux {os.uname().release}, {congestion}, servers on CPU {rig.server_cpu}, "
        f"clients on CPU {rig.client_cpu}, load {os.getloadavg()[0]:.1f}\n"
        f"median [lowest, highest] of {flags.rounds} runs of {rig.seconds} s"
    )
    names = [flags.only] if flags.only else CONTESTS
    verdicts = [hold(CONTESTS[name], rig, flags.rounds) for name in names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    # Unwinding is what stops the servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (Failure, OSError, subprocess.SubprocessError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
