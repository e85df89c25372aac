"""What is compared, with whom, and to what goal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ours
import torch_peers
import transports
import vowpal_wabbit
from figures import StepTimes
from install import LOGISTIC_ROWS
from rig import SHARED_MEMORY, Rig
from transports import UCX_IN_SHARED_MEMORY

Measure = Callable[[Rig], float | StepTimes]

SMALL, LARGE = 64, 1 << 20
DENSE_LARGE = ("--dense", (64 << 20) // 4)
DENSE_SMALL = ("--dense", 1024)
SPARSE = ("--rows", 10_000, "--width", 64, "--table_rows", 1_000_000)
# These flags leave only the first and the last checkpoint, and the two pushes that are always held.
NO_RECOVERY = ("--saving_period_by_batches", 1_000_000, "--replay_memory", 0)


@dataclass(frozen=True)
class Unit:
    """The unit in which a contest's figures are shown."""

    name: str
    # The factor that converts a measurement (microseconds, or a count a second) to this unit.
    scale: float
    is_time: bool


MICROSECONDS = Unit("µs", 1, is_time=True)
MILLISECONDS = Unit("ms", 1e-3, is_time=True)
GIGABYTES = Unit("GB/s", LARGE / 1e9, is_time=False)
SAMPLES = Unit("thousand samples/s", 1e-3, is_time=False)


@dataclass(frozen=True)
class Contender:
    """One program in a contest: how to measure it, and Outrigger's goal against it."""

    name: str
    # A key of `install.PROVIDERS` for each tool that `measure` takes from the rig.
    needs: tuple[str, ...]
    # Contests that hold the same `measure` run together, and share its figures.
    measure: Measure
    # A peer's goal, if it has one: Outrigger is at least so many times as fast.
    goal: float | None = None


@dataclass(frozen=True)
class Contest:
    """One benchmark in which Outrigger is compared with its peers."""

    title: str
    unit: Unit
    ours: Contender
    peers: tuple[Contender, ...]
    is_rdma: bool = False
    # If set, the contest runs in a network namespace with this congestion control, on an address
    # that is not loopback's. Outrigger then does not choose Reno for itself.
    congestion: str | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (self.ours, *self.peers)


outrigger = partial(Contender, "Outrigger", ("outrigger",))
outrigger_rdma = partial(Contender, "Outrigger", ("outrigger_rdma",))
sockperf = partial(Contender, "sockperf", ("sockperf",))
iperf3 = partial(Contender, "iperf3", ("iperf3",))
ucx = partial(Contender, "UCX", ("ucx",))
zeromq = partial(Contender, "ZeroMQ", ("zeromq",))
rpc = partial(Contender, "PyTorch RPC", ("python",))
gloo = partial(Contender, "Gloo", ("python",))
ib_send_lat = partial(Contender, "ib_send_lat", ("ib_send_lat",))
ib_write_bw = partial(Contender, "ib_write_bw", ("ib_write_bw",))


def recovery(length: str, passes: int) -> Contest:
    def measure(*flags: object) -> Callable[[Rig], float]:
        return lambda rig: ours.clustered_ctr_samples_per_second(rig, passes, flags)

    needs = ("outrigger", "clicks")
    return Contest(
        f"`ctr.toml` on a pserver, {length}",
        SAMPLES,
        Contender("Outrigger", needs, measure()),
        (Contender("Without recovery", needs, measure(*NO_RECOVERY), goal=0.95),),
    )


def network(model: str, batch_size: int, measure: Callable[[Rig, int], StepTimes]) -> Contest:
    return Contest(
        f"Step of `{model}.toml` on two threads, batch {batch_size}",
        MILLISECONDS,
        outrigger(lambda rig: measure(rig, batch_size)),
        (Contender("PyTorch", ("python",), torch_peers.network_steps(model, batch_size), goal=1),),
    )


def dlrm(title: str, tables: str, goal: float, *flags: str, looks_ahead: bool = False) -> Contest:
    def measure(rig: Rig) -> StepTimes:
        lookahead = ["--lookahead"] if looks_ahead else []
        return torch_peers.outrigger_dlrm_times(rig, ["--tables", tables, *lookahead, *flags])

    return Contest(
        f"Step of DLRM's 26 tables from PyTorch, {title}",
        MILLISECONDS,
        Contender("Outrigger", ("torchrec", "package"), measure),
        (Contender("TorchRec", ("torchrec",), torch_peers.torchrec_steps(*flags), goal=goal),),
    )


def delayed(name: str, added_us: int, goal: float | None = None) -> Contender:
    measure = partial(ours.delayed_ctr_step_times, added_us=added_us)
    return Contender(name, ("outrigger", "clicks", "relay"), measure, goal)


def rpc_sparse_step_times(rig: Rig) -> StepTimes:
    return torch_peers.rpc_step_times(rig, SPARSE)


def logistic(length: str, passes: int, goal: float) -> Contest:
    def measure(rig: Rig) -> float:
        return 1e6 * ours.logistic_seconds(rig, passes)

    def peer(rig: Rig) -> float:
        return 1e6 * vowpal_wabbit.logistic_seconds(rig, LOGISTIC_ROWS, passes)

    return Contest(
        f"`logistic.toml` on a million rows, from text to the saved model, {length}",
        Unit("s", 1e-6, is_time=True),
        Contender("Outrigger", ("outrigger", "million_clicks"), measure),
        (Contender("Vowpal Wabbit", ("vowpal_wabbit", "million_clicks_vw"), peer, goal=goal),),
    )


def stream_under(name: str, congestion: str) -> Contest:
    def peer(version: str, tool: str) -> Contender:
        measure = partial(transports.ucx_messages_per_second, size=LARGE, tool=tool)
        return Contender(f"UCX {version}", (tool,), measure, goal=1)

    return Contest(
        f"Stream of 1 MiB messages under {name}, unencrypted",
        GIGABYTES,
        outrigger(lambda rig: ours.messages_per_second(rig, LARGE, ("--encrypt=off",))),
        (peer("1.13", "debian_ucx"), peer("1.22", "ucx")),
        congestion=congestion,
    )


CONTESTS = {
    "latency": Contest(
        "64-byte round trip",
        MICROSECONDS,
        outrigger(lambda rig: ours.round_trip_us(rig, SMALL)),
        (
            ucx(lambda rig: transports.ucx_round_trip_us(rig, SMALL), goal=1),
            zeromq(lambda rig: transports.zeromq_round_trip_us(rig, SMALL), goal=5),
            sockperf(lambda rig: transports.sockperf_round_trip_us(rig, SMALL), goal=0.83),
        ),
    ),
    "sleeping": Contest(
        "64-byte round trip with `--spin_us 0`",
        MICROSECONDS,
        outrigger(lambda rig: ours.round_trip_us(rig, SMALL, ("--spin_us", 0))),
        (sockperf(lambda rig: transports.sockperf_round_trip_us(rig, SMALL), goal=0.91),),
    ),
    "throughput": Contest(
        "Stream of 1 MiB messages",
        GIGABYTES,
        outrigger(lambda rig: ours.messages_per_second(rig, LARGE)),
        (
            ucx(lambda rig: transports.ucx_messages_per_second(rig, LARGE), goal=1),
            iperf3(lambda rig: transports.iperf3_messages_per_second(rig, LARGE), goal=0.9),
            zeromq(lambda rig: transports.zeromq_messages_per_second(rig, LARGE)),
        ),
    ),
    "throughput_bbr": stream_under("BBR", "bbr"),
    "throughput_reno": stream_under("Reno", "reno"),
    "encrypted": Contest(
        "Encrypted stream of 1 MiB messages",
        GIGABYTES,
        outrigger(lambda rig: ours.messages_per_second(rig, LARGE, ("--encrypt=on",))),
        (
            Contender(
                "Plain rustls",
                ("rustls",),
                lambda rig: transports.rustls_messages_per_second(rig, LARGE),
                goal=0.9,
            ),
            Contender(
                "Unencrypted", ("outrigger",), lambda rig: ours.messages_per_second(rig, LARGE)
            ),
        ),
    ),
    "messages": Contest(
        "Stream of 64-byte messages",
        Unit("million/s", 1e-6, is_time=False),
        outrigger(lambda rig: ours.messages_per_second(rig, SMALL)),
        (zeromq(lambda rig: transports.zeromq_messages_per_second(rig, SMALL), goal=1.2),),
    ),
    "shm_latency": Contest(
        "64-byte round trip in shared memory",
        MICROSECONDS,
        outrigger(lambda rig: ours.round_trip_us(rig, SMALL, (SHARED_MEMORY,))),
        (
            Contender("Our TCP", ("outrigger",), lambda rig: ours.round_trip_us(rig, SMALL), 10),
            ucx(lambda rig: transports.ucx_round_trip_us(rig, SMALL, UCX_IN_SHARED_MEMORY)),
        ),
    ),
    "shm_throughput": Contest(
        "Stream of 1 MiB messages in shared memory",
        GIGABYTES,
        outrigger(lambda rig: ours.messages_per_second(rig, LARGE, (SHARED_MEMORY,))),
        (ucx(lambda rig: transports.ucx_messages_per_second(rig, LARGE, UCX_IN_SHARED_MEMORY), 1),),
    ),
    "dense": Contest(
        "Dense step of 64 MiB",
        MILLISECONDS,
        outrigger(lambda rig: ours.step_times(rig, DENSE_LARGE)),
        (
            rpc(lambda rig: torch_peers.rpc_step_times(rig, DENSE_LARGE), goal=1.7),
            gloo(lambda rig: torch_peers.gloo_step_times(rig, DENSE_LARGE), goal=1.3),
        ),
    ),
    "dense_small": Contest(
        "Dense step of 1,024 values",
        MICROSECONDS,
        outrigger(lambda rig: ours.step_times(rig, DENSE_SMALL)),
        (rpc(lambda rig: torch_peers.rpc_step_times(rig, DENSE_SMALL), goal=20),),
    ),
    "sparse": Contest(
        "Sparse step of 10,000 rows of 64 out of a million",
        MILLISECONDS,
        outrigger(lambda rig: ours.step_times(rig, SPARSE)),
        (
            Contender(
                "Without recovery",
                ("outrigger",),
                lambda rig: ours.step_times(rig, (*SPARSE, *NO_RECOVERY)),
                goal=0.85,
            ),
            Contender("FBGEMM", ("torchrec",), torch_peers.fbgemm_steps(SPARSE), goal=1.2),
            rpc(rpc_sparse_step_times, goal=3),
        ),
    ),
    "sparse_python": Contest(
        "Sparse step of 10,000 rows of 64 from PyTorch",
        MILLISECONDS,
        Contender(
            "Outrigger",
            ("python", "package"),
            lambda rig: torch_peers.outrigger_step_times(rig, SPARSE),
        ),
        (rpc(rpc_sparse_step_times, goal=2),),
    ),
    "dlrm_bags": dlrm("with an `EmbeddingBag` each", "bags", 1),
    "dlrm": dlrm("in a collection, with lookahead", "collection", 2, looks_ahead=True),
    "dlrm_rowwise": dlrm(
        "the same with row-wise Adagrad", "collection", 1, "--rowwise", looks_ahead=True
    ),
    "ctr": Contest(
        "`ctr.toml`, reading included",
        SAMPLES,
        Contender("Outrigger", ("outrigger", "clicks"), ours.ctr_samples_per_second),
        (Contender("PyTorch", ("python", "clicks"), torch_peers.ctr_training(), goal=4),),
    ),
    "logistic": logistic("one pass", 1, 2),
    "logistic_long": logistic("five passes", 5, 3),
    "alexnet": network("alexnet", 32, ours.alexnet_step_times),
    "mlp": network("mlp", 128, ours.mlp_step_times),
    "recovery": recovery("one pass", 1),
    "recovery_long": recovery("five passes", 5),
    "delay": Contest(
        "Step of `ctr.toml` at batch 4,096, with 1 ms added to each round trip",
        MILLISECONDS,
        delayed("Outrigger", 1000),
        (delayed("Without the delay", 0, goal=0.8),),
    ),
    "crowded": Contest(
        "Step of 4 trainers and 4 pservers on two cores",
        MICROSECONDS,
        outrigger(ours.crowded_step_times),
        (
            Contender(
                "Without spinning",
                ("outrigger",),
                lambda rig: ours.crowded_step_times(rig, ("--spin_us", 0)),
                goal=0.95,
            ),
        ),
    ),
    "rdma_latency": Contest(
        "64-byte round trip on emulated RDMA",
        MICROSECONDS,
        outrigger_rdma(lambda rig: ours.round_trip_us(rig, SMALL)),
        (ib_send_lat(lambda rig: transports.perftest_round_trip_us(rig, SMALL), goal=0.67),),
        is_rdma=True,
    ),
    "rdma_throughput": Contest(
        "Stream of 1 MiB messages on emulated RDMA",
        Unit("MB/s", LARGE / 1e6, is_time=False),
        outrigger_rdma(lambda rig: ours.messages_per_second(rig, LARGE)),
        (ib_write_bw(lambda rig: transports.perftest_messages_per_second(rig, LARGE), goal=0.8),),
        is_rdma=True,
    ),
}
