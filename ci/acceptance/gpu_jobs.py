"""Checks the GPU back end's layers, that kills change no bit, and that models learn."""

from gpu_host import Host
from harness import Cluster, Flags, Process, check, edited, example, finish, hosts

GPU = ["--use_gpu=1"]
# The most by which a test figure may differ from the CPU's.
TOLERANCE = 0.01


def alexnet(host: Host) -> str:
    """Returns the model. Without a GPU it is narrower, but its last layer is still pinned and sent ahead."""
    model = example("alexnet")
    narrower = {"227, 227": "67, 67", "4096": "80", "= 96": "= 4", "= 256": "= 6", "= 384": "= 8"}
    for old, new in [] if host.has_gpu else narrower.items():
        model = edited(model, old, new)
    return model


def training(cluster: Cluster, name: str, model: str, *flags: object) -> Flags:
    return [
        "train",
        f"--config={cluster.write(f'{name}.toml', model)}",
        "--save_dir=output",
        *flags,
    ]


def start_job(
    cluster: Cluster, name: str, size: tuple[int, int], flags: Flags, ports: int = 1
) -> tuple[list[Process], list[Process]]:
    """Returns the trainers and the pservers. `size` is (pservers, trainers)."""
    addresses, ranks = hosts(size[0]), range(size[1])
    common = [f"--port={cluster.free_ports()}", f"--ports_num={ports}"]
    trainer = [*flags, *common, f"--pservers={','.join(addresses)}", "--log_period=1"]
    trainer += [f"--num_gradient_servers={len(ranks)}"]
    pserver = ["pserver", *common, "--save_dir=output"]
    return (
        [cluster.start(f"{name}/trainer-{n}", [*trainer, f"--trainer_id={n}"]) for n in ranks],
        [cluster.start(f"{name}/pserver-{at}", [*pserver, f"--host={at}"]) for at in addresses],
    )


def layers(host: Host, _: Cluster) -> None:
    host.test("cuda::tests", "--skip=alexnet")


def whole_alexnet(host: Host, _: Cluster) -> None:
    if not host.has_gpu:
        return print("skipped: AlexNet at its full size, which needs a GPU")
    host.test("cuda::tests::alexnet::matches_the_cpu")


def pytorch_tables(host: Host, _: Cluster) -> None:
    if not host.has_gpu:
        return print("skipped: PyTorch's CUDA tensors, which need a GPU")
    result = host.python("pytest", "-m", "pytest", "-q", "python/tests/test_cuda.py")
    check(f"our PyTorch tables with CUDA tensors: {result}", "skipped" not in result)


def keeps_its_bits(cluster: Cluster, name: str, flags: Flags, kills: tuple[int, int]) -> None:
    def digest(run: str, pservers: int, steps: tuple[int, ...] = (), *more: str) -> str:
        command = [*flags, *GPU, *more]
        trainers, others = start_job(cluster, f"{name}-{run}", (pservers, 2), command)
        for step, victim in zip(steps, (others[-1], trainers[1]), strict=False):
            trainers[0].wait_for_line(f"step={step} ")
            victim.kill()
            victim.start()
        report = finish([*trainers, *others])
        if steps and not (report["shard_restarts"] and report["reconnects"] > 1):
            raise trainers[0].failure("did not notice both kills")
        return cluster.digest(f"{name}-{run}/output")

    first = digest("first", 2)
    check(
        f"{name} has the same bits again, on one pserver for two and without the lookahead",
        digest("again", 1, (), "--no_lookahead") == first,
    )
    check(
        f"{name} has them with a pserver killed at step {kills[0]}, and a trainer at {kills[1]}",
        digest("killed", 2, kills) == first,
    )


def bits(host: Host, cluster: Cluster) -> None:
    # The row counts make each model's last batch short.
    rows, batch = (600, 16) if host.has_gpu else (238, 2)
    data = [
        f"--train_data=generated:{rows}",
        f"--batch_size={batch}",
        "--saving_period_by_batches=4",
    ]
    keeps_its_bits(cluster, "alexnet", training(cluster, "alexnet", alexnet(host), *data), (3, 10))

    rows, batch = (200_000, 128) if host.has_gpu else (1100, 8)
    data = [f"--train_data=generated:{rows},keys=300", f"--batch_size={batch}", "--num_passes=1"]
    data += [f"--gpu_id={host.several}", "--saving_period_by_batches=7"]
    flags = training(cluster, "two_tower", example("two_tower"), *data)
    keeps_its_bits(cluster, f"two_tower on GPUs {host.several}", flags, (5, 17))


def figures(host: Host, cluster: Cluster) -> None:
    keyed = f"generated:{100_000 if host.has_gpu else 5000},keys=40"
    table = f"{keyed},numbers=5,categories=4"
    # Each model's data, the test metric to compare, and the lowest value that shows learning.
    models = {
        "mlp": (table, "auc", 0.9),
        "ctr": (table, "auc", 0.9),
        **{name: (table, "auc", 0.9) for name in ("deepfm", "dcn", "dlrm") if host.has_gpu},
        "two_tower": (keyed, "auc", 0.7),
        "dssm": (keyed, "auc", 0.7),
        "retrieval": (keyed, "accuracy", 0.3),
    }
    places = {
        "the CPU": [],
        "one GPU": GPU,
        "three in f32": [*GPU, f"--gpu_id={host.several}", "--tf32=0"],
    }
    for name, (data, key, least) in models.items():
        flags = [f"--train_data={data}", f"--test_data={data}", "--num_passes=1", "--batch_size=32"]
        command = training(cluster, name, example(name), *flags)
        runs = [cluster.start(f"{name}/{at}/trainer", [*command, *on]) for at, on in places.items()]
        found = [run.report()["test"][key] for run in runs]
        shown = ", ".join(f"{figure:.4f} on {at}" for figure, at in zip(found, places, strict=True))
        check(
            f"{name}.toml has a test {key} of {shown}",
            min(found) > least
            and max(found) - min(found) <= TOLERANCE
            and ["the layers run on GPU" in run.log() for run in runs] == [False, True, True],
        )
