"""What every contender is given: the same two cores, network and running time."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from processes import Child, Command, Failure, started

ROOT = Path(__file__).resolve().parents[2]
CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")
# The address that a network namespace has besides loopback's.
NAMESPACE_HOST = "192.0.2.1"
# The time allowed for starting, warming up and verifying, beyond the time that is measured.
GRACE_SECONDS = 120
SHARED_MEMORY, RDMA = "--rdma_tcp=shm", "--rdma_tcp=rdma"

# glibc keeps what is freed, so that a peer's next large buffer costs no page faults. It also asks
# for huge pages, which make the rows of a large table cheaper to reach.
TUNED_MALLOC = (
    "env",
    "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_MAX_=0",
    f"MALLOC_TRIM_THRESHOLD_={1 << 40}",
    "MALLOC_ARENA_MAX=1",
)


@dataclass(frozen=True)
class Rig:
    """The test bed on which contenders run: the tools, the two pinned cores and the network."""

    # The paths of what `install` has provided, by name.
    tools: Mapping[str, str]
    seconds: int
    server_cpu: int
    client_cpu: int
    host: str = "127.0.0.1"
    is_rdma: bool = False
    # A command prefix that enters the network namespace, if there is one.
    launcher: Command = ()

    @property
    def timeout(self) -> int:
        return 2 * self.seconds + GRACE_SECONDS

    @property
    def both_cpus(self) -> str:
        return f"{self.server_cpu},{self.client_cpu}"

    def start(
        self, command: Command, cpus: object, tuning: Command = ()
    ) -> contextlib.AbstractContextManager[Child]:
        return started(command, [*self.launcher, "taskset", "-c", cpus, *tuning])

    @contextlib.contextmanager
    def serving(self, command: Command, port: int, tuning: Command = ()) -> Iterator[Child]:
        """Runs a server, and enters the block once it listens on `port`."""
        is_listening = listens_on_tcp
        if SHARED_MEMORY in command:
            is_listening = listens_in_shared_memory
        elif self.is_rdma and RDMA not in command:
            # Outrigger sets its RDMA connections up over TCP, and perftest does not.
            is_listening = listens_on_rdma
        with self.start(command, self.server_cpu, tuning) as server:
            wait_until(server, "listen", lambda: is_listening(server, port))
            yield server

    def client(self, command: Command, tuning: Command = ()) -> str:
        """Runs a client, and returns what it printed."""
        with self.start(command, self.client_cpu, tuning) as client:
            return client.finish(self.timeout)


def two_cpus() -> tuple[int, int]:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise Failure("the comparison needs two cores")
    # Two threads of one core would slow each other down.
    others = [cpu for cpu in cpus if core_of(cpu) != core_of(cpus[0])]
    return cpus[0], others[0] if others else cpus[1]


def core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(child: Child, verb: str, has_happened: Callable[[], bool]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while not has_happened():
        if child.process.poll() is not None or time.monotonic() > deadline:
            raise child.failure(f"did not {verb}")
        time.sleep(0.005)


def listens_on_tcp(server: Child, port: int) -> bool:
    """Reads /proc, since iperf3 and UCX would take a trial connection for their client."""
    try:
        table = Path(f"/proc/{server.process.pid}/net/tcp").read_text()
    except OSError:
        return False
    rows = (row.split() for row in table.splitlines()[1:])
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def listens_in_shared_memory(server: Child, port: int) -> bool:
    try:
        table = Path(f"/proc/{server.process.pid}/net/unix").read_text()
    except OSError:
        return False
    return f"@outrigger/127.0.0.1:{port}\n" in table


def listens_on_rdma(server: Child, port: int) -> bool:
    with started(["rdma", "resource", "show", "cm_id"]) as listing:
        rows = listing.finish(GRACE_SECONDS).splitlines()
    return any("LISTEN" in row and f":{port} " in f"{row} " for row in rows)


@contextlib.contextmanager
def network(congestion: str) -> Iterator[Command]:
    """Yields a launcher for processes that use `congestion`. The host's setting is untouched."""
    script = (
        f"ip link set lo up && ip address add {NAMESPACE_HOST} dev lo && "
        f'echo "$0" > {CONGESTION} && echo ready && exec sleep infinity; '
        'echo "is $0 in sysctl net.ipv4.tcp_allowed_congestion_control?"'
    )
    unshare = ["unshare", "--map-root-user", "--net"]
    with started(["sh", "-c", script, congestion], unshare) as holder:
        verb = f"get a network namespace with {congestion}"
        wait_until(holder, verb, lambda: holder.stdout.read_text() == "ready\n")
        pid = holder.process.pid
        yield ["nsenter", "--target", pid, "--user", "--net", "--preserve-credentials"]
