"""Arithmetic on batches whose arrays are one-dimensional tensors, all on one device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from embank._table import Batch
from embank.errors import InvalidArgument


def row_count(batch: Batch) -> int:
    return int((batch.ids if batch.offsets is None else batch.offsets).shape[0])


def bag_lengths(batch: Batch) -> Tensor:
    """Also refuses bad offsets, which PyTorch might take and the table might then never see."""
    if batch.offsets is None:
        return torch.ones_like(batch.ids)
    bounds = torch.cat([batch.offsets, batch.offsets.new_tensor([len(batch.ids)])])
    lengths = bounds.diff()
    if bounds[0] != 0 or (lengths < 0).any():
        raise InvalidArgument(f"offsets must rise from 0 to at most {len(batch.ids)}, the number of ids")
    return lengths


def starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def bag_of_each_id(batch: Batch) -> Tensor:
    return torch.repeat_interleave(bag_lengths(batch), output_size=len(batch.ids))


def shares(batch: Batch) -> Tensor:
    """How much of each id's row is in its bag's."""
    weights = torch.ones_like(batch.ids, dtype=torch.float32) if batch.weights is None else batch.weights
    return weights / bag_lengths(batch)[bag_of_each_id(batch)] if batch.pooling == "mean" else weights


def select(batch: Batch, kept: Tensor) -> Batch:
    """The same bags with only some of their ids. A mean is then over those."""
    lengths = torch.bincount(bag_of_each_id(batch)[kept], minlength=row_count(batch))
    weights = None if batch.weights is None else batch.weights[kept]
    return Batch(batch.ids[kept], starts(lengths), batch.pooling or "sum", weights)


def as_weighted_sums(batch: Batch) -> Batch:
    return Batch(batch.ids, starts(bag_lengths(batch)), "sum", shares(batch))


def join(batches: Sequence[Batch]) -> Batch:
    """One batch whose rows are those of `batches`, in order."""
    if len(batches) == 1:
        return batches[0]
    if len({(batch.pooling, batch.weights is None) for batch in batches}) > 1:
        batches = [as_weighted_sums(batch) for batch in batches]
    joined = Batch(torch.cat([batch.ids for batch in batches]), pooling=batches[0].pooling)
    if batches[0].offsets is not None:
        joined.offsets = starts(torch.cat([bag_lengths(batch) for batch in batches]))
    if batches[0].weights is not None:
        joined.weights = torch.cat([batch.weights for batch in batches])
    return joined


class Gradient(NamedTuple):
    """The gradient of a lookup: one row for each id, or for each bag."""

    batch: Batch
    rows: Tensor

    @staticmethod
    def join(parts: Sequence["Gradient"]) -> "Gradient":
        if len(parts) == 1:
            return parts[0]
        return Gradient(join([part.batch for part in parts]), torch.cat([part.rows for part in parts]))

    def to(self, device: torch.device) -> "Gradient":
        batch = self.batch
        offsets, weights = (
            None if part is None else part.to(device) for part in (batch.offsets, batch.weights)
        )
        return Gradient(Batch(batch.ids.to(device), offsets, batch.pooling, weights), self.rows.to(device))

    def by_id(self) -> "Gradient":
        """One row for each distinct id, in rising order."""
        ids, order = self.batch.ids.sort(stable=True)
        distinct, counts = ids.unique_consecutive(return_counts=True)
        # Each id's sum is a bag of gradient rows, so no row is copied for each use.
        sums = torch.nn.functional.embedding_bag(
            bag_of_each_id(self.batch)[order],
            self.rows,
            starts(counts),
            mode="sum",
            per_sample_weights=shares(self.batch)[order],
        )
        return Gradient(Batch(distinct), sums)

    def of_ids(self, kept: Tensor) -> "Gradient":
        """The part that belongs to some of the ids, without the bags that hold none."""
        batch = select(as_weighted_sums(self.batch), kept)
        used = bag_lengths(batch) > 0
        return Gradient(Batch(batch.ids, batch.offsets[used], "sum", batch.weights), self.rows[used])
