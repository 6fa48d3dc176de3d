"""Embedding tables too large for GPU memory, in this process or on a cluster."""

from embank._table import Checkpoint, Table, connect, open
from embank.errors import EmbankError, InvalidArgument, NotFound, PermissionDenied, RolledBack, Unavailable

__all__ = [
    "Checkpoint",
    "EmbankError",
    "InvalidArgument",
    "NotFound",
    "PermissionDenied",
    "RolledBack",
    "Table",
    "Unavailable",
    "connect",
    "open",
]
