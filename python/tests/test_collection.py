"""The collection, against TorchRec's own."""

import copy

import pytest
import torch
from torch.testing import assert_close

import outrigger
import outrigger.torch as ot
from outrigger._session import Session

torchrec = pytest.importorskip("torchrec")
FEATURES = ["seen", "user", "item"]


def collections(is_weighted=False):
    pooling = torchrec.PoolingType.SUM if is_weighted else torchrec.PoolingType.MEAN
    configs = [
        torchrec.EmbeddingBagConfig(
            20, 4, "goods", feature_names=["item", "seen"], pooling=pooling
        ),
        torchrec.EmbeddingBagConfig(10, 3, "user"),
    ]
    for library in (ot, torchrec):
        torch.manual_seed(0)
        yield library.EmbeddingBagCollection(copy.deepcopy(configs), is_weighted)


def draw_batch():
    lengths = torch.randint(4, (len(FEATURES) * 5,), dtype=torch.int32)
    count = int(lengths.sum())
    return torchrec.KeyedJaggedTensor(
        FEATURES, torch.randint(10, (count,)), torch.rand(count), lengths
    )


@pytest.mark.parametrize("is_weighted", [False, True])
def test_training_with_row_wise_adagrad_matches_torchrec(pserver, is_weighted):
    ours, theirs = collections(is_weighted)
    reference = torchrec.optim.RowWiseAdagrad(theirs.parameters(), lr=0.1)
    options = {"pservers": pserver("--ports_num", 2).address, "ports_num": 2}
    with ot.Optimizer(
        ours.named_parameters(), outrigger.RowWiseAdagrad(0.1), **options
    ) as optimizer:
        for _ in range(20):
            batch = draw_batch()
            outputs = [ours(batch), theirs(batch)]
            assert_close(*(it.to_dict() for it in outputs), atol=1e-5, rtol=0)
            for output, own in zip(outputs, (optimizer, reference), strict=True):
                own.zero_grad()
                output.values().sin().sum().backward()
                own.step()
        assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [5, 16, 64])
@pytest.mark.parametrize("is_single", [False, True])
def test_outputs_and_gradients_have_the_bits_of_a_bag_for_each_table(width, is_single):
    def configs():
        shared = torchrec.EmbeddingBagConfig(20, width, "goods", feature_names=["item", "seen"])
        return [torchrec.EmbeddingBagConfig(10, 8, "user"), shared]

    ours = ot.EmbeddingBagCollection(configs())
    batch, seed = draw_batch(), torch.randn(5, 8 + 2 * width)
    if is_single:
        ones = torch.ones(15, dtype=torch.int64)
        batch = torchrec.KeyedJaggedTensor(FEATURES, torch.randint(10, (15,)), lengths=ones)
    user, goods = ours.embedding_bags.values()
    shared = batch.permute([2, 0])
    for is_connected in (False, True):
        optimizer = ot.Optimizer(ours.parameters(), outrigger.SGD(1)) if is_connected else None
        users = user(batch["user"].values(), batch["user"].offsets())
        separate = torch.cat([users, *goods(shared.values(), shared.offsets()).split(5)], 1)
        joined = ours(batch).values()
        assert torch.equal(joined, separate)
        gradients = (torch.autograd.grad(it, ours.parameters(), seed) for it in (joined, separate))
        assert all(map(torch.equal, *gradients))
    optimizer.close()


def test_a_frozen_table_gets_no_gradient_and_a_gradient_can_be_differentiated():
    results = []
    for collection in collections():
        goods, user = collection.parameters()
        goods.requires_grad_(False)
        torch.manual_seed(1)
        scale = torch.randn(5, 11, requires_grad=True)
        (collection(draw_batch()).values() * scale).sum().backward()
        results.append(user.grad.to_dense()[:])
        assert goods.grad is None
    assert_close(results[0].tolist(), results[1].tolist())
    ours, _ = collections()
    with ot.Optimizer(ours.parameters(), outrigger.SGD(1)):
        batch = draw_batch()
        loss = (ours(batch).values() * scale).sum()
        [gradient] = torch.autograd.grad(
            loss, ours.embedding_bags["user"].weight, create_graph=True
        )
        [second] = torch.autograd.grad(gradient.sum(), scale)
    assert second.tolist() == [[0] * 8 + [count] * 3 for count in batch["user"].lengths().tolist()]


def test_bags_that_several_samples_share_are_spread_as_torchrec_does():
    batch = torchrec.KeyedJaggedTensor(
        FEATURES,
        torch.arange(7),
        lengths=torch.tensor([2, 1, 1, 0, 1, 2]),
        stride_per_key_per_rank=[[2], [1], [3]],
        inverse_indices=(FEATURES, torch.tensor([[1, 0, 1], [0, 0, 0], [2, 0, 1]])),
    )
    assert_close(*(it(batch).values() for it in collections()))


def test_all_tables_come_in_one_round_trip(monkeypatch):
    ours, _ = collections()
    calls, call = [], Session.call
    with ot.Optimizer(ours.parameters(), outrigger.SGD(1)):
        monkeypatch.setattr(Session, "call", lambda *args: calls.append(args) or call(*args))
        ours(draw_batch())
        assert [len(wanted) for _, _, wanted in calls] == [2]
