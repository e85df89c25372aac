"""Scenario: AlexNet on two hosts.

In the original failure, a trainer aborted on its first request and named no port or reason.
"""

import contextlib
import shutil
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from harness import Cluster, Flags, Process, check, edited, example, finish

# The flags of the original report, except for the port, the interface and the GPU.
COMMON = ["--ports_num=8", "--ports_num_for_sparse=2", "--num_gradient_servers=2", "--use_gpu=0"]
TRAINER = [
    *("--nics=lo", "--trainer_count=4", "--local=0", "--num_passes=10", "--saving_period=1"),
    *("--save_dir=./output", "--log_period=50", "--dot_period=10"),
]
REASONS = {
    "absent": "Connection refused",
    "closing": "(closed by the peer|Connection reset|Broken pipe)",
    "silent": "(no handshake|no answer)",
}


class Job:
    """Starts the two pservers and two trainers of one job, on ports of its own."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name, self.port = cluster, name, cluster.free_ports()
        self.second_address = rf"127\.0\.0\.2:{self.port}"

    def pserver(self, index: int, flags: Flags = ()) -> Process:
        place = ["--nics=lo", "--host=127.0.0.2"][index]
        arguments = [
            "pserver",
            f"--port={self.port}",
            place,
            "--save_dir=./output",
            *COMMON,
            *flags,
        ]
        return self.cluster.start(f"{self.name}/{index}/pserver-{index}", arguments)

    def trainers(self, flags: Flags, run: str = "") -> list[Process]:
        arguments = ["train", f"--port={self.port}", "--pservers=127.0.0.1,127.0.0.2", *COMMON]
        arguments += [*TRAINER, f"--config={self.cluster.folder}/alexnet.toml"]
        data = ["--train_data=generated:2", "--batch_size=1"]
        return [
            self.cluster.start(
                f"{self.name}/{rank}/trainer-{rank}{run}",
                [*arguments, *data, f"--trainer_id={rank}", *flags],
            )
            for rank in (0, 1)
        ]

    def has_begun(self) -> bool:
        return any((self.cluster.folder / self.name).glob("*/output/**/*.checkpoint"))

    def remove(self) -> None:
        shutil.rmtree(self.cluster.folder / self.name)


@contextlib.contextmanager
def fake_pserver(kind: str, first_port: int) -> Iterator[None]:
    """Occupies the second pserver's ports with listeners that are silent or close each connection."""

    def close_each(listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                listener.accept()[0].close()

    ports = [] if kind == "absent" else range(first_port, first_port + 10)
    listeners = [socket.create_server(("127.0.0.2", port)) for port in ports]
    closing = listeners if kind == "closing" else []
    threads = [threading.Thread(target=close_each, args=[each], daemon=True) for each in closing]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        for listener in listeners:
            listener.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()
        for listener in listeners:
            listener.close()


def without_a_pserver(job: Job, kind: str) -> str:
    first, named = job.pserver(0), f"{job.second_address}.*{REASONS[kind]}"
    with fake_pserver(kind, job.port):
        impatient = job.trainers(["--reconnect_timeout=2"], "-impatient")
        for trainer in impatient:
            trainer.wait_for_line(rf"error: .*127\.0\.0\.2:\d+.*{REASONS[kind]}")
        check(f"{kind}: both give up, and say why", [each.status() for each in impatient] == [1, 1])
        patient = job.trainers(["--num_passes=1"])
        for trainer in patient:
            trainer.wait_for_line(named)
        check(f"{kind}: both name the port and wait, and nothing is sent", not job.has_begun())
    finish([*patient, first, job.pserver(1)])
    check(f"{kind}: the job goes on when the right pserver appears", job.has_begun())
    digest = job.cluster.digest(f"{job.name}/0/output")
    job.remove()
    return digest


def with_other_flag(cluster: Cluster, flag: str, theirs: int, ours: int) -> None:
    job = Job(cluster, f"{flag}-{theirs}")
    pservers = [job.pserver(0), job.pserver(1, [f"--{flag}={theirs}"])]
    for trainer in job.trainers([]):
        status, line = trainer.status(), trainer.last_line()
        words = ["127.0.0.2:", f"--{flag} {theirs}", f"--{flag} {ours}"]
        check(line, status == 2 and all(word in line for word in words) and not job.has_begun())
    for pserver in pservers:
        pserver.kill()


def run(cluster: Cluster) -> None:
    model, passes = example("alexnet"), 10
    if cluster.is_small:
        model, passes = edited(edited(model, "227, 227", "67, 67"), "4096", "16"), 2
    cluster.write("alexnet.toml", model)

    job = Job(cluster, "whole")
    trainers = job.trainers([f"--num_passes={passes}"])
    report = finish([*trainers, job.pserver(0), job.pserver(1)])
    saves = sorted((cluster.folder / "whole/0/output").glob("pass-*/model.safetensors"))
    check(
        f"{report['steps']} steps on 20 shards, and {len(saves)} saves of {saves[-1].stat().st_size} bytes",
        report["steps"] == len(saves) == passes
        and (cluster.is_small or saves[-1].stat().st_size > 4 * 62_378_344),
    )
    after_one_pass = cluster.digest("whole/0/output/pass-00000")
    job.remove()

    jobs = [Job(cluster, kind) for kind in REASONS]
    with ThreadPoolExecutor(len(jobs) if cluster.is_small else 1) as threads:
        digests = set(threads.map(without_a_pserver, jobs, REASONS))
    check("those jobs have the bits of the first one's first pass", digests == {after_one_pass})

    with_other_flag(cluster, "ports_num", 4, 8)
    with_other_flag(cluster, "ports_num", 12, 8)
    with_other_flag(cluster, "num_gradient_servers", 3, 2)
    cluster.variables["CUDA_VISIBLE_DEVICES"] = ""
    trainer = Job(cluster, "gpu").trainers(["--use_gpu=1"])[0]
    check(
        "--use_gpu=1 gets a plain message",
        trainer.status() == 2 and trainer.last_line().startswith("error: --use_gpu=1 needs CUDA"),
    )
