"""Scenario: a pserver and a trainer on each of 100 nodes.

In the original failure, one late pserver ended the job.
"""

import os
import random
import re
import time

from harness import Cluster, Flags, Process, check, example, finish, hosts, sockets

FEW_FILES = ["prlimit", "--nofile=1024"]
# The main thread, and one each for signals, the disk watchdog, a shard, its disk and the copies
# that it holds.
MAX_THREADS = 6


class Job:
    """Starts and watches one job with a pserver and a trainer on every node."""

    def __init__(self, cluster: Cluster, name: str, nodes: int) -> None:
        self.cluster, self.name, self.nodes, self.port = cluster, name, nodes, cluster.free_ports()
        self.variables = {
            "PADDLE_PORT": str(self.port),
            "PADDLE_NUM_GRADIENT_SERVERS": str(nodes),
            "PADDLE_PSERVERS": ",".join(hosts(nodes)),
        }
        self.pservers: list[Process] = []
        self.trainers: dict[int, Process] = {}

    def start(self, role: str, node: int, flags: Flags = ()) -> Process:
        if role == "pserver":
            arguments: Flags = ["pserver", f"--host={hosts(self.nodes)[node]}"]
        else:
            arguments = [
                *("train", f"--config={self.cluster.folder}/model.toml", "--num_passes=1"),
                *(f"--train_data=generated:{self.nodes * 160}", "--batch_size=16"),
            ]
        process = self.cluster.start(
            f"{self.name}/{node}/{role}-{node}",
            [*arguments, "--save_dir=output", *flags],
            {**self.variables, "PADDLE_TRAINER_ID": str(node)},
            FEW_FILES,
        )
        if role == "pserver":
            self.pservers.append(process)
        else:
            self.trainers[node] = process
        return process

    def everyone(self) -> list[Process]:
        return [self.trainers[rank] for rank in range(self.nodes)] + self.pservers

    def connections(self) -> int:
        ends = {
            (it.host, it.peer_port) for it in sockets() if it.port == self.port and it.is_connected
        }
        return len(ends)

    def finish(self) -> str:
        """Waits for the job, prints its time and peak memory, and returns the model's digest."""
        peaks = dict.fromkeys(self.everyone(), 0)

        def have_ended() -> bool:
            for process, peak in peaks.items():
                peaks[process] = max(peak, process.proc_status("VmHWM"))
            return not self.trainers[0].is_running()

        start = time.monotonic()
        self.trainers[0].wait_until("exit", have_ended, 0.25)
        report = finish(self.everyone())
        print(
            f"{report['steps']} steps and the end took {time.monotonic() - start:.1f} s; peak memory "
            f"{sum(peaks.values()) // 1024} MiB in all, {max(peaks.values()) // 1024} MiB at most"
        )
        return self.cluster.digest(f"{self.name}/0/output")


def start_in_any_order(job: Job, late: list[int], lateness: float) -> None:
    # Rank 0 waits for its model file, so that the job stands still with every connection open.
    gate = job.cluster.folder / "gate.toml"
    os.mkfifo(gate)
    order = [(role, node) for role in ("pserver", "trainer") for node in range(job.nodes)]
    random.Random(1).shuffle(order)
    for role, node in order:
        if role == "trainer":
            job.start(role, node, [f"--config={gate}"] if node == 0 else [])
        elif node not in late:
            job.start(role, node)
    due = time.monotonic() + lateness

    missing = ", ".join(rf"shard {node} \(127\.0\.0\.{node + 1}:{job.port}\)" for node in late)
    for trainer in job.trainers.values():
        trainer.wait_for_line(rf"waited \d+s for {missing}: Connection refused")
    print(f"ok: every trainer names the missing pservers, {late}")
    time.sleep(max(0, due - time.monotonic()))
    for node in late:
        job.start("pserver", node)
    job.trainers[0].wait_until("see all connect", lambda: job.connections() == job.nodes**2, 0.2)
    threads = max(process.proc_status("Threads") for process in job.everyone())
    check(
        f"{job.nodes**2} connections, and {threads} threads a process", 0 < threads <= MAX_THREADS
    )

    duplicate = job.cluster.start(
        "duplicate/pserver", ["pserver", "--host=127.0.0.2", "--save_dir=output"], job.variables
    )
    status, line = duplicate.status(), duplicate.last_line()
    check(
        line, status == 2 and re.search(rf"127\.0\.0\.2:{job.port}: Address already in use", line)
    )
    gate.write_text(example("ctr"))


def run(cluster: Cluster) -> None:
    nodes, late, lateness = (8, [2, 5], 0) if cluster.is_small else (100, [7, 41, 98], 30)
    cluster.write("model.toml", example("ctr"))
    first = Job(cluster, "first", nodes)
    start_in_any_order(first, late, lateness)
    digest = first.finish()

    second, start = Job(cluster, "second", nodes), time.monotonic()
    for role in ("pserver", "trainer"):
        for node in range(nodes):
            second.start(role, node)
    is_same = second.finish() == digest
    check(f"a second run, of {time.monotonic() - start:.1f} s in all, has the same bits", is_same)
