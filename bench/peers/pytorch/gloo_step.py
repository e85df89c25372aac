"""A dense step in Gloo: an all-reduce between two ranks, then SGD on each."""

import time

import torch
from torch import distributed

from stepping import RATE, gradient_of, parse_flags, print_times, time_steps, verify


def main() -> None:
    flags = parse_flags(__doc__)
    distributed.init_process_group("gloo", f"file://{flags.store}", rank=flags.rank, world_size=2)
    gradient = gradient_of(flags.dense)
    summed, weights = torch.empty_like(gradient), torch.zeros_like(gradient)
    steps = 0

    def agree_to_step(is_willing: bool) -> bool:
        """Refills what the all-reduce overwrote and lines the ranks up, off the clock."""
        summed.copy_(gradient)
        votes = torch.tensor([int(is_willing)])
        distributed.all_reduce(votes)
        return int(votes) == 2

    def step() -> float:
        nonlocal steps
        steps += 1
        start = time.perf_counter()
        distributed.all_reduce(summed)
        weights.add_(summed, alpha=-RATE)
        return time.perf_counter() - start

    def lead_step() -> float:
        agree_to_step(True)
        return step()

    if flags.rank == 0:
        while agree_to_step(True):
            step()
    else:
        print_times(time_steps(lead_step, flags.seconds))
        agree_to_step(False)
    verify(weights, 2 * steps * gradient)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
