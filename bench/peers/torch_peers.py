"""Measures PyTorch, alone or on our pservers, by running the programs in pytorch/ with a Python that has it."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from figures import BestOf, StepTimes
from ours import CTR_MODEL
from processes import Command
from rig import TUNED_MALLOC, Rig, free_port, wait_until

PROGRAMS = Path(__file__).resolve().parent / "pytorch"
# Each rank has one core, on which more threads would only get in each other's way.
RANK = ("env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", "TP_SOCKET_IFNAME=lo")
# Without batch scheduling, Gloo's polling thread preempts the thread that it is waiting for.
SCHED_BATCH = ("chrt", "--batch", 0)
# Each OpenMP thread stays on its core, and spins between two kernels.
PINNED_THREADS = ("env", "OMP_PROC_BIND=true", "OMP_WAIT_POLICY=active")
TRAINING_TIMEOUT_SECONDS = 900


def rpc_step_times(rig: Rig, shape: Command) -> StepTimes:
    return two_ranks(rig, "rpc_step.py", shape, TUNED_MALLOC)


def gloo_step_times(rig: Rig, shape: Command) -> StepTimes:
    return two_ranks(rig, "gloo_step.py", shape, SCHED_BATCH)


def outrigger_step_times(rig: Rig, shape: Command) -> StepTimes:
    program = [rig.tools["python"], PROGRAMS / "outrigger_step.py"]
    return on_a_pserver(rig, [*program, *shape, "--seconds", rig.seconds])


def outrigger_dlrm_times(rig: Rig, flags: Command) -> StepTimes:
    program = [rig.tools["torchrec"], PROGRAMS / "dlrm_tables.py"]
    return on_a_pserver(rig, [*program, *flags], TUNED_MALLOC)


@cache
def torchrec_steps(*flags: str) -> Callable[[Rig], StepTimes]:
    return fused_steps("dlrm_tables.py", lambda _: ["--tables", "fused", *flags])


def fbgemm_steps(shape: Command) -> Callable[[Rig], StepTimes]:
    return fused_steps("fbgemm_step.py", lambda rig: [*shape, "--seconds", rig.seconds])


def fused_steps(program: str, flags: Callable[[Rig], Command]) -> Callable[[Rig], StepTimes]:
    """Returns the measurement of a program that runs FBGEMM's kernels, on one thread or two."""
    best = BestOf(1, 2)

    def measure(rig: Rig) -> StepTimes:
        command = [rig.tools["torchrec"], PROGRAMS / program, *flags(rig), "--threads"]
        return best.times(lambda threads: StepTimes.parse(alone(rig, [*command, threads])))

    return measure


def alone(rig: Rig, command: Command) -> str:
    """Runs a program that has both cores to itself, and returns what it printed."""
    with rig.start(command, rig.both_cpus, [*TUNED_MALLOC, *PINNED_THREADS]) as child:
        return child.finish(TRAINING_TIMEOUT_SECONDS)


def on_a_pserver(rig: Rig, client: Command, tuning: Command = ()) -> StepTimes:
    """Runs a program that uses our package, beside a new pserver."""
    package, port = Path(rig.tools["package"]), free_port()
    pserver = [package / "bin" / "outrigger", "pserver", "--port", port, "--save_dir"]
    with tempfile.TemporaryDirectory() as save_dir, rig.serving([*pserver, save_dir], port):
        with_package = [*tuning, *RANK, f"PYTHONPATH={package}"]
        report = rig.client([*client, "--pservers", f"{rig.host}:{port}"], with_package)
    return StepTimes.parse(report)


def two_ranks(rig: Rig, program: str, shape: Command, tuning: Command) -> StepTimes:
    tuning = [*RANK, *tuning]
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        flags = ["--store", store, "--seconds", rig.seconds, *shape]
        command = [rig.tools["python"], PROGRAMS / program, *flags, "--rank"]
        with (
            rig.start([*command, 0], rig.server_cpu, tuning) as server,
            rig.start([*command, 1], rig.client_cpu, tuning) as client,
        ):
            wait_until(server, "open its store", store.exists)
            times = StepTimes.parse(client.finish(rig.timeout))
            server.finish(rig.timeout)
    return times


def ctr_training() -> Callable[[Rig], float]:
    """Returns the measurement of ctr.toml in PyTorch, in samples a second."""
    # Whether a second thread pays at this batch size depends on the machine.
    best = BestOf(1, 2)

    def measure(rig: Rig) -> float:
        command = [rig.tools["python"], PROGRAMS / "ctr.py", CTR_MODEL, rig.tools["clicks"]]
        return best.rate(lambda threads: float(alone(rig, [*command, "--threads", threads])))

    return measure


def network_steps(model: str, batch_size: int) -> Callable[[Rig], StepTimes]:
    layouts: list[Command] = [(), ("--channels_last",)] if model == "alexnet" else [()]
    best = BestOf(*layouts)

    def measure(rig: Rig) -> StepTimes:
        command = [rig.tools["python"], PROGRAMS / "network_step.py", model]
        flags = ["--batch_size", batch_size, "--seconds", 2 * rig.seconds]
        return best.times(lambda layout: StepTimes.parse(alone(rig, [*command, *flags, *layout])))

    return measure
