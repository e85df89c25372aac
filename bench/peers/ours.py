"""Measures Outrigger, at its default settings."""

import contextlib
import itertools
import json
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import delay
from figures import StepTimes
from install import CLICK_ROWS, LOGISTIC_ROWS
from processes import Command, Failure
from rig import RDMA, ROOT, Rig, free_port, listens_on_tcp, wait_until

EXAMPLES = ROOT / "examples"
CTR_MODEL = EXAMPLES / "ctr.toml"
NETWORK_PASSES = 4
# The periods of a log that are left out, as the first steps of PyTorch are.
WARM_UP_PERIODS = 2
DELAYED_BATCH, DELAYED_PASSES = 4096, 6


def round_trip_us(rig: Rig, size: int, both_ends: Command = ()) -> float:
    return bench(rig, "latency", size, both_ends)["p50_us"]


def messages_per_second(rig: Rig, size: int, both_ends: Command = ()) -> float:
    return bench(rig, "throughput", size, both_ends)["messages_per_second"]


def bench(rig: Rig, benchmark: str, size: int, both_ends: Command = ()) -> dict[str, float]:
    binary = rig.tools["outrigger_rdma" if rig.is_rdma else "outrigger"]
    token = ["env", f"OUTRIGGER_TOKEN={secrets.token_hex(32)}"]
    if rig.is_rdma:
        both_ends = [*both_ends, RDMA]
    port = free_port()
    server = [binary, "bench", "serve", "--host", rig.host, "--port", port, *both_ends]
    client = [binary, "bench", benchmark, "--peer", f"{rig.host}:{port}", *both_ends]
    with rig.serving(server, port, token):
        report = rig.client([*client, "--size", size, "--seconds", rig.seconds, "--json"], token)
    return dict(json.loads(report)["results"][0])


def step_times(rig: Rig, flags: Command) -> StepTimes:
    binary, port = rig.tools["outrigger"], free_port()
    client = [binary, "bench", "step", "--pservers", f"{rig.host}:{port}", *flags]
    with (
        tempfile.TemporaryDirectory() as save_dir,
        rig.serving([binary, "pserver", "--port", port, "--save_dir", save_dir], port),
    ):
        report = rig.client([*client, "--seconds", rig.seconds, "--json"])
    return StepTimes.from_report(json.loads(report)["results"][0])


def crowded_step_times(rig: Rig, flags: Command = ()) -> StepTimes:
    """The steps of eight busy threads on two cores."""
    job = ["--num_trainers", 4, "--num_pservers", 4, "--dense", "64K", "--seconds", rig.seconds]
    command = [rig.tools["outrigger"], "bench", "step", *job, *flags, "--json"]
    with rig.start(command, rig.both_cpus) as child:
        return StepTimes.from_report(json.loads(child.finish(rig.timeout))["results"][0])


@contextlib.contextmanager
def pserver_on_both_cpus(rig: Rig) -> Iterator[int]:
    """Yields the port of a new pserver."""
    port = free_port()
    with tempfile.TemporaryDirectory() as save_dir:
        pserver = [rig.tools["outrigger"], "pserver", "--port", port, "--save_dir", save_dir]
        with rig.start(pserver, rig.both_cpus) as server:
            wait_until(server, "listen", lambda: listens_on_tcp(server, port))
            yield port


def clustered_ctr_samples_per_second(rig: Rig, passes: int, flags: Command = ()) -> float:
    """Trains with a pserver in a process of its own, since only such a pserver needs replay."""
    with pserver_on_both_cpus(rig) as port:
        cluster = ["--pservers", f"{rig.host}:{port}", "--num_passes", passes]
        return ctr_samples_per_second(rig, [*cluster, *flags])


def delayed_ctr_step_times(rig: Rig, added_us: int) -> StepTimes:
    """Trains through the relay, even with no delay. Reading the data is not timed."""
    if added_us:
        delay.check(rig, added_us)
    with pserver_on_both_cpus(rig) as server_port, delay.relay(rig, server_port, added_us) as port:
        flags = ["--pservers", f"{rig.host}:{port}", "--train_data", rig.tools["clicks"]]
        flags += ["--batch_size", str(DELAYED_BATCH), "--num_passes", str(DELAYED_PASSES)]
        return logged_step_times(rig, CTR_MODEL.read_text(), flags, 1)


def ctr_samples_per_second(rig: Rig, flags: Command = ()) -> float:
    samples, seconds = timed_training(rig, CTR_MODEL, rig.tools["clicks"], flags)
    if samples == 0 or samples % CLICK_ROWS != 0:
        raise Failure(f"outrigger trained on {samples} samples, from {CLICK_ROWS} rows")
    return samples / seconds


def logistic_seconds(rig: Rig, passes: int) -> float:
    model, flags = EXAMPLES / "logistic.toml", ["--num_passes", passes]
    samples, seconds = timed_training(rig, model, rig.tools["million_clicks"], flags)
    if samples != LOGISTIC_ROWS * passes:
        raise Failure(f"outrigger trained on {samples} samples, from {LOGISTIC_ROWS} rows")
    return seconds


def timed_training(rig: Rig, model: Path, data: str, flags: Command) -> tuple[int, float]:
    """Returns the samples, and the seconds of the whole process, up to the saved model."""
    train = [rig.tools["outrigger"], "train", "--config", model, *flags, "--json"]
    with tempfile.TemporaryDirectory() as save_dir:
        command = [*train, "--train_data", data, "--save_dir", save_dir]
        start = time.perf_counter()
        with rig.start(command, rig.both_cpus) as trainer:
            report = trainer.finish(rig.timeout)
            seconds = time.perf_counter() - start
    return int(json.loads(report)["samples"]), seconds


def alexnet_step_times(rig: Rig, batch_size: int) -> StepTimes:
    return network_step_times(rig, (EXAMPLES / "alexnet.toml").read_text(), batch_size, 1, 12)


def mlp_step_times(rig: Rig, batch_size: int) -> StepTimes:
    model = (EXAMPLES / "mlp.toml").read_text() + "[data]\nimage = [1, 28, 28]\nclasses = 10\n"
    return network_step_times(rig, model, batch_size, 100, 20)


def network_step_times(
    rig: Rig, model: str, batch_size: int, period: int, periods: int
) -> StepTimes:
    data = f"generated:{batch_size * period * periods // NETWORK_PASSES}"
    flags = ["--train_data", data, "--num_passes", NETWORK_PASSES, "--batch_size", batch_size]
    return logged_step_times(rig, model, [*flags, "--trainer_count", 2], period)


def logged_step_times(rig: Rig, model: str, flags: Command, period: int) -> StepTimes:
    """Trains, and times the steps by the log, which has a line every `period` steps.

    A step fills a batch, pulls, computes and pushes.
    """
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "model.toml"
        config.write_text(model)
        command = [rig.tools["outrigger"], "train", "--config", config, "--save_dir", folder]
        with rig.start([*command, *flags, "--log_period", period], rig.both_cpus) as trainer:
            trainer.finish(rig.timeout)
            log = trainer.stderr.read_text()
    lines = re.findall(r"^(\S+) +INFO training step=(\d+)", log, re.MULTILINE)
    marks = [(datetime.fromisoformat(stamp), int(step)) for stamp, step in lines]
    return StepTimes.of(
        [
            (end - start).total_seconds() * 1e6 / (last - first)
            for (start, first), (end, last) in itertools.pairwise(marks[WARM_UP_PERIODS:])
        ]
    )
