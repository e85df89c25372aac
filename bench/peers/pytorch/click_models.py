"""The models of examples/deepfm.toml, dcn.toml and dlrm.toml, under the same parameter names.

Each takes a batch's numbers, and its keys as rows of one table that all columns share. Row 0 stands
for a value that training never saw, and is zero.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import relu


def table(rows: int, width: int, std: float = 0.01) -> nn.Embedding:
    return nn.Embedding.from_pretrained(
        torch.cat([torch.zeros(1, width), std * torch.randn(rows - 1, width)]), freeze=False
    )


def constant_linear(inputs: int, weight: float) -> nn.Linear:
    layer = nn.Linear(inputs, 1)
    nn.init.constant_(layer.weight, weight)
    nn.init.zeros_(layer.bias)
    return layer


class DeepFm(nn.Module):
    def __init__(self, numbers: int, fields: int, rows: int) -> None:
        super().__init__()
        self.linear_numbers = constant_linear(numbers, 0)
        self.linear_categories = table(rows, 1, std=0)
        self.embedding = table(rows, 8)
        self.second_order = constant_linear(1, 1)
        self.hidden1 = nn.Linear(8 * fields + numbers, 64)
        self.hidden2 = nn.Linear(64, 32)
        self.deep = nn.Linear(32, 1)

    def forward(self, numbers: Tensor, keys: Tensor) -> Tensor:
        vectors = self.embedding(keys)
        first_order = self.linear_numbers(numbers) + self.linear_categories(keys).sum(1)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True) / 2
        features = torch.cat([vectors.flatten(1), numbers], 1)
        deep = self.deep(relu(self.hidden2(relu(self.hidden1(features)))))
        return first_order + self.second_order(pairs) + deep


class Dcn(nn.Module):
    """With a `rank`, the second cross layer has that rank."""

    def __init__(self, numbers: int, fields: int, rows: int, rank: int | None = None) -> None:
        super().__init__()
        width = 8 * fields + numbers
        self.embedding = table(rows, 8)
        self.cross1 = nn.Linear(width, width)
        self.narrow = nn.Linear(width, rank) if rank else nn.Identity()
        self.cross2 = nn.Linear(rank or width, width)
        self.hidden1 = nn.Linear(width, 64)
        self.hidden2 = nn.Linear(64, 32)
        self.score = nn.Linear(width + 32, 1)

    def forward(self, numbers: Tensor, keys: Tensor) -> Tensor:
        features = torch.cat([self.embedding(keys).flatten(1), numbers], 1)
        crossed = features * self.cross1(features) + features
        crossed = features * self.cross2(self.narrow(crossed)) + crossed
        deep = relu(self.hidden2(relu(self.hidden1(features))))
        return self.score(torch.cat([crossed, deep], 1))


class Dlrm(nn.Module):
    def __init__(self, numbers: int, fields: int, rows: int) -> None:
        super().__init__()
        self.bottom1 = nn.Linear(numbers, 64)
        self.bottom2 = nn.Linear(64, 16)
        self.embedding = table(rows, 16)
        self.later, self.earlier = torch.tril_indices(fields + 1, fields + 1, -1)
        self.top1 = nn.Linear(16 + len(self.later), 64)
        self.top2 = nn.Linear(64, 32)
        self.score = nn.Linear(32, 1)

    def forward(self, numbers: Tensor, keys: Tensor) -> Tensor:
        bottom = relu(self.bottom2(relu(self.bottom1(numbers))))
        vectors = torch.cat([bottom.unsqueeze(1), self.embedding(keys)], 1)
        pairs = torch.bmm(vectors, vectors.mT)[:, self.later, self.earlier]
        return self.score(relu(self.top2(relu(self.top1(torch.cat([bottom, pairs], 1))))))


MODELS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "deepfm": DeepFm,
    "dcn": Dcn,
    "dlrm": Dlrm,
}
