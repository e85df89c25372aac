"""Scenario: DSSM with sparse tables on 15 nodes.

In the original failure, a pserver died, and every trainer with it.
"""

import random
import re
import signal
import time

from harness import Cluster, Flags, Process, check, edited, example, finish, hosts, sockets

WORDS_A_SIDE = 50


def write_pairs(cluster: Cluster, words: int) -> int:
    """Writes the data, and returns the number of lines for each trainer.

    One trainer's lines together hold every word once. Each side of a line begins with a
    recurring topic word, and the label is 1 if the two topics are the same.
    """
    rng, shares = random.Random(1), []
    for _ in range(2):
        order = [f"w{word}" for word in rng.sample(range(words), words)]
        sides = [" ".join(order[at : at + WORDS_A_SIDE]) for at in range(0, words, WORDS_A_SIDE)]
        topics = [(rng.randrange(2), rng.randrange(2)) for _ in sides]
        shares.append(
            [
                f"t{left} {source}\tt{right} {target}\t{int(left == right)}\n"
                for source, target, (left, right) in zip(
                    sides[::2], sides[1::2], topics, strict=False
                )
            ]
        )
    cluster.write("pairs.tsv", "".join(a + b for a, b in zip(*shares, strict=True)))
    return len(shares[0])


class Job:
    """One job whose processes find each other through environment variables alone."""

    def __init__(self, cluster: Cluster, name: str, pservers: int, flags: Flags) -> None:
        self.cluster, self.name, self.port = cluster, name, cluster.free_ports()
        self.variables = {
            "PADDLE_PORT": str(self.port),
            "PADDLE_PORTS_NUM": "1",
            "PADDLE_PORTS_NUM_FOR_SPARSE": "1",
            "PADDLE_NUM_GRADIENT_SERVERS": "2",
            "PADDLE_PSERVERS": ",".join(hosts(pservers)),
            "PADDLE_TRAINER_COUNT": "1",
        }
        self.pservers = [
            cluster.start(
                f"{name}/{host}/pserver",
                ["pserver", f"--host={host}", "--save_dir=output"],
                self.variables,
            )
            for host in hosts(pservers)
        ]
        self.trainers = [
            cluster.start(
                f"{name}/trainer-{rank}",
                ["train", "--save_dir=output", "--use_remote_sparse=1", *flags],
                {**self.variables, "PADDLE_TRAINER_ID": str(rank)},
            )
            for rank in (0, 1)
        ]

    def rows_of_sparse_shards(self) -> list[int]:
        arguments = ["status", f"--pservers={self.variables['PADDLE_PSERVERS']}"]
        arguments += [f"--port={self.port}", "--ports_num_for_sparse=1"]
        shards = self.cluster.start(f"{self.name}/status", arguments).report()["shards"]
        return [shard["rows"] for shard in shards[len(self.pservers) :]]

    def stop_during_a_push(self, pserver: Process, host: str, rows: int) -> None:
        """Freezes `pserver` while a push to it is in flight.

        A pull sends 8 bytes a row, so far more than that on one connection must be a push.
        """

        def has_push() -> bool:
            shard, every = (host, self.port + 1), sockets()
            unsent = {it.port: it.unsent for it in every if (it.peer_host, it.peer_port) == shard}
            ends = [it for it in every if (it.host, it.port) == shard]
            return any(it.unread + unsent.get(it.peer_port, 0) > 32 * rows for it in ends)

        def is_caught() -> bool:
            pserver.process.send_signal(signal.SIGSTOP)
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline:
                if has_push():
                    return True
                time.sleep(0.01)
            pserver.process.send_signal(signal.SIGCONT)
            return False

        self.trainers[0].wait_until("push to the pserver that was stopped", is_caught, 0.02)

    def finish(self) -> str:
        finish([*self.trainers, *self.pservers])
        return self.cluster.digest(f"{self.name}/output")


def run(cluster: Cluster) -> None:
    pservers, least_rows, passes = (3, 4_000, 30) if cluster.is_small else (15, 12_700, 14)
    lines = write_pairs(cluster, pservers * least_rows * 11 // 10 // 100 * 100)
    model = cluster.write("dssm.toml", example("dssm"))
    # A batch is a trainer's whole share, so each push holds every row that a shard has.
    flags: Flags = [
        *(f"--config={model}", f"--train_data={cluster.folder}/pairs.tsv"),
        *(f"--batch_size={lines}", f"--num_passes={passes}", "--log_period=1"),
    ]

    undisturbed = Job(cluster, "undisturbed", pservers, flags)
    digest = undisturbed.finish()
    losses = [
        float(loss) for loss in re.findall(r"loss=([0-9.e-]+)", undisturbed.trainers[0].log())
    ]
    check(f"the loss falls from {losses[0]} to {losses[-1]}", losses[-1] < losses[0] / 2)

    job = Job(cluster, "disturbed", pservers, flags)
    job.trainers[0].wait_for_line("step=2 ")
    job.trainers[1].process.send_signal(signal.SIGSTOP)
    rows = job.rows_of_sparse_shards()
    job.trainers[1].process.send_signal(signal.SIGCONT)
    check(f"a push holds {min(rows)} to {max(rows)} rows a pserver", min(rows) > least_rows)
    victim = job.pservers[1]
    job.stop_during_a_push(victim, "127.0.0.2", least_rows)
    victim.kill()
    job.trainers[0].wait_for_line(r"lost shard \d+ \(127\.0\.0\.2:")
    victim.start()
    check("a pserver killed during a push changes no bit", job.finish() == digest)

    model.write_text(edited(example("dssm"), '"adam"', '"decayed_adagrad"'))
    refused = cluster.start(
        "refused/trainer", ["train", "--save_dir=output", *flags], job.variables
    )
    status, line = refused.status(), refused.last_line()
    check(line, status == 2 and re.search(r"dssm\.toml:\d+: .*decayed_adagrad", line))
