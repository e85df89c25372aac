"""Embeddings whose rows live on pservers, and the optimizer that connects and trains them.

>>> items = outrigger.torch.Embedding(4)
>>> with outrigger.torch.Optimizer(items.parameters(), outrigger.SGD(lr=0.1)) as optimizer:
...     for keys in optimizer.remaining([torch.tensor([7, -1]), torch.tensor([1 << 40])]):
...         optimizer.zero_grad()
...         items(keys).square().sum().backward()
...         optimizer.step()
...     optimizer.finish()
...     [keys.tolist() for keys, rows in items.rows()]
[[7, 1099511627776, -1]]

`EmbeddingBagCollection` needs TorchRec, which is imported only when that name is used.
"""

from typing import TYPE_CHECKING

from outrigger.torch._distributed import DistributedDataParallel, init_process_group
from outrigger.torch._embedding import Embedding, EmbeddingBag
from outrigger.torch._optimizer import Optimizer
from outrigger.torch._weight import dense_parameters, sparse_parameters

if TYPE_CHECKING:
    from outrigger.torch._collection import EmbeddingBagCollection as EmbeddingBagCollection

__all__ = [
    "DistributedDataParallel",
    "Embedding",
    "EmbeddingBag",
    "Optimizer",
    "dense_parameters",
    "init_process_group",
    "sparse_parameters",
]


def __getattr__(name: str) -> object:
    if name != "EmbeddingBagCollection":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from outrigger.torch._collection import EmbeddingBagCollection

    return EmbeddingBagCollection
