"""The sparse step of rpc_step.py in one process, with FBGEMM's fused kernel for SGD."""

import argparse
import time

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from stepping import (
    KEY_SETS,
    RATE,
    gradient_of,
    key_sets_of,
    print_times,
    summed_rows,
    time_steps,
    verify,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for number in ("--seconds", "--rows", "--width", "--table_rows", "--threads"):
        parser.add_argument(number, type=int, required=True)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    # The kernels are faster with indices of 32 bits.
    key_sets = [keys.int() for keys in key_sets_of(flags.rows, flags.table_rows)]
    gradient = gradient_of(flags.rows, flags.width)
    # Each row is a bag of its own.
    offsets = torch.arange(flags.rows + 1, dtype=torch.int32)
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(flags.table_rows, flags.width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_SGD,
        learning_rate=RATE,
        pooling_mode=PoolingMode.SUM,
        bounds_check_mode=BoundsCheckMode.NONE,
        stochastic_rounding=False,
        device="cpu",
    )
    [weights] = table.split_embedding_weights()
    weights.zero_()
    steps = 0

    def step() -> float:
        nonlocal steps
        keys = key_sets[steps % KEY_SETS]
        steps += 1
        start = time.perf_counter()
        table(keys, offsets).backward(gradient)
        return time.perf_counter() - start

    times = time_steps(step, flags.seconds)
    verify(weights, summed_rows(key_sets, gradient, steps, flags.table_rows))
    print_times(times)


if __name__ == "__main__":
    main()
