import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from embank._table import Table
from embank.errors import InvalidArgument
from embank.torch._modules import EmbeddingBag, Plan, not_compiled, run


class EmbeddingBagCollection(torch.nn.Module):
    """Pools many features with one request to each table, and asks the tables at the same time.

    `features` maps each name to an `EmbeddingBag`, or to a table, which sums. They may share tables.
    As in TorchRec, a jagged tensor's weights count only with `is_weighted`.
    """

    def __init__(self, features: Mapping[str, Table | EmbeddingBag], *, is_weighted: bool = False) -> None:
        super().__init__()
        self.features = {
            name: bag if isinstance(bag, EmbeddingBag) else EmbeddingBag(bag, "sum")
            for name, bag in features.items()
        }
        # A `ModuleDict` would refuse names such as "user.id" and "items".
        self.bags = torch.nn.ModuleList(self.features.values())
        self.is_weighted = is_weighted

    @not_compiled
    def forward(self, features: Any) -> Any:
        """Gives a dict for a dict, and TorchRec's `KeyedTensor` for its `KeyedJaggedTensor`.

        A dict's value is a tuple of `EmbeddingBag`'s arguments, a matrix with a bag in each row, a vector
        with one id for each bag, or a `JaggedTensor`. Other names than the collection's are passed over.
        """
        given = features if isinstance(features, Mapping) else features.to_dict()
        if absent := [name for name in self.features if name not in given]:
            raise InvalidArgument(f"the batch lacks the features {absent}; it has {list(given)}")
        pooled = dict(
            zip(self.features, run([self._plan(name, given[name]) for name in self.features]), strict=True)
        )
        jagged = sys.modules.get("torchrec.sparse.jagged_tensor")
        if jagged is None or not isinstance(features, jagged.KeyedJaggedTensor):
            return pooled
        # A batch may hold each distinct bag once, with a map from samples to bags.
        if inverse := features.inverse_indices_or_none():
            bag_of_sample = dict(zip(*inverse, strict=True))
            pooled = {name: rows[bag_of_sample[name]] for name, rows in pooled.items()}
        return jagged.KeyedTensor.from_tensor_list(list(pooled), list(pooled.values()))

    def _plan(self, name: str, feature: Any) -> Plan:
        bag = self.features[name]
        try:
            if isinstance(feature, Tensor):
                return bag.plan(feature[:, None] if feature.dim() == 1 else feature, None, None, False)
            if isinstance(feature, tuple | list) and 1 <= len(feature) <= 3:
                offsets, weights = (*feature, None, None)[1:3]
                return bag.plan(feature[0], offsets, weights, bag.include_last_offset)
            if hasattr(feature, "weights_or_none"):
                weights = feature.weights_or_none() if self.is_weighted else None
                return bag.plan(feature.values(), feature.offsets(), weights, True)
            raise InvalidArgument(
                "expected a tensor, (ids, offsets), (ids, offsets, weights) or a JaggedTensor"
            )
        except InvalidArgument as error:
            raise InvalidArgument(f"feature {name!r}: {error}") from None
