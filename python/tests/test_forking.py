"""A trainer that forks after it has connected. ci/python-test runs the script over RDMA too."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader

import outrigger
from outrigger.torch import Embedding, Optimizer
from processes import SCRIPTS

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(params=["over TCP", "inside the process"])
def server(request, pserver):
    return pserver() if request.param == "over TCP" else None


def test_r6_a_child_is_refused_and_may_end_in_any_way(server, start):
    address = server.address if server else ""
    output = start(sys.executable, SCRIPTS / "forking.py", OUTRIGGER_PSERVERS=address).finish()
    assert "the parent is unharmed" in output and "Traceback" not in output
    if server:
        server.process.finish()


def test_r6_data_loaders_come_and_go_and_cannot_use_the_embedding(server):
    table = Embedding(1)
    torch.nn.init.zeros_(table.weight)

    def look_up(keys):
        with pytest.raises(outrigger.UsageError) as refusal:
            table(torch.tensor(keys))
        return str(refusal.value)

    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    address = server.address if server else None
    with Optimizer(table.parameters(), outrigger.SGD(1), pservers=address) as optimizer:
        for epoch in range(3):
            for keys in DataLoader(range(8), batch_size=2, **forked):
                optimizer.zero_grad()
                table(keys).sum().backward()
                optimizer.step()
                # The workers still hold the connection that this breaks.
                if server and epoch == 1 and keys[0] == 2:
                    server.restart()
            [refusal] = DataLoader([1], collate_fn=look_up, **forked)
            assert "a forked child cannot use it" in refusal
        optimizer.finish()
        assert table(torch.arange(8)).flatten().tolist() == [-3] * 8
        assert optimizer.stats().reconnects == (1 if server else 0)
