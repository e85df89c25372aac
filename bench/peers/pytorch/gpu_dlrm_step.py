"""Prints, as JSON, the median ms of DLRM's training step on a GPU, with its tables in three places.

The tables are on a pserver on loopback, in `nn.EmbeddingBag` on the GPU, or in `nn.EmbeddingBag` in
host memory. Each is timed with a table for each feature, and with one table for all features.
The dense layers always train on the GPU. Every batch starts in host memory, and is pinned for a GPU.

All train with SGD, whose sparse update is the fastest that PyTorch has. They start from the same
weights, and the program fails unless their losses and their trained rows agree.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import outrigger.torch
import torch
from torch import nn
from torch.nn import functional

from dlrm_ids import BATCH, ROWS, TABLES, WIDTH, draw_batches

# The layers of DLRM's reference model for Criteo's Kaggle data.
NUMBERS, BOTTOM, TOP = 13, (512, 256, 64, WIDTH), (512, 256, 1)
# A loss is a mean over the batch, so the rows need a high rate for their updates to show in it.
DENSE_RATE, TABLE_RATE = 0.1, 50.0
PLACES = ("gpu", "host", "pserver")
LAYOUTS = {"one table": 1, f"{TABLES} tables": TABLES}
# Results are compared this early, before different orders of sums have grown into real differences.
COMPARED_STEPS = 64
# Rounding gives about 2e-7 and 0.002. Tables that do not train give about 2e-4 and 1.
LOSS_TOLERANCE, ROW_TOLERANCE = 2e-5, 0.05
START_SECONDS = 20


class Batch(NamedTuple):
    ids: torch.Tensor
    """A row of ids for each table."""
    numbers: torch.Tensor
    labels: torch.Tensor


class Result(NamedTuple):
    step_seconds: list[float]
    losses: torch.Tensor
    """Those of the compared steps."""
    row_changes: torch.Tensor
    """What the compared steps have added to the rows of the first batch."""


def layers(*widths: int) -> nn.Sequential:
    """Linear layers, with a ReLU between each two."""
    pairs = [(nn.Linear(*sizes), nn.ReLU()) for sizes in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


class Dlrm:
    def __init__(self, rows: torch.Tensor, count: int, place: str, device: torch.device) -> None:
        """Cuts `rows` into `count` tables."""
        torch.manual_seed(0)
        self.device, self.id_device = device, device if place == "gpu" else torch.device("cpu")
        self.bottom = layers(NUMBERS, *BOTTOM).append(nn.ReLU()).to(device)
        self.top = layers(WIDTH + TABLES * (TABLES + 1) // 2, *TOP).to(device)
        above, beside = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.pairs = (above * (TABLES + 1) + beside).to(device)
        self.offsets = torch.arange(TABLES * BATCH // count).to(self.id_device)
        bag = outrigger.torch.EmbeddingBag if place == "pserver" else nn.EmbeddingBag
        self.tables = nn.ModuleList(
            bag.from_pretrained(part.clone(), freeze=False, mode="sum", sparse=True)
            for part in rows.chunk(count)
        ).to("cpu" if place == "host" else device)

    def pooled(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of a batch, feature by feature."""
        each = zip(self.tables, ids.to(self.id_device, non_blocking=True), strict=True)
        outputs = [table(own, self.offsets) for table, own in each]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.to(self.device, non_blocking=True).view(TABLES, BATCH, WIDTH)

    def loss(self, batch: Batch) -> torch.Tensor:
        numbers, labels = (it.to(self.device, non_blocking=True) for it in batch[1:])
        dense = self.bottom(numbers)
        vectors = torch.cat([dense[:, None], self.pooled(batch.ids).transpose(0, 1)], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        scores = self.top(torch.cat([dense, products], 1)).squeeze(1)
        return functional.binary_cross_entropy_with_logits(scores, labels)


def make_batches(all_ids: list[torch.Tensor], count: int, device: torch.device) -> list[Batch]:
    """Batches for `count` tables. In one table, each feature has a range of ids of its own."""
    torch.manual_seed(1)
    starts, batches = torch.arange(TABLES)[:, None] % (TABLES // count) * ROWS, []
    for ids in (it.view(TABLES, BATCH) for it in all_ids):
        labels = (ids[0] % 2).float()
        parts = (ids + starts).view(count, -1), torch.rand(BATCH, NUMBERS), labels
        batches.append(Batch(*(it.pin_memory() if device.type == "cuda" else it for it in parts)))
    return batches


@contextlib.contextmanager
def pserver(flags: argparse.Namespace) -> Iterator[list[str]]:
    """Starts a pserver on loopback, and gives the address of each of its shards."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [flags.outrigger, "pserver", "--port", "0", "--ports_num", str(flags.shards)]
        process = subprocess.Popen([*command, "--save_dir", Path(folder, "shards")], stderr=log)
        deadline, read_log = time.monotonic() + START_SECONDS, Path(log.name).read_text
        try:
            while len(addresses := re.findall(r"listening on (\S+)\n", read_log())) < flags.shards:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the pserver has not started")
                time.sleep(0.01)
            yield addresses
        except Exception:
            print(read_log(), file=sys.stderr)
            raise
        finally:
            process.kill()
            process.wait()


def train(model: Dlrm, batches: list[Batch], place: str, flags: argparse.Namespace) -> Result:
    local = torch.optim.SGD([*model.bottom.parameters(), *model.top.parameters()], DENSE_RATE)
    with torch.no_grad():
        first_rows = model.pooled(batches[0].ids)
    with contextlib.ExitStack() as stack:
        loop = itertools.islice(itertools.cycle(batches), COMPARED_STEPS + flags.steps)
        if place == "pserver":
            options = {"pservers": stack.enter_context(pserver(flags)), "reconnect_timeout": 10}
            sgd = outrigger.SGD(TABLE_RATE)
            optimizer = outrigger.torch.Optimizer(model.tables.parameters(), sgd, **options)
            loop = stack.enter_context(optimizer).lookahead(loop)
        else:
            optimizer = torch.optim.SGD(model.tables.parameters(), TABLE_RATE)

        losses, ends = [], []
        for batch in loop:
            loss = model.loss(batch)
            loss.backward()
            for each in (optimizer, local):
                each.step()
                each.zero_grad()
            # Nothing waits for the GPU but a full queue, so the host may run ahead of it.
            losses.append(loss.detach())
            if len(losses) == COMPARED_STEPS:
                with torch.no_grad():
                    row_changes = (model.pooled(batches[0].ids) - first_rows).cpu()
            ends.append(time.perf_counter())
        all_losses = torch.stack(losses).cpu()
        ends[-1] = time.perf_counter()
        if place == "pserver":
            optimizer.finish()
    # A step lasts from the end of the one before. The compared steps are the warm-up.
    seconds = [end - start for start, end in itertools.pairwise(ends[COMPARED_STEPS - 1 :])]
    return Result(seconds, all_losses[:COMPARED_STEPS], row_changes)


def figures(result: Result, reference: Result) -> dict[str, float]:
    changes = reference.row_changes
    return {
        "median_ms": round(statistics.median(result.step_seconds) * 1000, 3),
        "mean_ms": round(statistics.mean(result.step_seconds) * 1000, 3),
        "loss": float(result.losses[-1]),
        "loss_difference": float((result.losses - reference.losses).abs().max()),
        "row_difference": float((result.row_changes - changes).norm() / changes.norm()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--outrigger", default="outrigger", help="the command")
    parser.add_argument("--shards", type=int, default=4, help="of the pserver")
    parser.add_argument("--threads", type=int, default=4, help="of PyTorch, on the host")
    parser.add_argument("--steps", type=int, default=300, help="that are timed")
    flags = parser.parse_args()
    os.environ["OUTRIGGER_TOKEN"] = secrets.token_hex(16)
    torch.set_num_threads(flags.threads)
    all_ids, rows = draw_batches(), torch.empty(TABLES * ROWS, WIDTH).uniform_(-0.25, 0.25)

    report: dict[str, dict[str, dict[str, float]]] = {layout: {} for layout in LAYOUTS}
    failures, reference = [], None
    for layout, count in LAYOUTS.items():
        batches = make_batches(all_ids, count, flags.device)
        for place in PLACES:
            try:
                result = train(Dlrm(rows, count, place, flags.device), batches, place, flags)
            except Exception:  # noqa: BLE001 - the other figures are still wanted
                traceback.print_exc()
                failures.append(f"{layout} on the {place} failed")
                continue
            reference = reference or result
            report[layout][place] = found = figures(result, reference)
            print(f"{layout}, {place}: {found}", file=sys.stderr)
            if not (
                found["loss_difference"] < LOSS_TOLERANCE
                and found["row_difference"] < ROW_TOLERANCE
            ):
                failures.append(f"{layout} on the {place} gave other losses or rows")
    print(json.dumps(report))
    if failures:
        sys.exit("; ".join(failures))


if __name__ == "__main__":
    main()
