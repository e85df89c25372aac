"""Checks that a missing GPU or library gives one plain error, and no fallback to the CPU."""

import ctypes.util
import itertools
import re
from collections.abc import Mapping

from gpu_host import Host
from gpu_jobs import GPU, alexnet, training
from harness import Cluster, Flags, check, example

LIBRARIES = {"cuda": "the NVIDIA driver", "nvrtc": "NVRTC", "cublas": "cuBLAS", "cudnn": "cuDNN"}
NEEDS = "--use_gpu=1 needs CUDA, but "
FOLDERS = itertools.count()


def refused(
    cluster: Cluster, flags: Flags, variables: Mapping[str, str], words: str, status: int = 2
) -> None:
    trainer = cluster.start(f"{next(FOLDERS)}/trainer", [*flags, *GPU], variables)
    found, line = trainer.status(), trainer.last_line()
    has_model = (trainer.log_path.parent / "output/model.safetensors").exists()
    check(
        f"status {found}, {line}",
        found == status and re.match(f"error: {words}", line) and not has_model,
    )


def too_large() -> str:
    """With a batch of 2,000, each layer takes 8 GB for its values and as much for their gradient."""
    layers = ['name = "0", kind = "dense", input = "numbers", width = 1000000']
    layers += [f'name = "{n + 1}", kind = "relu", input = "{n}"' for n in range(40)]
    layers += ['name = "score", kind = "dense", input = "40", width = 1']
    return f"""layer = [{", ".join(f"{{ {layer} }}" for layer in layers)}]
        loss = {{ kind = "cross_entropy", input = "score" }}
        optimizer = {{ kind = "sgd", rate = 1 }}"""


def with_a_faulty_stand_in(host: Host, cluster: Cluster) -> None:
    flags = training(
        cluster, "alexnet", alexnet(host), "--train_data=generated:8", "--batch_size=2"
    )
    for name, title in LIBRARIES.items():
        if ctypes.util.find_library(name):
            print(f"skipped: a host without {title}, since this one has it")
        else:
            words = rf"{NEEDS}{title} \(lib{name}.so\) cannot be loaded"
            refused(cluster, flags, host.variables(without=name), words)
    refused(
        cluster, flags, {"STAND_IN_LAUNCHES": "70"}, "CUDA failed on GPU 0: .*launch failure", 1
    )

    runs = [
        cluster.start(f"pinned-{n}/trainer", [*flags, *GPU], {"STAND_IN_PINNING": n}) for n in "01"
    ]
    check(
        "memory that cannot be pinned gets one warning, and changes no bit",
        [run.report() and run.log().count("cannot be pinned") for run in runs] == [1, 0]
        and cluster.digest("pinned-0/output") == cluster.digest("pinned-1/output"),
    )


def run(host: Host, cluster: Cluster) -> None:
    flags = training(cluster, "ctr", example("ctr"), "--train_data=generated:200")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "STAND_IN_GPUS": "0"}
    refused(cluster, flags, hidden, f"{NEEDS}.*no CUDA-capable device")
    refused(cluster, [*flags, "--trainer_count=99"], {}, rf"{NEEDS}there is no GPU \d+ among")
    data = ["--train_data=generated:2000,numbers=1,categories=0", "--batch_size=2000"]
    words = r"CUDA has no memory on GPU 0 for \d+ MiB more"
    refused(cluster, training(cluster, "large", too_large(), *data), {}, words)

    cluster.start("moved/gpu", [*flags, *GPU]).report()
    moved = cluster.start("moved/cpu", flags)
    status, line = moved.status(), moved.last_line()
    check(
        line,
        status == 2 and "--use_gpu 1 with 1 GPU(s) and --tf32=1, but this run has 0" in line,
    )

    if host.has_gpu:
        print("skipped: missing libraries and a failing GPU, which ci/gpu-stand-in checks")
    else:
        with_a_faulty_stand_in(host, cluster)
