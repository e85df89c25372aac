"""Ordinary PyTorch scripts, stopped at any step and run again."""

import contextlib
import copy
import gc
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import outrigger
from outrigger.torch import Embedding, Optimizer, _generators
from test_layers import refused, zeros
from test_optimizer import KEY, step

# A resumed script steps its schedulers before it has caught up.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
SHAPES = []


class Stopped(Exception):
    pass


class Script:
    """It draws from every generator. Buffers, a scaler and a second optimizer live in the process."""

    def __init__(self, stop_at=None, **options):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1)]
        self.model, self.rng = nn.Sequential(Embedding(4), *layers), np.random.default_rng(0)
        self.log = {"losses": [], "best": np.float64(9), "bad": 0, "state": None}
        self.local = torch.optim.Adam(self.model[-1].parameters(), lr=0.1)
        keep = {name: getattr(self, name) for name in ("model", "local", "log", "rng")}
        parameters = self.model[:-1].named_parameters()
        self.optimizer = Optimizer(parameters, outrigger.Adagrad(0.1), keep=keep, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.after_step = lambda: self.stop() if self.optimizer.steps == stop_at else None

    def stop(self):
        raise Stopped

    def loader(self, batch_size=8, **options):
        return DataLoader(torch.randint(20, (32,)), batch_size, shuffle=True, **options)

    def backward(self, batch):
        keys = batch + random.randrange(3) + np.random.randint(3) + int(self.rng.integers(3))
        loss = (self.model(keys) - keys[:, None] % 2).square().mean()
        loss.backward()
        return loss.item()

    def step(self, batch):
        self.model.zero_grad()
        self.log["losses"].append(self.backward(batch))
        self.local.step()
        self.optimizer.step()
        self.scheduler.step()
        self.after_step()

    def validate(self):
        with torch.no_grad():
            loss = self.model.eval()(torch.arange(20)).square().mean().item()
        self.model.train()
        return np.float64(loss)

    def run(self, shape):
        with self.optimizer:
            shape(self, self.optimizer)
            self.optimizer.finish()
        weights = [it.tolist() for it in self.model.state_dict().values()]
        return self.optimizer.steps, self.log["losses"], weights


def shape(function):
    SHAPES.append(function)
    return function


@shape
def epochs_of_batches(script, optimizer):
    loader = script.loader(generator=torch.Generator().manual_seed(1))
    for _ in optimizer.epochs(3):
        for batch in optimizer.remaining(loader):
            script.step(batch)


@shape
def looking_ahead(script, optimizer):
    loader = script.loader(generator=torch.Generator().manual_seed(1), batch_size=5)
    for epoch in optimizer.epochs(2):
        batches = optimizer.lookahead(optimizer.remaining(loader))
        for count, batch in enumerate(batches):
            script.model.zero_grad()
            script.model(batch).square().sum().backward()
            script.log["losses"].append(script.backward(batch))
            optimizer.step()
            script.after_step()
            if (epoch, count) == (1, 4):
                break


@shape
def a_plain_range_of_epochs(script, optimizer):
    for _ in range(3):
        for batch in optimizer.remaining(script.loader()):
            script.step(batch)
        script.scheduler.step()


@shape
def work_after_the_step(script, optimizer):
    for _ in optimizer.epochs(3):
        for batch in optimizer.remaining(script.loader()):
            script.model.zero_grad()
            loss = script.backward(batch)
            optimizer.step()
            script.local.step()
            script.log["losses"].append(loss + random.random())
            script.model[1].weight.data.clamp_(-0.3, 0.3)
            script.model[0].weight.data[3] *= 0.5
            script.after_step()


@shape
def early_stopping_and_the_best_epoch(script, optimizer):
    log = script.log
    for epoch in optimizer.epochs(9):
        for batch in optimizer.remaining(script.loader()):
            script.step(batch)
        loss = script.validate() + epoch
        log["bad"] = 0 if loss < log["best"] else log["bad"] + 1
        if loss < log["best"]:
            log["best"], log["state"] = loss, copy.deepcopy(script.model.state_dict())
        if epoch == 1:
            script.model.load_state_dict(log["state"])
        if log["bad"] == 2:
            break
    script.model.load_state_dict(log["state"])


@shape
def loops_that_break_off(script, optimizer):
    for _ in optimizer.epochs(2):
        for count, batch in enumerate(optimizer.remaining(script.loader())):
            script.step(batch)
            if count == 2:
                break
        for batch in itertools.islice(optimizer.remaining(script.loader()), 3):
            script.step(batch)


@shape
def accumulation_with_a_remainder(script, optimizer):
    for _ in optimizer.epochs(4):
        for count, batch in enumerate(optimizer.remaining([*script.loader(), KEY.repeat(2)]), 1):
            script.log["losses"].append(script.backward(batch))
            if count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                script.after_step()
        optimizer.step()
        optimizer.zero_grad()
        script.after_step()


@shape
def two_steps_for_each_batch(script, optimizer):
    for batch in optimizer.remaining([*script.loader(), *script.loader()][:6]):
        script.step(batch)
        script.step(batch + 1)


@shape
def epochs_without_remaining(script, optimizer):
    for _ in optimizer.epochs(3):
        for batch in script.loader():
            script.step(batch)


@shape
def files_of_batches_in_two_phases(script, optimizer):
    for _ in range(2):
        for size in optimizer.remaining([2, 4]):
            for batch in optimizer.remaining(torch.randint(20, (size, 8))):
                script.step(batch)


@shape
def work_at_the_start_of_an_epoch(script, optimizer):
    script.model[1].requires_grad_(False)
    for epoch in optimizer.epochs(9):
        if optimizer.steps >= 9:
            break
        if epoch == 1:
            script.model[1].requires_grad_(True)
        script.log["bad"] += 1
        offset = script.log["bad"]
        script.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        for batch in optimizer.remaining(script.loader()):
            script.step(batch + offset)


@shape
def a_local_optimizer_that_accumulates(script, optimizer):
    for count in optimizer.remaining(range(12)):
        optimizer.zero_grad()
        script.log["losses"].append(script.backward(torch.randint(20, (8,))))
        if count % 4 == 3:
            script.local.step()
            script.local.zero_grad()
        optimizer.step()
        script.after_step()


@shape
def seeking_by_steps(script, optimizer):
    script.model[0].weight.data[:20] = 0.1
    for _ in range(optimizer.steps, 12):
        script.step(torch.randint(20, (8,)))
        script.model[1].weight.data.mul_(0.9)
        script.local.param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_script_that_is_stopped_after_any_step_ends_with_the_same_bits(tmp_path, shape, period):
    expected = Script().run(shape)
    assert expected[0] == 12
    # With period 1, each run gets one step further, so it resumes at every step.
    for stops in [range(1, 13)] if period == 1 else [[2, 7, 11], [5], [9, 12]]:
        options = {"save_dir": tmp_path / str(stops), "saving_period_by_batches": period}
        for stop in stops:
            with pytest.raises(Stopped):
                Script(stop, **options).run(shape)
        script = Script(**options)
        assert stop - 2 * period <= script.optimizer.steps < stop
        assert script.run(shape) == expected, stops
    assert Script(**options).run(shape) == expected


@pytest.mark.parametrize("period", [6, 100])
@pytest.mark.parametrize("shape", [epochs_of_batches, looking_ahead, a_plain_range_of_epochs])
def test_a_script_that_catches_restart_ends_with_the_same_bits(pserver, shape, period):
    expected, server = Script().run(shape), pserver()
    script = Script(pservers=server.address, saving_period_by_batches=period, replay_memory=0)
    script.after_step = lambda: script.optimizer.steps == 9 and server.restart()
    with pytest.raises(outrigger.Restart):
        shape(script, script.optimizer)
    assert script.optimizer.steps < 9
    script.after_step = lambda: None
    assert script.run(shape) == expected


def test_a_script_may_change_to_epochs_between_its_runs(tmp_path):
    def with_epochs(script, optimizer):
        for _ in optimizer.epochs(3):
            for batch in optimizer.remaining(script.loader()):
                script.step(batch)
            script.scheduler.step()

    options = {"save_dir": tmp_path, "saving_period_by_batches": 1}
    with pytest.raises(Stopped):
        Script(11, **options).run(a_plain_range_of_epochs)
    assert Script(**options).run(with_epochs) == Script().run(with_epochs)


@pytest.mark.parametrize("loops", ["epochs", "range"])
def test_leaving_keeps_every_step_and_a_later_run_goes_on(tmp_path, loops):
    def train(epochs, stop_at=None, **options):
        script = Script(**options)
        with script.optimizer as optimizer:
            for epoch in (optimizer.epochs if loops == "epochs" else range)(epochs):
                script.local.param_groups[0]["lr"] = 0.1 / (1 + epoch)
                for batch in optimizer.remaining(script.loader()):
                    script.step(batch)
                    if optimizer.steps == stop_at:
                        break
                script.scheduler.step()
                script.model[0].weight.data[3] *= 0.5
        return optimizer.steps, script.log["losses"], script.validate()

    for epochs, stop_at in [(1, None), (1, None), (3, 11), (3, 11), (4, 11)]:
        assert train(epochs, stop_at, save_dir=tmp_path) == train(epochs, stop_at)


def test_a_loop_that_was_broken_off_stays_over_after_leaving(tmp_path):
    for _ in range(2):
        table = zeros(1)
        with Optimizer(table.parameters(), outrigger.SGD(1), save_dir=tmp_path) as optimizer:
            for count in (held := optimizer.remaining(range(9))):
                step(optimizer, lambda table=table: table(KEY))
                if count == 2:
                    break
        assert held and table(KEY).item() == -3


@pytest.mark.parametrize(("loop", "kept"), [("plain", 3), ("remaining", 0)])
def test_an_exit_saves_the_steps_unless_it_cuts_a_loop_short(tmp_path, loop, kept):
    table = zeros(1)
    optimizer = Optimizer(table.parameters(), outrigger.SGD(1), save_dir=tmp_path)
    with pytest.raises(SystemExit), optimizer:
        for count in range(9) if loop == "plain" else optimizer.remaining(range(9)):
            step(optimizer, lambda: table(KEY))
            if count == 2:
                raise SystemExit
    with Optimizer(zeros(1).parameters(), outrigger.SGD(1), save_dir=tmp_path) as again:
        assert (table(KEY).item(), again.steps) == (-3, kept)


def test_closing_after_an_exception_does_not_count_the_failed_batch(tmp_path):
    def run(stop_at):
        script = Script(save_dir=tmp_path, saving_period_by_batches=2)
        try:
            for batch in script.optimizer.remaining(script.loader()):
                if script.optimizer.steps == stop_at:
                    raise Stopped
                script.step(batch)
        finally:
            script.optimizer.close()
        return script.optimizer.steps

    with pytest.raises(Stopped):
        run(3)
    assert run(None) == 4


def restarts_from_the_first_batch(optimizer, table, take_step):
    for _ in range(9):
        take_step(KEY)


def shuffles_in_place(optimizer, table, take_step):
    keys = list(range(30))
    for _ in optimizer.epochs(3):
        random.shuffle(keys)
        for batch in optimizer.remaining(torch.tensor(keys).view(3, 10)):
            take_step(batch)


def draws_from_a_private_generator(optimizer, table, take_step):
    rng = random.Random(0)
    table.weight.register_hook(lambda gradient: gradient * rng.random())
    for _ in optimizer.remaining(range(9)):
        take_step(KEY)


def stops_early_in_skipped_epochs(optimizer, table, take_step):
    best = 1
    for _ in range(9):
        for _ in optimizer.remaining(range(1)):
            take_step(KEY)
        if (loss := table(KEY).item()) >= best:
            break
        best = loss


def saves_skipped_epochs(optimizer, table, take_step):
    for _ in range(3):
        for _ in optimizer.remaining(range(3)):
            take_step(KEY)
        table.state_dict()


def copies_at_the_start_of_an_epoch(optimizer, table, take_step):
    for _ in optimizer.epochs(3):
        copy.deepcopy(table)
        for _ in optimizer.remaining(range(3)):
            take_step(KEY)


def counts_around_a_map(optimizer, table, take_step):
    for _, batch in enumerate(map(torch.tensor, optimizer.remaining(range(9)))):
        take_step(batch)


def counts_with_zip(optimizer, table, take_step):
    for _, batch in zip(range(9), optimizer.remaining(torch.arange(99)), strict=False):
        take_step(batch)


def counts_around_a_progress_bar(optimizer, table, take_step):
    for _, batch in enumerate(it for it in optimizer.remaining(torch.arange(9))):
        take_step(batch)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (restarts_from_the_first_batch, "would start from its first batch"),
        (shuffles_in_place, "other keys, random numbers or gradients"),
        (draws_from_a_private_generator, "other keys, random numbers or gradients"),
        (stops_early_in_skipped_epochs, "ended before it had reached.*optimizer.epochs"),
        (saves_skipped_epochs, "copies a table on its way back"),
        (copies_at_the_start_of_an_epoch, "copies a table on its way back"),
        (counts_around_a_map, r"remaining\(enumerate"),
        (counts_with_zip, r"remaining\(zip"),
        (counts_around_a_progress_bar, r"remaining\(enumerate"),
    ],
)
def test_a_script_that_would_resume_wrongly_is_refused_and_loses_nothing(tmp_path, loop, words):
    def run(stop_at):
        random.seed(1)
        table, taken = zeros(1), itertools.count(1)
        options = {"save_dir": tmp_path, "saving_period_by_batches": 1}
        with Optimizer(table.parameters(), outrigger.SGD(1), **options) as optimizer:

            def take_step(keys):
                step(optimizer, lambda: table(keys))
                if next(taken) == stop_at:
                    raise Stopped

            loop(optimizer, table, take_step)

    with pytest.raises(Stopped):
        run(8)
    for _ in range(2):
        with refused(words):
            run(None)


def test_other_batches_are_taken_if_the_script_says_so(tmp_path):
    for seed, resume in [(0, "exact"), (1, "any_batches")]:
        table, keys = zeros(1), torch.arange(4) + 4 * seed
        options = {"save_dir": tmp_path, "saving_period_by_batches": 1, "resume": resume}
        with (
            contextlib.suppress(Stopped),
            Optimizer(table.parameters(), outrigger.SGD(1), **options) as it,
        ):
            resumed_at = it.steps
            for key in it.remaining(keys):
                step(it, lambda key=key, table=table: table(key))
                if key == 2:
                    raise Stopped
    # An exception stops the pserver at once, even if it is still writing the checkpoint of step 2.
    rows = {1: [-1, 0, 0, 0, 0, -1, -1, -1], 2: [-1, -1, 0, 0, 0, 0, -1, -1]}
    assert table(torch.arange(8)).flatten().tolist() == rows[resumed_at]


@pytest.mark.parametrize(("resume", "stop_at"), [("exact", 7), ("never", 7), ("never", 3)])
def test_a_script_may_resume_from_checkpoints_of_its_own(pserver, resume, stop_at):
    def train(own, stop_at=None, **options):
        torch.manual_seed(0)
        model = nn.Sequential(Embedding(2), nn.Linear(2, 1))
        if own:
            model.load_state_dict(own["model"])
        with Optimizer(model.parameters(), outrigger.Adam(0.1), **options) as optimizer:
            if own:
                optimizer.load_state_dict(own["optimizer"])
            for count in range(own.get("count", 0), 9):
                step(optimizer, lambda count=count: model(torch.arange(count, count + 3)).sin())
                if count == 4:
                    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    own.update(copy.deepcopy(states), count=5)
                if count == stop_at:
                    raise Stopped
        return optimizer.steps, model(torch.arange(20)).tolist()

    own, options = {}, {"pservers": pserver().address, "saving_period_by_batches": 1}
    with pytest.raises(Stopped):
        train(own, stop_at, resume=resume, **options)
    assert train(own, resume=resume, **options) == train({})


@pytest.mark.parametrize("stop_at", [3, 4])
def test_a_load_from_a_file_survives_a_crash_in_its_middle(tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr("outrigger._session._PAGE_BYTES", 24)
    Embedding.from_pretrained(torch.full((9, 1), 50.0)).save_rows(tmp_path / "rows")
    pages, fill = itertools.count(1), outrigger._session.Session.fill

    def fill_or_stop(session, state, writes=(), kind="update"):
        if kind == "load" and next(pages) == stop_at + 2:
            raise Stopped
        fill(session, state, writes, kind)

    def train():
        table, options = zeros(1), {"save_dir": tmp_path, "saving_period_by_batches": 1}
        with Optimizer(table.parameters(), outrigger.SGD(1), **options) as optimizer:
            for epoch in optimizer.epochs(2):
                for key in optimizer.remaining(torch.tensor([epoch, 9])):
                    step(optimizer, lambda key=key: table(key))
                if epoch == 0:
                    table.load_rows(tmp_path / "rows")
                    expected.append(table(torch.tensor(9)).item() - 1)
        return table(torch.arange(10)).flatten().tolist()

    expected = [50, 49, *[50] * 7]
    monkeypatch.setattr("outrigger._session.Session.fill", fill_or_stop)
    with pytest.raises(Stopped):
        train()
    assert train() == pytest.approx(expected)


def test_a_script_that_keeps_other_things_than_its_checkpoint_is_refused(tmp_path):
    with Optimizer(
        [Embedding(1).weight], outrigger.SGD(1), keep={"log": {}}, save_dir=tmp_path
    ) as it:
        it.finish()
    with refused(r"kept \['log'\], but this script keeps \[\]"):
        Optimizer([Embedding(1).weight], outrigger.SGD(1), save_dir=tmp_path)


def test_a_script_that_could_not_be_resumed_is_told_in_its_first_run(tmp_path):
    table, scale, log = Embedding(1), nn.Parameter(torch.ones(1)), {}
    local = torch.optim.SGD([scale])
    options = {"keep": {"local": local, "log": log}, "save_dir": tmp_path}
    with refused("weights_only"), Optimizer(table.parameters(), outrigger.SGD(1), **options) as it:
        with refused("call this step.. last"):
            for _ in range(2):
                step(it, lambda: scale * table(KEY))
                local.step()
        with refused("overtaken by another"):
            list(zip(it.remaining("ab"), it.remaining("ab"), strict=True))
        loaders = [DataLoader([1], generator=torch.Generator()) for _ in "ab"]
        with refused("put each generator into keep"):
            for _ in it.epochs(2):
                assert [list(it.remaining(loader)) for loader in loaders]
        log["path"] = tmp_path
        for _ in it.remaining("a"):
            pass


def test_a_script_resumes_on_other_pservers_with_the_same_bits(pserver, tmp_path):
    expected = Script().run(epochs_of_batches)
    options = {"save_dir": tmp_path, "saving_period_by_batches": 2}
    with pytest.raises(Stopped):
        Script(stop_at=4, ports_num=2, **options).run(epochs_of_batches)
    servers = [pserver("--job_dir", tmp_path) for _ in range(3)]
    script = Script(stop_at=9, pservers=[it.address for it in servers], **options)
    assert script.optimizer.steps > 0
    with pytest.raises(Stopped):
        script.run(epochs_of_batches)
    for server in servers:
        server.kill()
    script = Script(**options)
    assert script.optimizer.steps > 4
    assert script.run(epochs_of_batches) == expected


class TwoGpus:
    """The generators of `torch.cuda`, which seeds them only when it is initialized."""

    def __init__(self):
        self.states = None

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def is_initialized(self):
        return self.states is not None

    def init(self):
        self.states = self.states or [0, 0]

    def get_rng_state_all(self):
        return [torch.tensor([it]) for it in self.states]

    def set_rng_state_all(self, states):
        if self.states:
            self.states = [int(it) for it in states]


def test_every_gpus_generator_comes_back_before_the_script_has_used_a_gpu(tmp_path, monkeypatch):
    def run(draws):
        monkeypatch.setitem(_generators._DEVICE_MODULES, "cuda", gpus := TwoGpus())
        with Optimizer([Embedding(1).weight], outrigger.SGD(1), save_dir=tmp_path) as optimizer:
            gpus.init()
            gpus.states[1] += draws
            optimizer.step()
        return gpus.states

    assert (run(7), run(2)) == ([0, 7], [0, 9])


def test_a_resumed_script_holds_no_second_copy_of_its_model(tmp_path):
    def copies_in_each_step(count):
        gc.collect()
        model, found = nn.Sequential(Embedding(3), nn.Linear(3, 1231)), []
        options = {"keep": {"model": model}, "save_dir": tmp_path, "saving_period_by_batches": 99}
        with Optimizer(model[0].parameters(), outrigger.SGD(1), **options) as optimizer:
            for _ in optimizer.remaining(range(count)):
                tensors = (it for it in gc.get_objects() if type(it) is torch.Tensor)
                found.append(sum(it.shape == (1231, 3) for it in tensors))
                optimizer.step()
        return found

    copies_in_each_step(2)
    assert copies_in_each_step(4) == [0, 0]
