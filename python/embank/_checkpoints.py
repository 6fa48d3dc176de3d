"""Checkpoints, and reading one with no server."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from embank import _arrays, _native
from embank._arrays import Array, Floats, Integers
from embank.errors import InvalidArgument


@dataclass(frozen=True)
class Checkpoint:
    id: str
    #: `pending`, `local`, `complete` or `failed`.
    state: str
    name: str | None
    step: int | None
    rows: int | None
    bytes: int | None
    #: What its upload had to send, since the bucket lacked it.
    uploaded_bytes: int | None
    #: Whether the shards' disks hold it.
    local: bool
    #: Its manifest in the bucket, once uploaded.
    url: str | None
    #: Why it failed, or why its upload is being tried again.
    error: str | None


def from_fields(fields: dict[str, Any]) -> Checkpoint:
    fields = {**fields, "uploaded_bytes": fields["uploadedBytes"]}
    return Checkpoint(**{name: fields[name] for name in Checkpoint.__dataclass_fields__})


def selector(checkpoint: str | None, step: int | None) -> str | None:
    if step is None:
        return checkpoint
    if checkpoint is not None:
        raise InvalidArgument("give a checkpoint's id or name, or its step, but not both")
    return f"step={step}"


class Rows(NamedTuple):
    ids: Integers
    values: Floats
    #: The optimiser's state for each id, if it was asked for. With SGD it has no columns.
    state: Floats | None


class CheckpointReader:
    """From `embank.open_checkpoint`. Threads may share one, and it outlasts the checkpoint's deletion."""

    def __init__(self, reader: "_native.Reader") -> None:
        self._reader: _native.Reader | None = reader
        self.checkpoint = from_fields(json.loads(reader.checkpoint()))
        self.dimension = reader.dimension

    def _open(self) -> "_native.Reader":
        if (reader := self._reader) is None:
            raise InvalidArgument("the checkpoint is closed")
        return reader

    def lookup(self, ids: Array, missing: Literal["init", "zeros", "error"] = "init") -> Array:
        """One row for each id, as the table gave it when the checkpoint was taken."""
        id_array = _arrays.integers("ids", ids)
        values = self._open().lookup(id_array.reshape(-1), missing)
        return _arrays.like(ids, values.reshape(*id_array.shape, self.dimension))

    def chunks(self, rows: int = 65536, state: bool = False) -> Iterator[Rows]:
        """Every row once, in no order of ids. A chunk has at most `rows` rows and 64 MiB."""
        if rows < 1:
            raise InvalidArgument("a chunk must have room for at least one row")
        after = None
        while True:
            ids, values, states = self._open().rows(after, rows, state)
            if not len(ids):
                return
            after = int(ids[-1])
            yield Rows(ids, values.reshape(len(ids), -1), states.reshape(len(ids), -1) if state else None)

    def __len__(self) -> int:
        return self.checkpoint.rows or 0

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._reader = None

    def __enter__(self) -> "CheckpointReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_checkpoint(
    path_or_url: str | os.PathLike[str],
    checkpoint: str | None = None,
    *,
    step: int | None = None,
    endpoint: str | None = None,
    region: str | None = None,
    allow_http: bool = False,
    ambient_credentials: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> CheckpointReader:
    """Opens a checkpoint read-only, with no server.

    The place is a checkpoint's `url`, or a data folder, table's folder or bucket that holds one table.
    There `checkpoint` (an id or a name) or `step` chooses one, and otherwise the newest is taken.
    One in a bucket is first downloaded to `scratch`, by default the temporary folder, while
    `progress` is told the bytes done and in all. Keys come from the cloud's usual variables.
    """
    store = {
        "url": os.fspath(path_or_url),
        "endpoint": endpoint,
        "region": region,
        "allowHttp": allow_http,
        "ambientCredentials": ambient_credentials,
    }
    return CheckpointReader(_native.Reader(json.dumps(store), selector(checkpoint, step), scratch, progress))
