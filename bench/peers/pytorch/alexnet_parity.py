"""Compares the loss and gradients of examples/alexnet.toml, without dropout, with PyTorch's.

Both start from the same weights and pictures. The reference is PyTorch in double precision. PyTorch's
single precision is shown beside ours, since a rounding that flips a ReLU moves the early layers.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import networks
from tensor_files import Tensors, read_tensors, write_tensors

MODEL = Path(__file__).resolve().parents[3] / "examples" / "alexnet.toml"
LABELS = [3, 141, 592, 653, 999]
# One step of SGD at a large power of two leaves the gradient in the weights, with all its digits.
RATE = 1024
EDITS = {
    "rate = 0.5": "rate = 0",
    'kind = "momentum"\nrate = 0.01\nmomentum = 0.9': f'kind = "sgd"\nrate = {RATE}',
    "l2 = 0.0005": "",
}
LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 5e-3


def write_png(path: Path, picture: torch.Tensor) -> None:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    _, height, width = picture.shape
    rows = b"".join(b"\0" + row.numpy().tobytes() for row in picture.permute(1, 2, 0))
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    path.parent.mkdir(parents=True)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def by_outrigger(binary: Path, weights: Tensors, pictures: torch.Tensor) -> tuple[float, Tensors]:
    text = MODEL.read_text()
    for old, new in EDITS.items():
        if old not in text:
            sys.exit(f"{MODEL} no longer has {old!r}")
        text = text.replace(old, new)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.toml").write_text(text)
        write_tensors(folder / "first.safetensors", weights)
        for label, picture in zip(LABELS, pictures, strict=True):
            write_png(folder / "pictures" / str(label) / "picture.png", picture)
        flags = "--config model.toml --train_data pictures --init_model_path first.safetensors"
        train = [str(binary.resolve()), "train", *flags.split(), "--trainer_count", "2", "--json"]
        subprocess.run([*train, "--save_dir", "out"], cwd=folder, check=True, capture_output=True)
        after = read_tensors(folder / "out" / "model.safetensors")
        test = [*train, "--save_dir", "tested", "--num_passes", "0", "--test_data", "pictures"]
        report = subprocess.run(test, cwd=folder, check=True, capture_output=True).stdout
    gradients = {name: (first.double() - after[name]) / RATE for name, first in weights.items()}
    return json.loads(report)["test"]["log_loss"], gradients


def by_pytorch(model: nn.Module, inputs: torch.Tensor) -> tuple[float, Tensors]:
    loss = functional.cross_entropy(model(inputs), torch.tensor(LABELS))
    names, parameters = zip(*model.named_parameters(), strict=True)
    return loss.item(), dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outrigger", type=Path)
    torch.manual_seed(1)
    model = networks.alexnet(dropout=0)
    pictures = torch.randint(256, (len(LABELS), *networks.ALEXNET_IMAGE), dtype=torch.uint8)
    our_loss, ours = by_outrigger(parser.parse_args().outrigger, model.state_dict(), pictures)
    their_loss, theirs = by_pytorch(model, pictures / 255)
    loss, exact = by_pytorch(model.double(), (pictures / 255).double())

    print(f"loss: {loss:.7f} exactly, {our_loss:.7f} by Outrigger, {their_loss:.7f} by PyTorch")
    print("gradient, relative error:  Outrigger  PyTorch")
    errors = []
    for name, gradient in exact.items():
        pair = [float((side[name] - gradient).norm() / gradient.norm()) for side in (ours, theirs)]
        print(f"{name:26} {pair[0]:.1e}    {pair[1]:.1e}")
        errors.append(pair[0])
    is_close = all(error < GRADIENT_TOLERANCE for error in errors)
    if not (is_close and abs(our_loss - loss) < LOSS_TOLERANCE):
        sys.exit("Outrigger differs from PyTorch")


if __name__ == "__main__":
    main()
