"""Measures the peers that move messages: sockperf, iperf3, UCX, ZeroMQ, rustls and perftest."""

import json
import re

from processes import Command, Failure
from rig import TUNED_MALLOC, Rig, free_port

# Left alone, UCX would use shared memory.
UCX_OVER_TCP = ("env", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo")
# UCX's older choice of protocols has a slightly shorter round trip.
UCX_FOR_LATENCY = (*UCX_OVER_TCP, "UCX_PROTO_ENABLE=n")
# With its default segments of 8 KiB, UCX streams at a fifth of this speed.
UCX_FOR_STREAMS = (*UCX_OVER_TCP, "UCX_TCP_TX_SEG_SIZE=256K", "UCX_TCP_RX_SEG_SIZE=256K")
UCX_IN_SHARED_MEMORY = ("env", "UCX_TLS=sm,self")
PERFTEST_TRIES = 3
# A round trip that takes this long has waited for a time slice, and every contender would tie.
TIME_SLICE_US = 2000


def sockperf_round_trip_us(rig: Rig, size: int) -> float:
    sockperf, port = rig.tools["sockperf"], free_port()
    address = ["--tcp", "-i", rig.host, "-p", port]
    with rig.serving([sockperf, "server", *address], port):
        flags = ["-m", size, "-t", rig.seconds, "--full-rtt"]
        report = rig.client([sockperf, "ping-pong", *address, *flags])
    median = re.search(r"percentile 50\.000 =\s*([\d.]+)", report)
    if not median:
        raise Failure(f"sockperf printed no median: {report}")
    return float(median[1])


def iperf3_messages_per_second(rig: Rig, size: int) -> float:
    iperf3, port = rig.tools["iperf3"], free_port()
    with rig.serving([iperf3, "--server", "--bind", rig.host, "--port", port], port):
        flags = ["--length", size, "--time", rig.seconds, "--omit", 1, "--json"]
        report = json.loads(rig.client([iperf3, "--client", rig.host, "--port", port, *flags]))
    if "error" in report:
        raise Failure(f"iperf3 failed: {report['error']}")
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8 / size


def zeromq_round_trip_us(rig: Rig, size: int) -> float:
    return zeromq(rig, "echo", "ping", size)


def zeromq_messages_per_second(rig: Rig, size: int) -> float:
    return zeromq(rig, "sink", "stream", size)


def zeromq(rig: Rig, server: str, client: str, size: int) -> float:
    program, port = rig.tools["zeromq"], free_port()
    arguments = [f"tcp://{rig.host}:{port}", size, rig.seconds]
    with rig.serving([program, server, *arguments], port, TUNED_MALLOC):
        return float(rig.client([program, client, *arguments], TUNED_MALLOC))


def rustls_messages_per_second(rig: Rig, size: int) -> float:
    program, port = rig.tools["rustls"], free_port()
    arguments = [f"{rig.host}:{port}", size, rig.seconds]
    with rig.serving([program, "sink", *arguments], port, TUNED_MALLOC):
        return float(rig.client([program, "stream", *arguments], TUNED_MALLOC))


# UCX and perftest run for a count, so a short run first finds the count that fills the time.


def ucx_round_trip_us(rig: Rig, size: int, tuning: Command = UCX_FOR_LATENCY) -> float:
    def run(count: int) -> float:
        # ucx_perftest prints half of the round trip.
        return 2 * ucx(rig, "tag_lat", size, count, tuning)[1]

    return run(round(rig.seconds * 1e6 / run(2000)))


def ucx_messages_per_second(
    rig: Rig, size: int, tuning: Command = UCX_FOR_STREAMS, tool: str = "ucx"
) -> float:
    def run(count: int) -> float:
        return ucx(rig, "tag_bw", size, count, tuning, tool)[7]

    return run(round(rig.seconds * run(200)))


def ucx(
    rig: Rig, test: str, size: int, count: int, tuning: Command, tool: str = "ucx"
) -> list[float]:
    """Returns the count, three latencies (the median first), two bandwidths and two rates."""
    port = free_port()
    both = [rig.tools[tool], "-p", port]
    with rig.serving([*both, "-c", rig.server_cpu], port, tuning):
        flags = ["-f", "-t", test, "-s", size, "-n", count, "-w", max(count // 5, 1)]
        report = rig.client([*both, rig.host, "-c", rig.client_cpu, *flags], tuning)
    return last_row("ucx_perftest", report, 8)


def perftest_round_trip_us(rig: Rig, size: int) -> float:
    def run(count: int) -> float:
        # The column t_typical: the median, of half of the round trip.
        return 2 * perftest(rig, "ib_send_lat", size, count, columns=9, column=4)

    median = run(round(rig.seconds * 1e6 / run(500)))
    if median > TIME_SLICE_US:
        raise Failure(f"a round trip took {median:.0f} µs: the emulator needs two idle cores")
    return median


def perftest_messages_per_second(rig: Rig, size: int) -> float:
    def run(count: int) -> float:
        # The column "BW average", in MiB/s.
        return perftest(rig, "ib_write_bw", size, count, columns=5, column=3) * (1 << 20) / size

    return run(round(rig.seconds * run(16)))


def perftest(rig: Rig, tool: str, size: int, count: int, columns: int, column: int) -> float:
    # In an emulator perftest's guess of the clock rate can fail, and it then prints 0 or inf.
    for _ in range(PERFTEST_TRIES):
        port = free_port()
        both = [rig.tools[tool], "-R", "-F", "-p", port, "-s", size, "-n", max(count, 5)]
        with rig.serving(both, port):
            figure = last_row(tool, rig.client([*both, rig.host]), columns)[column]
        if 0 < figure < float("inf"):
            return figure
    raise Failure(f"{tool} printed {figure} in {PERFTEST_TRIES} runs; is the host busy?")


def last_row(tool: str, report: str, columns: int) -> list[float]:
    for line in reversed(report.splitlines()):
        words = line.removeprefix("Final:").split()
        if len(words) == columns and words[0].isdigit():
            return [float(word) for word in words]
    raise Failure(f"{tool} printed no row of {columns} figures: {report}")
