"""The collectives that make the ranks of `torch.distributed` act as one trainer."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from embank._table import Batch
from embank.errors import from_code
from embank.torch._batches import Gradient, as_weighted_sums

T = TypeVar("T")


class Ranks:
    """A process group, the default one, or this process alone. Every rank must make the same calls."""

    def __init__(self, group: "dist.ProcessGroup | None" = None, alone: bool = False) -> None:
        self.group, self.alone = group, alone

    @property
    def count(self) -> int:
        grouped = not self.alone and dist.is_available() and dist.is_initialized()
        return dist.get_world_size(self.group) if grouped else 1

    @property
    def index(self) -> int:
        return dist.get_rank(self.group) if self.count > 1 else 0

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu" if "cpu" in dist.get_backend_config(self.group) else "cuda")

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        tensor = tensor.to(self._device)
        gathered = [torch.empty_like(tensor) for _ in range(self.count)]
        dist.all_gather(gathered, tensor, self.group)
        return gathered

    def gather_objects(self, own: T) -> list[T]:
        gathered = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(gathered, own, self.group)
        return gathered

    def finish_together(self, work: Callable[[], T]) -> T:
        """Returns once every rank has done its `work`. If one fails, all raise and none is left waiting."""
        if self.count == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            self._gather(torch.tensor(1))
            self.gather_objects((getattr(error, "code", "Internal"), f"rank {self.index} failed: {error}"))
            raise
        if any(self._gather(torch.tensor(0))):
            raise from_code(*max(self.gather_objects(("", ""))))
        return result

    def average(self, own: Sequence[Gradient | None], dimensions: Sequence[int]) -> list[list[Gradient]]:
        """For each table, the gradients of the ranks that have one, divided by the number of ranks."""
        counts, arrays = [], [torch.empty(0, device=self._device)]
        for gradient in own:
            if gradient is None:
                counts.append((0, 0, 0))
                continue
            batch = as_weighted_sums(gradient.batch)
            counts.append((1, len(batch.ids), len(gradient.rows)))
            arrays += [batch.ids, batch.offsets, batch.weights, gradient.rows]
        all_counts = [gathered.tolist() for gathered in self._gather(torch.tensor(counts))]
        averaged: list[list[Gradient]] = [[] for _ in own]
        if not any(present for rank in all_counts for present, _, _ in rank):
            return averaged
        # In 4-byte words: every table's arrays travel in one message.
        sizes = [
            [
                (2 * ids, 2 * bags, ids, bags * width)
                for (_, ids, bags), width in zip(rank, dimensions, strict=True)
            ]
            for rank in all_counts
        ]
        message = torch.cat([array.to(self._device).flatten().view(torch.int32) for array in arrays])
        longest = max(1, *(sum(map(sum, rank)) for rank in sizes))
        messages = self._gather(torch.nn.functional.pad(message, (0, longest - len(message))))
        for message, rank_counts, rank_sizes in zip(messages, all_counts, sizes, strict=True):
            for table, (present, _, bags) in enumerate(rank_counts):
                left = len(message) - sum(rank_sizes[table])
                ids, offsets, weights, rows, message = torch.split(message, [*rank_sizes[table], left])
                if present:
                    batch = Batch(_as_int64(ids), _as_int64(offsets), "sum", weights.view(torch.float32))
                    rows = rows.view(torch.float32).reshape(bags, dimensions[table]) / self.count
                    averaged[table].append(Gradient(batch, rows))
        return averaged


def _as_int64(words: Tensor) -> Tensor:
    # The copy aligns them.
    return words.clone().view(torch.int64)
