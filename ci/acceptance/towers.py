"""Scenario: a two-tower model on 30 nodes.

In the original failure, the model trained on one machine and died on the cluster.
"""

import array
import json
import math
import random
import re

from harness import Cluster, Flags, Process, check, edited, example, finish, hosts

TOTAL_BATCH = 256
WHOLE_LINE = r"(\d{4}-\d\d-\d\dT[\d:.]+Z +(INFO|WARN) |error: )(?!.*\d\dT[\d:.]+Z).*"


def write_ratings(cluster: Cluster, records: int) -> None:
    """Users and items have two hidden traits each, and like what is near them."""
    rng = random.Random(1)
    users, items = ([complex(rng.gauss(), rng.gauss()) for _ in range(60)] for _ in range(2))

    def line() -> str:
        user, item = rng.randrange(len(users)), rng.randrange(len(items))
        liking = (users[user] * items[item].conjugate()).real + items[item].real
        return f"u{user},i{item},{int(liking + rng.gauss(0, 0.5) > 0)}\n"

    for name, count in (("train.csv", records), ("test.csv", 5000)):
        cluster.write(name, "user,item,label\n" + "".join(line() for _ in range(count)))


def inputs(cluster: Cluster, model: str) -> Flags:
    data = [f"--{part}_data={cluster.folder}/{part}.csv" for part in ("train", "test")]
    return ["train", f"--config={cluster.write('model.toml', model)}", *data, "--save_dir=output"]


def start_job(
    cluster: Cluster, name: str, size: tuple[int, int], flags: Flags
) -> tuple[list[Process], list[Process]]:
    """Returns the trainers and the pservers. All write to one log, as under mpirun."""
    pservers, trainers = size
    common = [f"--port={cluster.free_ports()}", f"--num_gradient_servers={trainers}"]
    common += ["--rdma_tcp=tcp"]
    trainer = [*flags, *common, "--nics=lo", f"--pservers={','.join(hosts(pservers))}"]
    trainer += [f"--batch_size={TOTAL_BATCH // trainers}", "--log_period=1"]
    pserver = ["pserver", *common, "--save_dir=output"]
    return (
        [cluster.start(f"{name}/all", [*trainer, f"--trainer_id={n}"]) for n in range(trainers)],
        [cluster.start(f"{name}/all", [*pserver, f"--host={host}"]) for host in hosts(pservers)],
    )


def are_finite(model: bytes) -> bool:
    size = int.from_bytes(model[:8], "little")
    tensors = [it for it in json.loads(model[8 : 8 + size]).values() if it.get("dtype") == "F32"]
    spans = [model[8 + size :][slice(*tensor["data_offsets"])] for tensor in tensors]
    return bool(spans) and all(map(math.isfinite, array.array("f", b"".join(spans))))


def run(cluster: Cluster) -> None:
    size, records = ((5, 2), 10_000) if cluster.is_small else ((30, 4), 50_000)
    write_ratings(cluster, records)
    model = example("two_tower")
    flags = inputs(cluster, model)

    alone = cluster.start("alone/trainer", [*flags, f"--batch_size={TOTAL_BATCH}"]).report()
    trainers, pservers = start_job(cluster, "undisturbed", size, flags)
    aucs = alone["test"]["auc"], finish([*trainers, *pservers])["test"]["auc"]
    check(
        f"the AUC is {aucs[0]:.4f} alone, and {aucs[1]:.4f} on {size[0]} pservers and {size[1]} trainers",
        min(aucs) > (0.7 if cluster.is_small else 0.8) and abs(aucs[0] - aucs[1]) < 0.02,
    )

    trainers, pservers = start_job(
        cluster, "disturbed", size, [*flags, "--saving_period_by_batches=9"]
    )
    trainers[1].wait_for_line("step=20 ")
    trainers[1].kill()
    trainers[1].start()
    report = finish([*trainers, *pservers])
    check(
        "a killed trainer changes no bit, and no other process exits",
        report["reconnects"] > 0
        and cluster.digest("disturbed/output") == cluster.digest("undisturbed/output"),
    )
    lines = trainers[0].log().splitlines()
    check(
        f"all {len(lines)} lines of the shared log are whole",
        all(re.fullmatch(WHOLE_LINE, line) for line in lines),
    )

    dead = edited(
        model, 'input = "user_3", width = 32', 'input = "user_3", width = 32, init = "zeros"'
    )
    test = cluster.start("dead/trainer", [*inputs(cluster, dead), "--num_passes=1"]).report()[
        "test"
    ]
    check(
        f"a tower that gives only zeros has a loss of {test['log_loss']:.4f}",
        are_finite((cluster.folder / "dead/output/model.safetensors").read_bytes()),
    )

    wild = [
        *inputs(cluster, edited(model, "rate = 0.001", "rate = 1e30")),
        "--saving_period_by_batches=1",
    ]
    trainers, pservers = start_job(cluster, "wild", size, wild)
    statuses = {process.status() for process in [*trainers, *pservers]}
    errors = [line for line in trainers[0].log().splitlines() if line.startswith("error: ")]
    cause = r'rank \d+ .*step \d+: the gradient of table ".*" is not finite'
    check(errors[0], statuses == {3} and all(re.search(cause, line) for line in errors))
    cluster.start(
        "wild/export", ["export", "--save_dir=output", "--output=last.safetensors"]
    ).report()
    check(
        "that gradient has not reached the weights",
        are_finite((cluster.folder / "wild/last.safetensors").read_bytes()),
    )
