"""What a release stored must open in every later one. The folders in frozen/ never change.

`python test_frozen.py frozen/2` stores a stopped job, for a release that changes a format.
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import outrigger
from outrigger.torch import Embedding, Optimizer

STEPS, PERIOD, STOPPED_AT = 20, 4, 15


class Counting:
    """A job whose weights stay whole numbers, so that they are the same on any processor."""

    def __init__(self, save_dir):
        self.table, self.total, self.log = Embedding(1), nn.Parameter(torch.ones(1)), {"seen": []}
        nn.init.zeros_(self.table.weight)
        self.optimizer = Optimizer(
            [("table", self.table.weight), ("total", self.total)],
            outrigger.SGD(lr=1),
            keep={"log": self.log},
            save_dir=save_dir,
            saving_period_by_batches=PERIOD,
        )

    def train(self, steps):
        for batch in self.optimizer.remaining(range(steps)):
            self.optimizer.zero_grad()
            (-self.table(torch.tensor([batch % 3])) - self.total).sum().backward()
            self.log["seen"].append(batch)
            self.optimizer.step()


@pytest.mark.parametrize("release", sorted((Path(__file__).parent / "frozen").iterdir()))
def test_a_stopped_job_of_each_release_resumes(release, tmp_path):
    job = Counting(shutil.copytree(release, tmp_path / "job"))
    with job.optimizer:
        assert job.optimizer.steps == STOPPED_AT
        job.train(STEPS)
        job.optimizer.finish()
        assert job.table(torch.arange(4)).tolist() == [[7], [7], [6], [0]]
    assert job.total.item() == 1 + STEPS
    assert job.log["seen"] == list(range(STEPS))


if __name__ == "__main__":
    Counting(sys.argv[1]).train(STOPPED_AT + 2)
