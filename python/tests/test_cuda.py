"""Models on a GPU, against plain PyTorch on the same GPU.

Without a GPU these tests are skipped. With `--device=cuda` they fail instead, and with `--device=cpu`
they run on the CPU. They need no `outrigger` command, since each pserver is inside its script.
"""

import contextlib
import copy
import functools
import io
import re
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import outrigger
import outrigger.torch as ot
from outrigger._session import Session
from outrigger.torch import _lookup
from outrigger.torch._tensors import keys_of
from processes import SCRIPTS

ROWS, WIDTH = 40, 8
# PyTorch's sums on a GPU have another order than ours.
assert_near = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def device(request):
    name = request.config.getoption("--device")
    if name is None and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU; --device=cpu runs these tests on the CPU")
    torch.manual_seed(0)
    return torch.empty(0, device=name or "cuda").device


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("this test means nothing on the CPU")
    return device


@pytest.fixture(params=["keys on the CPU", "keys on the device"])
def key_device(request, device):
    return torch.device("cpu") if request.param == "keys on the CPU" else device


def layers(name, device, **options):
    """Our layer and PyTorch's, with the same rows."""
    rows = torch.randn(ROWS, WIDTH)
    return [
        getattr(library, name).from_pretrained(rows.clone(), freeze=False, **options).to(device)
        for library in (ot, nn)
    ]


def models(device):
    """A small network with our table, and the same one with PyTorch's."""
    head = nn.Sequential(nn.Flatten(), nn.Linear(3 * WIDTH, 16), nn.Tanh(), nn.Linear(16, 1))
    tables = layers("Embedding", "cpu")
    return [nn.Sequential(table, copy.deepcopy(head)).to(device) for table in tables]


def batches(count=6):
    return torch.randint(ROWS, (count, 32, 3))


def loss_of(model, keys):
    return (model(keys).float() - 1).square().mean()


def train(model, optimizer, batches):
    for keys in batches:
        optimizer.zero_grad()
        loss_of(model, keys).backward()
        optimizer.step()


def state_of(model):
    return copy.deepcopy(model.state_dict())


def compare_steps(ours, theirs, draw, key_device):
    """Trains both layers. Their outputs, their gradients and their final rows must agree."""
    device, first = theirs.weight.device, theirs.weight.detach().clone()
    reference = torch.optim.SGD(theirs.parameters(), lr=0.1)
    with ot.Optimizer(ours.parameters(), outrigger.SGD(lr=0.1)) as optimizer:
        for step in range(4):
            batch = draw()
            outputs = (
                ours(*(it.to(key_device) for it in batch)),
                theirs(*(it.to(device) for it in batch)),
            )
            assert_near(*outputs)
            gradient = torch.randn(outputs[0].shape).to(device) / len(outputs[0]) ** 0.5
            for output, own in zip(outputs, (optimizer, reference), strict=True):
                own.zero_grad()
                output.backward(gradient)
            # A gradient that has been looked at takes another way to the pserver.
            if step % 2:
                assert_near(ours.weight.grad[torch.arange(ROWS)], theirs.weight.grad)
            optimizer.step()
            reference.step()
        assert_near(state_of(ours), state_of(theirs))
    assert (theirs.weight - first).abs().max() > 1e-2


def draw_bags():
    """Eight bags, some of them empty, whose keys repeat."""
    offsets = torch.cat([torch.zeros(2, dtype=torch.int64), torch.randint(30, (6,)).sort().values])
    return torch.randint(8, (30,)), offsets


def draw_hot_keys():
    """So many keys that a GPU repeats their rows itself. Half of them are the key 5."""
    return (torch.randint(ROWS, (20_000, 2)).index_fill_(1, torch.tensor([0]), 5),)


def test_a_killed_job_with_dropout_ends_with_the_same_bits(device, start, tmp_path):
    def run(folder, *flags):
        script = [sys.executable, SCRIPTS / "dropout.py", "--device", device, *flags]
        return start(*script, "--save_dir", tmp_path / folder, CUBLAS_WORKSPACE_CONFIG=":4096:8")

    def result(process):
        return re.search(r"(?s)resumed at (\d+).*model (\w+)", process.finish()).groups()

    undisturbed = run("undisturbed")
    run("killed", "--kill", 30).finish(-signal.SIGKILL)
    step, digest = result(run("killed"))
    assert 0 < int(step) <= 30
    assert result(undisturbed) == ("0", digest)


@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ({}, lambda: (torch.randint(ROWS, (3, 9)).T,)),
        ({}, lambda: (torch.randperm(ROWS).int(),)),
        ({}, draw_hot_keys),
        ({"padding_idx": 3}, lambda: (torch.randint(8, (6, 4)),)),
        ({"padding_idx": 5}, draw_hot_keys),
        ({"max_norm": 1.0}, lambda: (torch.randint(ROWS, (30,)),)),
        ({"scale_grad_by_freq": True}, lambda: (torch.randint(8, (30,)),)),
    ],
    ids=["plain", "int32", "hot keys", "padding", "hot padding", "max_norm", "by frequency"],
)
def test_an_embedding_matches(device, key_device, options, draw):
    compare_steps(*layers("Embedding", device, **options), draw, key_device)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ({}, draw_bags),
        ({}, lambda: (torch.randint(ROWS, (6, 4)),)),
        ({"padding_idx": 3}, draw_bags),
        ({"include_last_offset": True}, lambda: (torch.arange(5), torch.tensor([0, 2, 5]))),
    ],
    ids=["offsets", "matrix", "padding", "last offset"],
)
def test_a_bag_matches(device, key_device, mode, options, draw):
    compare_steps(*layers("EmbeddingBag", device, mode=mode, **options), draw, key_device)


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_bag_with_per_sample_weights_matches(device, key_device, is_trained, padding_idx):
    pair = layers("EmbeddingBag", device, mode="sum", padding_idx=padding_idx)
    compare_steps(
        *pair, lambda: (*draw_bags(), torch.randn(30, requires_grad=is_trained)), key_device
    )
    if is_trained:
        bags = [it.to(device) for it in draw_bags()]
        weights = torch.randn(30).to(device).requires_grad_()
        losses = [layer(*bags, weights).square().sum() for layer in pair]
        assert_near(*(torch.autograd.grad(loss, weights) for loss in losses))


def test_bad_keys_and_offsets_are_refused_before_they_reach_the_device(device):
    bag = ot.EmbeddingBag(ROWS, WIDTH, mode="sum", device=device)
    keys, weights = torch.arange(3).to(device), torch.ones(3).to(device).requires_grad_()
    with pytest.raises(IndexError, match="index 40 is out of range"):
        bag(keys[None] + 38)
    for offsets in ([0, 2, 1], [0, 4]):
        with pytest.raises(outrigger.UsageError, match="offsets must start"):
            bag(keys, torch.tensor(offsets), weights)


def test_a_batch_of_no_keys_is_a_step_like_any_other(device):
    tables = nn.ModuleList([ot.Embedding(2), ot.EmbeddingBag(2, mode="max")]).to(device)
    none = torch.zeros(0, dtype=torch.int64).to(device)
    with ot.Optimizer(tables.parameters(), outrigger.SGD(1)) as optimizer:
        rows, maxima = tables[0](none), tables[1](none, torch.tensor([0]))
        (rows.sum() + maxima.sum()).backward()
        optimizer.step()
    assert (rows.shape, rows.device, maxima.tolist()) == ((0, 2), device, [[0, 0]])


def test_tables_pooled_side_by_side_match(device):
    """This is how the collection looks its rows up, and it needs no TorchRec."""
    ours, theirs = zip(*(layers("EmbeddingBag", device) for _ in "ab"), strict=True)
    keys, bounds = torch.randint(ROWS, (2, 6, 4)), torch.arange(0, 25, 4).numpy()
    with ot.Optimizer([it.weight for it in ours], outrigger.SGD(1)):
        lookups = [
            _lookup.Bags(layer.weight, keys_of(own), bounds, "mean").lookup
            for layer, own in zip(ours, keys, strict=True)
        ]
        expected = [layer(own) for layer, own in zip(theirs, keys.to(device), strict=True)]
        outputs = _lookup.run_side_by_side(lookups, 6, device), torch.cat(expected, 1)
        assert_near(*outputs)
        for output in outputs:
            output.sin().sum().backward()
        for layer, reference in zip(ours, theirs, strict=True):
            assert_near(layer.weight.grad[torch.arange(ROWS)], reference.weight.grad)


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_collection_matches_a_bag_for_each_table(device, key_device, is_trained):
    torchrec = pytest.importorskip("torchrec")
    configs = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, name) for name in "ab"]
    ours = ot.EmbeddingBagCollection(configs, is_weighted=True, device=device)
    theirs = nn.ModuleDict({name: nn.EmbeddingBag(ROWS, WIDTH, mode="sum") for name in "ab"})
    theirs.to(device).load_state_dict(ours.embedding_bags.state_dict())
    keys, weights = torch.randint(ROWS, (2, 6, 4)), torch.rand(2, 6, 4, requires_grad=is_trained)
    batch = torchrec.KeyedJaggedTensor(
        ["a", "b"], keys.flatten(), weights.flatten(), offsets=torch.arange(0, 49, 4)
    )
    with ot.Optimizer(ours.parameters(), outrigger.SGD(1)) as optimizer:
        each = zip(theirs.values(), keys.to(device), weights.to(device), strict=True)
        expected = torch.cat([layer(own, None, factors) for layer, own, factors in each], 1)
        output = ours(batch.to(key_device)).values()
        assert_near(output, expected)
        (output.sin().sum() + expected.sin().sum()).backward()
        optimizer.step()
        torch.optim.SGD(theirs.parameters(), lr=1).step()
        assert_near(state_of(ours.embedding_bags), state_of(theirs))


@pytest.mark.parametrize("is_moved_late", [False, True])
def test_dense_parameters_on_the_pserver_match(device, is_moved_late):
    ours, theirs = models("cpu" if is_moved_late else device)
    steps = batches().to(device)
    with ot.Optimizer(ours.parameters(), outrigger.SGD(0.1, momentum=0.5)) as optimizer:
        reference = torch.optim.SGD(theirs.to(device).parameters(), 0.1, momentum=0.5)
        for model, own in ((ours.to(device), optimizer), (theirs, reference)):
            train(model, own, steps[:3])
            model[1][1].weight.data.clamp_(-0.1, 0.1)
            model[0].weight.data[steps[0, 0, 0]] = 2
            train(model, own, steps[3:])
        assert_near(state_of(ours), state_of(theirs))


def test_clipping_with_dense_parameters_in_this_process_matches(device):
    ours, theirs = models(device)
    optimizer = ot.Optimizer(ot.sparse_parameters(ours), outrigger.SGD(1))
    local = torch.optim.SGD(ot.dense_parameters(ours), 1)
    reference = torch.optim.SGD(theirs.parameters(), 1)
    with optimizer:
        for keys in batches().to(device):
            norms = []
            for model, optimizers in ((ours, [local, optimizer]), (theirs, [reference])):
                model.zero_grad()
                loss_of(model, keys).backward()
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                for each in optimizers:
                    each.step()
            assert_near(*norms)
            assert norms[0] > 0.1
        assert_near(state_of(ours), state_of(theirs))


def test_tied_weights_match(device):
    def trained(table, make_optimizer):
        model = nn.Sequential(table, nn.Linear(WIDTH, ROWS, bias=False))
        model[1].weight = table.weight
        train(model, make_optimizer(model.parameters()), steps)
        return state_of(model)

    (ours, theirs), steps = layers("Embedding", device), batches().to(device)
    with contextlib.ExitStack() as stack:
        assert_near(
            trained(ours, lambda it: stack.enter_context(ot.Optimizer(it, outrigger.SGD(0.1)))),
            trained(theirs, lambda it: torch.optim.SGD(it, 0.1)),
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_scaler_matches_and_skips_an_overflow(device, dtype):
    def trained(model, optimizer):
        scaler = torch.GradScaler(device.type, init_scale=256)
        for step, keys in enumerate(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype):
                loss = loss_of(model, keys)
            scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        return {name: it - first[name] for name, it in state_of(model).items()}

    (ours, theirs), steps = models(device), batches().to(device)
    first = state_of(theirs)
    with ot.Optimizer(ours.parameters(), outrigger.SGD(0.1)) as optimizer:
        changes = trained(ours, optimizer)
    for name, expected in trained(theirs, torch.optim.SGD(theirs.parameters(), 0.1)).items():
        assert (changes[name] - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_table_and_a_parameter_of_another_type_train(device, dtype):
    table = ot.Embedding(ROWS, 2, device=device, dtype=dtype)
    scale = nn.Parameter(torch.full((2,), 2, device=device, dtype=dtype))
    nn.init.ones_(table.weight)
    with ot.Optimizer([table.weight, scale], outrigger.SGD(1)) as optimizer:
        (table(torch.tensor([7, 7, 8])) * scale).sum().backward()
        optimizer.step()
        rows = table(torch.tensor([7, 8]))
    assert (rows.device, rows.dtype) == (device, dtype)
    assert (rows.tolist(), scale.tolist()) == ([[-3, -3], [-1, -1]], [-1, -1])


def test_a_second_derivative_matches(device):
    keys, results = torch.randint(8, (30,)).to(device), []
    for layer in layers("Embedding", device):
        [gradient] = torch.autograd.grad(layer(keys).sin().sum(), layer.weight, create_graph=True)
        gradient.square().sum().backward()
        results.append(layer.weight.grad[torch.arange(ROWS)])
    assert_near(*results)


def test_a_script_whose_default_device_is_the_gpu_matches(device, tmp_path):
    with device:
        ours, theirs = (
            nn.Sequential(library.EmbeddingBag(ROWS, WIDTH), nn.Linear(WIDTH, 1))
            for library in (ot, nn)
        )
        ours.load_state_dict(theirs.state_dict())
        steps, options = batches(), {"save_dir": tmp_path, "saving_period_by_batches": 2}
        with ot.Optimizer(ours.parameters(), outrigger.SGD(0.1), **options) as optimizer:
            train(ours, optimizer, optimizer.remaining(steps))
        train(theirs, torch.optim.SGD(theirs.parameters(), 0.1), steps)
    assert_near(state_of(ours), state_of(theirs))


def test_a_seed_gives_pytorchs_own_initial_values(device):
    def make(library):
        torch.manual_seed(3)
        return state_of(library.Embedding(ROWS, WIDTH, padding_idx=2, device=device))

    assert_close(make(ot), make(nn), atol=0, rtol=0)


def test_lookahead_keeps_the_bits_and_finds_the_keys(device, key_device, monkeypatch):
    def trained(looks_ahead):
        torch.manual_seed(0)
        model, steps = models(device)[0], batches(12)
        with ot.Optimizer(model.parameters(), outrigger.Adagrad(0.1)) as optimizer:
            loop = optimizer.lookahead(steps) if looks_ahead else steps
            train(model, optimizer, (keys.to(key_device) for keys in loop))
            return state_of(model)

    def noting(session, method, *args, **options):
        calls.append(method.__name__)
        return call(session, method, *args, **options)

    calls, call = [], Session.call
    expected = trained(looks_ahead=False)
    monkeypatch.setattr(Session, "call", noting)
    assert_close(trained(looks_ahead=True), expected, atol=0, rtol=0)
    assert calls.count("wait_for_distinct") == 11


def test_a_state_moves_between_our_model_and_pytorchs_and_between_devices(device):
    (ours, theirs), keys = models(device), batches(1)[0]
    with ot.Optimizer(ours.parameters(), outrigger.Adagrad(0.1)) as optimizer:
        train(ours, optimizer, batches())
        torch.save([ours.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        expected, steps = ours(keys), batches()
        train(ours, optimizer, steps)
        later = state_of(ours)

        for location in (None, "cpu", device):
            weights, state = torch.load(io.BytesIO(file.getvalue()), map_location=location)
            assert weights["0.weight"].device == torch.device(location or device)
            theirs.load_state_dict(weights)
            assert_near(theirs(keys.to(device)), expected)
            ours.load_state_dict(weights)
            optimizer.load_state_dict(state)
            train(ours, optimizer, steps)
            assert_close(state_of(ours), later, atol=0, rtol=0)


@pytest.mark.parametrize("sizes", [(ROWS, WIDTH), (WIDTH,)], ids=["bounded", "any key"])
def test_copies_files_and_pickles_hold_the_rows(device, sizes, tmp_path):
    table, keys = ot.Embedding(*sizes).to(device), torch.arange(ROWS)
    with ot.Optimizer(table.parameters(), outrigger.SGD(1)) as optimizer:
        train(table, optimizer, batches(2))
        expected, copies = table(keys), [copy.deepcopy(table)]
        table.save_rows(tmp_path / "rows")
        torch.save(table, tmp_path / "pickle")
        copies += [ot.Embedding(*sizes, device=device) for _ in "ab"]
        copies[1].load_rows(tmp_path / "rows")
        copies[2].load_state_dict(table.state_dict())
    copies.append(torch.load(tmp_path / "pickle", weights_only=False))
    for each in copies:
        assert_close(each(keys), expected, atol=0, rtol=0)
    mapped = torch.load(tmp_path / "pickle", weights_only=False, map_location="cpu")
    for each in (mapped, table.cpu()):
        assert_close(each(keys), expected.cpu(), atol=0, rtol=0)


def test_a_compiled_model_matches(device):
    (ours, theirs), steps = models(device), batches().to(device)
    with ot.Optimizer(ours.parameters(), outrigger.SGD(0.1)) as optimizer:
        train(torch.compile(ours, backend="aot_eager"), optimizer, steps)
    train(theirs, torch.optim.SGD(theirs.parameters(), 0.1), steps)
    assert_near(state_of(ours), state_of(theirs))


@pytest.mark.parametrize("kind", ["rows", "padding", "sum", "mean", "max"])
def test_gradients_of_repeated_keys_have_the_cpus_bits(device, kind):
    """On a GPU, PyTorch would add these with atomics, or at least in another order."""

    def trained(device):
        torch.manual_seed(0)
        if kind in ("rows", "padding"):
            table = ot.Embedding(300, 32, padding_idx=0 if kind == "padding" else None)
        else:
            table = ot.EmbeddingBag(300, 32, mode=kind)
        with ot.Optimizer(table.to(device).parameters(), outrigger.SGD(1)) as optimizer:
            outputs = [table(keys) for keys in torch.randint(300, (3, 4000, 3))]
            torch.autograd.backward(outputs, [torch.randn(it.shape).to(device) for it in outputs])
            optimizer.step()
        return table.weight.detach().cpu().clone()

    assert_close(trained(device), trained("cpu"), atol=0, rtol=0)


def test_a_table_that_is_used_in_every_way_gets_the_same_bits_in_each_run(device):
    def trained():
        torch.manual_seed(0)
        table, bag = ot.Embedding(300, 32).to(device), nn.functional.embedding_bag
        with ot.Optimizer(table.parameters(), outrigger.Adagrad(0.1)) as optimizer:
            for keys in torch.randint(300, (5, 1000, 10)):
                optimizer.zero_grad()
                weights = table(keys).mean(2).sigmoid()
                pooled = [bag(keys, table.weight, mode=it) for it in ("max", "mean")]
                pooled.append(bag(keys, table.weight, mode="sum", per_sample_weights=weights))
                (sum(pooled) * table.weight[7] * table(keys[:, 0])).sin().sum().backward()
                optimizer.step()
        return state_of(table)

    assert_close(trained(), trained(), atol=0, rtol=0)


def test_no_node_of_a_lookup_runs_on_autograds_thread_for_the_cpu(device):
    table, keys = ot.Embedding(ROWS, WIDTH).to(device), batches(1)[0]
    bag = functools.partial(nn.functional.embedding_bag, keys, table.weight)
    trained = bag(mode="sum", per_sample_weights=table(keys).sum(2))
    loss = (trained + bag(mode="max") + bag(mode="mean")).sum()
    nodes, devices = [loss.grad_fn], set()
    for node in nodes:
        node.register_prehook(lambda given: devices.update(it.device for it in given[:1]))
        nodes += [it for it, _ in node.next_functions if it]
    loss.backward()
    assert devices == {device}


class Copies(TorchDispatchMode):
    """Notes the host's side of each copy between devices: whether it is pinned, and its bytes."""

    def __init__(self):
        super().__init__()
        self.up, self.down = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy):
            source = args[1] if operator.overloadpacket is torch.ops.aten.copy_ else args[0]
            if source.is_cpu != result.is_cpu:
                copies, host = (self.up, source) if source.is_cpu else (self.down, result)
                copies.append((host.is_pinned(), host.nbytes))
        return result


def test_a_step_copies_through_pinned_memory_and_sends_a_repeated_row_once(gpu):
    table, scale = ot.Embedding(WIDTH).to(gpu), nn.Parameter(torch.ones(WIDTH).to(gpu))
    with ot.Optimizer([table.weight, scale], outrigger.SGD(1)) as optimizer, Copies() as copies:
        (table(torch.full((40_000,), 7)) * scale).sum().backward()
        optimizer.step()
    # The indices, the one row and the scale go up, and the gradients of the output and the scale down.
    assert copies.up == [(True, 320_000), (True, 32), (True, 32)]
    assert copies.down == [(True, 1_280_000), (True, 32)]


def test_a_tables_rows_take_no_pinned_memory(gpu):
    table = ot.Embedding.from_pretrained(torch.ones(ROWS, WIDTH).to(gpu))
    assert not torch.from_numpy(table.weight.table.local.values).is_pinned()


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_rows_and_gradients_are_right_while_the_gpu_is_far_behind(gpu, has_own_stream):
    """A buffer that is reused or read before its copy has ended would give other numbers."""
    table = ot.Embedding.from_pretrained(torch.arange(ROWS)[:, None].repeat(1, 64).float(), False)
    busy = functools.partial(torch.cuda._sleep, 200_000_000)
    stream = torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None)
    with ot.Optimizer(table.to(gpu).parameters(), outrigger.SGD(1)) as optimizer, stream:
        # The first round loads kernels and allocates memory, which waits for the GPU.
        for step in range(2):
            optimizer.zero_grad()
            busy()
            outputs = torch.stack([table(torch.full((100,), key)) for key in range(ROWS)])
            busy()
            (outputs * (step + 1)).sum().backward()
            optimizer.step()
            assert outputs.mean((1, 2)).tolist() == pytest.approx(
                [key - 100 * step for key in range(ROWS)], abs=0.01
            )
        assert table(torch.arange(ROWS))[:, 0].tolist() == [key - 300 for key in range(ROWS)]
