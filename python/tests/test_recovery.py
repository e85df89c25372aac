"""A NumPy script that is restarted, or rolled back to a checkpoint."""

import hashlib
import shutil
import sys

import numpy as np
import pytest

import outrigger
from outrigger import SGD, Client, Dense

TABLES = {"count": Dense((), SGD(lr=1.0))}


def count_to(client, steps, state=lambda step: f"before {step}".encode()):
    for step in range(client.steps, steps):
        client.push({"count": -1}, state=lambda step=step: state(step + 1))
    return client.pull("count")


@pytest.mark.parametrize(("first_values", "checkpoint"), [(None, 8), ({"count": 100}, 7)])
def test_the_step_and_the_state_come_back_on_connecting(pserver, first_values, checkpoint):
    options = {"pservers": pserver().address, "saving_period_by_batches": 4}
    asked = []
    with Client(TABLES, first_values=first_values, **options) as client:
        assert (client.steps, client.state) == (0, b"")
        count_to(client, 10, lambda step: asked.append(step) or f"before {step}".encode())
    assert asked == [checkpoint - 4, checkpoint]

    with Client(TABLES, first_values=first_values, **options) as client:
        assert (client.steps, client.state) == (checkpoint, f"before {checkpoint}".encode())
        assert count_to(client, 12) == (112 if first_values else 12)


def test_a_finished_job_can_be_read_again_but_not_trained(tmp_path):
    with Client(TABLES, save_dir=tmp_path) as client:
        count_to(client, 3)
        client.finish(state=b"done")
    with Client(TABLES, save_dir=tmp_path) as client:
        assert (client.steps, client.state, count_to(client, 3)) == (3, b"done", 3)
        client.finish()
        with pytest.raises(outrigger.UsageError, match="has finished, after 3 steps"):
            count_to(client, 4)


@pytest.mark.parametrize(("period", "checkpoints"), [(6, (5, 11)), (100, (0,))])
def test_a_rank_that_cannot_replay_is_taken_back_and_told_so(pserver, period, checkpoints):
    server = pserver()
    options = {"pservers": server.address, "saving_period_by_batches": period, "replay_memory": 0}
    with Client(TABLES, first_values={"count": 100}, **options) as client:
        count_to(client, 15)
        server.restart()
        with pytest.raises(outrigger.Restart, match="went back to its checkpoint at step"):
            client.pull("count")
        assert client.steps in checkpoints
        assert client.state == (f"before {client.steps}".encode() if client.steps else b"")
        assert (count_to(client, 20), client.stats().restarts) == (120, 1)


def test_pushes_that_do_not_fit_the_replay_memory_are_reported_once(pserver, capfd):
    tables, options = {"w": Dense((1 << 18,), SGD(1))}, {"saving_period_by_batches": 3}
    for memory, warnings in [("6MiB", 0), ("5MiB", 1)]:
        with Client(tables, pservers=pserver().address, replay_memory=memory, **options) as client:
            for _ in range(2):
                client.push({"w": np.zeros(1 << 18)})
        assert capfd.readouterr().err.count("the last 6 pushes, which take 6 MiB") == warnings


def test_a_rank_that_is_killed_while_it_waits_for_a_longer_one_has_not_lost_count(pserver, start):
    options = {"pservers": pserver().address, "world_size": 2, "saving_period_by_batches": 4}
    script = f"""
import outrigger
client = outrigger.Client({{"count": outrigger.Dense((), outrigger.SGD(1))}}, rank=1, **{options})
print("joined after", client.steps)
for step in range(client.steps, 2):
    client.push({{"count": -3}})
client.finish()
print("counted", client.pull("count"))
"""
    short = start(sys.executable, "-c", script)
    with Client(TABLES, rank=0, **options) as client:
        count_to(client, 10)
        short.kill()
        short = start(sys.executable, "-c", script)
        count_to(client, 14)
        client.finish()
    # Two steps have the mean of 1 and 3.
    assert {"joined after 2", "counted 16.0"} <= set(short.finish().splitlines())


def test_lost_checkpoints_never_pass_for_a_new_job(pserver, tmp_path):
    server = pserver()
    Client(TABLES, pservers=server.address, save_dir=tmp_path / "rank").close()
    server.kill()
    shutil.rmtree(server.save_dir)
    server.start()
    with pytest.raises(outrigger.FatalError, match="does not hold the run"):
        Client(TABLES, pservers=server.address, save_dir=tmp_path / "rank")


def damage(file):
    with file.open("r+b") as stream:
        stream.write(b"1" if file.read_bytes()[:1] == b"0" else b"0")


def test_a_rank_does_without_its_folder_but_not_without_the_checkpoints(pserver, tmp_path):
    server, folder = pserver(), tmp_path / "rank"
    options = {"pservers": server.address, "saving_period_by_batches": 4, "save_dir": folder}
    run = folder / "trainer-0/run"
    losses = [lambda: damage(run), lambda: run.write_text("12"), run.unlink]
    for number, lose in enumerate([*losses, lambda: shutil.rmtree(folder), lambda: damage(run)]):
        with Client(TABLES, **options) as client:
            assert client.steps == 4 * number
            assert count_to(client, client.steps + 4) == 4 * number + 4
        lose()

    server.kill()
    shutil.rmtree(server.save_dir)
    server.start()
    with pytest.raises(outrigger.FatalError, match="but the pservers hold none"):
        Client(TABLES, **options)


def test_a_large_state_outlives_the_ranks_folder(pserver, tmp_path):
    def large(step):
        return np.full(70 << 20, step, np.uint8).tobytes()

    options = {"pservers": pserver().address, "saving_period_by_batches": 1}
    with Client(TABLES, save_dir=tmp_path / "lost", **options) as client:
        count_to(client, 3, large)
    with Client(TABLES, save_dir=tmp_path / "new", **options) as client:
        assert client.steps == 3 and bool(client.state == large(3))


def test_a_state_file_of_format_1_is_read_and_checked(tmp_path):
    folder = outrigger._native.RankFolder(tmp_path, 0)
    file = tmp_path / "trainer-0" / f"state-5-{hashlib.sha256(b'large').hexdigest()[:32]}"
    packed = b"OPy1\x01" + b"\xff" * 8 + file.name.encode()
    with pytest.raises(outrigger.FatalError, match=r"state-5-\w+ is missing"):
        outrigger._state.unpack(packed, folder, 5)
    file.parent.mkdir()
    file.write_bytes(b"large")
    assert outrigger._state.unpack(packed, folder, 5).state == b"large"
    damage(file)
    with pytest.raises(outrigger.FatalError, match=r"state-5-\w+ is damaged"):
        outrigger._state.unpack(packed, folder, 5)
