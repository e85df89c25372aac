#!/usr/bin/env python3
"""Measures how long after a checkpoint `outrigger serve` answers from it.

Trains ctr.toml on two pservers, on a generated log in which each record has a new user, while one
client asks for scores. A checkpoint counts from the moment when both shards have its file.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

MODEL = Path(__file__).resolve().parents[2] / "examples" / "ctr.toml"
REQUEST = json.dumps({"instances": [{"user": "u1", "item": "i1"}]})
TIMEOUT_SECONDS = 900


def served_step(connection: http.client.HTTPConnection) -> int:
    """The step of an answer, or 0 if the server is not ready."""
    connection.request("POST", "/v1/models/model:predict", REQUEST)
    return int(json.load(connection.getresponse()).get("step", 0))


def common_steps(save_dir: Path) -> set[int]:
    """The checkpoints that both shards have. In the first pass, their names are their steps."""
    shards = [path for path in save_dir.glob("pserver-*/shard-*") if path.is_dir()]
    steps = [{int(file.stem) for file in shard.glob("*.checkpoint")} for shard in shards]
    return steps[0] & steps[1] if len(steps) == 2 else set()


def delays(job: subprocess.Popen[bytes], save_dir: Path, address: str) -> list[float]:
    """For each checkpoint, the seconds until an answer came from its step or a later one."""
    connection = http.client.HTTPConnection(address, timeout=30)
    written: dict[int, float] = {}
    served: dict[int, float] = {}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while job.poll() is None and time.monotonic() < deadline:
        for step in common_steps(save_dir) - {0}:
            written.setdefault(step, time.monotonic())
        newest = served_step(connection)
        for step, moment in written.items():
            if step <= newest:
                served.setdefault(step, time.monotonic() - moment)
        time.sleep(0.005)
    if job.poll() != 0:
        raise SystemExit("the job did not finish")
    return list(served.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outrigger", type=Path)
    parser.add_argument("--users", type=int, default=2_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, save_dir = Path(folder, "clicks.csv"), Path(folder, "out")
        with data.open("w") as file:
            file.write("user,item,label\n")
            file.writelines(
                f"u{row},i{row % 997},{row % 997 % 2}\n" for row in range(options.users)
            )
        serve = f"serve --insecure --port 0 --follow --model {save_dir}"
        launch = (
            f"launch --num_pservers 2 --train_data {data} --save_dir {save_dir} "
            "--saving_period_by_batches 400 --config"
        )
        processes = [subprocess.Popen([options.outrigger, *serve.split()], stderr=subprocess.PIPE)]
        try:
            server = processes[0]
            assert server.stderr is not None
            matches = (re.search(r"http://([^/]+)", line.decode()) for line in server.stderr)
            address = next(match[1] for match in matches if match)
            command = [options.outrigger, *launch.split(), MODEL]
            processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            seconds = delays(processes[1], save_dir, address)
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            for process in processes:
                process.terminate()
                process.wait()
    peak = int(status.split("VmHWM:")[1].split()[0]) // 1024
    print(
        f"{len(seconds)} checkpoints: median {statistics.median(seconds):.2f} s, "
        f"longest {max(seconds):.2f} s; the server's peak memory was {peak} MiB"
    )


if __name__ == "__main__":
    main()
