"""The commands `outrigger` and `outrigger-pserver`, as the wheel installs them."""

import http.client
import shutil
import signal
import sys
from importlib import metadata
from pathlib import Path

import pytest

import outrigger
from outrigger import SGD, Client, Dense, Sparse
from processes import OUTRIGGER, PSERVER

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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_with_that_signals_status(pserver, number):
    process = pserver().process
    process.popen.send_signal(number)
    assert process.finish(128 + number).endswith(f"error: stopped by {number.name}\n")


@pytest.mark.parametrize("command", [OUTRIGGER, PSERVER])
def test_the_commands_have_the_packages_version(start, command):
    assert start(command, "--version").finish().split()[-1] == metadata.version("outrigger-ps")


def test_through_a_link_it_becomes_its_own_installations_command(start, tmp_path):
    (tmp_path / "outrigger-pserver").symlink_to(PSERVER)
    (tmp_path / "outrigger").symlink_to(shutil.which("false"))
    process = start("outrigger-pserver", "--save-dir=out", "--port=0", PATH=tmp_path)
    process.wait_for("listening on ")
    assert Path(f"/proc/{process.popen.pid}/exe").samefile(OUTRIGGER)


def test_without_its_installations_command_it_takes_none_from_the_path(start, tmp_path):
    process = start(shutil.copy(PSERVER, tmp_path), "--version", PATH=OUTRIGGER.parent)
    assert f"cannot run {tmp_path / 'outrigger'}: No such file" in process.finish(3)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--port", 70000], 2, "70000 is not in 0..=65535"),
        (["--host", "localhost:1"], 2, "a port goes in --port"),
        (["--port", 0, "--reconnect_timeout", 0.1], 1, "no trainer came"),
    ],
)
def test_its_exit_status_says_whether_a_restart_can_help(start, flags, status, words):
    assert words in start(PSERVER, "--save_dir", "out", *flags).finish(status)
