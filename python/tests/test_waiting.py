"""A call that waits lets other threads run, and answers signals."""

import contextlib
import signal
import sys
import threading

import pytest
import torch

import outrigger
from outrigger import SGD, Client, Dense
from outrigger.torch import Embedding, Optimizer
from processes import wait_until

TABLES = {"count": Dense((), SGD(lr=1.0))}


@pytest.fixture
def ranks(pserver):
    options = {"pservers": pserver().address, "world_size": 2}
    with Client(TABLES, rank=0, **options) as first, Client(TABLES, rank=1, **options) as second:
        yield first, second


def test_a_wait_releases_the_gil_and_keeps_other_threads_out(ranks):
    (first, second), pulled = ranks, []
    first.push({"count": -2})

    def pull():
        while not pulled:
            with contextlib.suppress(outrigger.UsageError):
                pulled.append(first.pull("count"))

    def is_busy():
        try:
            first.stats()
        except outrigger.UsageError as error:
            return "in the middle of another call" in str(error)

    waiter = threading.Thread(target=pull, daemon=True)
    waiter.start()
    wait_until(is_busy, lambda: "the pull never began")
    second.push({"count": -4})
    waiter.join()
    assert pulled == [3]


def test_a_client_goes_on_after_a_signal_handler_has_ended_its_wait(ranks):
    first, second = ranks
    first.push({"count": -2})
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    for call in (lambda: first.pull("count"), lambda: first.push({"count": -100}), first.finish):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
            call()
    signal.signal(signal.SIGUSR1, earlier)
    second.push({"count": -4})
    assert (first.steps, first.pull("count")) == (1, 3)


def test_ctrl_c_ends_a_script_that_waits_for_its_pserver(pserver, start):
    server = pserver()
    server.kill()
    script = """
import signal, outrigger
signal.signal(signal.SIGINT, signal.default_int_handler)
outrigger.Client({})
"""
    waiting = start(sys.executable, "-c", script, OUTRIGGER_PSERVERS=server.address)
    waiting.wait_for(r"waited \d+s for shard 0")
    waiting.popen.send_signal(signal.SIGINT)
    assert waiting.finish(-signal.SIGINT).endswith("KeyboardInterrupt\n")


def test_one_ctrl_c_leaves_the_block_of_an_optimizer_whose_pserver_is_gone(pserver):
    server, table = pserver(), Embedding(1)
    optimizer = Optimizer(table.parameters(), SGD(1), pservers=server.address)
    server.kill()
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), optimizer:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
        table(torch.tensor([1]))
    signal.signal(signal.SIGUSR1, earlier)
    with pytest.raises(outrigger.UsageError, match="stayed on the pservers"):
        table(torch.tensor([1]))
