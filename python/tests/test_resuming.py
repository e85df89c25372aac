"""An ordinary PyTorch script, stopped at any step and run again."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import outrigger
from outrigger.torch import Embedding, Optimizer, sparse_parameters

EPOCHS, BATCHES = 3, 4


class Stopped(Exception):
    pass


class Script:
    """Dropout and shuffling share PyTorch's generator. Buffers and a scheduler live in the process."""

    def __init__(self, **options):
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1)]
        self.model, self.log = nn.Sequential(Embedding(4), *layers), {"losses": []}
        self.local = torch.optim.Adam(self.model[-1].parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.local, 0.5)
        keep = {name: getattr(self, name) for name in ("model", "local", "scheduler", "log")}
        parameters = self.model[:-1].named_parameters()
        self.optimizer = Optimizer(parameters, outrigger.Adagrad(0.1), keep=keep, **options)

    def train(self, after_step=lambda steps: None):
        for _ in range(EPOCHS):
            keys = torch.randint(20, (8 * BATCHES,))
            for batch in self.optimizer.remaining(DataLoader(keys, batch_size=8, shuffle=True)):
                self.model.zero_grad()
                loss = (self.model(batch) - batch[:, None] % 2).square().mean()
                loss.backward()
                self.log["losses"].append(loss.item())
                self.local.step()
                self.optimizer.step()
                after_step(self.optimizer.steps)
            self.scheduler.step()
        self.optimizer.finish()
        weights = [it.tolist() for it in self.model.state_dict().values()]
        return self.log["losses"], weights, self.model[0](torch.arange(20)).tolist()


# A resumed script steps its scheduler in the epochs that it skips.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


@pytest.fixture
def undisturbed():
    script = Script()
    with script.optimizer:
        result = script.train()
    assert len(result[0]) == EPOCHS * BATCHES
    return result


@pytest.mark.parametrize("stops", [[1], [3], [4], [5], [8, 9], [2, 7, 11], [12]], ids=str)
def test_a_script_that_is_run_again_ends_with_the_same_bits(pserver, undisturbed, stops):
    options = {"pservers": pserver().address, "saving_period_by_batches": 1}

    def stop(steps):
        if steps in stops:
            raise Stopped

    for stopped_at in [0, *stops[:-1]]:
        script = Script(**options)
        assert script.optimizer.steps == stopped_at
        with pytest.raises(Stopped), script.optimizer:
            script.train(stop)
    script = Script(**options)
    with script.optimizer:
        assert script.optimizer.steps == stops[-1]
        assert script.train() == undisturbed


def test_a_finished_script_gives_its_result_again(tmp_path, undisturbed):
    for steps in (0, EPOCHS * BATCHES):
        script = Script(save_dir=tmp_path)
        with script.optimizer:
            assert (script.optimizer.steps, script.train()) == (steps, undisturbed)


def test_a_script_that_keeps_other_things_than_its_checkpoint_is_refused(tmp_path):
    parameters, options = [Embedding(1).weight], {"save_dir": tmp_path}
    with Optimizer(parameters, outrigger.SGD(1), keep={"log": {}}, **options) as optimizer:
        optimizer.finish()
    with pytest.raises(outrigger.UsageError, match=r"kept \['log'\], but this script keeps \[\]"):
        Optimizer(parameters, outrigger.SGD(1), **options)


@pytest.mark.parametrize("period", [6, 100])
def test_a_script_that_catches_restart_ends_with_the_same_bits(pserver, undisturbed, period):
    server = pserver()
    script = Script(pservers=server.address, saving_period_by_batches=period, replay_memory=0)
    with script.optimizer:
        with pytest.raises(outrigger.Restart):
            script.train(lambda steps: steps == 9 and server.restart())
        assert script.optimizer.steps < 9
        assert script.train() == undisturbed


def test_a_script_that_could_not_be_resumed_is_told_in_its_first_run():
    table, scale = Embedding(1), nn.Parameter(torch.ones(1))
    local = torch.optim.SGD([scale])
    with Optimizer(sparse_parameters(table), outrigger.SGD(1), keep={"local": local}) as optimizer:
        for keys in optimizer.remaining([torch.tensor(1)]):
            (scale * table(keys)).backward()
            optimizer.step()
            with pytest.warns(UserWarning, match="call outrigger's step"):
                local.step()
        with pytest.raises(outrigger.UsageError, match="inside and outside of remaining"):
            optimizer.step()
