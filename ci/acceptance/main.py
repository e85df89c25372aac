"""Runs the five acceptance scenarios. `ci/scenarios` is the way to start it."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import first_write
import hundred
import many_rows
import towers
from harness import ROOT, Cluster, Failed, check


def big_save(cluster: Cluster) -> None:
    rows = 40_000 if cluster.is_small else 2_200_000
    script = subprocess.run([ROOT / "ci" / "big-save", cluster.binary, str(rows)], check=False)
    check(f"a table of {rows} × 256 is saved, exported and loaded", script.returncode == 0)


SCENARIOS: dict[str, Callable[[Cluster], None]] = {
    "alexnet-first-write": first_write.run,
    "dssm-many-rows": many_rows.run,
    "two-tower-cluster": towers.run,
    "big-save": big_save,
    "hundred-by-hundred": hundred.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/scenarios", description=__doc__)
    parser.add_argument("outrigger", type=Path, help="a release build, unless --small is given")
    parser.add_argument("--small", action="store_true", help="fewer processes, smaller models")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    flags = parser.parse_args()
    for name in flags.only:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        try:
            with (
                tempfile.TemporaryDirectory() as folder,
                Cluster(flags.outrigger.resolve(), flags.small, Path(folder)) as cluster,
            ):
                SCENARIOS[name](cluster)
        except Failed as failure:
            sys.exit(f"FAILED: {failure}")
        print(f"{name} passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
