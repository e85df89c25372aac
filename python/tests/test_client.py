"""Pulling and pushing NumPy arrays."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outrigger
from outrigger import SGD, Client, Dense, Sparse

# With a rate of 1 and an initial value of 0, a weight is minus the sum of its gradients.
COUNTING = SGD(lr=1.0)
TABLES = {"rows": Sparse(2, COUNTING), "matrix": Dense((2, 3), COUNTING)}


def stored(client, table):
    pages = list(client.rows(table))
    return {int(key): row.tolist() for page in pages for key, row in zip(*page, strict=True)}


def test_a_repeated_key_is_pulled_twice_and_its_gradients_are_added(pserver):
    with Client(TABLES, pservers=[pserver().address, pserver().address]) as client:
        client.push({"rows": ([[5, 9], [5, 2]], [[[1, 2], [3, 4]], [[10, 20], [5, 6]]])})
        pulled = client.pull("rows", [[9, 5, 9], [2, 77, 5]])
        assert pulled.dtype == np.float32
        assert (-pulled).tolist() == [[[3, 4], [11, 22], [3, 4]], [[5, 6], [0, 0], [11, 22]]]
    assert (client.steps, client.stats().reconnects) == (1, 0)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_pull_for_the_next_step_has_that_steps_weights(pserver, shards):
    options = {"pservers": pserver("--ports_num", shards).address, "ports_num": shards}
    with Client(TABLES, **options) as client:
        client.push({"rows": ([5, 9], [[1, 2], [3, 4]])})
        keys = np.array([[9, 5], [7, 9]])
        now = client.start_pull({"rows": keys})
        later = client.start_pull({"matrix": None, "rows": keys}, next_step=True)
        keys[:] = 0
        assert (-now.wait()["rows"]).tolist() == [[[3, 4], [1, 2]], [[0, 0], [3, 4]]]
        client.push({"rows": ([9, 7], [[10, 20], [5, 6]]), "matrix": np.ones((2, 3))})
        pulled = later.wait()
        assert (-pulled["rows"]).tolist() == [[[13, 24], [1, 2]], [[5, 6], [13, 24]]]
        assert pulled["matrix"].tolist() == [[-1] * 3] * 2


def test_a_started_pull_is_waited_for_once_and_in_its_own_step():
    with Client(TABLES) as client:
        taken, missed = (client.start_pull({"rows": [1]}) for _ in range(2))
        later = client.start_pull({"rows": [1]}, next_step=True)
        taken.wait()
        for pull in (taken, later):
            with pytest.raises(outrigger.UsageError, match="not one of the present step"):
                pull.wait()
        client.push({"rows": ([1], [[1, 2]])})
        with pytest.raises(outrigger.UsageError, match="not one of the present step"):
            missed.wait()
        assert later.wait()["rows"].tolist() == [[-1, -2]]


def test_a_started_pull_outlives_its_pserver(pserver):
    server = pserver()
    with Client(TABLES, pservers=server.address) as client:
        client.push({"rows": ([1], [[1, 2]])})
        later = client.start_pull({"rows": [1]}, next_step=True)
        server.restart()
        client.push({"rows": ([1], [[1, 2]])})
        assert later.wait()["rows"].tolist() == [[-2, -4]]


def test_a_pull_stores_nothing_and_no_keys_are_no_rows():
    with Client(TABLES) as client:
        client.push({"rows": ([], np.empty((0, 2)))})
        assert client.pull("rows", []).shape == (0, 2)
        assert client.pull("rows", 3).tolist() == [0, 0]
        assert stored(client, "rows") == {}


def test_n3_keys_keep_all_64_bits_through_pull_checkpoint_and_export(pserver):
    unsigned = [0, 1, 2**32, 2**53 + 1, 2**63, 2**64 - 1]
    signed = np.array([0, 1, 2**32, 2**53 + 1, -(2**63), -1], dtype=np.int64)
    rows = [[n, 10 * n] for n in range(1, 7)]
    three_shards = pserver("--ports_num", 3)
    options = {"pservers": three_shards.address, "ports_num": 3}
    with pytest.raises(KeyboardInterrupt), Client(TABLES, **options) as client:
        client.push({"rows": (signed, -np.array(rows))})
        client.finish()
        raise KeyboardInterrupt

    three_shards.restart()
    with Client(TABLES, **options) as client:
        for keys in (signed, signed.tolist(), unsigned, np.array(unsigned, dtype=">u8")):
            assert client.pull("rows", keys).tolist() == rows
        assert client.pull("rows", [-1, 2**63, 2**53]).tolist() == [rows[5], rows[4], [0, 0]]
        assert client.pull("rows", np.array([-1], dtype=np.int8)).tolist() == [rows[5]]
        assert list(stored(client, "rows").items()) == list(zip(unsigned, rows, strict=True))
    three_shards.process.finish()


@pytest.mark.parametrize(
    "change_layout",
    [
        np.asfortranarray,
        lambda values: np.repeat(values, 2, axis=1)[:, ::2],
        lambda values: values[::-1].copy()[::-1],
        lambda values: values.astype(np.float64),
        lambda values: values.astype(">f4"),
        lambda values: np.frombuffer(b"." + values.tobytes(), "f4", offset=1).reshape(2, 3),
        np.ndarray.tolist,
    ],
    ids=["transposed", "sliced", "reversed", "float64", "big-endian", "unaligned", "list"],
)
def test_n8_an_array_counts_by_its_values_and_not_by_its_memory(change_layout):
    gradient = change_layout(np.array([[1, 2, 3], [4, 5, 6]], dtype=np.float32))
    with Client({"matrix": Dense((2, 3), COUNTING), "rows": Sparse(3, COUNTING)}) as client:
        client.push({"matrix": gradient, "rows": (np.arange(4)[::2], gradient)})
        pulled = client.pull_many({"matrix": None, "rows": [0, 2]})
    assert pulled["matrix"].tolist() == pulled["rows"].tolist() == [[-1, -2, -3], [-4, -5, -6]]


@pytest.mark.parametrize(
    ("gradients", "words"),
    [
        ({"matrix": np.ones((3, 2))}, r"needs the shape \(2, 3\), and got \(3, 2\)"),
        ({"matrix": None}, "needs real numbers, and got object"),
        ({"matrix": np.ones((2, 3), complex)}, "needs real numbers"),
        ({"matrix": [[1], [2, 3]]}, "make no array"),
        ({"rows": np.ones((2, 2))}, "needs a tuple of keys and rows"),
        ({"rows": ([1, 2], np.ones((1, 2)))}, r"needs the shape \(2, 2\)"),
        ({"rows": (np.array([1.0]), [[1, 1]])}, "must be integers, not float64"),
        ({"rows": ([1.5], [[1, 1]])}, "must be an integer, not 1.5"),
        ({"rows": ([2**64], [[1, 1]])}, "does not fit in 64 bits"),
        ({"rows": ([-(2**63) - 1], [[1, 1]])}, "does not fit in 64 bits"),
        ({"other": 1}, "has no table 'other'"),
    ],
)
def test_n8_a_wrong_gradient_is_refused_and_nothing_of_its_push_counts(gradients, words):
    with Client(TABLES) as client:
        with pytest.raises(outrigger.UsageError, match=words):
            client.push({"rows": ([1], [[1, 1]]), "matrix": np.ones((2, 3))} | gradients)
        assert (client.steps, stored(client, "rows")) == (0, {})
        assert not client.pull("matrix").any()


def test_a_pulled_array_is_the_received_buffer_and_the_callers_to_keep():
    with Client(TABLES) as client:
        first = client.pull("matrix")
        assert type(first.base.base).__name__ == "PooledBase"
        first += 7
        for _ in range(3):
            client.push({"matrix": np.ones((2, 3))})
            last = client.pull("matrix")
    assert (first == 7).all() and (last == -3).all()


def test_a_replay_sends_what_was_pushed_though_the_caller_reuses_its_arrays(pserver):
    server, keys, gradient = pserver(), np.array([4]), np.ones((1, 2), np.float32)
    with Client(TABLES, pservers=server.address) as client:
        client.push({"rows": (keys, gradient)})
        client.pull("matrix")
        keys[:], gradient[:] = 5, 100
        server.restart()
        assert stored(client, "rows") == {4: [-1, -1]}
        assert (client.stats().shard_restarts, client.stats().replayed_steps) == (1, 1)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(0.5), 1 - 0.5 * 3 - 0.5 * 4),
        (SGD(0.5, momentum=0.25), 1 - 0.5 * 3 - 0.5 * (0.25 * 3 + 4)),
        (SGD(0.5, clip_value=3.5, weight_decay=2), -1.5 - 0.5 * (3.5 + 2 * -1.5)),
        (outrigger.Adagrad(0.5, eps=1, initial_accumulator_value=16), 0.75 - 2 / (41**0.5 + 1)),
        (outrigger.Adam(0.5, betas=(0.5, 0), eps=1), 1 - 1.5 / 4 - 0.5 / 0.75 * 2.75 / 5),
        (outrigger.FTRL(0.5, beta=1, l1=0.5, l2=2), 1 - 3 / 10 - 4 / 14),
        (SGD(1, schedule=outrigger.Schedule(warmup=4)), 1 - 3 / 4 - 4 / 2),
        (SGD(1, schedule=outrigger.Schedule("steps", at=[(2, 0.25)])), 1 - 3 - 1),
        (SGD(1, schedule=outrigger.Schedule("exponential", factor=0.25, steps=2)), 1 - 3 - 2),
        (SGD(1, schedule=outrigger.Schedule("inverse_sqrt", steps=1)), 1 - 3 - 4 * 0.5**0.5),
        (SGD(1, schedule=outrigger.Schedule("linear", steps=4, floor=0.5)), 1 - 21 / 8 - 3),
        (SGD(1, schedule=outrigger.Schedule("cosine", steps=3)), 1 - 3 * 0.75 - 4 * 0.25),
    ],
)
def test_each_field_of_an_optimizer_reaches_the_shard(optimizer, expected):
    with Client({"weight": Dense((), optimizer, init=1.0)}) as client:
        client.push({"weight": 3})
        client.push({"weight": 4})
        assert_allclose(client.pull("weight"), expected, rtol=1e-6)


def test_first_values_follow_the_seed_and_their_distribution():
    tables = {
        "normal": Sparse(100, COUNTING, init=outrigger.Normal(2)),
        "uniform": Dense((10_000,), COUNTING, init=outrigger.Uniform(3)),
    }

    def first(seed):
        with Client(tables, seed=seed) as client:
            return client.pull("normal", range(100)), client.pull("uniform")

    normal, uniform = first(1)
    assert_allclose([normal.std(), uniform.min(), uniform.max()], [2, -3, 3], atol=0.05)
    assert_array_equal(first(1)[0], normal)
    assert not np.array_equal(first(2)[0], normal)


def test_ranks_start_from_rank_zeros_values_and_may_run_out_at_different_steps(pserver):
    server = pserver()

    def train(rank, steps):
        first = {"rows": ([1], [[100 + rank, 0]])}
        options = {"pservers": server.address, "rank": rank, "world_size": 3}
        with Client(TABLES, first_values=first, saving_period_by_batches=2, **options) as client:
            for _ in range(steps):
                client.push({"rows": ([1], [[(2, 4)[rank], -1]])})
            client.finish()
            return client.steps, stored(client, "rows")

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(train, range(3), [2, 5, 0]))
    # Two steps have the mean of 2 and 4, and three have 4 alone.
    assert results == [(steps, {1: [100 - 2 * 3 - 3 * 4, 5]}) for steps in (2, 5, 0)]
    server.process.finish()


def test_rows_come_in_pages_of_one_step():
    # A shard's page of 8 MiB holds three such rows, with their keys.
    width = 1 << 19
    with Client({"wide": Sparse(width, COUNTING)}) as client:
        client.push({"wide": (range(5), np.ones((5, width), np.float32))})
        assert [keys.tolist() for keys, _ in client.rows("wide")] == [[0, 1, 2], [3, 4]]
        pages = client.rows("wide")
        next(pages)
        client.push({})
        with pytest.raises(outrigger.UsageError, match="took a step while its rows were read"):
            next(pages)


def test_numpy_alone_is_enough(start):
    script = """
import sys
sys.modules["torch"] = None
import outrigger
client = outrigger.Client({"w": outrigger.Dense((1,), outrigger.SGD(1), init=3)})
print("pulled", client.pull("w"))
"""
    assert "pulled [3.]" in start(sys.executable, "-c", script).finish()
