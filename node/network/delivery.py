"""Protocol-independent tracking of one delivery attempt."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info

from node.errors import DeliveryError, NetworkError

# The C-STORE status and STOW-RS failure reason "Duplicate SOP Instance" (PS3.7 C.5.9), and the
# failure reason 45070 with which Azure's DICOM service reports the same.
ALREADY_STORED_CODES = (0x0111, 45070)


class OutgoingInstance(NamedTuple):
    path: Path
    sop_class_uid: str
    sop_instance_uid: str


class DeliveryAttempt:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.items: list[OutgoingInstance] = []
        self.delivered: list[Path] = []
        self.lost: list[Path] = []
        self.problems: list[str] = []
        self.is_refused = False
        for path in paths:
            try:
                file_meta = read_file_meta_info(path)
                uids = file_meta.MediaStorageSOPClassUID, file_meta.MediaStorageSOPInstanceUID
                self.items.append(OutgoingInstance(path, *uids))
            except FileNotFoundError, InvalidDicomError, AttributeError:
                self.lost.append(path)
                self.problems.append("a file to send is missing or corrupt")
            except OSError as error:
                self.problems.append(f"a file to send cannot be read: {error.strerror}")

    def record_result(self, item: OutgoingInstance, error_message: str | None) -> None:
        if error_message:
            self.problems.append(error_message)
            self.is_refused = True
        else:
            self.delivered.append(item.path)


@contextlib.contextmanager
def track_delivery(paths: Sequence[Path]) -> Iterator[DeliveryAttempt]:
    """Raise `DeliveryError` on exit unless all `paths` were recorded as delivered."""
    attempt = DeliveryAttempt(paths)
    try:
        yield attempt
    except NetworkError as error:
        attempt.problems.append(str(error))
    if undelivered_count := len(paths) - len(attempt.delivered):
        causes = "; ".join(dict.fromkeys(attempt.problems))
        prefix = (
            f"{undelivered_count} of {len(paths)} objects not delivered: "
            if attempt.delivered
            else ""
        )
        raise DeliveryError(prefix + causes, attempt.delivered, attempt.lost, attempt.is_refused)
