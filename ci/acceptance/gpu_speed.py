"""Times AlexNet's layers against PyTorch's, whole steps with a pserver, and DLRM in PyTorch."""

import json
import re
import statistics

from gpu_host import Host
from gpu_jobs import GPU, alexnet, start_job, training
from harness import Cluster, Flags, check, example, finish

GOAL = 1.2
SHARDS = 8
PHASES = {
    "batch": "reading the batch",
    "pull": "the shards' update and the pull",
    "layers": "the layers and their copies",
    "push": "the push",
}


def against_pytorch(host: Host, _: Cluster) -> None:
    if not host.has_gpu:
        print("skipped: speed, which needs a GPU")
        return
    printed = host.test("cuda::tests::alexnet::repeats_at_batch_128")
    ours = {
        name: (float(alone), float(copied))
        for name, alone, copied in re.findall(r"timing: (\w+) (\S+) (\S+)", printed)
    }
    for precision, (alone, copied) in ours.items():
        print(f"{precision}: forward and backward take {alone} ms, and {copied} ms with the copies")
    theirs = json.loads(host.python("pytorch", "bench/peers/pytorch/gpu_step.py"))
    print(f"PyTorch's deterministic times in ms: {theirs}")
    ratio = theirs["tf32"] / ours["tf32"][0]
    check(f"in TF32 we are {ratio:.2f} times as fast as PyTorch, against {GOAL}", ratio >= GOAL)


def time_steps(host: Host, cluster: Cluster, name: str, command: Flags, steps: int) -> None:
    """Prints the median time of the later half of a job's `steps`, and of each of their phases."""
    command = [*command, f"--saving_period_by_batches={10 * steps}"]
    trainers, pservers = start_job(cluster, name.replace(" ", "-"), (1, 1), command, SHARDS)
    finish([*trainers, *pservers])
    times = [
        [int(us) / 1000 for us in re.findall(rf"{phase}_us=(\d+)", trainers[0].log())]
        for phase in PHASES
    ]
    check(f"{name}: each step says where its time went", all(len(each) == steps for each in times))
    if not host.has_gpu:
        return print("skipped: the times, which need a GPU")
    steady = [each[steps // 2 :] for each in times]
    whole = statistics.median(map(sum, zip(*steady, strict=True)))
    print(f"a step through {SHARDS} shards over loopback TCP takes {whole:.2f} ms:")
    for what, each in zip(PHASES.values(), steady, strict=True):
        print(f"{statistics.median(each):8.2f} ms for {what}")


def whole_steps(host: Host, cluster: Cluster) -> None:
    cluster.variables["OUTRIGGER_LOG"] = "info,outrigger_trainer::steps=trace"
    batch, steps = (128, 30) if host.has_gpu else (2, 4)
    data = [f"--train_data=generated:{batch * steps}", f"--batch_size={batch}"]
    command = training(cluster, "alexnet", alexnet(host), *data, *GPU)
    time_steps(host, cluster, "AlexNet", command, steps)
    if host.has_gpu:
        batch, steps = 4096, 200
        rows = f"generated:{batch * steps},numbers=13,categories=26,keys=100000"
        data = [f"--train_data={rows}", f"--batch_size={batch}"]
        command = training(cluster, "dlrm", example("dlrm"), *data)
        time_steps(host, cluster, "DLRM", [*command, *GPU], steps)
        time_steps(host, cluster, "DLRM on 8 CPU threads", [*command, "--trainer_count=8"], steps)


def dlrm_in_pytorch(host: Host, _: Cluster) -> None:
    if not host.has_gpu:
        return print("skipped: DLRM in PyTorch, which needs a GPU")
    times = host.python("dlrm", "bench/peers/pytorch/gpu_dlrm_step.py")
    print(f"DLRM's step in PyTorch, in ms: {json.loads(times)}")
