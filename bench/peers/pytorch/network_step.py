"""Trains a network on pictures of noise with two threads, and prints the times of its steps.

A step is the forward pass, the backward pass and a fused optimizer. Batches lie ready in memory.
"""

import argparse
import itertools
import time

import torch
from torch.nn import functional

import networks
from stepping import print_times, time_steps

# So many input values that the network cannot memorise them, which would produce subnormal numbers.
VALUES = 1 << 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("alexnet", "mlp"))
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--channels_last", action="store_true")
    flags = parser.parse_args()
    torch.manual_seed(1)
    torch.set_num_threads(2)
    torch.set_flush_denormal(True)

    layout = torch.channels_last if flags.channels_last else torch.contiguous_format
    if flags.model == "alexnet":
        image, classes = networks.ALEXNET_IMAGE, networks.ALEXNET_CLASSES
        model = networks.alexnet().to(memory_format=layout)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
    else:
        image, classes, model = networks.MLP_IMAGE, networks.MLP_CLASSES, networks.mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.001, fused=True)
    shape = torch.Size((flags.batch_size, *image))
    batches = itertools.cycle(
        [
            (torch.rand(shape).to(memory_format=layout), torch.randint(classes, shape[:1]))
            for _ in range(VALUES // shape.numel())
        ]
    )

    def step() -> float:
        pictures, labels = next(batches)
        start = time.perf_counter()
        optimizer.zero_grad()
        functional.cross_entropy(model(pictures), labels).backward()
        optimizer.step()
        return time.perf_counter() - start

    print_times(time_steps(step, flags.seconds))


if __name__ == "__main__":
    main()
