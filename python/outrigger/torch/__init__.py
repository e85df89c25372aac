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
"""

from outrigger.torch._embedding import Embedding, EmbeddingBag
from outrigger.torch._optimizer import Optimizer
from outrigger.torch._weight import sparse_parameters

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "sparse_parameters"]
