"""Checks what a trainer does about faults of GPUs and libraries, which only the stand-in can show."""

import re
from collections.abc import Mapping

from gpu_host import Host
from gpu_jobs import GPU, alexnet, start_job, training
from gpu_refusals import FOLDERS, NEEDS, expect_error, refused, small_convnet
from harness import Cluster, Flags, check

# The bits of STAND_IN_REFUSED for cuDNN's algorithm 1, and for all algorithms.
PRODUCT, ALL_METHODS = "1", "31"


def trained(cluster: Cluster, flags: Flags, variables: Mapping[str, str]) -> tuple[str, str]:
    """Returns the model's digest, and the log."""
    folder = next(FOLDERS)
    trainer = cluster.start(f"{folder}/trainer", [*flags, *GPU], variables)
    trainer.report()
    return cluster.digest(f"{folder}/output"), trainer.log()


def versions(host: Host, cluster: Cluster) -> None:
    flags, other = small_convnet(cluster), 25 - host.cuda
    refused(cluster, flags, {"STAND_IN_DRIVER": "11"}, f"{NEEDS}the NVIDIA driver is for CUDA 11")
    variables = {**host.variables(without="libnvrtc.so.12"), "STAND_IN_DRIVER": "12"}
    refused(cluster, flags, variables, f"{NEEDS}NVRTC cannot .*pip install nvidia-cuda-nvrtc-cu12")
    words = f"{NEEDS}cuDNN .*is for CUDA {other}"
    refused(cluster, flags, {"STAND_IN_CUDNN_CUDA": str(other)}, words)


def failures(cluster: Cluster) -> None:
    flags, failing = small_convnet(cluster), {"STAND_IN_LAUNCHES": "30"}
    refused(cluster, flags, failing, "CUDA failed on GPU 0: .*launch failure", 1)
    unknown = {**failing, "STAND_IN_FAILURE": "987"}
    refused(cluster, flags, unknown, r"CUDA failed on GPU 0: .*error \(987\)", 1)

    # Two GPUs free memory before the first step. The timeout leaves a slow host time for other calls.
    command = [*flags, *GPU, "--trainer_count=2", "--gpu_timeout=6"]
    hung = {
        function: cluster.start(f"{function}/trainer", command, {"STAND_IN_HANGS": function})
        for function in ("cuInit", "cuMemAlloc_v2", "cuCtxSynchronize", "cuEventSynchronize")
    }
    for function, trainer in hung.items():
        expect_error(trainer, rf"(GPU \d|the NVIDIA driver) has not answered {function} for 6s", 1)


def copies(host: Host, cluster: Cluster) -> None:
    flags: Flags = [*small_convnet(cluster), "--trainer_count=2"]
    (right, quiet), (found, log) = [
        trained(cluster, flags, {"STAND_IN_PEER_FAULT": n}) for n in "01"
    ]
    check(
        "direct copies between GPUs that deliver zeros get a warning, and change no bit",
        found == right and "arrive damaged" in log and "arrive damaged" not in quiet,
    )
    words = f"{NEEDS}copies between GPU 0 and GPU 1 arrive damaged"
    refused(cluster, flags, {"STAND_IN_PEER_FAULT": "2"}, words)

    flags = training(
        cluster, "alexnet", alexnet(host), "--train_data=generated:8", "--batch_size=2"
    )
    (found, log), (right, quiet) = [trained(cluster, flags, {"STAND_IN_PINNING": n}) for n in "01"]
    check(
        "memory that cannot be pinned gets one warning, and changes no bit",
        found == right and [each.count("cannot be pinned") for each in (log, quiet)] == [1, 0],
    )


def convolutions(cluster: Cluster) -> None:
    flags = small_convnet(cluster)
    # The stand-in computes every algorithm in the same way.
    right, _ = trained(cluster, flags, {})
    for how in ({}, {"STAND_IN_REFUSES_LATE": "1"}, {"STAND_IN_REFUSAL": "2000"}):
        found, _ = trained(cluster, flags, {"STAND_IN_REFUSED": PRODUCT, **how})
        check(f"a refused convolution takes the next algorithm, with {how}", found == right)
    broken = {"STAND_IN_REFUSED": PRODUCT, "STAND_IN_REFUSAL": "3009"}
    refused(cluster, flags, broken, rf"{NEEDS}cuDNN cannot do .*\(3009\)")

    trainers, _ = start_job(cluster, "refused", (1, 2), [*flags, *GPU])
    trainers[1].kill()
    trainers[1].variables = {**trainers[1].variables, "STAND_IN_REFUSED": ALL_METHODS}
    trainers[1].start()
    words = r'cuDNN has no .* the forward pass of "conv1.weight" on 2 pictures: .*\(3000\)'
    expect_error(trainers[1], NEEDS + words)
    expect_error(trainers[0], f".*{words}")


def dealing(cluster: Cluster) -> None:
    cases = [
        (["--num_trainers=2"], ["0", "1"]),
        (["--num_trainers=2", "--trainer_count=2", "--gpu_id=1"], ["1,2", "3,4"]),
        (["--num_trainers=3", "--gpu_id=4,2"], ["4", "2", "4"]),
    ]
    for flags, expected in cases:
        command = ["launch", *small_convnet(cluster)[1:], *GPU, *flags]
        node = cluster.start(f"{next(FOLDERS)}/launch", command, {"STAND_IN_GPUS": "5"})
        node.report()
        found = sorted(re.findall(r"(trainer.\d).*the layers run on GPU ([\d,]+),", node.log()))
        check(
            f"launch {' '.join(flags)} gives its trainers the GPUs {expected}",
            [gpus for _, gpus in found] == expected
            and ("so some share" in node.log()) == (len(set(expected)) < len(expected)),
        )


def run(host: Host, cluster: Cluster) -> None:
    if host.has_gpu:
        return print("skipped: faults of GPUs and libraries, which ci/gpu-stand-in checks")
    versions(host, cluster)
    failures(cluster)
    copies(host, cluster)
    convolutions(cluster)
    dealing(cluster)
