"""Starts and watches a scenario's processes. Each simulated host is an address in 127.0.0.x."""

import hashlib
import itertools
import json
import os
import random
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 900
Flags = Sequence[object]


class Failed(Exception):
    """A check has failed."""


def check(what: str, is_good: object) -> None:
    if not is_good:
        raise Failed(what)
    print(f"ok: {what}", flush=True)


def example(name: str) -> str:
    return (ROOT / "examples" / f"{name}.toml").read_text()


def edited(text: str, old: str, new: str) -> str:
    if old not in text:
        raise Failed(f"the example no longer has {old!r}")
    return text.replace(old, new)


def hosts(count: int) -> list[str]:
    return [f"127.0.0.{number}" for number in range(1, count + 1)]


class Process:
    """One process of a scenario. It can be killed and started again with the same command."""

    def __init__(self, command: Flags, log: Path, variables: Mapping[str, str]) -> None:
        self.command, self.log_path, self.variables = command, log, variables
        self.start()

    def start(self) -> None:
        self.stdout = tempfile.TemporaryFile()  # noqa: SIM115 (it outlives this call)
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in self.command],
                stdin=subprocess.DEVNULL,
                stdout=self.stdout,
                stderr=log,
                env=self.variables,
                cwd=self.log_path.parent,
            )

    def log(self) -> str:
        return self.log_path.read_text()

    def last_line(self) -> str:
        return self.log().rstrip().rpartition("\n")[2]

    def is_running(self) -> bool:
        return self.process.poll() is None

    def failure(self, what: str) -> Failed:
        tail = "\n".join(self.log().splitlines()[-5:])
        return Failed(f"{self.log_path.stem} {what}; its log ends:\n{tail}")

    def wait_until(self, what: str, condition: Callable[[], object], period: float = 0.005) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            is_over = not self.is_running() or time.monotonic() > deadline
            if condition():
                return
            if is_over:
                raise self.failure(f"did not {what}")
            time.sleep(period)

    def wait_for_line(self, pattern: str) -> None:
        self.wait_until(f"log {pattern!r}", lambda: re.search(pattern, self.log()))

    def kill(self) -> None:
        if not self.is_running():
            raise self.failure("ended before it could be killed")
        self.process.kill()
        self.process.wait()

    def status(self) -> int:
        self.wait_until("exit", lambda: not self.is_running())
        return self.process.returncode

    def report(self) -> Any:
        """Waits for the process to exit with status 0, and returns the JSON that it printed."""
        if self.status() != 0:
            raise self.failure(f"exited with status {self.status()}")
        self.stdout.seek(0)
        return json.load(self.stdout)

    def proc_status(self, key: str) -> int:
        """Reads a number such as `Threads` from /proc. Returns 0 once the process has ended."""
        if not self.is_running():
            return 0
        text = Path(f"/proc/{self.process.pid}/status").read_text()
        found = re.search(rf"^{key}:\s*(\d+)", text, re.MULTILINE)
        return int(found[1]) if found else 0


def finish(processes: Iterable[Process]) -> Any:
    """Expects all processes to exit with status 0, and returns the first one's JSON."""
    reports = [process.report() for process in processes]
    return reports[0]


class Cluster:
    """One scenario's folder, token and processes. The processes end with the `with` block."""

    def __init__(self, binary: Path, is_small: bool, folder: Path) -> None:
        self.binary, self.is_small, self.folder = binary, is_small, folder
        self.processes: list[Process] = []
        self.variables = {"PATH": os.environ["PATH"], "OUTRIGGER_TOKEN": secrets.token_hex(32)}
        # These ranges lie below the ephemeral ports, and none is used twice.
        self.port_ranges = itertools.count(random.randrange(10_000, 30_000, 16), 16)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for each in self.processes:
            each.process.kill()
            each.process.wait()

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name

    def start(
        self,
        log: str,
        arguments: Flags,
        variables: Mapping[str, str] | None = None,
        wrapper: Flags = (),
    ) -> Process:
        """Starts the binary. `log` has the form FOLDER/NAME, and the process runs in FOLDER."""
        path = self.folder / f"{log}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [*wrapper, self.binary, *arguments, "--json"]
        process = Process(command, path, {**self.variables, **(variables or {})})
        self.processes.append(process)
        return process

    def free_ports(self) -> int:
        """The first of 16 ports that are free on every address."""
        for first in self.port_ranges:
            taken = {each.port for each in sockets()}
            if taken.isdisjoint(range(first, first + 16)):
                return first
        raise AssertionError("the ranges never end")

    def digest(self, folder: str) -> str:
        with (self.folder / folder / "model.safetensors").open("rb") as model:
            return hashlib.file_digest(model, "sha256").hexdigest()


@dataclass
class Socket:
    """One TCP socket of this host, from /proc/net/tcp. `unsent` and `unread` count bytes."""

    host: str
    port: int
    peer_host: str
    peer_port: int
    is_connected: bool
    unsent: int
    unread: int


def sockets() -> list[Socket]:
    def address(text: str) -> tuple[str, int]:
        host, port = text.split(":")
        return socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)

    def parse(line: str) -> Socket:
        _, own, peer, state, queues, *_ = line.split()
        unsent, unread = (int(queue, 16) for queue in queues.split(":"))
        return Socket(*address(own), *address(peer), state == "01", unsent, unread)

    return [parse(line) for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
