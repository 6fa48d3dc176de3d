"""Stand-ins for `nn.Embedding` and `nn.EmbeddingBag`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from embank._table import Batch, Table
from embank.errors import InvalidArgument
from embank.torch import _batches
from embank.torch._rows import Rows, look_up

Mode = Literal["sum", "mean", "max"]
Module = TypeVar("Module", bound="TableModule")
Function = TypeVar("Function", bound=Callable[..., Any])

#: `torch.compile` can't trace into a table, so it leaves these calls as they are.
not_compiled: Callable[[Function], Function] = torch.compiler.disable


class Plan(NamedTuple):
    """What a module asks its table, and how it makes its output of the answer."""

    module: "TableModule"
    batch: Batch
    finish: Callable[[Tensor], Tensor] = lambda values: values


def run(plans: Sequence[Plan]) -> list[Tensor]:
    answers = look_up([(plan.module._rows, plan.batch, not plan.module.freeze) for plan in plans])
    return [plan.finish(values) for plan, values in zip(plans, answers, strict=True)]


def _integers(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InvalidArgument(f"{name} must be a tensor of int64 or int32, not {found}")
    return tensor.long()


class TableModule(torch.nn.Module):
    """It has no parameters and no state: the table holds the rows, and `Optimizer` trains them."""

    def __init__(self, table: Table, padding_idx: int | None, freeze: bool) -> None:
        super().__init__()
        self._rows = Rows.of(table)
        self.embedding_dim, self.padding_idx, self.freeze = table.dimension, padding_idx, freeze

    @property
    def table(self) -> Table:
        return self._rows.table

    def requires_grad_(self: Module, requires_grad: bool = True) -> Module:
        self.freeze = not requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._rows.clear()

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name}, {self.embedding_dim}{padding}"


class Embedding(TableModule):
    """`nn.Embedding` on a table. `padding_idx` is an id, even if it is negative."""

    def __init__(self, table: Table, padding_idx: int | None = None, *, freeze: bool = False) -> None:
        super().__init__(table, padding_idx, freeze)

    @not_compiled
    def forward(self, input: Tensor) -> Tensor:
        batch = Batch(_integers("input", input).flatten())
        if self.padding_idx is not None:
            # A padding becomes an empty bag.
            batch = _batches.select(batch, batch.ids != self.padding_idx)
        return run([Plan(self, batch)])[0].view(*input.shape, self.embedding_dim)


class EmbeddingBag(TableModule):
    """`nn.EmbeddingBag` on a table. `padding_idx` is an id, even if it is negative."""

    def __init__(
        self,
        table: Table,
        mode: Mode = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
    ) -> None:
        super().__init__(table, padding_idx, freeze)
        if mode not in ("sum", "mean", "max"):
            raise InvalidArgument(f"mode must be sum, mean or max, not {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @not_compiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return run([self.plan(input, offsets, per_sample_weights, self.include_last_offset)])[0]

    def plan(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, has_last: bool) -> Plan:
        batch = _bags(_integers("input", input), offsets, weights, has_last)
        batch.pooling = "mean" if self.mode == "mean" else "sum"
        if self.padding_idx is not None:
            batch = _batches.select(batch, batch.ids != self.padding_idx)
        if self.mode == "max" and weights is not None:
            raise InvalidArgument("per_sample_weights don't go with mode max")
        if self.mode == "max" or (batch.weights is not None and batch.weights.requires_grad):
            return self._plan_to_pool_here(batch)
        return Plan(self, batch)

    def _plan_to_pool_here(self, batch: Batch) -> Plan:
        """A maximum, or the gradient of a weight, takes the rows themselves."""
        offsets = _batches.starts(_batches.bag_lengths(batch))
        ids, positions = batch.ids.unique(return_inverse=True)
        mode, weights = ("max", None) if self.mode == "max" else ("sum", _batches.shares(batch))

        def pool(rows: Tensor) -> Tensor:
            return torch.nn.functional.embedding_bag(
                positions, rows, offsets, mode=mode, per_sample_weights=weights
            )

        return Plan(self, Batch(ids), pool)


def _bags(ids: Tensor, offsets: Tensor | None, weights: Tensor | None, has_last: bool) -> Batch:
    if weights is not None:
        if weights.shape != ids.shape:
            shapes = f"{tuple(weights.shape)}, but the input has {tuple(ids.shape)}"
            raise InvalidArgument(f"per_sample_weights has shape {shapes}")
        weights = weights.flatten().float()
    if ids.dim() == 2 and offsets is None:
        return Batch(ids.flatten(), torch.arange(len(ids), device=ids.device) * ids.shape[1], None, weights)
    if ids.dim() != 1 or offsets is None or (offsets := _integers("offsets", offsets)).dim() != 1:
        raise InvalidArgument(
            "the input must have two dimensions, or one and come with one-dimensional offsets"
        )
    if has_last:
        if len(offsets) == 0 or not 0 <= (end := int(offsets[-1])) <= len(ids):
            raise InvalidArgument(f"the last offset must be the end of the last bag, at most {len(ids)}")
        return Batch(ids[:end], offsets[:-1], None, None if weights is None else weights[:end])
    return Batch(ids, offsets, None, weights)


def tables_in(module: torch.nn.Module) -> dict[Rows, str]:
    """Each table under `module`, with the path of the first module that uses it."""
    found: dict[Rows, str] = {}
    for path, inner in module.named_modules():
        if isinstance(inner, TableModule):
            found.setdefault(inner._rows, path)
    return found
