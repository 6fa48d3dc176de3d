"""One file for a trainer's dense state and the checkpoints of its tables."""

import contextlib
import os
import pickle
import secrets
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from embank._table import Table
from embank.errors import EmbankError, InvalidArgument, NotFound
from embank.torch._modules import tables_in
from embank.torch._ranks import Ranks

FORMAT = 1
#: What a pickled NumPy number needs. A scheduler that uses NumPy leaves those in its optimiser.
_NUMPY_NUMBERS: list[Any] = [
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in "?ilfd"),
]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def _tables(model: torch.nn.Module) -> dict[str, Table]:
    return {place: rows.table for rows, place in tables_in(_unwrapped(model)).items()}


def _own(tables: dict[str, Table], ranks: Ranks) -> dict[str, Table]:
    """Rank 0 acts on served tables. A table in process is a replica, and each rank has its own."""
    return {place: table for place, table in tables.items() if ranks.index == 0 or not table.is_served}


def _read(path: Path, mmap: bool = False) -> dict[str, Any]:
    try:
        # The context takes back all that it is given, even what the program had allowed itself.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([each for each in _NUMPY_NUMBERS if each not in allowed]):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise InvalidArgument(f"{path} can't be loaded: {error}") from error
    if not isinstance(saved, dict) or saved.get("embank") != FORMAT:
        raise InvalidArgument(f"{path} wasn't written by this version of embank.torch.save")
    return saved


def _write(path: Path, saved: dict[str, Any]) -> None:
    """Whole or not at all, and on the disk before the checkpoints that it replaces are deleted."""
    draft = path.with_name(f".{saved['name']}.tmp")
    try:
        with draft.open("xb") as file:
            torch.save(saved, file)
            file.flush()
            os.fsync(file.fileno())
        # A state that `load` would refuse mustn't replace a good file.
        _read(draft, mmap=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _name_to_release(path: Path) -> str | None:
    """The checkpoints of the file at `path`, unless it is a copy of another that still needs them."""
    # Whatever else is there may be overwritten, as by `torch.save`.
    with contextlib.suppress(Exception):
        saved = _read(path, mmap=True)
        return saved["name"] if saved["path"] == str(path) else None
    return None


def _delete(tables: dict[str, Table], name: str | None) -> None:
    for table in tables.values() if name else ():
        with contextlib.suppress(NotFound):
            table.delete_checkpoint(str(name))


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    *others: Stateful,
    step: int | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> None:
    """Checkpoints the model's tables, and writes their ids with the state of `model` and `others`.

    The checkpoints are named, so retention leaves them. Saving over a file deletes that file's.
    Under `torch.distributed` every rank calls this, and rank 0 writes.
    """
    path, ranks = Path(path).absolute(), Ranks(process_group)
    tables = _own(_tables(model), ranks)
    old_name = _name_to_release(path) if ranks.index == 0 else None
    name, old_name = ranks.gather_objects((f"torch-{secrets.token_hex(8)}", old_name))[0]
    saved = {"embank": FORMAT, "name": name, "path": str(path), "step": step}

    is_written = False

    def write(ids: dict[str, str]) -> None:
        nonlocal is_written
        states = [part.state_dict() for part in (_unwrapped(model), *others)]
        _write(path, {**saved, "checkpoints": ids, "states": states})
        is_written = True

    try:
        ids = ranks.finish_together(
            lambda: {at: table.checkpoint(step, name).id for at, table in tables.items()}
        )
        ranks.finish_together(lambda: write(ids) if ranks.index == 0 else None)
    except Exception as error:
        # A rank that has merely lost touch with rank 0 can't know whether the file needs them.
        if not is_written and (ranks.index == 0 or isinstance(error, EmbankError)):
            with contextlib.suppress(EmbankError):
                _delete(tables, name)
        raise
    ranks.finish_together(lambda: _sync_folder(path.parent) if ranks.index == 0 else None)
    ranks.finish_together(lambda: _delete(tables, old_name))


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    *others: Stateful,
    restore: bool = True,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> int | None:
    """Undoes everything since `save`, given the same objects in the same order, and returns its `step`.

    With `restore=False` the tables stay as they are, such as new ones made with `restoreFrom`.
    Under `torch.distributed` every rank calls this, and reads the file.
    """
    ranks, tables = Ranks(process_group), _tables(model)
    restored = _own(tables, ranks) if restore else {}

    def load_dense() -> dict[str, Any]:
        """Finds every fault that it can, before a table loses its later writes."""
        saved = _read(Path(path))
        if saved["checkpoints"].keys() != tables.keys():
            raise InvalidArgument(
                f"{path} has tables at {list(saved['checkpoints'])}, the model at {list(tables)}"
            )
        if len(saved["states"]) != 1 + len(others):
            raise InvalidArgument(
                f"{path} has {len(saved['states']) - 1} states besides the model's, not {len(others)}"
            )
        for place, table in restored.items():
            if all(checkpoint.name != saved["name"] for checkpoint in table.checkpoints()):
                wanted = saved["checkpoints"][place]
                raise NotFound(f"table {table.name} lacks checkpoint {wanted}, which {path} needs")
        for part, state in zip((_unwrapped(model), *others), saved["states"], strict=True):
            part.load_state_dict(state)
        return saved

    def reconnect() -> None:
        for table in tables.values():
            table.reconnect()

    saved = ranks.finish_together(load_dense)
    ranks.finish_together(reconnect)
    ranks.finish_together(lambda: [table.restore(saved["name"]) for table in restored.values()])
    ranks.finish_together(reconnect)
    for rows in tables_in(model):
        rows.clear()
    step: int | None = saved["step"]
    return step
