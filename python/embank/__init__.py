"""Embedding tables too large for GPU memory, in this process or on a cluster."""

from embank._checkpoints import Checkpoint, CheckpointReader, Rows, open_checkpoint
from embank._table import Table, connect, open
from embank.errors import (
    DeadlineExceeded,
    EmbankError,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ReadOnly,
    RolledBack,
    Unavailable,
)

__all__ = [
    "Checkpoint",
    "CheckpointReader",
    "DeadlineExceeded",
    "EmbankError",
    "InvalidArgument",
    "NotFound",
    "PermissionDenied",
    "ReadOnly",
    "RolledBack",
    "Rows",
    "Table",
    "Unavailable",
    "connect",
    "open",
    "open_checkpoint",
]
