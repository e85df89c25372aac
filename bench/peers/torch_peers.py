"""Measures PyTorch, alone or on our pservers, by running the programs in pytorch/ with a Python that has it."""

import json
import tempfile
from pathlib import Path

from ours import CTR_MODEL
from processes import Command
from rig import KEEP_FREED_MEMORY, Rig, free_port, wait_until

PROGRAMS = Path(__file__).resolve().parent / "pytorch"
# Each rank has one core, on which more threads would only get in each other's way.
RANK = ("env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", "TP_SOCKET_IFNAME=lo")
# Without batch scheduling, Gloo's polling thread preempts the thread that it is waiting for.
SCHED_BATCH = ("chrt", "--batch", 0)
TRAINING_TIMEOUT_SECONDS = 900


def rpc_step_us(rig: Rig, shape: Command) -> float:
    return two_ranks(rig, "rpc_step.py", shape, KEEP_FREED_MEMORY)


def gloo_step_us(rig: Rig, shape: Command) -> float:
    return two_ranks(rig, "gloo_step.py", shape, SCHED_BATCH)


def outrigger_step_us(rig: Rig, shape: Command) -> float:
    program = [rig.tools["python"], PROGRAMS / "outrigger_step.py"]
    return on_a_pserver(rig, [*program, *shape, "--seconds", rig.seconds])


def outrigger_dlrm_us(rig: Rig, flags: Command) -> float:
    program = [rig.tools["torchrec"], PROGRAMS / "dlrm_tables.py"]
    return on_a_pserver(rig, [*program, *flags], KEEP_FREED_MEMORY)


def torchrec_dlrm_us(rig: Rig, flags: Command) -> float:
    program = [rig.tools["torchrec"], PROGRAMS / "dlrm_tables.py", "--tables", "fused", *flags]

    def run(threads: int) -> float:
        with rig.start([*program, "--threads", threads], rig.both_cpus, KEEP_FREED_MEMORY) as child:
            return float(json.loads(child.finish(TRAINING_TIMEOUT_SECONDS))["mean_us"])

    return min(run(1), run(2))


def on_a_pserver(rig: Rig, client: Command, tuning: Command = ()) -> float:
    """Runs a program that uses our package, beside a new pserver."""
    package, port = Path(rig.tools["package"]), free_port()
    pserver = [package / "bin" / "outrigger", "pserver", "--port", port, "--save_dir"]
    with tempfile.TemporaryDirectory() as save_dir, rig.serving([*pserver, save_dir], port):
        with_package = [*tuning, *RANK, f"PYTHONPATH={package}"]
        report = rig.client([*client, "--pservers", f"{rig.host}:{port}"], with_package)
    return float(json.loads(report)["mean_us"])


def two_ranks(rig: Rig, program: str, shape: Command, tuning: Command) -> float:
    tuning = [*RANK, *tuning]
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        flags = ["--store", store, "--seconds", rig.seconds, *shape]
        command = [rig.tools["python"], PROGRAMS / program, *flags, "--rank"]
        with rig.start([*command, 0], rig.server_cpu, tuning) as server:
            wait_until(server, "open its store", store.exists)
            median = float(json.loads(rig.client([*command, 1], tuning))["p50_us"])
            server.finish(rig.timeout)
    return median


def ctr_samples_per_second(rig: Rig) -> float:
    command = [rig.tools["python"], PROGRAMS / "ctr.py", CTR_MODEL, rig.tools["clicks"]]

    def run(threads: int) -> float:
        with rig.start([*command, "--threads", threads], rig.both_cpus, KEEP_FREED_MEMORY) as child:
            return float(child.finish(TRAINING_TIMEOUT_SECONDS))

    # Whether a second thread pays at this batch size depends on the machine.
    return max(run(1), run(2))


def network_step_us(rig: Rig, model: str, batch_size: int) -> float:
    program = [rig.tools["python"], PROGRAMS / "network_step.py", model]

    def run(*layout: str) -> float:
        command = [*program, "--batch_size", batch_size, "--seconds", 3 * rig.seconds, *layout]
        with rig.start(command, rig.both_cpus, KEEP_FREED_MEMORY) as child:
            return float(json.loads(child.finish(TRAINING_TIMEOUT_SECONDS))["p50_us"])

    return min(run(), run("--channels_last")) if model == "alexnet" else run()
