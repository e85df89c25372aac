"""Checks that a missing GPU or library, or one that gives other bits, gets one plain error."""

import itertools
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from gpu_host import Host
from gpu_jobs import GPU, start_job, training
from harness import Cluster, Flags, Process, check, example, finish

NEEDS = "--use_gpu=1 needs CUDA, but "
FOLDERS = itertools.count()


def expect_error(trainer: Process, words: str, status: int = 2) -> None:
    found, line = trainer.status(), trainer.last_line()
    has_model = (trainer.log_path.parent / "output/model.safetensors").exists()
    check(
        f"status {found}, {line}",
        found == status and re.match(f"error: {words}", line) and not has_model,
    )


def refused(
    cluster: Cluster, flags: Flags, variables: Mapping[str, str], words: str, status: int = 2
) -> None:
    expect_error(
        cluster.start(f"{next(FOLDERS)}/trainer", [*flags, *GPU], variables), words, status
    )


def small_convnet(cluster: Cluster, rows: int = 8) -> Flags:
    model = example("convnet") + "\n[data]\nimage = [1, 8, 8]\nclasses = 3\n"
    return training(cluster, "convnet", model, f"--train_data=generated:{rows}", "--batch_size=2")


def too_large() -> str:
    """With a batch of 2,000, each layer takes 8 GB for its values and as much for their gradient."""
    layers = ['name = "0", kind = "dense", input = "numbers", width = 1000000']
    layers += [f'name = "{n + 1}", kind = "relu", input = "{n}"' for n in range(40)]
    layers += ['name = "score", kind = "dense", input = "40", width = 1']
    return f"""layer = [{", ".join(f"{{ {layer} }}" for layer in layers)}]
        loss = {{ kind = "cross_entropy", input = "score" }}
        optimizer = {{ kind = "sgd", rate = 1 }}"""


def run(_: Host, cluster: Cluster) -> None:
    flags = training(cluster, "ctr", example("ctr"), "--train_data=generated:200")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "STAND_IN_GPUS": "0"}
    refused(cluster, flags, hidden, f"{NEEDS}.*no CUDA-capable device")
    refused(cluster, [*flags, "--trainer_count=99"], {}, rf"{NEEDS}there is no GPU \d+ among")
    data = ["--train_data=generated:2000,numbers=1,categories=0", "--batch_size=2000"]
    words = r"CUDA has no memory on GPU 0 for \d+ MiB more"
    refused(cluster, training(cluster, "large", too_large(), *data), {}, words)


def libraries(host: Host, cluster: Cluster) -> None:
    flags = small_convnet(cluster)
    files = ["libcuda.so.1", *(f"lib{name}.so.{host.cuda}" for name in ("nvrtc", "cublas"))]
    for file in [*files, f"libcublasLt.so.{host.cuda}", *host.cudnn_files]:
        if host.has_another(file):
            print(f"skipped: a host without {file}, since this one has another")
        else:
            refused(cluster, flags, host.variables(without=file), f"{NEEDS}.*{re.escape(file)}")

    # This library loads, and has none of CUDA's functions.
    other = Path(next(re.finditer(r"/\S*/libm\.so\S*", Path("/proc/self/maps").read_text()))[0])
    decoys = dict.fromkeys(("libcublas.so", "libnvrtc.so", "libcudnn.so", "libcublas.so.11"), other)
    trainer = cluster.start("decoys/trainer", [*flags, *GPU], host.variables(extra=decoys))
    check("libraries of other versions are passed over", trainer.report()["steps"] == 4)
    print(next(line for line in trainer.log().splitlines() if "the layers run on" in line))


def restarts(host: Host, cluster: Cluster) -> None:
    """Kills a trainer after a checkpoint, and restarts it with other things that decide the bits."""
    flags = [*small_convnet(cluster, 4000), *GPU, "--saving_period_by_batches=50"]
    [trainer], pservers = start_job(cluster, "job", (1, 1), flags)
    trainer.wait_for_line("step=160 ")
    trainer.kill()
    command, variables = trainer.command, trainer.variables

    def restart(more_variables: Mapping[str, str], *more_flags: str) -> Process:
        trainer.command, trainer.variables = (
            [*command, *more_flags],
            {**variables, **more_variables},
        )
        trainer.start()
        return trainer

    changed = "this trainer has so far computed with "
    override = {"NVIDIA_TF32_OVERRIDE": "0"}
    expect_error(restart(override), f"{changed}no NVIDIA_TF32_OVERRIDE, but .*--allow_other_gpus")
    expect_error(
        restart({}, "--use_gpu=0"),
        r".*--use_gpu 1 with 1 GPU\(s\) .* this run has 0.*--allow_other",
    )
    if not host.has_gpu:
        expect_error(restart({"STAND_IN_SMS": "60"}), rf"{changed}GPUs 1 × .*132 SMs.*60 SMs")
        expect_error(restart({"STAND_IN_CUDNN_MINOR": "20"}), f"{changed}cuDNN 9.19.0.*9.20.0")

    print("without the trainer's folder:")
    shutil.rmtree(cluster.folder / "job/output/trainer-0")
    expect_error(restart({}, "--tf32=0"), f"{changed}products in TF32, but .* f32")
    expect_error(restart({}, "--use_gpu=0"), f"{changed}GPUs 1 × .* this run has the CPU")
    report = finish([restart(override, "--allow_other_gpus"), *pservers])
    check(
        "--allow_other_gpus finishes the job, with a warning",
        report["steps"] == 2000 and "so the model will differ" in trainer.log(),
    )
