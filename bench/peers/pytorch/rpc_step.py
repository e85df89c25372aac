"""A parameter server and its worker in PyTorch RPC, with SGD on the server."""

import time

import torch
from torch.distributed import rpc

from stepping import (
    KEY_SETS,
    RATE,
    gradient_of,
    key_sets_of,
    parse_flags,
    print_times,
    summed_rows,
    time_steps,
    verify,
)

SERVER = "server"
# Chunks of 4 MiB, all in flight at once, so that sending, SGD and replying overlap.
CHUNK_VALUES = 1 << 20

# On the server: the chunks of the dense weights, or the one table.
parameters: list[torch.Tensor] = []


def create(shapes: list[tuple[int, ...]]) -> None:
    parameters.extend(torch.zeros(shape) for shape in shapes)


def push_and_pull(chunk: int, gradient: torch.Tensor) -> torch.Tensor:
    return parameters[chunk].add_(gradient, alpha=-RATE)


def pull_rows(keys: torch.Tensor) -> torch.Tensor:
    return parameters[0].index_select(0, keys)


def push_and_pull_rows(
    keys: torch.Tensor, gradient: torch.Tensor, next_keys: torch.Tensor
) -> torch.Tensor:
    # Faster than index_add_, and right because the keys are distinct.
    parameters[0].index_copy_(0, keys, pull_rows(keys).add_(gradient, alpha=-RATE))
    return pull_rows(next_keys)


def dense(values: int, seconds: float) -> list[float]:
    # A view would be sent with all of its storage.
    gradients = [chunk.clone() for chunk in gradient_of(values).split(CHUNK_VALUES)]
    rpc.rpc_sync(SERVER, create, ([tuple(chunk.shape) for chunk in gradients],))
    weights: list[torch.Tensor] = []
    steps = 0

    def step() -> float:
        nonlocal steps
        steps += 1
        weights.clear()
        start = time.perf_counter()
        calls = [rpc.rpc_async(SERVER, push_and_pull, chunk) for chunk in enumerate(gradients)]
        weights.extend(call.wait() for call in calls)
        return time.perf_counter() - start

    times = time_steps(step, seconds)
    verify(torch.cat(weights), steps * torch.cat(gradients))
    return times


def sparse(rows: int, width: int, table_rows: int, seconds: float) -> list[float]:
    key_sets = key_sets_of(rows, table_rows)
    gradient = gradient_of(rows, width)
    rpc.rpc_sync(SERVER, create, ([(table_rows, width)],))
    steps = 0

    def step() -> float:
        nonlocal steps
        keys = key_sets[steps % KEY_SETS]
        steps += 1
        start = time.perf_counter()
        rpc.rpc_sync(SERVER, push_and_pull_rows, (keys, gradient, key_sets[steps % KEY_SETS]))
        return time.perf_counter() - start

    times = time_steps(step, seconds, warm_up=KEY_SETS)
    summed = summed_rows(key_sets, gradient, steps, table_rows)
    verify(rpc.rpc_sync(SERVER, pull_rows, (torch.arange(table_rows),)), summed)
    return times


def main() -> None:
    flags = parse_flags(__doc__)
    # Plain TCP: left alone, TensorPipe would use shared memory.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{flags.store}", _transports=["uv"], _channels=["basic"]
    )
    name = (SERVER, "worker")[flags.rank]
    rpc.init_rpc(name, rank=flags.rank, world_size=2, rpc_backend_options=options)
    if name != SERVER and flags.dense:
        print_times(dense(flags.dense, flags.seconds))
    elif name != SERVER:
        print_times(sparse(flags.rows, flags.width, flags.table_rows, flags.seconds))
    rpc.shutdown()


if __name__ == "__main__":
    main()
