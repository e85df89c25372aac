"""Checks the GPU back end. `ci/gpu` starts it on a GPU, and `ci/gpu-stand-in` without one.

Time on a GPU is scarce. So each check runs in a process of its own with a deadline, no failure stops
the other checks, and every log is kept.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gpu_faults
import gpu_jobs
import gpu_refusals
import gpu_speed
from gpu_host import Host, installed_wheels
from harness import Cluster, Failed

# On a GPU, the checks that run side by side and those that run alone take at most 570 s together.
SHARED_SECONDS = 240
STAND_IN_SECONDS = 600
CORES_FOR_A_CHECK = 2


@dataclass
class Check:
    run: Callable[[Host, Cluster], None]
    # The deadline of a check that needs the GPU to itself.
    seconds_alone: int | None = None


CHECKS = {
    "layers": Check(gpu_jobs.layers),
    "alexnet": Check(gpu_jobs.whole_alexnet),
    "bits": Check(gpu_jobs.bits),
    "figures": Check(gpu_jobs.figures),
    "pytorch": Check(gpu_jobs.pytorch_tables),
    "restarts": Check(gpu_refusals.restarts),
    "libraries": Check(gpu_refusals.libraries),
    "faults": Check(gpu_faults.run),
    "refusals": Check(gpu_refusals.run, 40),
    "speed": Check(gpu_speed.against_pytorch, 80),
    "step": Check(gpu_speed.whole_steps, 100),
    "dlrm": Check(gpu_speed.dlrm_in_pytorch, 110),
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    parser.add_argument("outrigger", type=Path)
    parser.add_argument("tests", type=Path, help="the trainer's unit tests")
    parser.add_argument("--logs", type=Path, required=True, help="the folder that keeps the logs")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--deadline", type=float, help="other seconds for every check")
    parser.add_argument("--stand_in", type=Path, help="the library that replaces the GPU")
    parser.add_argument("--nvidia", type=Path, help="NVIDIA's wheels [default: this Python's]")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_check(name: str, folder: Path, flags: argparse.Namespace) -> None:
    """Runs one check in this process, with its files in `folder`."""
    wheels = [flags.nvidia] if flags.nvidia else installed_wheels()
    host = Host(flags.tests.resolve(), flags.stand_in, wheels, folder)
    try:
        with Cluster(flags.outrigger.resolve(), not host.has_gpu, folder) as cluster:
            cluster.variables.update(host.variables())
            CHECKS[name].run(host, cluster)
    except Failed as failure:
        sys.exit(f"FAILED: {failure}")


class Runner:
    """Runs checks in child processes, and ends each with all that it has started."""

    def __init__(self, flags: argparse.Namespace, scratch: Path) -> None:
        self.flags, self.scratch = flags, scratch
        self.children: set[int] = set()
        self.is_stopped = False
        self.failed: list[str] = []

    def run(self, name: str, deadline: float) -> None:
        if self.is_stopped:
            return
        start, folder, log = time.monotonic(), self.scratch / name, self.flags.logs / f"{name}.log"
        if self.flags.deadline or self.flags.stand_in:
            deadline = start + (self.flags.deadline or STAND_IN_SECONDS)
        folder.mkdir()
        with log.open("w") as output:
            child = subprocess.Popen(
                [sys.executable, "-Bu", *sys.argv, "--child", name, str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, "TMPDIR": str(folder)},
                start_new_session=True,
            )
        self.children.add(child.pid)
        try:
            outcome = "FAILED" if child.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED by its deadline"
        self.kill(child.pid)
        self.keep_logs(name)
        if outcome != "passed":
            self.failed.append(name)
        title = f"== {name}: {outcome}, after {time.monotonic() - start:.0f} s"
        print(f"{title}\n{log.read_text(errors='replace')}", end="", flush=True)

    def kill(self, group: int) -> None:
        # This does not wait, since a process inside a hung driver may never end.
        self.children.discard(group)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def stop(self) -> None:
        self.is_stopped = True
        for group in list(self.children):
            self.kill(group)

    def keep_logs(self, name: str) -> None:
        shutil.rmtree(self.flags.logs / name, ignore_errors=True)
        for log in (self.scratch / name).rglob("*.log"):
            kept = self.flags.logs / log.relative_to(self.scratch)
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(log, kept)
        shutil.rmtree(self.scratch / name, ignore_errors=True)


def main() -> None:
    flags = parse_flags()
    if flags.child:
        return run_check(flags.child[0], Path(flags.child[1]), flags)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    flags.logs.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(flags.only))
    threads = max(1, len(os.sched_getaffinity(0)) // CORES_FOR_A_CHECK)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        ThreadPoolExecutor(threads) as pool,
    ):
        runner, deadline = Runner(flags, Path(scratch)), time.monotonic() + SHARED_SECONDS
        try:
            shared = [name for name in names if not CHECKS[name].seconds_alone]
            list(pool.map(lambda name: runner.run(name, deadline), shared))
            for name in names:
                if seconds := CHECKS[name].seconds_alone:
                    runner.run(name, time.monotonic() + seconds)
        finally:
            runner.stop()
    where = "a stand-in, which is no GPU" if flags.stand_in else "the GPU"
    if runner.failed:
        sys.exit(f"FAILED on {where}: {', '.join(runner.failed)}; the logs are in {flags.logs}")
    print(f"passed on {where}; the logs are in {flags.logs}")


if __name__ == "__main__":
    main()
