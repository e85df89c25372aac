"""Child processes that have a deadline and never outlive this one, even if it is killed."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[object]

CLEAN_UP_SECONDS = 10
QUOTED_LINES = 12


class Failure(Exception):
    """Something could not be installed or measured. The message says why."""


@dataclass(frozen=True)
class Child:
    """A running child process, with the files that capture its output."""

    name: str
    process: subprocess.Popen[bytes]
    stdout: Path
    stderr: Path

    def failure(self, what: str) -> Failure:
        """Quotes the end of what the child printed."""
        printed = self.stdout.read_text(errors="replace") + self.stderr.read_text(errors="replace")
        lines = [line for line in printed.splitlines() if line.strip()]
        return Failure("\n".join([f"{self.name} {what}", *lines[-QUOTED_LINES:]]))

    def wait(self, timeout: float) -> None:
        """Returns when the child has ended or the time is up, and leaves its status unread."""
        # Popen.wait would poll, which wakes a measured core and rounds the time up.
        if self.process.returncode is None:
            handle = os.pidfd_open(self.process.pid)
            select.select([handle], [], [], timeout)
            os.close(handle)

    def finish(self, timeout: float) -> str:
        """Waits for the child to succeed, and returns its standard output."""
        self.wait(timeout)
        status = self.process.poll()
        if status is None:
            raise self.failure(f"did not finish in {timeout:.0f} s")
        if status != 0:
            raise self.failure(f"ended with status {status}")
        return self.stdout.read_text(errors="replace")


@contextlib.contextmanager
def started(command: Command, launcher: Command = (), *, is_tool: bool = False) -> Iterator[Child]:
    """Runs `command` through `launcher`, such as taskset, until the block ends.

    A tool, such as an installer, shows its errors as they come, and is given time to stop its own
    children. Anything else is simply killed.
    """
    stop = signal.SIGTERM if is_tool else signal.SIGKILL
    # setpriv comes after the launcher, because entering a user namespace clears its setting.
    line = [str(word) for word in (*launcher, "setpriv", "--pdeathsig", stop.name, *command)]
    with (
        tempfile.NamedTemporaryFile() as stdout,
        tempfile.NamedTemporaryFile() as stderr,
        subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stdout=stdout, stderr=None if is_tool else stderr
        ) as process,
    ):
        try:
            yield Child(Path(str(command[0])).name, process, Path(stdout.name), Path(stderr.name))
        finally:
            try:
                process.send_signal(stop)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(CLEAN_UP_SECONDS)
            finally:
                process.kill()


def run_tool(command: Command, timeout: float) -> str:
    with started(command, is_tool=True) as child:
        return child.finish(timeout)


def exit_with(main: Callable[[], int]) -> None:
    """Runs a script. A termination signal becomes SystemExit, so every block cleans up."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
