"""Checks the GPU back end. `ci/gpu` starts it on a GPU, and `ci/gpu-stand-in` without one."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpu_jobs
import gpu_refusals
import gpu_speed
from gpu_host import Host, installed_wheels
from harness import Cluster, Failed

CHECKS: dict[str, Callable[[Host, Cluster], None]] = {
    "layers": gpu_jobs.layers,
    "refusals": gpu_refusals.run,
    "bits": gpu_jobs.bits,
    "figures": gpu_jobs.figures,
    "speed": gpu_speed.against_pytorch,
    "step": gpu_speed.whole_step,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    parser.add_argument("outrigger", type=Path)
    parser.add_argument("tests", type=Path, help="the trainer's unit tests")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--stand_in", type=Path, help="the library that replaces the GPU")
    parser.add_argument("--nvidia", type=Path, help="NVIDIA's wheels [default: this Python's]")
    flags = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as links:
        wheels = [flags.nvidia] if flags.nvidia else installed_wheels()
        host = Host(flags.tests.resolve(), flags.stand_in, wheels, Path(links))
        # A failure does not stop the other checks, since time on a GPU is scarce.
        for name in flags.only:
            print(f"== {name}, on {host.name}", flush=True)
            start = time.monotonic()
            try:
                with Cluster(flags.outrigger.resolve(), is_small=not host.has_gpu) as cluster:
                    cluster.variables.update(host.variables())
                    CHECKS[name](host, cluster)
            except Failed as failure:
                print(f"FAILED: {failure}")
                failed.append(name)
            print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"FAILED on {host.name}: {', '.join(failed)}")
    print(f"passed on {host.name}" + ("" if host.has_gpu else "; ci/gpu has not been run"))


if __name__ == "__main__":
    main()
