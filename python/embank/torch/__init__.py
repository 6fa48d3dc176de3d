"""PyTorch modules and an optimiser for Embank tables. Only this package needs PyTorch."""

from embank.torch._collection import EmbeddingBagCollection
from embank.torch._modules import Embedding, EmbeddingBag
from embank.torch._optimizer import Optimizer
from embank.torch._prefetcher import Prefetcher
from embank.torch._saving import load, save

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "Optimizer", "Prefetcher", "load", "save"]
