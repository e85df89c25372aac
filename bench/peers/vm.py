"""Runs the RDMA contests in one boot of ci/rdma-vm, where this file is the guest's program."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict

from contests import CONTESTS
from processes import Failure, run_tool
from rig import ROOT, Rig, two_cpus
from rounds import Record, run_group

# The first boot builds the machine's image.
INSTALL_SECONDS = 900
BOOT_SECONDS = 120
# Starting programs is slow in an emulator.
SLACK_SECONDS_PER_RUN = 60


def run_in_vm(
    names: list[str], rig: Rig, rounds: int, missing: Mapping[str, str]
) -> dict[str, list[Record]]:
    job = {
        "names": names,
        "tools": rig.tools,
        "seconds": rig.seconds,
        "rounds": rounds,
        "missing": missing,
    }
    runs = rounds * sum(len(CONTESTS[name].contenders) for name in names)
    limit = BOOT_SECONDS + runs * (2 * rig.seconds + SLACK_SECONDS_PER_RUN)
    guest = [sys.executable, "-B", __file__, json.dumps(job)]
    try:
        command = [ROOT / "ci" / "rdma-vm", "--timeout", limit, "--", *guest]
        report = json.loads(run_tool(command, limit + INSTALL_SECONDS))
    except (Failure, OSError, ValueError) as error:
        return {
            name: [Record(error=str(error)) for _ in CONTESTS[name].contenders] for name in names
        }
    return {name: [Record(**record) for record in report[name]] for name in names}


def main() -> None:
    job = json.loads(sys.argv[1])
    # The `rdma` tool may be installed in one of these folders.
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    rig = Rig(job["tools"], job["seconds"], *two_cpus(), os.environ["RDMA_VM_ADDR"], is_rdma=True)
    report = run_group(job["names"], rig, job["rounds"], job["missing"])
    print(json.dumps(report, default=asdict))


if __name__ == "__main__":
    main()
