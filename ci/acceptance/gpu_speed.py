"""Times AlexNet at batch 128: its layers against PyTorch's, and a whole step with a pserver."""

import json
import re
import statistics
import subprocess
import sys

from gpu_host import Host
from gpu_jobs import GPU, alexnet, start_job, training
from harness import ROOT, Cluster, Failed, check, finish

GOAL = 1.2
STEPS, WARM_UP, SHARDS = 30, 10, 8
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
    program = [sys.executable, "-B", str(ROOT / "bench/peers/pytorch/gpu_step.py")]
    run = subprocess.run(program, stdout=subprocess.PIPE, check=False)
    if run.returncode != 0:
        raise Failed(f"{sys.executable} cannot run PyTorch on the GPU")
    theirs = json.loads(run.stdout)
    print(f"PyTorch's deterministic times in ms: {theirs}")
    ratio = theirs["tf32"] / ours["tf32"][0]
    check(f"in TF32 we are {ratio:.2f} times as fast as PyTorch, against {GOAL}", ratio >= GOAL)


def whole_step(host: Host, cluster: Cluster) -> None:
    batch = 128 if host.has_gpu else 2
    flags = [f"--train_data=generated:{batch * STEPS}", f"--batch_size={batch}", *GPU]
    flags += [f"--saving_period_by_batches={10 * STEPS}"]
    cluster.variables["OUTRIGGER_LOG"] = "info,outrigger_trainer::steps=trace"
    command = training(cluster, "alexnet", alexnet(host), *flags)
    trainers, pservers = start_job(cluster, "step", (1, 1), command, SHARDS)
    finish([*trainers, *pservers])
    times = [
        [int(us) / 1000 for us in re.findall(rf"{phase}_us=(\d+)", trainers[0].log())]
        for phase in PHASES
    ]
    check(
        f"each of {STEPS} steps says where its time went", all(len(each) == STEPS for each in times)
    )
    if not host.has_gpu:
        print("skipped: the times, which need a GPU")
        return
    steady = [each[WARM_UP:] for each in times]
    whole = statistics.median(map(sum, zip(*steady, strict=True)))
    print(f"a step through {SHARDS} shards over loopback TCP takes {whole:.1f} ms:")
    for what, each in zip(PHASES.values(), steady, strict=True):
        print(f"{statistics.median(each):8.1f} ms for {what}")
