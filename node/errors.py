"""Network errors and C-STORE failure statuses."""

from collections.abc import Iterable
from pathlib import Path

from models.errors import PrognodeError


class NetworkError(PrognodeError):
    """A connection, a request or the binding of a listening socket failed."""


class DeliveryError(NetworkError):
    """A delivery failed in whole or in part.

    `delivered` holds the files that the destination stored, and `lost` those that are missing or
    corrupt on this machine. `is_refused` means that the destination refused an instance.
    """

    def __init__(
        self,
        message: str,
        delivered: Iterable[Path] = (),
        lost: Iterable[Path] = (),
        is_refused: bool = False,
    ) -> None:
        super().__init__(message)
        self.delivered, self.lost, self.is_refused = tuple(delivered), tuple(lost), is_refused


class RetrievalError(NetworkError):
    """A query or retrieval failed or was incomplete."""


class StorageFailureError(PrognodeError):
    """The instance was not requested.

    This class and its subclasses fail a C-STORE: the response carries `status`, and the first 64
    characters of the message as Error Comment.
    """

    status = 0x0110
    kind = "unwanted"


class ServiceUnavailableError(StorageFailureError):
    """An internal error occurred; the sender should retry later."""

    status = 0xA700
    kind = "unavailable"


class OutOfSpaceError(StorageFailureError):
    """Disk space is insufficient; the sender should retry later."""

    status = 0xA700
    kind = "out-of-space"


class LimitExceededError(StorageFailureError):
    """The instance, or its study, exceeds a limit."""

    status = 0xA701
    kind = "too-large"


class DatasetMismatchError(StorageFailureError):
    """The data set does not match its C-STORE request."""

    status = 0xA900
    kind = "mismatch"


class MalformedDataError(StorageFailureError):
    """The data set is truncated, or lacks the UIDs that identify it."""

    status = 0xC000
    kind = "unreadable"


class InstanceConflictError(StorageFailureError):
    """The instance conflicts with a stored instance."""

    status = 0xC001
    kind = "conflict"
