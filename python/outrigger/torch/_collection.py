"""TorchRec's collection of pooled tables. This is the only module that imports TorchRec."""

from collections.abc import Sequence

import torch
import torchrec
from torchrec.modules.embedding_configs import DataType, pooling_type_to_str
from torchrec.modules.embedding_modules import process_pooled_embeddings, reorder_inverse_indices

from outrigger._errors import UsageError
from outrigger.torch import _lookup
from outrigger.torch._embedding import EmbeddingBag
from outrigger.torch._features import Features
from outrigger.torch._tensors import moved
from outrigger.torch._weight import Weight
from outrigger.torch._wrappers import uncompiled


class EmbeddingBagCollection(torchrec.EmbeddingBagCollection):  # type: ignore[misc]
    """TorchRec's `EmbeddingBagCollection`, whose tables are fetched in one round trip.

    Its `state_dict` has TorchRec's names. The device `meta`, with which TorchRec's users avoid
    making large tables in one process, is not needed here, and means the CPU.
    """

    def __init__(
        self,
        tables: Sequence[torchrec.EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(list(tables), is_weighted, torch.device("meta"))
        device = torch.empty(0, device=device).device
        self._device = torch.device("cpu") if device.type == "meta" else device
        for config in tables:
            self.embedding_bags[config.name] = EmbeddingBag(
                config.num_embeddings,
                config.embedding_dim,
                mode=pooling_type_to_str(config.pooling),
                sparse=True,
                include_last_offset=True,
                device=self._device,
                dtype=torch.float32 if config.data_type == DataType.FP32 else torch.float16,
            )
        self.reset_parameters()

    @uncompiled
    def forward(self, features: torchrec.KeyedJaggedTensor) -> torchrec.KeyedTensor:
        if not isinstance(features, torchrec.KeyedJaggedTensor):
            raise UsageError(f"features must be a KeyedJaggedTensor, not {type(features).__name__}")
        layers = self.embedding_bags.values()
        weights = [layer.weight for layer in layers]
        if not all(isinstance(weight, Weight) for weight in weights):
            return super().forward(features)
        if self._is_weighted and any(layer.mode != "sum" for layer in layers):
            raise NotImplementedError("a weighted collection needs PoolingType.SUM")
        batch = Features(features)
        bags = [
            _lookup.Bags(
                weight,
                batch.keys(names),
                batch.bounds(names),
                layer.mode,
                batch.factors(names) if self._is_weighted else None,
            )
            for layer, weight, names in zip(layers, weights, self._feature_names, strict=True)
        ]
        lookups, heights = [it.lookup for it in bags], set(batch.sizes.values())
        is_one_matrix = len(heights) == 1 and features.inverse_indices_or_none() is None
        device = weights[0].placement[0]
        if is_one_matrix and 0 not in heights and all(it.shape for it in lookups):
            values = _lookup.run_side_by_side(lookups, heights.pop(), device)
        else:
            values = moved(self._join(bags, batch, features), device, torch.float32)
        return torchrec.KeyedTensor(
            keys=self._embedding_names,
            values=values,
            length_per_key=self._lengths_per_embedding,
        )

    def _join(
        self, bags: Sequence[_lookup.Bags], batch: Features, features: torchrec.KeyedJaggedTensor
    ) -> torch.Tensor:
        """Pools each table by itself, and has TorchRec join the outputs."""
        pooled: list[torch.Tensor] = []
        fetched = _lookup.run([it.lookup for it in bags])
        for names, table_bags, rows in zip(self._feature_names, bags, fetched, strict=True):
            pooled += table_bags.pooled(rows).split([batch.sizes[name] for name in names])
        all_names = [name for names in self._feature_names for name in names]
        inverse = reorder_inverse_indices(features.inverse_indices_or_none(), all_names)
        return process_pooled_embeddings(pooled, inverse.cpu())  # type: ignore[no-any-return]
