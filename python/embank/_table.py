import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from embank import _arrays, _gpu, _native
from embank._arrays import Array, Floats, Integers
from embank._checkpoints import Checkpoint, from_fields, selector
from embank._native import Handle
from embank.errors import InvalidArgument

Pooling = Literal["sum", "mean"]
Missing = Literal["init", "zeros", "error"]


@dataclass(frozen=True)
class _Connection:
    """How to reach a served table. A token that came from the environment isn't kept."""

    url: str
    name: str
    token: str | None = field(repr=False)
    ca: bytes | None
    patience: float
    timeout: float | None
    direct: bool

    def table(self, session: str | None = None) -> "Table":
        return Table(Handle.connect(self, self.token or os.environ.get("EMBANK_TOKEN"), session), self)


@dataclass(slots=True)
class Batch:
    """The ids of a lookup or an update, and how they are pooled."""

    ids: Array
    offsets: Array = None
    pooling: Pooling | None = None
    weights: Array = None

    def on_gpu(self) -> _gpu.Batch | None:
        return _gpu.batch(self.ids, self.offsets, self.pooling, self.weights)

    def on_host(self) -> tuple[tuple[Integers, Integers | None, str | None, Floats | None], tuple[int, ...]]:
        """The native form, and the shape that has one element for each of its rows."""
        ids = _arrays.integers("ids", self.ids)
        starts = None if self.offsets is None else _arrays.integers("offsets", self.offsets)
        factors = None if self.weights is None else _arrays.floats("weights", self.weights)
        if starts is not None and any(
            array is not None and array.ndim != 1 for array in (ids, starts, factors)
        ):
            raise InvalidArgument("with offsets, ids, offsets and weights must each have one dimension")
        native = (ids.reshape(-1), starts, self.pooling, None if factors is None else factors.reshape(-1))
        return native, (ids if starts is None else starts).shape


def lookup_all(requests: Sequence[tuple["Table", Batch]], missing: Missing = "init") -> list[Array]:
    """Asks the served tables all at once. One in this process has the cores to itself in turn."""
    results, served = [], []
    for table, batch in requests:
        if table._has_gpu and (on_gpu := batch.on_gpu()):
            results.append(on_gpu.lookup(table._handle, missing))
            continue
        native, shape = batch.on_host()
        results.append(np.empty((*shape, table.dimension), dtype=np.float32))
        call = (table._handle, native, str(missing), results[-1].reshape(-1, table.dimension))
        if table.is_served:
            served.append(call)
        else:
            _native.lookup([call])
    if served:
        _native.lookup(served)
    return [_arrays.like(batch.ids, values) for (_, batch), values in zip(requests, results, strict=True)]


def update_all(requests: Sequence[tuple["Table", Batch, Array, float | None, int | None]]) -> None:
    """Like `lookup_all`. A request also has the gradients, the learning rate and the step."""
    served = []
    for table, batch, gradients, learning_rate, step in requests:
        if step is not None and not 0 <= step < 2**64:
            raise InvalidArgument(f"step is {step}, but must be from 0 to 2**64 - 1")
        on_gpu = batch.on_gpu() if table._has_gpu else None
        if on_gpu and on_gpu.update(table._handle, gradients, learning_rate, step):
            continue
        native, shape = batch.on_host()
        rows = _arrays.rows("gradients", gradients, shape, table.dimension)
        call = (table._handle, native, rows, learning_rate, step)
        if table.is_served:
            served.append(call)
        else:
            _native.update([call])
    if served:
        _native.update(served)


class Table:
    """An embedding table, from `embank.open` or `embank.connect`. Threads may share one.

    Arrays may be NumPy arrays, PyTorch tensors or lists. A lookup answers in the kind of its ids.
    A served table also works in a forked child and from a pickle, as the same table.
    """

    def __init__(self, handle: Handle, connection: _Connection | None = None) -> None:
        self._handle, self._connection = handle, connection
        self._has_gpu = handle.has_gpu()
        self.name: str = handle.name
        self.dimension: int = handle.dimension
        #: Whether it came from `connect`.
        self.is_served: bool = connection is not None
        # Without a journal, a table that is merely forgotten would lose its writes.
        self._close = weakref.finalize(self, handle.close)

    @property
    def spec(self) -> dict[str, Any]:
        """The manifest's `spec`, with its defaults."""
        spec: dict[str, Any] = json.loads(self._handle.spec())
        return spec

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
        return lookup_all([(self, Batch(ids, offsets, pooling, weights))], missing)[0]

    def lookup_with_version(
        self,
        ids: Array,
        offsets: Array | None = None,
        pooling: Pooling | None = None,
        weights: Array | None = None,
        missing: Missing = "init",
    ) -> tuple[Array, str | None]:
        """As `lookup`, with the id of the checkpoint that the rows are from if the table has `follow`."""
        native, shape = Batch(ids, offsets, pooling, weights).on_host()
        values = np.empty((*shape, self.dimension), dtype=np.float32)
        call = (self._handle, native, str(missing), values.reshape(-1, self.dimension))
        version = _native.lookup_with_version(call)
        return _arrays.like(ids, values), version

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
        update_all([(self, Batch(ids, offsets, pooling, weights), gradients, learning_rate, step)])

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
        return from_fields(json.loads(self._handle.checkpoint(step, name, wait)))

    def restore(self, checkpoint: str | None = None, *, step: int | None = None) -> Checkpoint:
        """Goes back to a checkpoint, by id, name or step, or to the latest. Others get `RolledBack`."""
        wanted = selector(checkpoint, step)
        return from_fields(json.loads(self._handle.restore("latest" if wanted is None else wanted)))

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return [from_fields(fields) for fields in json.loads(self._handle.checkpoints())]

    def delete_checkpoint(self, id_or_name: str) -> None:
        self._handle.delete_checkpoint(id_or_name)

    def status(self) -> dict[str, Any]:
        """What `GET /v1/tables/{t}` answers: the spec, rows, shards and each cache's counters."""
        status: dict[str, Any] = json.loads(self._handle.status())
        return status

    def reconnect(self) -> None:
        """Accepts a served table's present state, after `RolledBack`."""
        self._handle.reconnect()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._connection is None:
            raise TypeError(
                f"table {self.name} runs in this process, so it can't be pickled or copied;"
                " to share one, use embank serve and connect"
            )
        return self._connection.table, (self._handle.session(),)

    def __repr__(self) -> str:
        place = "in this process" if self._connection is None else f"at {self._connection.url}"
        return f"<embank.Table {self.name} of dimension {self.dimension} {place}>"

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
    patience: float = 300.0,
    timeout: float | None = None,
    direct: bool = True,
) -> Table:
    """Connects to a table through any of its nodes.

    `token` defaults to `EMBANK_TOKEN`, and `ca`, a PEM file, to `EMBANK_CA`. A call that may yet succeed is
    retried for `patience` seconds. `timeout` limits a whole call, retries included, unless it is about
    checkpoints. With `direct=False`, everything goes through `url`, which forwards it, as happens
    anyway through a port-forward.
    """
    ca = ca or os.environ.get("EMBANK_CA")
    try:
        certificates = Path(ca).read_bytes() if ca else None
    except OSError as error:
        raise InvalidArgument(f"ca: {error}") from None
    return _Connection(url, name, token, certificates, patience, timeout, direct).table()
