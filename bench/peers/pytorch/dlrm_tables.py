"""A training step of DLRM's tables alone, with TorchRec's fused kernels or on our pservers.

There are 26 tables of 100,000 rows of 16, and each sample has one id from a Zipf distribution for
each. It prints the median and the mean step. The mean counts checkpoints too.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torchrec

from dlrm_ids import BATCH, BATCHES, ROWS, TABLES, WIDTH, draw_batches
from stepping import print_times

RATE, EPSILON = 0.01, 1e-8
NAMES = [f"f{number}" for number in range(TABLES)]
LENGTHS, OFFSETS = torch.ones(TABLES * BATCH, dtype=torch.int64), torch.arange(TABLES * BATCH + 1)


class Model(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    """Turns a batch's ids into the pooled rows."""
    step: Callable[[], None] = lambda: None
    """What follows the backward pass."""
    loop: Callable[[Iterable[torch.Tensor]], Iterable[torch.Tensor]] = iter
    """What goes around the batches."""


def configs() -> list[torchrec.EmbeddingBagConfig]:
    return [torchrec.EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in NAMES]


def jagged(ids: torch.Tensor) -> torchrec.KeyedJaggedTensor:
    return torchrec.KeyedJaggedTensor(
        NAMES, ids, lengths=LENGTHS, offsets=OFFSETS, stride=BATCH, length_per_key=[BATCH] * TABLES
    )


def fused(flags: argparse.Namespace) -> Model:
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    optimizer = torchrec.optim.RowWiseAdagrad if flags.rowwise else torch.optim.Adagrad
    options = {"bounds_check_mode": BoundsCheckMode.NONE, "stochastic_rounding": False}
    tables = FusedEmbeddingBagCollection(
        configs(), optimizer, options | {"lr": RATE, "eps": EPSILON}, device=torch.device("cpu")
    )
    # The kernel gets the batch whole, as in the sharded module. `forward` would split and join it.
    [kernel] = tables._emb_modules
    return Model(lambda ids: kernel(jagged(ids).values(), OFFSETS, None))


def on_pservers(flags: argparse.Namespace) -> Model:
    import outrigger.torch

    if flags.tables == "collection":
        tables = outrigger.torch.EmbeddingBagCollection(configs())
    else:
        tables = torchrec.EmbeddingBagCollection(configs(), device=torch.device("meta"))
        for name in NAMES:
            bag = outrigger.torch.EmbeddingBag(WIDTH, mode="sum", include_last_offset=True)
            torch.nn.init.uniform_(bag.weight, -(ROWS**-0.5), ROWS**-0.5)
            tables.embedding_bags[name] = bag
    spec = (outrigger.RowWiseAdagrad if flags.rowwise else outrigger.Adagrad)(RATE, eps=EPSILON)
    optimizer = outrigger.torch.Optimizer(tables.parameters(), spec, pservers=flags.pservers)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    loop = optimizer.lookahead if flags.lookahead else iter
    return Model(lambda ids: tables(jagged(ids)).values(), step, loop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", choices=("fused", "bags", "collection"), required=True)
    parser.add_argument("--rowwise", action="store_true", help="use row-wise Adagrad")
    parser.add_argument("--lookahead", action="store_true", help="pull each batch's rows early")
    parser.add_argument("--pservers")
    parser.add_argument("--threads", type=int, default=1)
    # Enough steps for several checkpoints, which may be hundreds of steps apart.
    parser.add_argument("--steps", type=int, default=1200)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    torch.set_flush_denormal(True)
    batches, gradient = draw_batches(), torch.full((BATCH, TABLES * WIDTH), 1e-4)
    forward, step, loop = (fused if flags.tables == "fused" else on_pservers)(flags)

    before, ends = forward(batches[0]).detach().clone(), []
    for ids in loop(itertools.islice(itertools.cycle(batches), BATCHES + flags.steps)):
        forward(ids).backward(gradient)
        step()
        ends.append(time.perf_counter())
    # A step lasts from the end of the one before, so the work of the loop itself counts too.
    times = [end - start for start, end in itertools.pairwise(ends[BATCHES - 1 :])]
    if not (forward(batches[0]) < before - RATE / 2).all():
        sys.exit("the rows have not moved against their gradient")
    print_times(times)


if __name__ == "__main__":
    main()
