"""Real processes on loopback, which end with their test."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

DEADLINE_SECONDS = 120
OUTRIGGER = Path(sys.executable).with_name("outrigger")
PSERVER = Path(sys.executable).with_name("outrigger-pserver")
SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
# Tests seed the global generator, so with it two runs on one host would choose the same addresses.
_RANDOM = random.SystemRandom()


def free_port(count=1):
    """The first of `count` consecutive ports that are free now.

    They lie below the ephemeral ports, which any connection could take before they are used.
    """
    for first in _RANDOM.sample(range(10_000, 32_000), 100):
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise AssertionError(f"found no {count} free port(s) in a row")


def wait_until(has_happened, explain):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := has_happened()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)
    return result


class Process:
    """A child process whose stdout and stderr go to one file."""

    def __init__(self, command, log, environment):
        self._log = log
        with log.open("wb") as stream:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                cwd=log.parent,
                env=os.environ | {name: str(value) for name, value in environment.items()},
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern):
        def find():
            has_ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_ended, self.output
            return match

        return wait_until(find, lambda: self.output)

    def finish(self, status=0):
        wait_until(lambda: self.popen.poll() is not None, lambda: self.output)
        assert self.popen.returncode == status, self.output
        return self.output

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def clean_up(self):
        if self.popen.poll() is None:
            # Send SIGTERM first, since torchrun's ranks have sessions of their own.
            self.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(40)
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()


class Pserver:
    """An `outrigger-pserver` that a test can kill and start again at the same address."""

    def __init__(self, start, save_dir, flags):
        self._start, self._flags, self.save_dir = start, flags, save_dir
        # On a loopback address of its own, nothing else can take its port while it is down.
        self._host = ".".join(["127", *(str(_RANDOM.randint(1, 250)) for _ in range(3))])
        self._port = 7164
        self.address = f"{self._host}:{self._port}"
        self.start()

    def start(self):
        place = ["--host", self._host, "--port", self._port, "--save_dir", self.save_dir]
        self.process = self._start(PSERVER, *place, *self._flags)
        self.process.wait_for("listening on ")

    def kill(self):
        self.process.kill()

    def restart(self):
        self.kill()
        self.start()
