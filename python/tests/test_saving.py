"""Saving, loading and copying a table's rows."""

import copy
import json
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outrigger
from outrigger.torch import Embedding, Optimizer
from test_layers import refused, stored, zeros
from test_optimizer import step

KEYS = torch.tensor([5, -1, 1 << 40, 6])


def trained(**options):
    table = Embedding(3)
    optimizer = Optimizer(table.parameters(), outrigger.Adagrad(1), **options)
    step(optimizer, lambda: table(KEYS[:3]))
    return table, optimizer


def test_a_saved_model_scores_in_another_process_without_pservers(pserver, start, tmp_path):
    server = pserver()
    table, optimizer = trained(pservers=server.address, seed=9)
    with optimizer:
        optimizer.finish()
        torch.save(table.state_dict(), tmp_path / "state.pt")
        torch.save(table, tmp_path / "model.pt")
        table.save_rows(tmp_path / "rows.safetensors")
    server.process.finish()
    script = f"""
import torch
state = torch.load("state.pt")
assert {{type(it) for it in state.values()}} == {{torch.Tensor}}
from outrigger.torch import Embedding
tables = [Embedding(3), Embedding(3), torch.load("model.pt", weights_only=False)]
tables[0].load_state_dict(state)
tables[1].load_rows("rows.safetensors")
print([it(torch.tensor({KEYS.tolist()})).tolist() for it in tables])
"""
    assert json.loads(start(sys.executable, "-c", script).finish()) == [table(KEYS).tolist()] * 3


def test_a_row_file_is_a_safetensors_file(tmp_path):
    table = Embedding.from_pretrained(torch.tensor([[1.0], [2], [3]]), keys=KEYS[:3])
    table.save_rows(tmp_path / "rows")
    arrays = pytest.importorskip("safetensors.numpy").load_file(tmp_path / "rows")
    assert (arrays["keys"].tolist(), arrays["rows"].tolist()) == ([5, 1 << 40, -1], [[1], [3], [2]])


def test_every_damaged_byte_of_a_row_file_is_found_or_harmless(tmp_path):
    table, path = Embedding.from_pretrained(torch.ones(3, 1), keys=KEYS[:3]), tmp_path / "rows"
    table.save_rows(path)
    whole, refusals = path.read_bytes(), 0
    flipped = (whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole)))
    for content in [*flipped, whole[:-1], whole[:5], b""]:
        path.unlink()
        path.write_bytes(content)
        loaded = Embedding(1)
        try:
            loaded.load_rows(path)
        except outrigger.UsageError as error:
            refusals += str(path) in str(error)
        else:
            assert loaded(KEYS).tolist() == table(KEYS).tolist()
    assert refusals > len(whole) - 9


@pytest.mark.parametrize("spec", [outrigger.SGD(1), outrigger.Adagrad(1)])
def test_loading_forgets_the_rows_that_were_trained_since(pserver, spec):
    server, table = pserver(), Embedding(3)
    with Optimizer(table.parameters(), spec, pservers=server.address) as optimizer:
        other = Embedding.from_pretrained(torch.ones(1, 3), keys=KEYS[:1])
        step(optimizer, lambda: table(KEYS))
        table.load_state_dict(other.state_dict())
        assert_close(table(KEYS), other(KEYS))
        step(optimizer, lambda: 0 * table(KEYS[3:]))
        server.restart()
        assert_close(table(KEYS), other(KEYS))
        assert_close(copy.deepcopy(table)(KEYS + 100), other(KEYS + 100))


def test_too_many_rows_are_refused_with_the_way_that_works(pserver, monkeypatch, tmp_path):
    monkeypatch.setenv("OUTRIGGER_COPY_LIMIT", "40")
    table, optimizer = trained(pservers=pserver().address)
    with optimizer:
        for use in (
            table.state_dict,
            lambda: copy.deepcopy(table),
            lambda: torch.save(table, tmp_path / "x"),
        ):
            with refused(r"use save_rows\(path\)"):
                use()
        with refused("checkpoints hold it"):
            optimizer.state_dict()
        table.save_rows(tmp_path / "rows")
        expected = table(KEYS)
        step(optimizer, lambda: table(KEYS))
        table.load_rows(tmp_path / "rows")
        step(optimizer, lambda: 3 * table(KEYS))
        assert_close(table(KEYS), expected - 1)
    with refused("stayed on the pservers.*save_rows"):
        table(KEYS)

    table, optimizer = trained()
    optimizer.close()
    assert_close(table(KEYS), expected)


def test_rows_stream_in_bounded_memory(pserver, start, tmp_path):
    script = """
import re, torch, outrigger.torch as ot, outrigger
def anonymous():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
table, peak = ot.Embedding(1024), 0
with ot.Optimizer(table.parameters(), outrigger.SGD(1), replay_memory=0) as optimizer:
    for keys in torch.arange(100_000).split(2000):
        optimizer.zero_grad()
        table(keys).sum().backward()
        optimizer.step()
    before, first = anonymous(), table(torch.arange(5))
    table.save_rows("rows")
    table.load_rows("rows")
    optimizer.zero_grad()
    table(torch.arange(5)).sum().backward()
    optimizer.step()
    assert table(torch.arange(5)).equal(first - 1)
    print("grew by", anonymous() - before)
"""
    variables = {"OUTRIGGER_PSERVERS": pserver().address, "OUTRIGGER_COPY_LIMIT": "64MiB"}
    process = start(sys.executable, "-c", script, **variables)
    assert int(process.wait_for(r"grew by (-?\d+)")[1]) < 200
    process.finish()
    assert (tmp_path / "rows").stat().st_size > 390 << 20


def test_keep_leaves_out_the_jobs_rows_and_no_others(tmp_path):
    def run():
        model = nn.ModuleList([zeros(1), zeros(1)])
        keep = {"model": model}
        with Optimizer(model[0].parameters(), outrigger.SGD(1), keep=keep, save_dir=tmp_path) as it:
            for _ in it.remaining([0]):
                step(it, lambda: model[0](torch.arange(100_000)))
                model[1].weight.data[7] = 2
        assert len(it._session.state) < 100_000
        return model[0](KEYS[:1]).item(), stored(model[1])

    assert run() == run() == (-1, {7: [2]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: {name: it / 1 for name, it in state.items()}, "must stay int64"),
        (
            lambda state: state | {"weight_keys": torch.zeros(3, dtype=torch.int64)},
            "a key twice: 0",
        ),
        (lambda state: state | {"weight_keys": state["weight_keys"][:2]}, "2 keys for 3 rows"),
        (lambda state: {"weight_keys": state["weight_keys"]}, "only some of a table"),
        (lambda state: {"weight": torch.empty(0, 3)}, "none of the table's rows"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(change, words):
    table, optimizer = trained()
    with optimizer:
        before = stored(table)
        with refused(words):
            table.load_state_dict(change(copy.deepcopy(table.state_dict())))
        assert stored(table) == before


def test_a_state_of_another_size_or_model_is_pytorchs_error():
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        Embedding(4, 3).load_state_dict(nn.Embedding(5, 3).state_dict())
    with pytest.raises(RuntimeError, match='(?s)Missing.*"weight".*Unexpected.*"other"'):
        Embedding(3).load_state_dict({"other": torch.ones(1)})


def test_an_array_of_the_weight_cannot_be_written():
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(Embedding(4, 3).weight.detach())[0] = 1
