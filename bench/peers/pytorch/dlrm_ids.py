"""The sizes of DLRM's tables, and batches with one id from a Zipf distribution for each table."""

import torch

TABLES, ROWS, WIDTH, BATCH = 26, 100_000, 16, 2048
ZIPF_EXPONENT, BATCHES = 1.05, 64


def draw_batches() -> list[torch.Tensor]:
    """Each batch has its ids table by table. The frequent ids lie all over a table."""
    torch.manual_seed(0)
    chances = torch.arange(1.0, ROWS + 1) ** -ZIPF_EXPONENT
    ranks = chances.multinomial(TABLES * BATCHES * BATCH, replacement=True).view(TABLES, -1)
    ids = torch.stack([torch.randperm(ROWS)[each] for each in ranks])
    return [batch.flatten() for batch in ids.split(BATCH, dim=1)]
