"""The embeddings and the optimizer, against PyTorch's own."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outrigger
from outrigger.torch import Embedding, EmbeddingBag, Optimizer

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


def refused(words):
    return pytest.raises(outrigger.UsageError, match=words)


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
        ({"mode": "max", "padding_idx": -1}, draw_bags),
        ({"max_norm": 1.0, "norm_type": 1.0}, draw_bags),
    ],
    ids=["max", "weights", "padding", "last offset", "int32", "max with padding", "max_norm"],
)
def test_each_option_of_a_bag_matches(options, draw):
    compare_twenty_steps(*pair(EmbeddingBag, nn.EmbeddingBag, **options), OPTIMIZERS["SGD"], draw)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_match_pytorchs_embedding(name, options):
    layers = pair(Embedding, nn.Embedding, **options)
    compare_twenty_steps(*layers, OPTIMIZERS[name], lambda: (torch.randint(ROWS, (3, 9)).T,))


@pytest.mark.parametrize("width", [8, 16, 32, 33])
def test_each_width_matches_with_its_gradient_in_some_columns_of_a_matrix(width):
    first, bags, target = torch.randn(ROWS, width), draw_bags(), torch.randn(8, 2 * width + 1)
    ours, theirs = (
        it.from_pretrained(first.clone(), False) for it in (EmbeddingBag, nn.EmbeddingBag)
    )
    with Optimizer(ours.parameters(), COUNTING):
        outputs = [torch.cat([it(*bags), torch.ones(8, 1), it(*bags)], 1) for it in (ours, theirs)]
        for output in outputs:
            output.backward(target)
        assert_close(*outputs)
        assert_close(ours.weight.grad[torch.arange(ROWS)], theirs.weight.grad)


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


def test_gradients_add_up_until_either_zero_grad():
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
        (lambda weight: weight.data.mul_(0.5), 0, 0.5),
        (lambda weight: nn.init.kaiming_normal_(weight), 0, (2 / 100) ** 0.5),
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


def test_a_compiled_bag_with_padding_is_compiled_once():
    graphs = []
    model = nn.Sequential(EmbeddingBag(2, padding_idx=0), nn.Tanh())
    compiled = torch.compile(
        lambda keys: model(keys).sin(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    for distinct in range(1, 12):
        compiled(torch.arange(12).view(3, 4) % distinct).sum().backward()
    assert len(graphs) == 1


INITIALIZERS = [
    *(nn.init.normal_, nn.init.uniform_, nn.init.ones_, nn.init.eye_, nn.init.orthogonal_),
    *(nn.init.xavier_normal_, nn.init.xavier_uniform_, nn.init.trunc_normal_),
    *(nn.init.kaiming_normal_, nn.init.kaiming_uniform_),
    lambda weight: nn.init.sparse_(weight, 0.5),
    lambda weight: weight.data[3].zero_(),
]


@pytest.mark.parametrize("initialize", INITIALIZERS)
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_a_seed_gives_pytorchs_own_initial_values(name, initialize):
    def make(layers):
        torch.manual_seed(3)
        model = nn.Sequential(getattr(layers, name)(ROWS, WIDTH, padding_idx=-2), nn.Linear(2, 2))
        first = copy.deepcopy(model.state_dict())
        assert isinstance(model[0], getattr(nn, name))
        initialize(model[0].weight)
        return repr(model), first, model.state_dict()

    ours, theirs = make(outrigger.torch), make(nn)
    assert ours[0] == theirs[0]
    assert_close(ours[1:], theirs[1:], atol=0, rtol=0, check_stride=True)


def test_a_flattened_gradient_refuses_what_would_change_the_rows_that_it_leaves_out():
    table = Embedding(10**9, 2)
    (table(torch.tensor([5])) * torch.tensor([3.0, -4.0])).sum().backward()
    gradient = table.weight.grad
    flat = gradient.flatten()
    assert (flat.clamp(min=0).sum(), flat.pow(2).sum(), (flat / 2).norm()) == (3, 25, 2.5)
    assert flat.isfinite().all() and gradient.isfinite().flatten().all()
    assert flat.isfinite().view_as(gradient)[7].all()
    assert flat.any() and not flat.all()
    for call in [
        lambda: flat.clamp(min=1),
        lambda: flat.clamp_(max=-1),
        lambda: flat.pow(0),
        lambda: flat**-1,
        lambda: torch.pow(2, flat),
        lambda: flat / flat,
        lambda: flat * torch.tensor(torch.inf),
        lambda: flat.norm(-torch.inf),
        lambda: flat.all(0),
        lambda: flat.isfinite().sum(),
        lambda: torch.cat([flat.isnan(), flat.isfinite()]),
        lambda: (gradient + 1).flatten(),
    ]:
        with refused("leaves out"):
            call()
    assert gradient.values().tolist() == [[3, -4]]


def test_a_billion_rows_cost_nothing_until_they_are_used():
    table = Embedding(10**9, 16, padding_idx=0)
    nn.init.xavier_uniform_(table.weight)
    table.weight.data[0].zero_()
    keys = torch.tensor([0, 10**9 - 1])
    with Optimizer(table.parameters(), COUNTING) as optimizer:
        before = table(keys)
        (3 * before).sum().backward()
        assert table.weight.grad.mean() == pytest.approx(3e-9)
        assert nn.utils.clip_grad_norm_(table.parameters(), 4) == 12
        flat = torch.cat([table.weight.grad.flatten(), torch.tensor([3.0])])
        assert (flat.norm(), flat.min(), flat @ flat) == pytest.approx((5, 0, 25))
        with refused("leaves out"):
            flat.mean()
        with refused("OUTRIGGER_COPY_LIMIT; index it by key"):
            table.weight.grad.nonzero()
        optimizer.step()
        table.weight.grad.add_(1)
        with refused("rows that no lookup used"):
            optimizer.step()
        with pytest.raises(IndexError, match="index 1000000000 is out of range"):
            table(keys + 1)
    assert before[0].tolist() == [0] * 16 and 0 < before[1].abs().max() < (6 / 10**9) ** 0.5
    assert_close(table(keys), before - torch.tensor([[0], [1]]))
    assert stored(table).keys() == {0, 10**9 - 1}


def test_what_would_take_a_tables_shape_for_its_rows_is_refused():
    table = Embedding(2)
    table(torch.tensor([1, 1 << 50])).sum().backward()
    weight, gradient, row = table.weight, table.weight.grad, torch.zeros(1, 2)
    for use in (
        lambda: setattr(weight, "grad", row),
        lambda: gradient.copy_(row),
        lambda: row.flatten().view_as(weight),
        lambda: weight.data.copy_(torch.randn(weight.shape)),
    ):
        with refused("one row for all keys|every key the same row"):
            use()
    view = gradient[1]
    gradient[7]
    view.zero_()
    with refused("take the view again"):
        gradient.norm()


def test_a_compiled_training_step_may_use_the_weight():
    table = Embedding.from_pretrained(torch.ones(3, 1), freeze=False)

    @torch.compile(backend="eager")
    def train(optimizer):
        (table.weight[torch.tensor([1])].sum() + table.weight.sum()).backward()
        optimizer.step()

    with Optimizer(table.parameters(), COUNTING) as optimizer:
        train(optimizer)
    assert table.weight.tolist() == [[0], [-1], [0]]


def test_tied_weights_and_an_optimizer_of_pytorchs_work():
    def train(layers, make_optimizer):
        torch.manual_seed(0)
        model = nn.Sequential(layers.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS))
        model[1].weight = model[0].weight
        optimizer = make_optimizer(model.parameters())
        for keys in torch.randint(ROWS, (5, 8)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(keys), keys.roll(1)).backward()
            optimizer.step()
        return copy.deepcopy(model).state_dict()["0.weight"]

    expected = train(nn, lambda it: torch.optim.Adagrad(it, 0.1))
    assert_close(train(outrigger.torch, lambda it: torch.optim.Adagrad(it, 0.1)), expected)
    assert_close(train(outrigger.torch, lambda it: Optimizer(it, outrigger.Adagrad(0.1))), expected)


def test_per_sample_weights_get_their_gradient():
    ours, theirs = pair(EmbeddingBag, nn.EmbeddingBag, mode="sum")
    bags, weights = draw_bags(), torch.randn(30, requires_grad=True)
    assert_close(
        *(torch.autograd.grad(it(*bags, weights).square().sum(), weights) for it in (ours, theirs))
    )


def test_a_model_from_the_meta_device_loads_its_rows():
    plain = nn.Embedding(ROWS, WIDTH)
    with torch.device("meta"):
        tables = [Embedding(ROWS, WIDTH) for _ in "ab"]
    tables[0].to_empty(device="cpu").load_state_dict(plain.state_dict())
    tables[1].load_state_dict(plain.state_dict(), assign=True)
    for table in tables:
        assert_close(table(torch.arange(ROWS)), plain.weight)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda table: table.weight.sum(), r"sum\(\) needs every row"),
        (lambda table: table.weight.T, "needs every row"),
        (lambda table: table.weight.detach().numpy(), "needs every row"),
        (lambda table: table.weight.data.add_(1), "needs every row"),
        (lambda table: torch.special.erfinv(table.weight), "needs every row"),
        (lambda table: table.weight.data_ptr(), "has no memory in this process"),
        (lambda table: table.share_memory(), "cannot share a table's memory"),
        (lambda table: len(table.weight), "give it num_embeddings"),
        (lambda table: nn.init.xavier_normal_(table.weight), "give it num_embeddings"),
        (lambda table: nn.init.uniform_(table.weight, 0, 1), "normal or uniform around zero"),
        (lambda table: table(torch.ones(1)), "must be integers"),
        (lambda table: torch.jit.trace(table, torch.tensor([1])), "a trace would hold"),
        (
            lambda table: EmbeddingBag(2)(torch.arange(3), torch.tensor([2, 1])),
            "offsets must start",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_a_table_cannot_do_is_refused(use, words):
    with refused(words):
        use(Embedding(2))
