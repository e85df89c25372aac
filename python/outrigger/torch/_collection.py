"""TorchRec's collection of pooled tables. This is the only module that imports TorchRec."""

from collections.abc import Sequence

import numpy as np
import torch
import torchrec
from numpy.typing import NDArray
from torchrec.modules.embedding_configs import DataType, pooling_type_to_str
from torchrec.modules.embedding_modules import process_pooled_embeddings, reorder_inverse_indices

from outrigger._errors import UsageError
from outrigger.torch import _lookup
from outrigger.torch._embedding import EmbeddingBag
from outrigger.torch._tensors import Keys, keys_of, moved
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
        batch = _Batch(features, self._is_weighted)
        layers = list(zip(self.embedding_bags.values(), self._feature_names, strict=True))
        if not all(isinstance(layer.weight, Weight) for layer, _ in layers):
            return super().forward(features)
        bags = [batch.bags(layer, names) for layer, names in layers]
        fetched = _lookup.run([it.lookup for it in bags])

        pooled: list[torch.Tensor] = []
        for (_, names), table_bags, rows in zip(layers, bags, fetched, strict=True):
            output = table_bags.pooled(rows)
            pooled += output.split(batch.sizes(names)) if len(names) > 1 else [output]
        all_names = [name for _, names in layers for name in names]
        inverse = reorder_inverse_indices(features.inverse_indices_or_none(), all_names)
        values = process_pooled_embeddings(pooled, inverse.cpu())
        return torchrec.KeyedTensor(
            keys=self._embedding_names,
            values=moved(values, layers[0][0].weight.placement[0], torch.float32),
            length_per_key=self._lengths_per_embedding,
        )


class _Batch:
    """A `KeyedJaggedTensor` as arrays, which are quicker to cut by feature than tensors are."""

    def __init__(self, features: torchrec.KeyedJaggedTensor, is_weighted: bool) -> None:
        if not isinstance(features, torchrec.KeyedJaggedTensor):
            raise UsageError(f"features must be a KeyedJaggedTensor, not {type(features).__name__}")
        self._keys = keys_of(features.values())
        self._factors = features.weights() if is_weighted else None
        offsets = keys_of(features.offsets()).view(np.int64)
        starts = np.cumsum([0, *features.stride_per_key()]).tolist()
        # Each feature's bags, as the bounds of their keys.
        self._bounds: dict[str, NDArray[np.int64]] = {
            name: offsets[starts[index] : starts[index + 1] + 1]
            for index, name in enumerate(features.keys())
        }

    def sizes(self, names: Sequence[str]) -> list[int]:
        return [len(self._bounds[name]) - 1 for name in names]

    def bags(self, layer: EmbeddingBag, names: Sequence[str]) -> _lookup.Bags:
        """The bags of the features that share a table, one feature after another."""
        keys: list[Keys] = []
        bounds, factors, count = [np.zeros(1, np.int64)], [], 0
        for name in names:
            own = self._bounds[name]
            start, end = int(own[0]), int(own[-1])
            keys.append(self._keys[start:end])
            bounds.append(own[1:] + (count - start))
            if self._factors is not None:
                factors.append(self._factors[start:end])
            count += end - start
        if factors and layer.mode != "sum":
            raise NotImplementedError("a weighted collection needs PoolingType.SUM")
        return _lookup.Bags(
            layer.weight,  # type: ignore[arg-type]
            np.concatenate(keys),
            np.concatenate(bounds),
            layer.mode,
            torch.cat(factors) if factors else None,
        )
