"""What stands for a table in autograd and in an optimiser."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from embank._table import Batch, Table, lookup_all
from embank.torch import _batches
from embank.torch._batches import Gradient


class Rows:
    """A table and the gradients that await its next step. Every module on one table shares this.

    Gradients stay as backward gave them, a row for each bag, and go to the table so. Only reading
    `parameter.grad` pays for summing them by id.
    """

    _of_table: ClassVar["weakref.WeakValueDictionary[int, Rows]"] = weakref.WeakValueDictionary()

    def __init__(self, table: Table) -> None:
        self.table = table
        self.parameter = Parameter(torch.empty(0, table.dimension))
        self.parameter.rows = weakref.ref(self)
        #: From this rank's backward passes, and not yet seen by the other ranks.
        self.fresh: list[Gradient] = []
        self.settled: list[Gradient] = []
        #: The only gradient in `settled`, while that is summed by id.
        self._summed: Gradient | None = None
        #: Each of its optimisers' way of moving `fresh` to `settled`.
        self.settlers: list[weakref.WeakMethod[Callable[[], None]]] = []

    @classmethod
    def of(cls, table: Table) -> "Rows":
        if not isinstance(table, Table):
            raise TypeError(f"expected a table from embank.open or embank.connect, not {table!r}")
        return cls._of_table.get(id(table)) or cls._of_table.setdefault(id(table), cls(table))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.of, (self.table,)

    def settler(self) -> Callable[[], None] | None:
        """That of its newest optimiser, while it has one."""
        while self.settlers and self.settlers[-1]() is None:
            self.settlers.pop()
        return self.settlers[-1]() if self.settlers else None

    def clear(self) -> None:
        self.fresh, self.settled, self._summed = [], [], None

    def summed(self) -> Gradient | None:
        if settle := self.settler():
            settle()
        if self.settled and (len(self.settled) > 1 or self.settled[0] is not self._summed):
            self._summed = Gradient.join(self.settled).by_id()
            self.settled = [self._summed]
        return self._summed


class Parameter(torch.nn.Parameter):
    """Holds no weights. Its `grad` has one row for each distinct id, and may be changed in place.

    That is all that `GradScaler` and the clipping functions need of a parameter.
    """

    rows: Callable[[], Rows | None]

    @property
    def grad(self) -> Tensor | None:
        rows = self.rows()
        summed = rows and rows.summed()
        return summed.rows if summed else None

    @grad.setter
    def grad(self, new: Tensor | None) -> None:
        rows = self.rows()
        if rows and new is None:
            rows.clear()
        elif rows and new is not None and (summed := rows.summed()):
            summed.rows.copy_(new)


def _own(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)


class _Record(torch.autograd.Function):
    """Ties an answer into the graph. Batch and gradient are copied, since callers reuse buffers."""

    @staticmethod
    def forward(context: Any, _: Parameter, lookup: tuple[Rows, Batch, Tensor]) -> Tensor:
        context.rows, batch, values = lookup
        context.batch = Batch(_own(batch.ids), _own(batch.offsets), batch.pooling, _own(batch.weights))
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        rows = gradient.detach().clone(memory_format=torch.contiguous_format)
        context.rows.fresh.append(Gradient(context.batch, rows))
        return None, None


def look_up(requests: Sequence[tuple[Rows, Batch, bool]]) -> list[Tensor]:
    """Asks each table once, and all at the same time. The flag says whether a batch trains its table."""
    batches: dict[Rows, list[Batch]] = {}
    for rows, batch, _ in requests:
        batches.setdefault(rows, []).append(batch)
    answers = {}
    joined = [(rows.table, _batches.join(parts)) for rows, parts in batches.items()]
    for (rows, parts), values in zip(batches.items(), lookup_all(joined), strict=True):
        # Unlike those of `split`, these pieces may be changed in place.
        sizes = [_batches.row_count(part) for part in parts]
        answers[rows] = iter(values.unsafe_split_with_sizes(sizes) if len(parts) > 1 else [values])
        if rows.settler() is None:
            # No optimiser will ever take them, and they would pile up.
            rows.clear()
    results = []
    for rows, batch, trains in requests:
        values = next(answers[rows])
        if trains and torch.is_grad_enabled():
            values = _Record.apply(rows.parameter, (rows, batch, values))  # type: ignore[no-untyped-call]
        results.append(values)
    return results
