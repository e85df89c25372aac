"""What a release stored must open in every later one. The folders in frozen/ never change.

`python test_frozen.py frozen/3` stores the stopped jobs, for a release that changes a format.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import outrigger
from outrigger.torch import Embedding, Optimizer, sparse_parameters

STEPS, PERIOD, STOPPED_AFTER = 20, 4, 17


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


class KeepingAModel:
    """A job in two epochs, whose kept optimizer was given the table too."""

    def __init__(self, save_dir):
        self.model = nn.ModuleList([Embedding(1), nn.Linear(1, 1)])
        for parameter in self.model.parameters():
            nn.init.zeros_(parameter)
        self.local = torch.optim.SGD(self.model.parameters(), lr=1, momentum=1)
        self.optimizer = Optimizer(
            sparse_parameters(self.model),
            outrigger.SGD(lr=1),
            keep={"model": self.model, "local": self.local},
            save_dir=save_dir,
            saving_period_by_batches=PERIOD,
        )

    def train(self, steps):
        for first in (0, STEPS // 2):
            for batch in self.optimizer.remaining(range(first, first + STEPS // 2)):
                if batch == steps:
                    raise InterruptedError
                self.model.zero_grad()
                (-self.model[0](torch.tensor([batch % 3])) - self.model[1].bias).sum().backward()
                self.local.step()
                self.optimizer.step()


def copy_of(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / "frozen" / name, tmp_path / "job")


@pytest.mark.parametrize(("name", "stopped_at"), [("1", 15), ("2", 15)])
def test_a_stopped_job_of_each_release_resumes(name, stopped_at, tmp_path):
    job = Counting(copy_of(name, tmp_path))
    with job.optimizer:
        assert job.optimizer.steps == stopped_at
        job.train(STEPS)
        job.optimizer.finish()
        assert job.table(torch.arange(4)).tolist() == [[7], [7], [6], [0]]
    assert job.total.item() == 1 + STEPS
    assert job.log["seen"] == list(range(STEPS))


@pytest.mark.parametrize(("name", "stopped_at"), [("1-kept", 16), ("2-kept", 15)])
def test_a_stopped_job_with_a_kept_model_resumes(name, stopped_at, tmp_path):
    job = KeepingAModel(copy_of(name, tmp_path))
    with job.optimizer:
        assert job.optimizer.steps == stopped_at
        job.train(STEPS)
    assert job.model[0](torch.arange(4)).tolist() == [[7], [7], [6], [0]]
    assert job.model[1].bias.item() == sum(range(1, STEPS + 1))


def test_a_row_file_of_each_format_loads():
    table = Embedding(1)
    table.load_rows(Path(__file__).parent / "frozen" / "2.rows")
    assert table(torch.arange(4)).tolist() == [[6], [6], [5], [0]]


if __name__ == "__main__":
    stopped = KeepingAModel(f"{sys.argv[1]}-kept"), Counting(sys.argv[1])
    with contextlib.suppress(InterruptedError):
        stopped[0].train(STOPPED_AFTER)
    stopped[1].train(STOPPED_AFTER)
    stopped[1].table.save_rows(f"{sys.argv[1]}.rows")
    for job in stopped:
        job.optimizer.__exit__(InterruptedError, InterruptedError(), None)
