"""Scripts with `lookahead`, which must give the bits that they give without it."""

import collections
import dataclasses
import gc
import itertools
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import outrigger
import outrigger.torch as ot
from outrigger._session import Session
from outrigger.torch._lookahead import Lookahead
from test_layers import refused

SCRIPTS = []


@pytest.fixture
def pulls(monkeypatch):
    """Counts the lookups that got no rows from a loop, and the pulls started early or a step ahead."""
    counts, call, take = collections.Counter(), Session.call, Lookahead.take

    def counting(session, function, *args, **kwargs):
        if function.__name__ == "start_pull":
            counts["ahead" if args[1] else "early"] += 1
        return call(session, function, *args, **kwargs)

    def taking(*args):
        found = take(*args)
        counts["plain"] += found is None
        return found

    monkeypatch.setattr(Lookahead, "take", taking)
    monkeypatch.setattr(Session, "call", counting)
    return counts


def draw(count, seed=0):
    """Batches whose first column has a user, and whose other three have items."""
    return list(torch.randint(40, (count, 6, 4), generator=torch.Generator().manual_seed(seed)))


class Script:
    def __init__(self, looks_ahead, keep=None, **options):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        self.users = ot.Embedding(40, 4)
        self.items = ot.EmbeddingBag(4, admit_after=2, evict_after=3)
        self.model = nn.ModuleList([self.users, self.items, nn.Linear(4, 1)])
        self.optimizer = ot.Optimizer(
            self.model.named_parameters(), outrigger.Adagrad(0.1), keep=keep, **options
        )
        self.ahead = self.optimizer.lookahead if looks_ahead else lambda batches, keys=None: batches
        self.losses, self.dropout = [], 0.3

    def loss(self, batch):
        rows = self.users(batch[:, 0]) + self.items(batch[:, 1:])
        loss = (self.model[2](nn.functional.dropout(rows, self.dropout)) - 1).square().mean()
        self.losses.append(loss.item())
        return loss

    def step(self, batch):
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        self.optimizer.step()

    def run(self, loops):
        with self.optimizer:
            loops(self)
            self.optimizer.finish()
        weights = [it.tolist() for it in self.model.state_dict().values()]
        return self.losses, weights, torch.rand(1).item(), random.random()


def run_both(loops, **options):
    """Compares a script with and without lookahead."""
    assert Script(True, **options).run(loops) == Script(False, **options).run(loops)


def script(plain):
    """Registers a script, in which at most `plain` lookups may have to pull their own rows."""
    return lambda function: SCRIPTS.append(pytest.param(function, plain)) or function


@script(plain=2)
def steps(s):
    for batch in s.ahead(draw(20)):
        s.step(batch)


@script(plain=6)
def epochs_of_a_shuffling_loader(s):
    loader = DataLoader(torch.cat(draw(11)), batch_size=7, shuffle=True)
    for _ in s.optimizer.epochs(3):
        for batch in s.optimizer.remaining(s.ahead(loader)):
            s.step(batch)


@script(plain=2)
def accumulation(s):
    for count, batch in s.ahead(s.optimizer.remaining(enumerate(draw(20), 1))):
        s.loss(batch).backward()
        if count % 3 == 0 or count == 10:
            s.optimizer.step()
            s.optimizer.zero_grad()


@script(plain=4)
def two_steps_for_each_batch(s):
    for batch in s.ahead(draw(10)):
        s.step(batch)
        s.step(batch)


@script(plain=8)
def evaluation_between_steps(s):
    for count, batch in enumerate(s.ahead(draw(20))):
        s.step(batch)
        with torch.no_grad():
            for other in s.ahead(draw(8, seed=1)) if count % 6 == 5 else ():
                s.loss(other)


@script(plain=4)
def edits_between_steps(s):
    for count, batch in enumerate(s.ahead(draw(20))):
        if count == 6:
            saved = {name: it.clone() for name, it in s.model.state_dict().items()}
        if count == 12:
            s.model.load_state_dict(saved)
        s.step(batch)
        s.users.weight.data[:20] *= 0.5
        s.items.weight.data[count] = 1


@script(plain=8)
def breaks_shortly_before_the_end_of_a_pass(s):
    generator = torch.Generator().manual_seed(1)
    loader = DataLoader(torch.cat(draw(11)), batch_size=7, shuffle=True, generator=generator)
    for last in (8, 9):
        for count, batch in enumerate(s.ahead(loader)):
            s.step(batch)
            if count == last:
                break
        for count, batch in s.ahead(enumerate(loader)):
            s.step(batch)
            if count == last:
                break


@script(plain=6)
def one_stream_in_several_loops(s):
    stream = iter(draw(30))
    for _ in range(3):
        for batch in itertools.islice(s.ahead(stream), 8):
            s.step(batch)


@script(plain=2)
def keys_that_a_function_computes(s):
    for batch in s.ahead(draw(20), keys=lambda batch: batch * 7 % 40):
        s.step(batch * 7 % 40)


@script(plain=2)
def passes_that_reshuffle_beside_a_model_without_dropout(s):
    s.dropout, loader = 0, DataLoader(torch.cat(draw(7)), batch_size=7, shuffle=True)
    for batch in s.ahead(itertools.chain(loader, loader, loader)):
        s.step(batch)


@pytest.mark.parametrize(("loops", "plain"), SCRIPTS)
def test_a_script_keeps_its_bits_and_its_lookups_find_their_rows(pserver, pulls, loops, plain):
    expected = Script(False).run(loops)
    sharded = {"pservers": pserver("--ports_num", 3).address, "ports_num": 3}
    for options in ({}, sharded | {"saving_period_by_batches": 4}):
        pulls.clear()
        assert Script(True, **options).run(loops) == expected
        assert pulls["plain"] <= plain and pulls["early"]


@pytest.mark.parametrize(("loops", "ahead"), [(steps, 17), (accumulation, 5)])
def test_rows_are_pulled_a_step_early_when_a_step_is_expected(pulls, loops, ahead):
    Script(True).run(loops)
    assert pulls["ahead"] == ahead


def test_ranks_that_take_different_numbers_of_steps_keep_their_bits(pserver):
    def rank(looks_ahead, number, address):
        items = ot.EmbeddingBag(4, admit_after=2, evict_after=3)
        options = {"pservers": address, "rank": number, "world_size": 2}
        with ot.Optimizer(items.parameters(), outrigger.Adagrad(0.1), **options) as optimizer:
            batches, seen = draw(20 - 7 * number, seed=number), []
            for batch in optimizer.lookahead(batches) if looks_ahead else batches:
                optimizer.zero_grad()
                seen.append((rows := items(batch)).tolist())
                (rows - 1).square().sum().backward()
                optimizer.step()
            optimizer.finish()
            return seen, items(torch.arange(40)[:, None]).tolist()

    def job(looks_ahead):
        address = [pserver().address, pserver().address]
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(rank, [looks_ahead] * 2, range(2), [address] * 2))

    assert job(True) == job(False)


def test_a_killed_pserver_changes_no_bits(pserver):
    server = pserver()

    def with_kills(s):
        for count, batch in enumerate(s.ahead(draw(20))):
            if count == 8:
                server.restart()
            s.step(batch)
            if count == 14:
                server.restart()
        assert s.optimizer.stats().shard_restarts == 2

    options = {"pservers": server.address, "saving_period_by_batches": 5}
    assert Script(True, **options).run(with_kills) == Script(False).run(steps)


@dataclasses.dataclass(slots=True)
class Sample:
    ids: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda it: {"x": [1.5, it], "y": "text"}, lambda it: it["x"][1]),
        (Sample, lambda it: it.ids),
        (lambda it: types.SimpleNamespace(ids=it), lambda it: it.ids),
        (lambda it: (it.bfloat16(), it[:1, 0], it.to_sparse(), None, it), lambda it: it[-1]),
        (lambda it: it.float(), lambda it: it.long()),
        (lambda it: it.int().numpy(), torch.from_numpy),
        (lambda it: torch.cat([it + 1, it], dim=1), lambda it: it[:, 4:]),
    ],
)
def test_keys_are_found_in_batches_of_any_structure(pulls, pack, unpack):
    def loops(s):
        for batch in s.ahead(pack(it) for it in draw(10)):
            s.step(unpack(batch))

    Script(True).run(loops)
    assert (pulls["plain"], pulls["ahead"]) == (2, 7)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_collection_keeps_its_bits_and_its_features_are_found(pulls, is_weighted):
    pytest.importorskip("torchrec")
    from test_collection import collections, draw_batch

    def train(looks_ahead):
        tables, _ = collections(is_weighted)
        batches = [{"sparse": draw_batch()} for _ in range(20)]
        with ot.Optimizer(tables.parameters(), outrigger.RowWiseAdagrad(0.1)) as optimizer:
            for batch in optimizer.lookahead(batches) if looks_ahead else batches:
                optimizer.zero_grad()
                tables(batch["sparse"]).values().sin().sum().backward()
                optimizer.step()
        return [it.tolist() for it in tables.state_dict().values()]

    with_lookahead = train(True)
    assert (pulls["plain"], pulls["ahead"]) == (2, 17)
    assert with_lookahead == train(False)


@pytest.mark.parametrize("change", [lambda it: it * 7 % 40, lambda it: it.mul_(7).remainder_(40)])
def test_guesses_that_keep_missing_are_reported_once_and_given_up(pulls, capfd, change):
    def loops(s):
        for batch in s.ahead(draw(60)):
            s.step(change(batch))

    run_both(loops)
    assert capfd.readouterr().err.count("keeps missing keys") == 1
    assert pulls["ahead"] + pulls["early"] < 30


def random_batches(s):
    return (torch.randint(40, (6, 4)) for _ in range(12))


def reused_batches(s):
    reused = torch.zeros(6, 4, dtype=torch.int64)
    return (reused.copy_(it) for it in draw(12))


def batches_by_step(s):
    while s.optimizer.steps < 12:
        yield draw(1, seed=s.optimizer.steps)[0]


def mined_batches(s):
    return (it if s.users(it).sum() > 0 else it.flip(1) for it in draw(12))


def batches_of_a_loop(s):
    return (it for it in s.optimizer.remaining(draw(12)))


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (random_batches, "uses a global or kept random generator"),
        (reused_batches, "overwrites its previous batch"),
        (batches_by_step, "uses the model or the optimizer"),
        (mined_batches, "uses the model or the optimizer"),
        (batches_of_a_loop, "uses the model or the optimizer"),
    ],
)
def test_a_loader_that_is_entangled_with_the_loop_is_not_drawn_early(pulls, capfd, loader, cause):
    def loops(s):
        for batch in s.ahead(loader(s)):
            s.step(batch)

    run_both(loops)
    assert capfd.readouterr().err.count(f"since the loader {cause}") == 1
    assert not pulls["ahead"] and pulls["early"]


def test_a_loader_whose_place_is_kept_resumes_at_the_right_batch(tmp_path, capfd):
    def train(stop_at=None, **options):
        place = {"next": 0}

        def batches():
            for batch in draw(20)[place["next"] :]:
                place["next"] += 1
                yield batch

        def loops(s):
            for batch in s.ahead(batches()):
                s.step(batch)
                if s.optimizer.steps == stop_at:
                    raise InterruptedError

        return Script(True, keep={"place": place}, **options).run(loops)[1]

    options = {"save_dir": tmp_path, "saving_period_by_batches": 4}
    with pytest.raises(InterruptedError):
        train(14, **options)
    assert train(**options) == Script(False).run(steps)[1]
    assert "the loader changes something in keep=" in capfd.readouterr().err


def test_a_late_use_of_a_generator_that_the_model_uses_too_is_refused():
    loader = DataLoader(torch.cat(draw(7)), batch_size=7, shuffle=True)
    s = Script(True)
    with s.optimizer, refused("the same random generator"):
        for batch in s.ahead(itertools.chain(loader, loader)):
            s.step(batch)
    assert s.optimizer.steps == 6


def test_a_loaders_error_comes_when_its_batch_is_due():
    s = Script(True)
    with s.optimizer, pytest.raises(ZeroDivisionError):
        for batch in s.ahead(it + 0 // (8 - count) for count, it in enumerate(draw(12))):
            s.step(batch)
    assert s.optimizer.steps == 8


@pytest.mark.parametrize("is_held", [False, True])
def test_a_batch_that_an_iterator_has_lost_to_a_break_is_reported(capfd, is_held):
    def loops(s):
        stream = iter(draw(12))
        for count, batch in s.ahead(enumerate(stream if is_held else draw(12))):
            s.step(batch)
            if count == 6:
                break
        s.step(batch)

    Script(True).run(loops)
    assert ("was broken off" in capfd.readouterr().err) == is_held


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_persistent_workers_that_have_run_ahead_of_a_break_are_refused():
    loader = DataLoader(torch.cat(draw(12)), batch_size=6, num_workers=1, persistent_workers=True)
    s = Script(True)
    with s.optimizer:
        batches = s.ahead(loader)
        for batch in itertools.islice(itertools.chain(batches, batches), 18):
            s.step(batch)
        with refused("persistent workers"):
            list(batches)
    assert (len(batches), s.optimizer.steps) == (12, 18)


def numbers_from(kind):
    """A function that draws a number below 40 from a new generator."""
    if kind == "torch":
        generator = torch.Generator().manual_seed(0)
        return lambda: int(torch.randint(40, (), generator=generator))
    generator = {
        "numpy": np.random.default_rng,
        "legacy": np.random.RandomState,
        "python": random.Random,
    }[kind](0)
    return lambda: int(generator.random() * 40)


@pytest.mark.parametrize("kind", ["numpy", "legacy", "python", "torch"])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_an_unkept_generator_keeps_its_bits(pulls, kind, is_shared, is_hidden):
    def loops(s):
        # The search from a loader does not enter modules, so only that of the process finds this.
        holder = types.ModuleType("holder") if is_hidden else types.SimpleNamespace()
        for epoch in range(2):
            if not (epoch and is_hidden):
                holder.number = numbers_from(kind)
            for count, batch in enumerate(s.ahead((it + holder.number()) % 40 for it in draw(12))):
                s.step((batch + holder.number()) % 40 if is_shared else batch)
                if count == 6:
                    break
            s.losses.append(holder.number())

    run_both(loops)
    assert bool(pulls["ahead"]) != is_shared


def test_a_late_use_of_an_unkept_generator_that_the_body_uses_too_is_refused():
    s, generator = Script(True), np.random.default_rng(0)

    def batches():
        while True:
            yield from draw(7, seed=int(generator.integers(100)))

    with s.optimizer, refused("the same random generator"):
        for batch in itertools.islice(s.ahead(batches()), 20):
            s.step(batch)
            generator.random()


@pytest.mark.parametrize(
    ("wrap", "objection"),
    [
        (enumerate, lambda: refused("that batch would be lost")),
        (lambda stream: ((0, it) for it in stream), lambda: pytest.warns(match="batch is lost")),
    ],
)
def test_a_loop_that_would_skip_an_early_batch_is_not_silent(wrap, objection):
    s, stream = Script(True), iter(draw(20))
    with s.optimizer:
        for _, batch in itertools.islice(s.ahead(wrap(stream)), 6):
            s.step(batch)
        with objection():
            list(s.ahead(wrap(stream)))


@pytest.mark.filterwarnings("error")
def test_a_fresh_generator_for_each_broken_off_epoch_is_accepted():
    def loops(s):
        loader = DataLoader(torch.cat(draw(12)), batch_size=6)
        for _ in range(3):
            for batch in itertools.islice(s.ahead(it for it in loader), 6):
                s.step(batch)

    run_both(loops)


@pytest.mark.parametrize("count", [6, 8, None])
def test_a_loader_is_freed_without_a_garbage_collection(count):
    s, loader = Script(True), DataLoader(torch.cat(draw(8)), batch_size=6)
    reference = weakref.ref(loader)
    gc.disable()
    try:
        with s.optimizer:
            for batch in itertools.islice(s.ahead(s.optimizer.remaining(loader)), count):
                s.step(batch)
            del loader
            assert reference() is None
    finally:
        gc.enable()


def test_wrong_calls_are_explained():
    with Script(True).optimizer as optimizer, refused("keys must be a function"):
        optimizer.lookahead([], keys=["users"])
    with outrigger.Client({"bias": outrigger.Dense((1,), outrigger.SGD(0.1))}) as client:
        with refused("give a dict"):
            client.start_pull("bias")
        pull = client.start_pull({"bias": None})
        client.finish()
        with refused("before finish"):
            pull.wait()
