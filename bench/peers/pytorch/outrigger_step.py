"""The sparse step of rpc_step.py, through Outrigger's embedding, autograd and optimizer."""

import argparse
import time

import outrigger.torch
import torch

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
    parser.add_argument("--pservers", required=True)
    for number in ("--seconds", "--rows", "--width", "--table_rows"):
        parser.add_argument(number, type=int, required=True)
    flags = parser.parse_args()
    key_sets = key_sets_of(flags.rows, flags.table_rows)
    gradient = gradient_of(flags.rows, flags.width)
    full = torch.zeros(flags.table_rows, flags.width)
    table = outrigger.torch.Embedding.from_pretrained(full, freeze=False)
    sgd = outrigger.SGD(lr=RATE)
    optimizer = outrigger.torch.Optimizer(table.parameters(), sgd, pservers=flags.pservers)

    def step() -> float:
        keys = key_sets[optimizer.steps % KEY_SETS]
        start = time.perf_counter()
        optimizer.zero_grad()
        # The lookup waits until the previous push has been applied.
        table(keys).backward(gradient)
        optimizer.step()
        return time.perf_counter() - start

    # After this warm-up, the replay log has allocated all its memory.
    times = time_steps(step, flags.seconds, warm_up=KEY_SETS)
    optimizer.finish()
    summed = summed_rows(key_sets, gradient, optimizer.steps, flags.table_rows)
    verify(table(torch.arange(flags.table_rows)), summed)
    print_times(times)


if __name__ == "__main__":
    main()
