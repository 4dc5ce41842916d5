"""Protocol-independent study query and retrieval."""

import abc
import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from node.config.loader import Config
from node.config.network import LimitSettings
from node.errors import (
    LimitExceededError,
    NetworkError,
    OutOfSpaceError,
    RetrievalError,
    StorageFailureError,
)
from node.network.instance import SAFE_UID_PATTERN, ReceivedInstance
from node.network.query import (
    STUDY_KEYS,
    DateTimeRange,
    PartitionedQuery,
    QueryKeys,
    QueryResponse,
    StudyQuery,
    StudyRecord,
)
from node.network.sop_classes import ANALYZED_SOP_CLASSES

MAX_UIDS_PER_REQUEST = 200
MAX_MATCHES = 250_000

QueryLevel = Literal["STUDY", "SERIES", "IMAGE"]
# Returns the responses to one query, and whether the archive reported truncation.
QueryFunction = Callable[[QueryLevel, QueryKeys], tuple[list[QueryKeys], bool]]


class TransferStatus(NamedTuple):
    """The instance count and error that an archive reports for a retrieval."""

    total_count: int | None = None
    error_message: str | None = None


class StudyDownload:
    """The files received so far for one study."""

    def __init__(self, study_uid: str, directory: Path, limits: LimitSettings) -> None:
        self.study_uid, self._directory, self._limits = study_uid, directory, limits
        self.paths: dict[str, Path] = {}
        self.storage_error: StorageFailureError | None = None
        # The monotonic time at which the latest instance arrived.
        self.last_instance_time = 0.0
        self._byte_count = 0
        self._is_discarded = False
        self._lock = threading.Lock()

    def create_directory(self) -> None:
        """Create the directory. Called once, so deleting it aborts the download."""
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OutOfSpaceError(f"cannot write the study: {error.strerror}") from None

    def store_instance(self, instance: ReceivedInstance) -> None:
        self.last_instance_time = time.monotonic()
        with self._lock:
            try:
                self._write_instance(instance)
            except StorageFailureError as error:
                self.record_error(error)
                raise

    def record_error(self, error: StorageFailureError) -> None:
        if not self.has_fatal_error:
            self.storage_error = error

    @property
    def has_fatal_error(self) -> bool:
        """Whether `storage_error` prevents storing the remaining instances."""
        return isinstance(self.storage_error, LimitExceededError | OutOfSpaceError)

    def discard_files(self) -> None:
        with self._lock:
            self._is_discarded = True
            for path in self.paths.values():
                path.unlink(missing_ok=True)

    def _write_instance(self, instance: ReceivedInstance) -> None:
        if self._is_discarded or instance.study_uid != self.study_uid:
            raise StorageFailureError("the archive sent an instance that was not requested")
        if instance.sop_instance_uid in self.paths:
            return
        self._byte_count += len(instance.content)
        limits = self._limits
        if self._byte_count > limits.study_bytes or len(self.paths) >= limits.study_instances:
            raise LimitExceededError("the study exceeds limits.study_mb or limits.study_instances")
        path = self._directory / f"{instance.sop_instance_uid}.dcm"
        try:
            path.touch(mode=0o600)
            path.write_bytes(instance.content)
        except OSError as error:
            with contextlib.suppress(OSError):
                path.unlink()
            raise OutOfSpaceError(f"cannot write the study: {error.strerror}") from None
        self.paths[instance.sop_instance_uid] = path


class QueryRetrieveClient(abc.ABC):
    def __init__(self, name: str, issuer: str, config: Config) -> None:
        self.name, self._issuer, self._config = name, issuer, config

    @abc.abstractmethod
    def _open_query_session(self) -> contextlib.AbstractContextManager[QueryFunction]: ...

    @abc.abstractmethod
    def _transfer_instances(
        self, download: StudyDownload, instance_keys: QueryKeys | None = None
    ) -> TransferStatus:
        """Retrieve the study, or only `instance_keys` after a failed transfer."""

    def find_studies(self, query: StudyQuery) -> Iterator[StudyRecord]:
        """Return the matches of `query`, oldest first, after closing the connection."""
        date_range = DateTimeRange.from_dates(query.since, query.until)
        records_by_uid: dict[str, StudyRecord] = {}
        with self._translate_errors(), self._open_query_session() as send_query:
            partitioned_query = PartitionedQuery(lambda keys: self._query_studies(send_query, keys))
            for keys in query.iter_matching_keys():
                records = filter(query.matches, partitioned_query.iter_matches(keys, date_range))
                records_by_uid |= {record.study_uid: record for record in records}
        return iter(sorted(records_by_uid.values(), key=_get_chronological_key))

    def find_instances(
        self, study_uid: str, series_description: re.Pattern[str]
    ) -> list[tuple[re.Match[str], str, str]]:
        """Return the description match, series UID and UID of each instance of matching series."""
        study_keys, instances = {"StudyInstanceUID": study_uid}, []
        with self._translate_errors(), self._open_query_session() as send_query:
            series_keys = study_keys | {"SeriesInstanceUID": "", "SeriesDescription": ""}
            for series in send_query("SERIES", series_keys)[0]:
                if match := series_description.search(series["SeriesDescription"]):
                    series_uid = series["SeriesInstanceUID"]
                    keys = study_keys | {"SeriesInstanceUID": series_uid, "SOPInstanceUID": ""}
                    instances += [
                        (match, series_uid, item["SOPInstanceUID"])
                        for item in send_query("IMAGE", keys)[0]
                    ]
        return instances

    def retrieve_study(self, study_uid: str, directory: Path) -> list[Path]:
        """Retrieve `study_uid` into `directory`. A failed retrieval leaves no files."""
        download = StudyDownload(study_uid, directory, self._config.limits)
        try:
            with self._translate_errors():
                download.create_directory()
                self._download_study(download)
        except BaseException:
            download.discard_files()
            raise
        return sorted(download.paths.values())

    def _download_study(self, download: StudyDownload) -> None:
        query = StudyQuery(study_uids=(download.study_uid,))
        record = (
            next(self.find_studies(query), None)
            if SAFE_UID_PATTERN.fullmatch(download.study_uid)
            else None
        )
        if record is None:
            raise NetworkError("the study was not found")
        total_count, error_message = self._transfer_instances(download)
        expected_count = max(record.instances or 0, total_count or 0)
        if 0 < expected_count <= len(download.paths) and not error_message:
            return
        missing_instances = (
            None
            if download.has_fatal_error
            else self._find_missing_instances(download, expected_count)
        )
        if missing_instances and error_message:
            # Some archives abort at the first instance that they cannot send.
            self._retry_instances(download, missing_instances)
        if (
            missing_instances is None
            or missing_instances.keys() - download.paths.keys()
            or not download.paths
        ):
            cause = download.storage_error or error_message or "the archive did not send them"
            progress = f"{len(download.paths)} of {expected_count or 'all'} instances received"
            raise NetworkError(f"{progress}: {cause}")

    def _find_missing_instances(
        self, download: StudyDownload, expected_count: int
    ) -> dict[str, str] | None:
        """Map each missing instance UID to its series UID, or return None if unknown.

        Instances that are never analyzed, such as those of private SOP classes, are not required.
        """
        study_keys, listed_uids, missing_instances = (
            {"StudyInstanceUID": download.study_uid},
            set(),
            {},
        )
        with self._open_query_session() as send_query:
            series_responses, is_truncated = send_query(
                "SERIES", study_keys | {"SeriesInstanceUID": ""}
            )
            for series in series_responses:
                keys = series | study_keys | {"SOPInstanceUID": "", "SOPClassUID": ""}
                instance_responses, has_more = send_query("IMAGE", keys)
                is_truncated |= has_more
                for item in instance_responses:
                    listed_uids.add(uid := item["SOPInstanceUID"])
                    if uid not in download.paths and item["SOPClassUID"] in (
                        "",
                        *ANALYZED_SOP_CLASSES,
                    ):
                        missing_instances[uid] = series["SeriesInstanceUID"]
        return (
            None
            if is_truncated or len(listed_uids) < max(expected_count, len(download.paths))
            else missing_instances
        )

    def _retry_instances(self, download: StudyDownload, series_by_instance: dict[str, str]) -> None:
        for series_uid in dict.fromkeys(series_by_instance.values()):
            uids = [uid for uid, series in series_by_instance.items() if series == series_uid]
            for start in range(0, len(uids), MAX_UIDS_PER_REQUEST):
                uid_list = "\\".join(uids[start : start + MAX_UIDS_PER_REQUEST])
                keys = {"SeriesInstanceUID": series_uid, "SOPInstanceUID": uid_list}
                if self._transfer_instances(download, keys).error_message:
                    return

    def _query_studies(self, send_query: QueryFunction, keys: QueryKeys) -> QueryResponse:
        responses, is_truncated = send_query("STUDY", dict.fromkeys(STUDY_KEYS, "") | keys)
        if not all(response["StudyInstanceUID"] for response in responses):
            raise NetworkError("a query response has no StudyInstanceUID")
        return QueryResponse(
            [StudyRecord.from_response(item, self._issuer) for item in responses], is_truncated
        )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (NetworkError, StorageFailureError) as error:
            cause = str(error).removeprefix(f"{self.name}: ")
            raise RetrievalError(f"{self.name}: {cause}") from None


def validate_match_count(match_count: int) -> None:
    """Raise `NetworkError` if the running `match_count` exceeds `MAX_MATCHES`."""
    if match_count > MAX_MATCHES:
        raise NetworkError(f"the query exceeds {MAX_MATCHES:,} matches: use a shorter date range")


def _get_chronological_key(record: StudyRecord) -> tuple[str, str, str]:
    return str(record.study_date or ""), record.study_time, record.study_uid
