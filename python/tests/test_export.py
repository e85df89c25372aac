"""`outrigger export` and `outrigger predict`, on the checkpoints of a Python job."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from outrigger import SGD, Client, Dense, Sparse
from processes import OUTRIGGER

TABLES = {
    "items.weight": Sparse(2, SGD(1), init=1),
    "unused": Sparse(3, SGD(1)),
    "matrix": Dense((2, 2), SGD(1), init=10),
}
EXPORT = [OUTRIGGER, "export", "--save_dir", "job", "--output"]


@pytest.fixture
def finish_job(tmp_path):
    """Takes one step on three shards, which leave their checkpoints in the folder `job`."""

    def finish(tables, gradients):
        with Client(tables, save_dir=tmp_path / "job", ports_num=3, port=0) as client:
            client.push(gradients)
            client.finish()

    return finish


def test_export_writes_rows_by_ascending_signed_key_and_dense_tables_flat(
    finish_job, start, tmp_path
):
    keys, rows = [7, -1, 2**63 - 1, -(2**63), 0], np.arange(10.0).reshape(5, 2)
    finish_job(TABLES, {"items.weight": (keys, rows), "matrix": [[1, 2], [3, 4]]})
    result = json.loads(start(*EXPORT, "tables.safetensors", "--json").finish())
    assert (result["steps"], result["finished"]) == (1, True)
    tensors = load_file(tmp_path / "tables.safetensors")
    assert {name: (it.dtype, it.tolist()) for name, it in tensors.items()} == {
        "items.weight.keys": (np.int64, [-(2**63), -1, 0, 7, 2**63 - 1]),
        "items.weight": (np.float32, [[-5, -6], [-1, -2], [-7, -8], [1, 0], [-3, -4]]),
        "unused.keys": (np.int64, []),
        "unused": (np.float32, []),
        "matrix": (np.float32, [9, 8, 7, 6]),
    }


def test_export_keeps_rows_with_their_keys_when_it_sorts_on_disk(finish_job, start, tmp_path):
    # 70,000 rows of 1 KiB are more than the 64 MiB that are sorted in memory.
    keys = np.random.default_rng(0).permutation(np.arange(-35_000, 35_000))
    rows = np.repeat(-keys.astype(np.float32)[:, None], 256, axis=1)
    finish_job({"wide": Sparse(256, SGD(1), init=0)}, {"wide": (keys, rows)})
    start(*EXPORT, "tables.safetensors").finish()
    tensors = load_file(tmp_path / "tables.safetensors")
    assert np.array_equal(tensors["wide.keys"], np.arange(-35_000, 35_000))
    assert (tensors["wide"] == tensors["wide.keys"][:, None]).all()


@pytest.mark.parametrize(
    ("name", "output", "words"),
    [
        ("other", "tables.tar", "export its tables as safetensors"),
        ("unused.keys", "tables.safetensors", '"unused.keys" would occur twice'),
        ("__metadata__", "tables.safetensors", '"__metadata__" would occur twice'),
    ],
)
def test_export_refuses_what_the_format_cannot_hold(
    finish_job, start, tmp_path, name, output, words
):
    finish_job(TABLES | {name: Dense((), SGD(1))}, {name: 1})
    assert words in start(*EXPORT, output).finish(2)
    assert not (tmp_path / output).exists()


def test_predict_refuses_the_job_and_its_exported_tables_in_one_line(finish_job, start):
    finish_job(TABLES, {"items.weight": ([1], [[1, 1]])})
    start(*EXPORT, "tables.safetensors").finish()
    for model in ("job", "tables.safetensors"):
        predict = start(OUTRIGGER, "predict", "--model", model, "--data", "data.csv")
        [line] = predict.finish(2).splitlines()
        assert "of a Python job, whose model is in its script" in line
