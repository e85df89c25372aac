"""Trains the model of examples/ctr.toml on a file from clicks.py, and prints samples a second.

The clock covers reading and training. It leaves out imports, and the model is not saved.
"""

import argparse
import math
import sys
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pandas
import torch
from torch import nn
from torch.nn import functional

LAYERS = [
    "wide_numbers",
    "wide_categories",
    "embedding",
    "features",
    "hidden1",
    "hidden2",
    "deep",
    "score",
]
WARM_UP_ROWS = 1000


@dataclass(frozen=True)
class Settings:
    """The hyperparameters that are read from the model file."""

    passes: int
    batch_size: int
    rate: float
    embedding: int
    hidden1: int
    hidden2: int


@dataclass(frozen=True)
class Samples:
    """The whole training set as tensors."""

    labels: torch.Tensor
    numbers: torch.Tensor
    # Rows of one table that all columns share, so that a step makes one look-up.
    keys: torch.Tensor
    table_rows: int


def read_settings(path: Path) -> Settings:
    model = tomllib.loads(path.read_text())
    widths = {layer["name"]: layer.get("width") for layer in model["layer"]}
    if list(widths) != LAYERS or model["optimizer"]["kind"] != "adagrad":
        sys.exit(f"{path} is no longer the model that {__file__} builds")
    return Settings(
        passes=model["training"]["num_passes"],
        batch_size=model["training"]["batch_size"],
        rate=model["optimizer"]["rate"],
        embedding=widths["embedding"],
        hidden1=widths["hidden1"],
        hidden2=widths["hidden2"],
    )


def read_samples(path: Path, rows: int | None = None) -> Samples:
    names = pandas.read_csv(path, nrows=0).columns
    categorical = [name for name in names if name.startswith("C")]
    types = {name: object if name in categorical else "float32" for name in names}
    table = pandas.read_csv(path, dtype=types, nrows=rows)

    numbers = table.drop(columns=["label", *categorical])
    numbers = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    keys: list[torch.Tensor] = []
    table_rows = 0
    for name in categorical:
        codes, values = pandas.factorize(table[name])
        keys.append(torch.from_numpy(codes) + table_rows)
        table_rows += len(values)
    return Samples(
        labels=torch.tensor(table["label"].to_numpy()),
        numbers=torch.tensor(numbers.to_numpy("float32")).contiguous(),
        keys=torch.stack(keys, dim=1),
        table_rows=table_rows,
    )


def train(settings: Settings, samples: Samples) -> float:
    """Returns the last pass's mean loss. A batch's loss is taken before its update."""
    count, numbers = samples.numbers.shape
    # A row is a category's embedding and then its wide weight. Adagrad treats each value alone,
    # so this is the same model as two tables, at half the sparse updates.
    table = nn.Embedding(samples.table_rows, settings.embedding + 1, sparse=True)
    nn.init.normal_(table.weight, std=0.01)
    nn.init.zeros_(table.weight[:, -1])
    wide = nn.Linear(numbers, 1)
    nn.init.zeros_(wide.weight)
    nn.init.zeros_(wide.bias)
    deep = nn.Sequential(
        nn.Linear(samples.keys.shape[1] * settings.embedding + numbers, settings.hidden1),
        nn.ReLU(),
        nn.Linear(settings.hidden1, settings.hidden2),
        nn.ReLU(),
        nn.Linear(settings.hidden2, 1),
    )
    optimizers = [
        torch.optim.Adagrad(table.parameters(), settings.rate),
        torch.optim.Adagrad([*wide.parameters(), *deep.parameters()], settings.rate, fused=True),
    ]

    for _ in range(settings.passes):
        order = torch.randperm(count)
        columns = (samples.labels, samples.numbers, samples.keys)
        batches = zip(
            *(column[order].split(settings.batch_size) for column in columns), strict=True
        )
        summed_loss = 0.0
        for labels, values, keys in batches:
            vectors, weights = table(keys).split([settings.embedding, 1], dim=2)
            features = torch.cat([vectors.flatten(1), values], dim=1)
            score = wide(values) + weights.sum(1) + deep(features)
            loss = functional.binary_cross_entropy_with_logits(score.squeeze(1), labels)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            summed_loss += loss.item() * len(labels)
    return summed_loss / int(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    settings = read_settings(flags.config)
    torch.manual_seed(1)
    torch.set_num_threads(flags.threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    # PyTorch imports seconds' worth of modules only when an optimizer first needs them.
    train(settings, read_samples(flags.data, WARM_UP_ROWS))

    start = time.perf_counter()
    samples = read_samples(flags.data)
    loss = train(settings, samples)
    seconds = time.perf_counter() - start

    share = float(samples.labels.mean())
    guessing = -share * math.log(share) - (1 - share) * math.log(1 - share)
    print(f"loss {loss:.4f}, against {guessing:.4f} for a constant guess", file=sys.stderr)
    if not loss < guessing:
        sys.exit("the model learnt nothing")
    print(settings.passes * len(samples.labels) / seconds)


if __name__ == "__main__":
    main()
