"""The embeddings and the optimizer, against PyTorch's own."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outrigger
from outrigger.torch import Embedding, EmbeddingBag, Optimizer, sparse_parameters

ROWS, WIDTH = 40, 5
COUNTING = outrigger.SGD(lr=1.0)
OPTIMIZERS = {
    "SGD": (torch.optim.SGD, outrigger.SGD),
    "Adagrad": (torch.optim.Adagrad, outrigger.Adagrad),
    "SparseAdam": (torch.optim.SparseAdam, outrigger.Adam),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def stored(table):
    pages = list(table.rows())
    return {int(key): row.tolist() for page in pages for key, row in zip(*page, strict=True)}


def zeros(width=2, **options):
    table = Embedding(width, **options)
    nn.init.zeros_(table.weight)
    return table


def compare_twenty_steps(ours, theirs, optimizers, draw, pservers=None):
    """Trains our layer and PyTorch's from the same rows. All outputs and final rows must agree."""
    reference, first = optimizers[0](theirs.parameters(), lr=0.1), theirs.weight.detach().clone()
    with Optimizer(ours.parameters(), optimizers[1](lr=0.1), pservers=pservers) as optimizer:
        for _ in range(20):
            batch = draw()
            outputs = [layer(*batch) for layer in (ours, theirs)]
            assert_close(*outputs, atol=1e-5, rtol=0)
            target = torch.randn_like(outputs[0])
            for output, own in zip(outputs, (optimizer, reference), strict=True):
                own.zero_grad()
                nn.functional.mse_loss(output, target).backward()
                own.step()
        rows = torch.tensor(list(stored(ours).values()))
    assert_close(rows, theirs.weight.detach(), atol=1e-5, rtol=0)
    assert (rows - first).abs().max() > 1e-2


def draw_bags():
    """Eight bags, some of them empty, whose keys repeat."""
    offsets = torch.cat([torch.zeros(2, dtype=torch.int64), torch.randint(30, (6,)).sort().values])
    return torch.randint(ROWS, (30,)), offsets


def pair(ours, theirs, **options):
    first = torch.randn(ROWS, WIDTH)
    if "padding_idx" in options:
        first[options["padding_idx"]] = 0
    is_sparse = options.get("mode") != "max"
    return (
        ours.from_pretrained(first.clone(), freeze=False, **options),
        theirs.from_pretrained(first, freeze=False, sparse=is_sparse, **options),
    )


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_match_pytorchs_embedding_bag(pserver, name, mode):
    layers = pair(EmbeddingBag, nn.EmbeddingBag, mode=mode)
    compare_twenty_steps(*layers, OPTIMIZERS[name], draw_bags, [pserver().address for _ in "ab"])


@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ({"mode": "max"}, draw_bags),
        ({"mode": "sum"}, lambda: (*draw_bags(), torch.randn(30))),
        ({"padding_idx": 3}, lambda: (torch.randint(8, (6, 4)),)),
        ({"include_last_offset": True}, lambda: (torch.arange(5), torch.tensor([0, 2, 5]))),
        ({}, lambda: tuple(it.int() for it in draw_bags())),
    ],
    ids=["max", "weights", "padding", "last offset", "int32"],
)
def test_each_option_of_a_bag_matches(options, draw):
    compare_twenty_steps(*pair(EmbeddingBag, nn.EmbeddingBag, **options), OPTIMIZERS["SGD"], draw)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_match_pytorchs_embedding(name, options):
    layers = pair(Embedding, nn.Embedding, **options)
    compare_twenty_steps(*layers, OPTIMIZERS[name], lambda: (torch.randint(ROWS, (3, 9)).T,))


def test_dense_parameters_and_groups_match():
    first, head = torch.randn(ROWS, WIDTH), nn.Linear(WIDTH, 3)
    ours = nn.Sequential(Embedding.from_pretrained(first.clone(), False), copy.deepcopy(head))
    theirs = nn.Sequential(nn.Embedding.from_pretrained(first, False), head)
    references = [
        torch.optim.Adagrad(theirs[0].parameters(), lr=0.2),
        torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1),
    ]
    groups = [
        {"params": ours[0].parameters(), "optimizer": outrigger.Adagrad(lr=0.2)},
        {"params": ours[1].parameters(), "lr": 0.1, "weight_decay": 0.1},
    ]
    with Optimizer(groups, outrigger.SGD(lr=9, momentum=0.5)) as optimizer:
        for keys in torch.randint(ROWS, (20, 16)):
            for model, optimizers in ((ours, [optimizer]), (theirs, references)):
                model.zero_grad()
                model(keys).square().mean().backward()
                for each in optimizers:
                    each.step()
        assert_close(ours(torch.arange(ROWS)), theirs(torch.arange(ROWS)), atol=1e-5, rtol=0)


def test_the_bits_do_not_depend_on_the_number_of_shards(pserver):
    def train(**options):
        torch.manual_seed(0)
        tables = nn.ModuleList([Embedding(WIDTH), EmbeddingBag(WIDTH)])
        with Optimizer(tables.parameters(), outrigger.Adam(0.1), **options) as optimizer:
            for keys in torch.randint(-500, 500, (5, 3, 64, 40)):
                optimizer.zero_grad()
                for part in keys:
                    (tables[0](part).sum(1) * tables[1](part)).sin().sum().backward()
                optimizer.step()
            return [stored(table) for table in tables]

    assert train() == train(pservers=pserver("--ports_num", 3).address, ports_num=3)


def test_n3_any_int64_is_a_key_of_its_own(pserver):
    keys, table = torch.tensor([0, 1, 2**32, 2**53 + 1, -(2**63), -1]), zeros(1)
    options = {"pservers": pserver("--ports_num", 3).address, "ports_num": 3}
    with Optimizer(table.parameters(), COUNTING, **options) as optimizer:
        table(keys).backward(-torch.arange(1.0, 7.0)[:, None])
        optimizer.step()
        assert table(keys.view(torch.uint64)).flatten().tolist() == [1, 2, 3, 4, 5, 6]
        assert stored(table) == {key: [n + 1] for n, key in enumerate(keys.tolist())}


@pytest.mark.parametrize(
    ("dtype", "change_layout"),
    [
        (torch.float32, lambda values: values.T.contiguous().T),
        (torch.float32, lambda values: values.repeat_interleave(2, dim=1)[:, ::2]),
        (torch.float32, lambda values: torch.cat([values + 9, values])[2:]),
        (torch.float32, lambda values: torch.complex(values, -values).conj().imag),
        (torch.float64, torch.Tensor.double),
        (torch.bfloat16, torch.Tensor.bfloat16),
    ],
    ids=["transposed", "sliced", "offset", "lazily negated", "float64", "bfloat16"],
)
def test_n8_a_gradient_counts_by_its_values_and_not_by_its_memory(dtype, change_layout):
    gradient = change_layout(torch.tensor([[1.0, 2, 3], [4, 5, 6]]))
    table, dense = zeros(3).to(dtype), nn.Parameter(torch.zeros(3, 2, dtype=dtype).T)
    with Optimizer([table.weight, dense], COUNTING) as optimizer:
        table(torch.tensor([7, 8])).backward(gradient)
        dense.grad = gradient
        optimizer.step()
        rows = table(torch.tensor([7, 8]))
    assert rows.dtype == dense.dtype == dtype
    assert rows.tolist() == dense.tolist() == [[-1, -2, -3], [-4, -5, -6]]


def test_n8_an_absent_gradient_leaves_its_weights_alone_and_a_sparse_one_counts():
    unused, used = zeros(), zeros()
    idle, plain = nn.Parameter(torch.ones(2)), nn.Embedding(2, 1, sparse=True)
    nn.init.zeros_(plain.weight)
    parameters = [unused.weight, used.weight, idle, plain.weight]
    with Optimizer(parameters, outrigger.SGD(1, weight_decay=0.5)) as optimizer:
        unused(torch.tensor([1]))
        (used(torch.tensor([1])).sum() + plain(torch.tensor([1, 1])).sum()).backward()
        optimizer.step()
        assert (stored(unused), stored(used)) == ({}, {1: [-1, -1]})
    assert (idle.tolist(), plain.weight.tolist()) == ([1, 1], [[0], [-2]])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_changes_nothing(mode):
    def train(evaluate):
        model = nn.ModuleList([Embedding(2), EmbeddingBag(2)])
        with Optimizer(model.parameters(), outrigger.Adam(0.1)) as optimizer:
            for step in range(3):
                optimizer.zero_grad()
                sum(table(torch.tensor([[1, step]])).square().sum() for table in model).backward()
                with mode():
                    for table in model if evaluate else []:
                        assert not table(torch.tensor([[1, 100 + step]])).requires_grad
                optimizer.step()
            return optimizer.steps, [stored(table) for table in model]

    assert train(evaluate=True) == train(evaluate=False)


def test_gradients_add_up_until_a_step_or_either_zero_grad():
    table = zeros(1)
    with Optimizer(table.parameters(), COUNTING) as optimizer:
        for key, drop in enumerate([table.zero_grad, lambda: optimizer.zero_grad(False)]):
            table(torch.tensor([key])).sum().backward()
            drop()
            (table(torch.tensor([5, 6])).sum() + 2 * table(torch.tensor([6])).sum()).backward()
            table(torch.tensor([6, 7])).relu_().add(1).sum().backward()
            optimizer.step()
        table(torch.tensor([9])).sum().backward()
        table.zero_grad()
        optimizer.step()
        assert stored(table) == {5: [-2], 6: [-6], 7: [0]}


def test_a_frozen_table_is_read_and_not_trained():
    table = Embedding.from_pretrained(torch.ones(1, 1), keys=torch.tensor([-4]))
    scale = nn.Parameter(torch.ones(()))
    with Optimizer([table.weight, scale], COUNTING) as optimizer:
        assert optimizer.step(lambda: (3 * scale * table(torch.tensor(-4))).backward() or 8) == 8
        assert (stored(table), scale.item()) == ({-4: [1]}, -2)


def test_a_batch_of_no_keys_or_only_padding_is_a_step_like_any_other():
    table, bag = Embedding(2), EmbeddingBag(2, padding_idx=-1)
    with Optimizer([table.weight, bag.weight], COUNTING) as optimizer:
        rows, sums = table(torch.zeros(0, 3, dtype=torch.int64)), bag(torch.tensor([[-1, -1]]))
        (rows.sum() + sums.sum()).backward()
        optimizer.step()
        assert (rows.shape, sums.tolist(), stored(table), stored(bag)) == (
            (0, 3, 2),
            [[0, 0]],
            {},
            {},
        )


@pytest.mark.parametrize(
    ("initialize", "mean", "std"),
    [
        (lambda weight: None, 0, 1),
        (lambda weight: nn.init.normal_(weight, std=3), 0, 3),
        (lambda weight: weight.data.uniform_(-3, 3), 0, 3**0.5),
        (lambda weight: nn.init.constant_(weight, 2), 2, 0),
    ],
)
def test_pytorchs_initializers_choose_the_first_values(initialize, mean, std):
    table = Embedding(100)
    initialize(table.weight)
    table = pickle.loads(pickle.dumps(copy.deepcopy(table)))
    with Optimizer(table.parameters(), COUNTING), torch.no_grad():
        rows = table(torch.arange(500))
    assert [rows.mean(), rows.std()] == pytest.approx([mean, std], abs=0.05)


def test_a_compiled_model_trains():
    model = nn.Sequential(zeros(1), nn.Tanh())
    with Optimizer(model.parameters(), COUNTING) as optimizer:
        torch.compile(model, backend="aot_eager")(torch.tensor([3])).sum().backward()
        optimizer.step()
        assert stored(model[0]) == {3: [-1]}


def test_what_could_only_go_silently_wrong_is_refused():
    table, keys = Embedding(2), torch.tensor([1])

    def refused(words):
        return pytest.raises(outrigger.UsageError, match=words)

    with refused("is not connected"):
        table(keys)
    with refused("normal or uniform around zero"):
        nn.init.uniform_(table.weight, 0, 1)
    with refused("give first ones to from_pretrained"):
        table.weight.data = torch.ones(3, 2)
    with refused("must be outrigger's SGD"):
        Optimizer(table.parameters(), torch.optim.SGD)
    with refused("must be real numbers"):
        Optimizer([nn.Parameter(torch.ones(1, dtype=torch.complex64))], COUNTING)
    with refused("weights_only"):
        Optimizer(table.parameters(), COUNTING, keep={"state": {"path": object()}})
    with Optimizer(sparse_parameters(table), COUNTING) as optimizer:
        with refused("has an optimizer already"):
            Optimizer(table.parameters(), COUNTING)
        with refused("initialize it before"):
            nn.init.zeros_(table.weight)
        with refused("must be integers"):
            table(keys.float())
        with refused("is not connected"):
            copy.deepcopy(table)(keys)
        with refused("tables are fixed"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        scheduler.step()
        with refused("lr was 1.0 and is now 0.5.*outrigger.Schedule"):
            optimizer.step()
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(table(keys).sum()).backward()
        with refused("GradScaler"):
            scaler.step(optimizer)
        assert stored(table) == {}
