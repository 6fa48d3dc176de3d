import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from embank._table import Batch, Table, update_all
from embank.errors import InvalidArgument
from embank.torch._batches import Gradient
from embank.torch._modules import tables_in
from embank.torch._ranks import Ranks
from embank.torch._rows import Parameter, Rows

#: A served table's larger update is sent in pieces, well within a node's limit of 256 MiB.
PIECE_BYTES = 128 << 20


class Optimizer(torch.optim.Optimizer):
    """Sends the gradients of the tables under `modules` in `step()`. A manifest chooses the rule.

    `modules` is a module, several, or groups such as `{"params": [bag], "lr": 0.1}`. Each table gets a
    parameter group of its own, whose `lr` defaults to the manifest's.

    Under `torch.distributed` the gradients are averaged over `process_group`, as `DistributedDataParallel`
    does, unless `distributed` is false.
    """

    # `GradScaler` then calls `step` even after an overflow, so that its gradients never outlive it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        modules: torch.nn.Module | Iterable[torch.nn.Module | dict[str, Any]],
        lr: float | None = None,
        *,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        distributed: bool = True,
    ) -> None:
        self._ranks = Ranks(process_group, alone=not distributed)
        self._tables: list[Rows] = []
        self._has_settled = False
        given = [modules] if isinstance(modules, torch.nn.Module) else modules
        groups = [group if isinstance(group, dict) else {"params": group} for group in given]
        super().__init__(groups, {"lr": lr})
        if not self._tables:
            raise InvalidArgument("these modules hold no Embedding or EmbeddingBag of embank.torch")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        for module in [given] if isinstance(given, torch.nn.Module | Tensor) else given:
            if not isinstance(module, torch.nn.Module):
                raise TypeError(f"embank.torch.Optimizer takes modules, not {type(module).__name__}")
            for rows in tables_in(module):
                self._add_table(rows, param_group)

    def _add_table(self, rows: Rows, options: dict[str, Any]) -> None:
        rates = (options.get("lr"), self.defaults["lr"], rows.table.spec["optimizer"]["learningRate"])
        lr = next(rate for rate in rates if rate is not None)
        if unknown := options.keys() - {"params", "lr", "initial_lr", "name"}:
            raise InvalidArgument(f"a group takes lr, but not {sorted(unknown)}: the manifest sets the rest")
        if rows not in self._tables:
            super().add_param_group({**options, "params": [rows.parameter], "lr": lr})
            self._tables.append(rows)
            rows.settlers.append(weakref.WeakMethod(self._settle_to_read))
        elif self.param_groups[self._tables.index(rows)]["lr"] != lr:
            raise InvalidArgument(f"table {rows.table.name} is in two groups with different learning rates")

    def parameters(self) -> list[Parameter]:
        """For `clip_grad_norm_` and the like. If one rank reads their `grad`, every rank must."""
        return [rows.parameter for rows in self._tables]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._has_settled = False
        for rows in self._tables:
            rows.clear()

    def _settle_to_read(self) -> None:
        """`GradScaler` and clipping read each `grad` several times, and only the first need ask the ranks."""
        if not self._has_settled or any(rows.fresh for rows in self._tables):
            self._settle()

    def _settle(self) -> None:
        """Brings in this rank's new gradients and the other ranks'."""
        new = [rows.fresh for rows in self._tables]
        if self._ranks.count > 1:
            own = [Gradient.join(parts) if parts else None for parts in new]
            averaged = self._ranks.average(own, [rows.table.dimension for rows in self._tables])
            new = [
                [part.to(gradient.rows.device) for part in parts] if gradient else parts
                for gradient, parts in zip(own, averaged, strict=True)
            ]
        for rows, parts in zip(self._tables, new, strict=True):
            rows.fresh, rows.settled = [], rows.settled + parts
        self._has_settled = any(rows.settled for rows in self._tables)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step for each id, on the sum of its gradients. They are used up, even if it fails."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._settle()
            gradients = [Gradient.join(rows.settled) if rows.settled else None for rows in self._tables]
            self.zero_grad()
            if not getattr(self, "found_inf", False):
                self._ranks.finish_together(lambda: self._send(gradients))
        except BaseException:
            # `GradScaler` takes these back only after a success, and would multiply a stale scale in.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise
        return loss

    def _send(self, gradients: list[Gradient | None]) -> None:
        scale = getattr(self, "grad_scale", None)
        updates: list[tuple[Table, Batch, Tensor, float | None, int | None]] = []
        steps = {}
        for rows, group, gradient in zip(self._tables, self.param_groups, gradients, strict=True):
            if gradient is None:
                continue
            if scale is not None:
                gradient.rows.div_(scale.to(gradient.rows.device))
            step = steps[rows.parameter] = self.state[rows.parameter].get("step", 0) + 1
            pieces = self._pieces(rows.table, _finite(rows.table, gradient))
            updates += [(rows.table, *piece, float(group["lr"]), step) for piece in pieces]
        update_all(updates)
        for parameter, step in steps.items():
            self.state[parameter]["step"] = step

    def _pieces(self, table: Table, gradient: Gradient) -> list[Gradient]:
        """What this rank sends. No id is in two pieces, or goes to a served table from two ranks."""
        if not table.is_served:
            return [gradient]
        if (ranks := self._ranks.count) > 1:
            # A prime first, so that ids which are all multiples of 8 still spread.
            gradient = gradient.of_ids(gradient.batch.ids % 1_000_003 % ranks == self._ranks.index)
        # A node counts a bag once for each shard that it touches.
        row_bytes, id_count = 4 * table.dimension + 20, len(gradient.batch.ids)
        if max(id_count, len(gradient.rows)) * row_bytes <= PIECE_BYTES:
            return [gradient]
        rows = len(gradient.rows) * table.spec["shards"]
        if rows * row_bytes + id_count * 12 <= PIECE_BYTES:
            return [gradient]
        summed, size = gradient.by_id(), PIECE_BYTES // row_bytes
        pieces = zip(summed.batch.ids.split(size), torch.split(summed.rows, size), strict=True)
        return [Gradient(Batch(ids), rows) for ids, rows in pieces]

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("embank.torch.Optimizer can't be pickled or copied; save its state_dict()")


def _finite(table: Table, gradient: Gradient) -> Gradient:
    """The table would refuse it too, but another table, rank or piece might already have stepped."""
    if math.isfinite(gradient.rows.sum()):
        return gradient
    # As in PyTorch, the gradient of padding or an empty bag may be anything.
    gradient = gradient.of_ids(torch.ones_like(gradient.batch.ids, dtype=torch.bool))
    if not gradient.rows.isfinite().all():
        raise InvalidArgument(f"the gradient of table {table.name} isn't finite")
    return gradient
