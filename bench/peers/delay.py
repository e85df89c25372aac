"""Adds a delay to each round trip on loopback, with relay.c. Not every kernel has netem."""

import contextlib
import json
from collections.abc import Iterator

from processes import Failure
from rig import Rig, free_port, listens_on_tcp, wait_until

# The added round trip over the one that was asked for. Waking an idle core makes it longer.
LOWEST_SHARE, HIGHEST_SHARE = 0.95, 1.5


@contextlib.contextmanager
def relay(rig: Rig, server_port: int, added_us: int) -> Iterator[int]:
    """Yields a port that leads to the server, with `added_us` added to each round trip."""
    port = free_port()
    with rig.start([rig.tools["relay"], port, server_port, added_us // 2], rig.both_cpus) as child:
        wait_until(child, "listen", lambda: listens_on_tcp(child, port))
        yield port


def check(rig: Rig, added_us: int) -> None:
    """Fails unless `bench latency` sees the delay that the relay is told to add."""
    binary, server_port = rig.tools["outrigger"], free_port()

    def round_trip_us(added_us: int) -> float:
        with relay(rig, server_port, added_us) as port:
            flags = ["--peer", f"{rig.host}:{port}", "--size", 64, "--seconds", 0.1, "--json"]
            report = rig.client([binary, "bench", "latency", *flags])
        return float(json.loads(report)["results"][0]["p50_us"])

    server = [binary, "bench", "serve", "--host", rig.host, "--port", server_port]
    with rig.serving(server, server_port):
        found = round_trip_us(added_us) - round_trip_us(0)
    if not LOWEST_SHARE <= found / added_us <= HIGHEST_SHARE:
        raise Failure(f"the relay adds {found:.0f} µs to a round trip, and not {added_us}")
