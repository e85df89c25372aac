"""Failures are typed, and say what the command line would."""

import re
import sys

import numpy as np
import pytest

import outrigger
from outrigger import SGD, Client, Dense, Sparse

TABLES = {"rows": Sparse(2, SGD(1))}


def test_a_pserver_that_stays_away_is_transient(pserver):
    server = pserver()
    server.kill()
    with pytest.raises(
        outrigger.TransientError, match=rf"shard 0 \({server.address}\) unreachable"
    ):
        Client(TABLES, pservers=server.address, reconnect_timeout=0.2)


def test_other_tables_than_the_jobs_are_refused_by_field(pserver):
    address = pserver().address
    with Client(TABLES, pservers=address) as client:
        with pytest.raises(outrigger.UsageError, match='the optimizer of table "rows" is Sgd'):
            Client({"rows": Sparse(2, SGD(2))}, pservers=address)
        with pytest.raises(outrigger.UsageError, match="whether first values are given"):
            Client(TABLES, first_values={}, pservers=address)
        assert client.pull("rows", 1).tolist() == [0, 0]


def test_a_gradient_that_is_not_finite_ends_the_job_everywhere(pserver):
    server, cause = pserver(), 'rank 0 ended the job at step 0: the gradient of table "rows" is not'
    with Client(TABLES, pservers=server.address) as client:
        with pytest.raises(outrigger.FatalError, match=cause):
            client.push({"rows": ([1], [[0, np.nan]])})
        with pytest.raises(outrigger.UsageError, match="has left its job"):
            client.pull("rows", 1)
    assert f"error: {cause}" in server.process.finish(3)


def test_the_failure_of_a_pserver_inside_the_process_is_raised_at_once(start, tmp_path):
    script = """
import resource, numpy, outrigger
tables = {"w": outrigger.Sparse(1 << 20, outrigger.SGD(1))}
client = outrigger.Client(tables, save_dir="out")
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
client.push({"w": ([1], numpy.ones((1, 1 << 20)))})
client.finish()
"""
    output = start(sys.executable, "-c", script).finish(1)
    assert re.search(r"outrigger.TransientError: cannot write .*local-pserver.*too large", output)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (Sparse(0, SGD(1)), "rows of 1 to 2"),
        (Sparse(-1, SGD(1)), "its width cannot be -1"),
        (Sparse(2, SGD(-1)), "its rate must be 0 or more"),
        (Sparse(2, SGD("fast")), "its lr cannot be 'fast'"),
        (Sparse(2, "adam"), "its optimizer must be outrigger's SGD"),
        (Sparse(2, outrigger.Adam(1, betas=(0.9,))), "its betas cannot be"),
        (Sparse(2, SGD(1), init="zeros"), "its init must be a number"),
        (Sparse(2, SGD(1, schedule="cosine")), "must be an outrigger.Schedule"),
        (Sparse(2, SGD(1, schedule=outrigger.Schedule("sine"))), "kind must be constant"),
        (Sparse(2, SGD(1, schedule=outrigger.Schedule("cosine"))), "must end after the warm-up"),
        (Dense(3, SGD(1)), "a tuple of lengths"),
        (Dense((-1, -1), SGD(1)), "a tuple of lengths"),
        (Dense((1 << 40, 1 << 40), SGD(1)), "cannot be"),
        (Dense((1 << 40,), SGD(1)), "use a smaller model"),
        (np.zeros(3), "tables are Sparse or Dense"),
    ],
)
def test_an_impossible_table_is_refused(table, words):
    with pytest.raises(outrigger.UsageError, match=words):
        Client({"table": table})


@pytest.mark.parametrize(
    ("first", "words"),
    [(([1, 1], np.ones((2, 2))), "hold a key twice"), (([1], [[np.inf, 0]]), "not all finite")],
)
def test_impossible_first_values_are_refused_and_free_the_folder(first, words, tmp_path):
    with pytest.raises(outrigger.UsageError, match=words):
        Client(TABLES, first_values={"rows": first}, save_dir=tmp_path)
    Client(TABLES, save_dir=tmp_path, reconnect_timeout=1).close()


def test_wrong_calls_are_refused(tmp_path):
    with Client(TABLES | {"w": Dense((1,), SGD(1))}, save_dir=tmp_path) as client:
        for call, words in [
            (lambda: client.pull("rows"), "is sparse, and needs keys"),
            (lambda: client.pull("w", [1]), "is dense, and takes no keys"),
            (lambda: list(client.rows("w")), "is dense, and has no rows"),
            (lambda: client.push({}, state="text"), "must be bytes, not str"),
            (lambda: Client(TABLES, save_dir=tmp_path, reconnect_timeout=0.1), "in use by another"),
        ]:
            with pytest.raises(outrigger.UsageError, match=words):
                call()
    with pytest.raises(outrigger.UsageError, match="is closed"):
        client.pull("w")
