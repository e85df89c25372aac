#!/usr/bin/env python3
"""Measures `outrigger serve` on ctr.toml with wrk, under a usual load and under ten times that.

Each connection sends its next request as soon as it has an answer, and the requests take turns among
10,000 records that training has not seen. wrk must be installed.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import clicks

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TRAINING_ROWS = 200_000
NEW_ROWS = 10_000
# wrk's script: it sends each line of bodies.txt in turn, and prints its result as JSON.
SCRIPT = """
local requests, turn = {}, 0
function init()
  wrk.headers["Authorization"] = "Bearer " .. os.getenv("SERVE_TOKEN")
  for body in io.lines("bodies.txt") do
    requests[#requests + 1] = wrk.format("POST", nil, nil, body)
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"seconds": %f, "responses": %d, "refused": %d, "lost": %d, "p99_ms": %f}',
    summary.duration / 1e6, summary.requests, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout, latency:percentile(99) / 1e3))
end
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def prepare(binary: Path) -> None:
    """Sets the tokens, and puts wrk's script and the trained model in the working folder."""
    os.environ["OUTRIGGER_TOKEN"] = output_of(binary, "token").strip()
    os.environ["SERVE_TOKEN"] = output_of(binary, "token", "--serve").strip()
    Path("script.lua").write_text(SCRIPT)
    Path("train.csv").write_text("".join(clicks.lines(TRAINING_ROWS, seed=1)))
    files = ["--train_data", "train.csv", "--save_dir", "model"]
    output_of(binary, "train", "--config", EXAMPLES / "ctr.toml", *files)


def wrk(url: str, connections: int, seconds: int) -> list[str]:
    """The command that sends the bodies. Its last line of output is the result."""
    return ["wrk", f"-c{connections}", f"-d{seconds}s", "-t1", "--timeout=15s", "-sscript.lua", url]


def write_bodies(size: int) -> None:
    rows = csv.DictReader(clicks.lines(NEW_ROWS, seed=2))
    records = [
        {
            name: text if name.startswith("C") else int(text) if text else None
            for name, text in row.items()
            if name != "label"
        }
        for row in rows
    ]
    bodies = ({"instances": records[first : first + size]} for first in range(0, NEW_ROWS, size))
    lines = (json.dumps(body, separators=(",", ":")) + "\n" for body in bodies)
    Path("bodies.txt").write_text("".join(lines))


def measure(binary: Path, connections: int, seconds: int) -> str:
    """Loads a new server, and returns the cells of its row in the table."""
    command = [str(binary), "serve", "--model", "model", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr
            urls = (re.search(r"serving at (\S+)", line) for line in server.stderr)
            url = next(url[1] for url in urls if url)
            result = json.loads(output_of(*wrk(url, connections, seconds)).splitlines()[-1])
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.terminate()
    peak_kib = int(status.split("VmHWM:")[1].split()[0])
    answered = (result["responses"] - result["refused"]) / result["seconds"]
    refused = result["refused"] / result["seconds"]
    return (
        f"{answered:,.0f} | {refused:,.0f} | {result['lost']} | {result['p99_ms']:.1f} ms | "
        f"{peak_kib >> 10} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of outrigger")
    parser.add_argument(
        "--connections", type=int, default=64, help="the usual load (default: %(default)s)"
    )
    parser.add_argument("--seconds", type=int, default=10, help="(default: %(default)s)")
    flags = parser.parse_args()
    binary = flags.binary.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        prepare(binary)
        print("| Records | Connections | Answers/s | Refusals/s | Lost | p99 | Peak memory |")
        print("|---|---|---|---|---|---|---|")
        for size in (1, 100):
            write_bodies(size)
            for connections in (flags.connections, 10 * flags.connections):
                cells = measure(binary, connections, flags.seconds)
                print(f"| {size} | {connections} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
