from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from embank._arrays import Array
from embank._table import Table
from embank.errors import InvalidArgument
from embank.torch._modules import TableModule

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Gives the batches of `loader`, and has the tables load the rows of the next `depth` meanwhile.

    `ids_of` maps a batch to `{module or table: ids}`. Only caches are warmed, so results stay the same.
    """

    def __init__(
        self, loader: Iterable[T], ids_of: Callable[[T], Mapping[Any, Array]], depth: int = 1
    ) -> None:
        if depth < 1:
            raise InvalidArgument(f"depth is {depth}, but must be at least 1")
        self.loader, self.ids_of, self.depth = loader, ids_of, depth

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        waiting: deque[T] = deque()
        for batch in self.loader:
            for owner, ids in self.ids_of(batch).items():
                table: Table = owner.table if isinstance(owner, TableModule) else owner
                table.prefetch(ids)
            waiting.append(batch)
            if len(waiting) > self.depth:
                yield waiting.popleft()
        yield from waiting
