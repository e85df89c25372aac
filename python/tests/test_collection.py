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
