import json
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from embank import _arrays, _gpu
from embank._arrays import Array, Floats, Integers
from embank._native import Handle
from embank.errors import InvalidArgument

Pooling = Literal["sum", "mean"]
Missing = Literal["init", "zeros", "error"]


@dataclass(frozen=True)
class Checkpoint:
    id: str
    #: `pending`, `local`, `complete` or `failed`.
    state: str
    name: str | None
    step: int | None
    rows: int | None
    bytes: int | None
    #: Whether the shards' disks hold it.
    local: bool
    #: Its manifest in the bucket, once uploaded.
    url: str | None
    error: str | None


def _checkpoint(fields: dict[str, Any]) -> Checkpoint:
    return Checkpoint(**{name: fields[name] for name in Checkpoint.__dataclass_fields__})


def _batch(
    ids: Array, offsets: Array | None, pooling: Pooling | None, weights: Array | None
) -> tuple[tuple[Integers, Integers | None, str | None, Floats | None], tuple[int, ...]]:
    """The native form of a batch, and the shape that has one element for each of its rows."""
    id_array = _arrays.integers("ids", ids)
    starts = None if offsets is None else _arrays.integers("offsets", offsets)
    factors = None if weights is None else _arrays.floats("weights", weights)
    if starts is not None and any(
        array is not None and array.ndim != 1 for array in (id_array, starts, factors)
    ):
        raise InvalidArgument("with offsets, ids, offsets and weights must each have one dimension")
    batch = (id_array.reshape(-1), starts, pooling, None if factors is None else factors.reshape(-1))
    return batch, (id_array if starts is None else starts).shape


class Table:
    """An embedding table, from `embank.open` or `embank.connect`. Threads may share one.

    Arrays may be NumPy arrays, PyTorch tensors or lists. A lookup answers in the kind of its ids.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._has_gpu = handle.has_gpu()
        # Without a journal, a table that is merely forgotten would lose its writes.
        self._close = weakref.finalize(self, handle.close)

    @property
    def dimension(self) -> int:
        return self._handle.dimension

    def lookup(
        self,
        ids: Array,
        offsets: Array | None = None,
        pooling: Pooling | None = None,
        weights: Array | None = None,
        missing: Missing = "init",
    ) -> Array:
        """One row for each id or, with `offsets` (where each bag starts), for each bag.

        An id that was never written reads as its initial row, as zeros or as an error.
        """
        if self._has_gpu and (on_gpu := _gpu.batch(ids, offsets, pooling, weights)):
            return on_gpu.lookup(self._handle, missing)
        batch, shape = _batch(ids, offsets, pooling, weights)
        values = np.empty((*shape, self.dimension), dtype=np.float32)
        self._handle.lookup(batch, missing, values.reshape(-1, self.dimension))
        return _arrays.like(ids, values)

    def update(
        self,
        ids: Array,
        gradients: Array,
        offsets: Array | None = None,
        pooling: Pooling | None = None,
        weights: Array | None = None,
        learning_rate: float | None = None,
        step: int | None = None,
    ) -> None:
        """Takes one optimiser step for each distinct id. `gradients` has the shape of the same lookup."""
        on_gpu = _gpu.batch(ids, offsets, pooling, weights) if self._has_gpu else None
        if on_gpu and on_gpu.update(self._handle, gradients, learning_rate, step):
            return
        batch, shape = _batch(ids, offsets, pooling, weights)
        self._handle.update(
            batch, _arrays.rows("gradients", gradients, shape, self.dimension), learning_rate, step
        )

    def put(self, ids: Array, values: Array) -> None:
        """Sets rows, and starts their optimiser state afresh. The last repeat of an id wins."""
        id_array = _arrays.integers("ids", ids)
        self._handle.put(id_array.reshape(-1), _arrays.rows("values", values, id_array.shape, self.dimension))

    def delete(self, ids: Array) -> None:
        self._handle.delete(_arrays.integers("ids", ids).reshape(-1))

    def prefetch(self, ids: Array) -> None:
        """Starts loading rows into the caches, without waiting for that."""
        self._handle.prefetch(_arrays.integers("ids", ids).reshape(-1))

    def checkpoint(self, step: int | None = None, name: str | None = None, wait: bool = True) -> Checkpoint:
        """Saves every write so far. With `wait=False` it returns once the contents are fixed."""
        return _checkpoint(json.loads(self._handle.checkpoint(step, name, wait)))

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return [_checkpoint(fields) for fields in json.loads(self._handle.checkpoints())]

    def delete_checkpoint(self, id_or_name: str) -> None:
        self._handle.delete_checkpoint(id_or_name)

    def status(self) -> dict[str, Any]:
        """What `GET /v1/tables/{t}` answers: the spec, rows, shards and each cache's counters."""
        status: dict[str, Any] = json.loads(self._handle.status())
        return status

    def __len__(self) -> int:
        return int(self.status()["rows"])

    def __bool__(self) -> bool:
        # An empty table is still a table.
        return True

    def close(self) -> None:
        """Stores everything and frees the data folder, or drops the connections."""
        self._close()

    def __enter__(self) -> "Table":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(
    manifest: str | os.PathLike[str],
    data_dir: str | os.PathLike[str],
    *,
    name: str | None = None,
    threads: int | None = None,
) -> Table:
    """Runs a table in this process.

    `name` chooses among several in the manifest. `threads` limits the cores that one call uses.
    """
    return Table(Handle.open(manifest, name, data_dir, threads))


def connect(
    url: str,
    name: str,
    *,
    token: str | None = None,
    ca: str | os.PathLike[str] | None = None,
    patience: float = 60.0,
    direct: bool = True,
) -> Table:
    """Connects to a table through any of its nodes.

    `token` defaults to `EMBANK_TOKEN`, and `ca`, a PEM file, to `EMBANK_CA`. A call that may yet succeed is
    retried for `patience` seconds. With `direct=False`, everything goes through `url`, which forwards it.
    """
    ca = ca or os.environ.get("EMBANK_CA")
    certificates = Path(ca).read_bytes() if ca else None
    return Table(
        Handle.connect(url, name, token or os.environ.get("EMBANK_TOKEN"), certificates, patience, direct)
    )
