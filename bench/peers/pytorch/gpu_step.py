"""Prints, as JSON, the median ms of AlexNet's deterministic forward and backward pass on a GPU.

The weights and the batch are there already, and no optimizer runs. cuDNN is held to deterministic
algorithms, and does not choose by timing. PyTorch's stricter switch would refuse its own LRN.
"""

import argparse
import json
import statistics
import time

import torch
from torch.nn import functional

import networks
from stepping import time_steps


def median_ms(flags: argparse.Namespace, uses_tf32: bool, layout: torch.memory_format) -> float:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = uses_tf32
    model = networks.alexnet().to(flags.device, memory_format=layout)
    pictures = torch.rand(flags.batch_size, *networks.ALEXNET_IMAGE)
    pictures = pictures.to(flags.device, memory_format=layout)
    labels = torch.randint(networks.ALEXNET_CLASSES, (flags.batch_size,), device=flags.device)

    def step() -> float:
        start = time.perf_counter()
        model.zero_grad()
        loss = functional.cross_entropy(model(pictures), labels)
        loss.backward()
        loss.item()  # Waits for all that is queued.
        return time.perf_counter() - start

    return round(statistics.median(time_steps(step, flags.seconds)) * 1000, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=2)
    flags = parser.parse_args()
    torch.manual_seed(1)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    times = {
        "tf32": median_ms(flags, True, torch.contiguous_format),
        "tf32, channels last": median_ms(flags, True, torch.channels_last),
        "f32": median_ms(flags, False, torch.contiguous_format),
    }
    print(json.dumps(times))


if __name__ == "__main__":
    main()
