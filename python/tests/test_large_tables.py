"""Admission, eviction, the memory limit, and continuing an earlier job."""

import numpy as np
import pytest
import torch
from torch import nn

import outrigger
from outrigger.torch import Embedding, EmbeddingBag, Optimizer


@pytest.mark.parametrize("layer", [Embedding, EmbeddingBag])
def test_a_key_is_admitted_and_evicted_by_steps_and_not_by_lookups(layer):
    table, held = layer(1, admit_after=2, evict_after=2), []
    with Optimizer(table.parameters(), outrigger.SGD(1)) as optimizer:
        for keys in ([1, 1, 2], [1], [3], [3]):
            with torch.no_grad():
                assert table(torch.tensor([[2]])).item() == 0
            optimizer.zero_grad()
            table(torch.tensor([keys])).sum().backward()
            optimizer.step()
            held.append([key for keys, _ in table.rows() for key in keys.tolist()])
    assert held == [[], [1], [1], [3]]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_table_that_outgrows_the_memory_limit_ends_the_job_by_name(pserver, is_inside):
    tables = {"wide": outrigger.Sparse(4096, outrigger.SGD(1))}
    if is_inside:
        options = {"memory_limit": "100MiB"}
    else:
        options = {"pservers": pserver("--memory_limit", "100MiB").address}
    with (
        pytest.raises(outrigger.FatalError, match='table "wide" has outgrown its pserver'),
        outrigger.Client(tables, **options) as client,
    ):
        for keys in np.arange(20_000).reshape(-1, 200):
            client.push({"wide": (keys, np.ones((200, 4096), np.float32))})
        client.finish()


def train(days, **options):
    torch.manual_seed(0)
    model = nn.Sequential(Embedding(4), nn.Linear(4, 1))
    with Optimizer(model.named_parameters(), outrigger.Adam(0.1), **options) as optimizer:
        for keys in optimizer.remaining([torch.arange(8) * n for day in days for n in day]):
            optimizer.zero_grad()
            model(keys).square().mean().backward()
            optimizer.step()
        optimizer.finish()
        return optimizer.steps, model(torch.arange(50)).tolist()


def test_a_second_day_on_other_shards_equals_one_long_job(pserver, tmp_path):
    days = [(1, 2, 3), (2, 5)]
    train(days[:1], save_dir=tmp_path / "monday")
    options = {"init_model_path": tmp_path / "monday", "saving_period_by_batches": 1}
    for cluster in (
        {"pservers": pserver("--ports_num", 3).address, "ports_num": 3},
        {"save_dir": tmp_path / "tuesday"},
        # Run the job again, now that it has finished.
        {"save_dir": tmp_path / "tuesday"},
    ):
        assert train(days[1:], **options, **cluster) == (2, train(days)[1])
    with pytest.raises(outrigger.UsageError, match="has none of these tables"):
        Optimizer([Embedding(4).weight], outrigger.Adam(0.1), **options)
