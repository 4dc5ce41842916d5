"""Comparison of a resent instance with the stored copy. Only reads files."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

from node import files
from node.config.settings import NodeSettings
from node.errors import InstanceConflictError, MalformedDataError
from node.store.instances import IndexedInstance
from node.worker import Worker
from node.workflow.admission import is_decodable, is_same_image
from pipelines.errors import NotAssessedError

# The stored copy has the same bytes, or the same image; is lost or damaged; or has expired.
CopyState = Literal["identical", "equivalent", "damaged", "expired"]


class CopyComparer:
    """Thread-safe. A decoder can crash, so it runs in a worker, which starts on first use."""

    def __init__(self, settings: NodeSettings) -> None:
        self._settings, self._worker, self._lock = settings, Worker(), threading.Lock()

    def close(self) -> None:
        self._worker.stop()

    def compare_copies(self, stored: IndexedInstance, path: Path, content: memoryview) -> CopyState:
        """Compare `stored` with the file at `path`, which has `content`.

        Raises `StorageFailureError` unless that file is the same image or can replace it.
        """
        if not stored.path:
            return "expired"
        try:
            stored_content = stored.path.read_bytes()
        except OSError:
            return "damaged"
        if stored_content == content.tobytes():
            return "identical"
        if stored.checksum not in (None, files.compute_checksum(stored_content)):
            return "damaged"
        with self._lock:
            state = self._worker.run(
                _compare_images, stored.path, path, **self._settings.worker_limits
            )
        if state == "different":
            raise InstanceConflictError("a different image with this UID is already held")
        if state == "undecodable":
            raise MalformedDataError("the pixel data cannot be decoded")
        return state


def _compare_images(
    stored_path: Path, path: Path
) -> Literal["equivalent", "damaged", "different", "undecodable"]:
    if not is_decodable(stored_path):
        return "damaged" if is_decodable(path) else "equivalent"
    with suppress(NotAssessedError):
        return "equivalent" if is_same_image(stored_path, path) else "different"
    return "undecodable"
