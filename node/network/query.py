"""Study queries, their results, and partitioning against archive result limits."""

import contextlib
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

from node.errors import NetworkError, RetrievalError

QueryKeys = dict[str, str]

STUDY_KEYS = (
    "StudyInstanceUID",
    "PatientID",
    "IssuerOfPatientID",
    "StudyDate",
    "StudyTime",
    "AccessionNumber",
    "StudyDescription",
    "ModalitiesInStudy",
    "NumberOfStudyRelatedInstances",
)


@dataclass(frozen=True)
class StudyRecord:
    study_uid: str
    patient_id: str = field(default="", repr=False)
    issuer: str = ""
    study_date: date | None = None
    study_time: str = ""
    accession_number: str = field(default="", repr=False)
    description: str = ""
    modalities: tuple[str, ...] = ()
    instances: int | None = None

    @classmethod
    def from_response(cls, response: QueryKeys, default_issuer: str) -> Self:
        study_date, instance_count = None, response["NumberOfStudyRelatedInstances"]
        with contextlib.suppress(ValueError):
            study_date = date.fromisoformat(response["StudyDate"].replace(".", ""))
        return cls(
            study_uid=response["StudyInstanceUID"],
            patient_id=response["PatientID"],
            issuer=response["IssuerOfPatientID"] or default_issuer,
            study_date=study_date,
            study_time=response["StudyTime"].replace(":", ""),
            accession_number=response["AccessionNumber"],
            description=response["StudyDescription"],
            modalities=tuple(re.findall(r"\w+", response["ModalitiesInStudy"].upper())),
            instances=int(instance_count)
            if instance_count.isdecimal() and int(instance_count)
            else None,
        )


@dataclass(frozen=True)
class StudyQuery:
    """A conjunction of criteria. Only `description` takes * and ? as wildcards."""

    since: date | None = None
    until: date | None = None
    modality: str = ""
    description: str = ""
    patient_ids: tuple[str, ...] = field(default=(), repr=False)
    accession_numbers: tuple[str, ...] = field(default=(), repr=False)
    study_uids: tuple[str, ...] = ()

    def matches(self, record: StudyRecord) -> bool:
        """Recheck `record`, as archives match loosely and ignore unsupported keys."""
        study_date, pattern = record.study_date, (self.description or "*").replace("[", "[[]")
        identifiers = (record.patient_id, record.accession_number, record.study_uid)
        identifier_pairs = zip(identifiers, self._identifier_sets, strict=True)
        return (
            all(not values or (value and value in values) for value, values in identifier_pairs)
            and (not self.since or (study_date is not None and study_date >= self.since))
            and (not self.until or (study_date is not None and study_date <= self.until))
            and (
                not (self.modality and record.modalities)
                or self._normalized_modality in record.modalities
            )
            and fnmatchcase(record.description.casefold(), pattern.casefold())
        )

    def iter_matching_keys(self) -> Iterator[QueryKeys]:
        """Yield the matching keys of each request, excluding the date range."""
        common_keys = {"ModalitiesInStudy": self._normalized_modality} if self.modality else {}
        for keyword, values in (
            ("StudyInstanceUID", self.study_uids),
            ("AccessionNumber", self.accession_numbers),
            ("PatientID", self.patient_ids),
        ):
            if values:
                # An empty key would match every study.
                for value in filter(None, dict.fromkeys(values)):
                    yield common_keys | {keyword: _replace_wildcards(value)}
                return
        yield common_keys

    @cached_property
    def _identifier_sets(self) -> list[frozenset[str]]:
        return [*map(frozenset, (self.patient_ids, self.accession_numbers, self.study_uids))]

    @property
    def _normalized_modality(self) -> str:
        return self.modality.strip().upper()


def extract_response_keys(dataset: Any, keys: QueryKeys) -> QueryKeys:
    """Return the values of `keys` in `dataset` as strings, empty where absent."""
    try:
        return {keyword: _format_key_value(dataset.get(keyword)) for keyword in keys}
    except Exception:
        # pydicom decodes a value on first access, and its exceptions contain the value.
        raise NetworkError("a query response cannot be decoded") from None


def _format_key_value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str | int):
        return str(value).strip()
    return "\\".join(map(str, value)).strip()


def _replace_wildcards(value: str) -> str:
    """Replace wildcards and list separators with ?, as DICOM has no escapes."""
    return re.sub(r"[*\\,]", "?", value)


MIN_DATE_ORDINAL, MAX_DATE_ORDINAL = date(1800, 1, 1).toordinal(), date(2999, 12, 31).toordinal()
SECONDS_PER_DAY = 24 * 3600


class QueryResponse(NamedTuple):
    records: list[StudyRecord]
    # The archive reported that the response is incomplete.
    is_truncated: bool = False


class DateTimeRange(NamedTuple):
    first_day: int = MIN_DATE_ORDINAL
    last_day: int = MAX_DATE_ORDINAL
    start_second: int = 0
    end_second: int = SECONDS_PER_DAY

    @classmethod
    def from_dates(cls, since: date | None, until: date | None) -> DateTimeRange:
        return cls(
            since.toordinal() if since else MIN_DATE_ORDINAL,
            until.toordinal() if until else MAX_DATE_ORDINAL,
        )

    def to_matching_keys(self) -> QueryKeys:
        keys = {}
        if self != DateTimeRange():
            keys["StudyDate"] = "-".join(f"{date.fromordinal(day):%Y%m%d}" for day in self[:2])
        if self[2:] != DateTimeRange()[2:]:
            keys["StudyTime"] = (
                f"{_format_dicom_time(self.start_second)}-{_format_dicom_time(self.end_second)}"
            )
        return keys

    def split_at_median(self, records: list[StudyRecord]) -> list[DateTimeRange]:
        """Return the ranges before, at and after the median record, if any is narrower."""
        first, last, start, end = self
        if first < last:
            days = [record.study_date.toordinal() for record in records if record.study_date]
            if not (days := [day for day in days if first <= day <= last]):
                return []
            day = statistics.median_low(days)
            spans = ((first, day - 1), (day, day), (day + 1, last))
            return [DateTimeRange(low, high) for low, high in spans if low <= high]
        times = [_parse_dicom_time(record.study_time) for record in records]
        if not (
            times_in_range := [time for time in times if time is not None and start <= time <= end]
        ):
            return []
        median_time = statistics.median_low(times_in_range)
        # Adjacent ranges share their bounds, so no TM value of any precision is skipped.
        split_points = [
            split_point
            for split_point in (median_time - 1, median_time + 1)
            if start < split_point < end
        ]
        return [
            DateTimeRange(first, last, *span)
            for span in pairwise([start, *split_points, end])
            if split_points
        ]


class PartitionedQuery:
    """Get every match from an archive that may silently truncate its responses.

    An archive's result limit is at least the length of its longest response, so a shorter response
    is complete. The longest is queried again in partitions, by date and then by time, until each
    partition's response is shorter.
    """

    def __init__(self, send_query: Callable[[QueryKeys], QueryResponse]) -> None:
        self._send_query = send_query
        # A response with a single match is assumed complete.
        self._max_response_length = 2
        self._result_limit: int | None = None

    def iter_matches(self, keys: QueryKeys, date_range: DateTimeRange) -> Iterator[StudyRecord]:
        """Yield every match of `keys` in `date_range`, possibly with duplicates."""
        records, is_truncated = self._send_query(keys | date_range.to_matching_keys())
        self._max_response_length = max(self._max_response_length, len(records))
        if not is_truncated and len(records) < self._max_response_length:
            yield from records
            return
        partitions = date_range.split_at_median(records)
        seen_uids, has_new_matches = {record.study_uid for record in records}, False
        for partition in partitions:
            for record in self.iter_matches(keys, partition):
                has_new_matches = has_new_matches or record.study_uid not in seen_uids
                yield record
        # A new match may be a newly stored study; the repeated response is then longer.
        if has_new_matches and not is_truncated and self._result_limit is None:
            is_truncated = len(
                self._send_query(keys | date_range.to_matching_keys()).records
            ) == len(records)
        if is_truncated:
            self._result_limit = len(records)
        if is_truncated or len(records) == self._result_limit:
            self._validate_partitions(date_range, partitions)
        yield from records

    def _validate_partitions(
        self, date_range: DateTimeRange, partitions: list[DateTimeRange]
    ) -> None:
        message = f"the archive truncates responses at {self._result_limit} matches"
        if date_range == DateTimeRange():
            # Only a query without a date range matches studies that have no date.
            raise RetrievalError(f"{message}: specify a date range to partition")
        if not partitions:
            raise RetrievalError(f"{message}: search by patient or accession number")


def _format_dicom_time(second: int) -> str:
    if second == SECONDS_PER_DAY:
        return "235959.999999"
    return f"{second // 3600:02}{second // 60 % 60:02}{second % 60:02}"


def _parse_dicom_time(time: str) -> int | None:
    digits = time[:6].ljust(6, "0")
    if not (time and digits.isdecimal()):
        return None
    return int(digits[:2]) * 3600 + int(digits[2:4]) * 60 + int(digits[4:])
