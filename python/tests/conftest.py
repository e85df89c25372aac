import itertools
import os

import pytest

from processes import Process, Pserver

HIDDEN_VARIABLE_PREFIXES = (
    "OUTRIGGER_",
    "PADDLE_",
    "SLURM_",
    "OMPI_",
    "PMI_",
    "RANK",
    "WORLD_SIZE",
)


def pytest_addoption(parser):
    parser.addoption("--device", help="where test_cuda.py puts its models [default: a GPU, if any]")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path_factory):
    """Hides the developer's own variables and default token from every test."""
    for name in list(os.environ):
        if name.startswith(HIDDEN_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OUTRIGGER_TOKEN_DIR", str(tmp_path_factory.getbasetemp() / "token"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def start(tmp_path):
    """Starts a command, with more variables as keywords."""
    started = []

    def start(*command, **environment):
        started.append(Process(command, tmp_path / f"{len(started)}.log", environment))
        return started[-1]

    yield start
    for process in reversed(started):
        process.clean_up()


@pytest.fixture
def pserver(start, tmp_path):
    """Starts a pserver with a new folder and these flags."""
    numbers = itertools.count()
    return lambda *flags: Pserver(start, tmp_path / f"pserver-{next(numbers)}", flags)
