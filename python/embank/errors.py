"""What Embank raises, each class named for what the caller can do about it."""


class EmbankError(Exception):
    """Any failure. `code` is the HTTP API's code for it."""

    code: str = "Internal"


class InvalidArgument(EmbankError, ValueError):
    """The request or the manifest is wrong. Nothing changed."""

    code = "InvalidRequest"


class NotFound(EmbankError, LookupError):
    """No such table, checkpoint or row."""


class PermissionDenied(EmbankError):
    """The token is missing, wrong or too weak."""


class ReadOnly(EmbankError):
    """The table follows another's checkpoints. Write to that one."""

    code = "ReadOnly"


class RolledBack(EmbankError):
    """The table went back to a checkpoint. Call `reconnect()`, and resume from there."""


class Unavailable(EmbankError):
    """Retrying didn't help in time. A write that ends so may have reached some shards."""


class DeadlineExceeded(Unavailable, TimeoutError):
    """The call outlasted the connection's `timeout`. A write that ends so may yet be applied."""


_CLASSES: dict[str, type[EmbankError]] = {
    "InvalidRequest": InvalidArgument,
    "InvalidConfig": InvalidArgument,
    "TooLarge": InvalidArgument,
    "NotFound": NotFound,
    "RowNotFound": NotFound,
    "Unauthorized": PermissionDenied,
    "Forbidden": PermissionDenied,
    "ReadOnly": ReadOnly,
    "RolledBack": RolledBack,
    "Busy": Unavailable,
    "Unavailable": Unavailable,
    "DeadlineExceeded": DeadlineExceeded,
}


def from_code(code: str, message: str) -> EmbankError:
    error = _CLASSES.get(code, EmbankError)(message)
    error.code = code
    return error
