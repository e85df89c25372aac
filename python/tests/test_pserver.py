"""The command `outrigger-pserver`."""

import http.client
import signal
import sys

import pytest

import outrigger
from outrigger import SGD, Client, Dense, Sparse
from processes import PSERVER

TABLES = {"w": Dense((), SGD(1), init=5), "rows": Sparse(1, SGD(1), init=6)}


def test_only_a_client_with_its_token_name_and_ports_is_served(pserver, tmp_path, monkeypatch):
    token = tmp_path / "token"
    token.write_text("sesame\n")
    flags = ["--token_file", token, "--job_name", "a", "--ports-num-for-sparse", 2]
    options = {"pservers": pserver(*flags).address, "job_name": "a", "ports_num_for_sparse": 2}
    with pytest.raises(outrigger.UsageError, match="token"):
        Client(TABLES, **options)
    monkeypatch.setenv("OUTRIGGER_TOKEN", "sesame")
    for change, words in [({"job_name": "b"}, "job"), ({"ports_num_for_sparse": 1}, "ports_num")]:
        with pytest.raises(outrigger.UsageError, match=words):
            Client(TABLES, **options | change)
    with Client(TABLES, **options) as client:
        assert (client.pull("w"), client.pull("rows", 1)) == (5, 6)


def test_it_outlasts_a_script_that_fails_after_finishing_and_exits_with_one_that_ends(
    pserver, start
):
    server, script = pserver(), "import outrigger; outrigger.Client({}).finish()"
    start(sys.executable, "-c", f"{script}; 1 / 0", OUTRIGGER_PSERVERS=server.address).finish(1)
    again = start(sys.executable, "-c", script, OUTRIGGER_PSERVERS=server.address)
    assert "already finished" in again.finish()
    assert "the job has finished" in server.process.finish()


@pytest.mark.parametrize(("flags", "status"), [([], 401), (["--insecure"], 200)])
def test_its_metrics_need_a_token_unless_it_is_insecure(pserver, flags, status):
    address = pserver("--metrics_port", 0, *flags).process.wait_for("http://(.*)/metrics")[1]
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/metrics")
    response = connection.getresponse()
    assert response.status == status
    assert (b"outrigger_shard_steps" in response.read()) == (status == 200)


def test_a_signal_stops_it_with_that_signals_status(pserver):
    process = pserver().process
    process.popen.terminate()
    assert process.finish(128 + signal.SIGTERM).endswith("error: stopped by SIGTERM\n")


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--port", 70000], 2, "from 0 to 65535"),
        (["--host", "localhost:1"], 2, "a port goes in --port"),
        (["--port", 0, "--reconnect_timeout", 0.1], 1, "no trainer came"),
    ],
)
def test_its_exit_status_says_whether_a_restart_can_help(start, flags, status, words):
    assert words in start(PSERVER, "--save_dir", "out", *flags).finish(status)
