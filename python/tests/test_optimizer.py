"""The optimizer as a `torch.optim.Optimizer`, and the tables before and after it."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close

import outrigger
from outrigger.torch import Embedding, Optimizer, dense_parameters, sparse_parameters
from test_layers import refused, stored, zeros

KEY = torch.tensor([3])


def step(optimizer, loss):
    optimizer.zero_grad()
    loss().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda it: lr_scheduler.OneCycleLR(it, 0.3, total_steps=12),
        lambda it: lr_scheduler.CyclicLR(it, 0.01, 0.2, step_size_up=3),
        lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 10),
        lambda it: lr_scheduler.SequentialLR(
            it, [lr_scheduler.LinearLR(it, 0.1), lr_scheduler.CosineAnnealingLR(it, 5)], [4]
        ),
    ],
)
def test_schedulers_give_pytorchs_result(pserver, schedule):
    def train(layer, make_optimizer):
        torch.manual_seed(0)
        model = nn.Sequential(layer(9, 2), nn.Linear(2, 1))
        optimizer = make_optimizer(model.parameters())
        scheduler = schedule(optimizer)
        for keys in torch.randint(9, (10, 3)):
            step(optimizer, lambda keys=keys: model(keys).tanh())
            scheduler.step()
        if isinstance(optimizer, Optimizer):
            optimizer.close()
        return copy.deepcopy(model.state_dict())

    options = {"pservers": pserver("--ports_num", 2).address, "ports_num": 2}
    assert_close(
        train(Embedding, lambda it: Optimizer(it, outrigger.SGD(0.1, momentum=0.5), **options)),
        train(nn.Embedding, lambda it: torch.optim.SGD(it, 0.1, momentum=0.5)),
    )


def test_a_replay_uses_each_steps_own_rate(pserver):
    server, table = pserver(), zeros(1)
    with Optimizer(table.parameters(), outrigger.SGD(1), pservers=server.address) as optimizer:
        for rate in (1, 10, 100):
            optimizer.param_groups[0]["lr"] = rate
            step(optimizer, lambda: table(KEY))
            table.weight.data[3] *= 2
        server.restart()
        step(optimizer, lambda: table(KEY))
        assert (table(KEY).item(), optimizer.stats().shard_restarts) == (-348, 1)


def test_ranks_that_disagree_on_the_rate_end_the_job(pserver):
    options = {"pservers": pserver().address, "world_size": 2, "reconnect_timeout": 30}
    tables = [zeros(1), zeros(1)]
    with ThreadPoolExecutor() as pool:

        def train(rank):
            with Optimizer(tables[rank].parameters(), outrigger.SGD(1), rank=rank, **options) as it:
                it.param_groups[0]["lr"] = 0.5 + rank
                step(it, lambda: tables[rank](KEY))
                tables[rank](KEY)

        for outcome in [pool.submit(train, rank) for rank in (0, 1)]:
            with refused("0.5.*1.5"):
                outcome.result()


@pytest.mark.parametrize(
    "spec", [outrigger.Adam(0.1), outrigger.FTRL(0.1), outrigger.RowWiseAdagrad(0.1)]
)
@pytest.mark.parametrize("retention", [{}, {"admit_after": 2, "evict_after": 3}], ids=str)
def test_saved_states_go_on_with_the_same_bits_in_another_job(spec, retention):
    torch.manual_seed(0)
    batches = torch.randint(-9, 9, (12, 4))

    def train(model, optimizer, batches):
        for keys in batches:
            step(optimizer, lambda keys=keys: model(keys).sin())
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()])

    models = [nn.Sequential(Embedding(2, **retention), nn.Linear(2, 1)) for _ in "ab"]
    with Optimizer(models[0].parameters(), spec) as optimizer:
        saved = train(models[0], optimizer, batches[:6])
        expected = train(models[0], optimizer, batches[6:])
    with Optimizer(models[1].named_parameters(), spec, seed=7) as optimizer:
        train(models[1], optimizer, batches[9:])
        models[1].load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        got = train(models[1], optimizer, batches[6:])
        assert optimizer.steps == 12
    assert_close(models[1](torch.arange(-20, 20)), models[0](torch.arange(-20, 20)), atol=0, rtol=0)
    assert_close(got[1]["state"][1], expected[1]["state"][1], atol=0, rtol=0)


def test_the_state_of_pytorchs_optimizer_loads():
    plain, table = nn.Embedding(5, 1), Embedding(5, 1)
    reference = torch.optim.Adagrad(plain.parameters(), 0.5)
    step(reference, lambda: 3 * plain(KEY))
    with Optimizer(table.parameters(), outrigger.Adagrad(9)) as optimizer:
        table.load_state_dict(plain.state_dict())
        optimizer.load_state_dict(reference.state_dict())
        step(optimizer, lambda: 4 * table(KEY))
    assert_close(table(KEY), plain(KEY) - 0.5 * 4 / 5)


@pytest.mark.parametrize("place", ["nowhere", "save_dir", "pservers"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_second_optimizer_has_the_rows_and_a_new_state(pserver, tmp_path, place, is_closed):
    options = {"nowhere": {}, "save_dir": {"save_dir": tmp_path / "job"}}.get(place)
    options = {"pservers": pserver().address} if options is None else options

    def run(crash_at=None):
        table, untouched = Embedding(1), set()
        for rate, total in ((1, 0), (10, 2)):
            optimizer = Optimizer(
                table.parameters(), outrigger.Adagrad(rate), saving_period_by_batches=1, **options
            )
            untouched.add(table(KEY + 1).item())
            for batch in optimizer.remaining([3, 4]):
                if total + optimizer.steps == crash_at:
                    optimizer.__exit__(RuntimeError, RuntimeError(), None)
                    return None
                step(optimizer, lambda batch=batch: batch * table(KEY))
            if is_closed or total:
                optimizer.close()
        assert {table(KEY + 1).item()} == untouched
        return table(KEY).item()

    with Optimizer((first := Embedding(1)).parameters(), outrigger.SGD(1)):
        start = first(KEY).item()
    if options:
        assert run(crash_at=1) is None and run(crash_at=3) is None
    assert run() == pytest.approx(start - 11 * 1.8)


def test_an_optimizer_whose_tables_were_taken_over_says_so():
    table = zeros(1)
    first, second = (Optimizer(table.parameters(), outrigger.SGD(1)) for _ in "ab")
    with second, refused("a later one has taken over"):
        step(first, lambda: table(KEY))


def test_a_kept_optimizer_leaves_the_tables_to_ours():
    model = nn.Sequential(zeros(1), nn.Linear(1, 1))
    local = torch.optim.Adagrad(model.named_parameters())
    with Optimizer(sparse_parameters(model), outrigger.SGD(1), keep={"local": local}) as optimizer:
        (model[0](KEY) + model[1].bias).backward()
        local.step()
        optimizer.step()
    local.zero_grad()
    assert model[0].weight.grad is None and list(dense_parameters(model)) == [
        *model[1].parameters()
    ]
    assert stored(model[0]) == {3: [-1]}


def test_what_the_optimizer_cannot_do_is_refused():
    table, counting = zeros(1), outrigger.SGD(1)
    with refused("must be outrigger's SGD"):
        Optimizer(table.parameters(), torch.optim.SGD)
    with refused("must be real numbers"):
        Optimizer([nn.Parameter(torch.ones(1, dtype=torch.complex64))], counting)
    with refused("weights_only"):
        Optimizer(table.parameters(), counting, keep={"state": {"path": object()}})
    with refused("have no 'nesterov'"):
        Optimizer([{"params": table.parameters(), "nesterov": True}], counting)
    with refused("PyTorch moves every row.*sparse=True"):
        Optimizer(Embedding(10**8, 1).parameters(), outrigger.SGD(1, weight_decay=0.1))
    with Optimizer(table.parameters(), counting) as optimizer:
        with refused("tables are fixed"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        with refused("read it with state_dict"):
            optimizer.state[table.weight]["sum"]
        with refused("save its state_dict"):
            copy.deepcopy(optimizer)
        with refused("cannot be its gradient"):
            table.weight.grad = torch.ones(1, 1)
        with refused("train with outrigger.torch.Optimizer"):
            step(torch.optim.Adagrad(table.parameters()), lambda: table(KEY))
        optimizer.param_groups[0]["momentum"] = 0.9
        with refused("momentum"):
            step(optimizer, lambda: table(KEY))
        assert stored(table) == {}


def test_hooks_and_profilers_see_a_step():
    table, seen = zeros(1), []
    with Optimizer(table.parameters(), outrigger.SGD(1)) as optimizer:
        for register in (
            optimizer.register_step_pre_hook,
            optimizer.register_step_post_hook,
            register_optimizer_step_pre_hook,
            register_optimizer_step_post_hook,
        ):
            with register(lambda *_: seen.append(optimizer.steps)):
                optimizer.step()
        with torch.autograd.profiler.profile() as profile:
            optimizer.step()
    assert seen == [0, 2, 2, 4]
    assert "Optimizer.step#Optimizer.step" in [event.name for event in profile.function_events]
