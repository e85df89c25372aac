#!/usr/bin/env python3
"""Installs Outrigger's peers, runs them in turn with it, and prints ratios with their spread.

Every contender gets the same two cores and the same congestion control. A goal for steps must hold
for the median step and for the mean step. Exits 1 if a goal is missed, and 2 if anything could
not run.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import install
import plot
import report
import table
from contests import CONTESTS
from processes import exit_with
from results import Result, Results, machine
from rig import CONGESTION, NAMESPACE_HOST, Rig, network, two_cpus
from rounds import Record, contenders_of, in_groups, run_group
from vm import run_in_vm


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def contest_names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in CONTESTS:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(CONTESTS)}")
    return names


def executable(text: str) -> str:
    path = shutil.which(text)
    if not path:
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    # Do not resolve symbolic links, since a virtual environment's Python is one.
    return os.path.abspath(path)


def parse_flags() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<17}{contest.title}" for name, contest in CONTESTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"contests:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flag = parser.add_argument
    flag("--only", type=contest_names, metavar="A,B", help="these contests (default: all)")
    flag("--rounds", type=positive, default=7, help="runs of each contender (default: 7)")
    flag("--seconds", type=positive, default=2, help="of a run of steps or messages (default: 2)")
    flag("--congestion", help="such as reno or bbr (default: the host's)")
    flag("--binary", type=executable, help="an outrigger (default: a release build)")
    flag("--rdma_binary", type=executable, help="one with RDMA (default: --binary, or a build)")
    flag(
        "--python", type=executable, help="3.11 or later with torch and pandas (default: installed)"
    )
    flag("--package", help="where pip --target has put python/ (default: a release build)")
    flag(
        "--results",
        type=Path,
        metavar="FILE.json",
        help="keep the results here, and report on all that the file holds. Without --only, run "
        "just the contests that it lacks",
    )
    flag("--markdown", type=Path, metavar="FILE.md", help="write the table of docs/performance.md")
    flag("--plot", type=Path, metavar="FILE.svg", help="draw each ratio against its goal")
    flag("--json", action="store_true", help="print one object, and the text on standard error")
    return parser.parse_args()


def run_all(
    names: list[str], rig: Rig, rounds: int, missing: Mapping[str, str]
) -> Iterator[tuple[str, list[Record]]]:
    for group in in_groups(name for name in names if not CONTESTS[name].is_rdma):
        if congestion := CONTESTS[group[0]].congestion:
            with network(congestion) as launcher:
                own_rig = replace(rig, launcher=launcher, host=NAMESPACE_HOST)
                yield from run_group(group, own_rig, rounds, missing).items()
        else:
            yield from run_group(group, rig, rounds, missing).items()
    if in_vm := [name for name in names if CONTESTS[name].is_rdma]:
        yield from run_in_vm(in_vm, rig, rounds, missing).items()


def main() -> int:
    flags = parse_flags()
    text = sys.stderr if flags.json else sys.stdout
    results = Results(flags.results)
    lacking = [name for name in CONTESTS if not results.is_complete(name, flags.congestion)]
    names = flags.only or lacking
    server_cpu, client_cpu = two_cpus()
    congestion = flags.congestion or CONGESTION.read_text().strip()
    install.program("ip", "iproute2")

    with network(congestion) if flags.congestion else contextlib.nullcontext(()) as launcher:
        given = {
            "outrigger": flags.binary,
            "outrigger_rdma": flags.rdma_binary or flags.binary,
            "python": flags.python,
            "package": flags.package,
        }
        needs = (need for contender in contenders_of(names) for need in contender.needs)
        tools, missing = install.provide(needs, given)
        rig = Rig(tools, flags.seconds, server_cpu, client_cpu, launcher=launcher)
        setting = {
            "machine": machine(),
            "congestion": congestion,
            "server_cpu": server_cpu,
            "client_cpu": client_cpu,
            "load": round(os.getloadavg()[0], 1),
            "rounds": flags.rounds,
            "seconds": flags.seconds,
        }
        heading = (
            "{machine}, {congestion}, servers on CPU {server_cpu}, clients on CPU {client_cpu}, "
            "load {load}\nmedian [lowest, highest] of {rounds} rounds of {seconds} s"
        )
        print(heading.format_map(setting), file=text, flush=True)
        for name, records in run_all(names, rig, flags.rounds, missing):
            contenders = (contender.name for contender in CONTESTS[name].contenders)
            by_name = dict(zip(contenders, records, strict=True))
            result = Result(name, flags.congestion, flags.seconds, by_name)
            results.add(result)
            print(report.as_text(report.judge(result)), file=text, flush=True)

    outcomes = [report.judge(result) for result in results.in_order()]
    conclusion, status = report.conclusion(outcomes)
    print(f"\n{conclusion}", file=text)
    if flags.json:
        print(json.dumps({**setting, "contests": outcomes}, default=asdict, indent=2))
    if flags.markdown:
        flags.markdown.write_text(table.as_markdown(outcomes))
    if flags.plot:
        flags.plot.write_text(plot.as_svg(outcomes))
    return status


if __name__ == "__main__":
    exit_with(main)
