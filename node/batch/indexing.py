"""Groups files by study, and prepares a study's files for reading."""

import io
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from models.errors import PrognodeError
from node.batch.checkpoint import StudyPart
from node.batch.discovery import READ_ERRORS, FileBatch, describe_read_error, open_zip
from node.batch.errors import BatchError
from node.config.network import LimitSettings
from node.logs import suppress_library_logs
from node.network.query import StudyRecord
from node.results.digest import compute_digest
from node.workflow.admission import check_study_size

if TYPE_CHECKING:
    from pipelines.dicom.attributes import DicomAttributes

# Successive prefix sizes, in bytes, read to find a file's Study Instance UID.
HEADER_READ_SIZES = (2**14, 2**22, 2**26)
_LOCAL_KINDS = ("folder", "zip")


class FileBatchIndex(NamedTuple):
    parts: list[StudyPart]
    # A message about the files whose study could not be determined.
    problem: str | None


def index_file_batch(batch: FileBatch) -> FileBatchIndex:
    """Group the files of `batch` by Study Instance UID."""
    suppress_library_logs()
    records_by_study: dict[str, list[StudyRecord]] = {}
    names_by_study: dict[str, list[str]] = {}
    unreadable_names, cause = [], ""
    for name in batch.files:
        try:
            if (attributes := _read_header(batch, name)) is not None:
                record = _build_study_record(attributes)
                records_by_study.setdefault(record.study_uid, []).append(record)
                names_by_study.setdefault(record.study_uid, []).append(name)
        except (PrognodeError, *READ_ERRORS) as error:
            unreadable_names.append(name)
            cause = describe_read_error(error)
    parts = []
    for study_uid, study_file_names in names_by_study.items():
        # An unreadable file may belong to any study in the batch, so it is added to each.
        file_names = (*study_file_names, *unreadable_names)
        fingerprint = sum(compute_fingerprint(name, batch.files[name]) for name in file_names)
        parts.append(
            StudyPart(
                merge_study_records(records_by_study[study_uid]),
                batch.kind,
                batch.location,
                file_names,
                fingerprint,
            )
        )
    if not unreadable_names:
        return FileBatchIndex(parts, None)
    suffix = f" Nor can {len(unreadable_names) - 1} more beside it." if unreadable_names[1:] else ""
    return FileBatchIndex(
        parts, f"{batch.location}/{unreadable_names[-1]} cannot be read: {cause}.{suffix}"
    )


def compute_fingerprint(*values: object) -> int:
    return int(compute_digest(*values)[:12], 16)


def merge_study_records(records: Sequence[StudyRecord]) -> StudyRecord:
    """Merge the `records` of one study. MR records take precedence over SEG and SR records."""
    ranked_records = sorted(records, key=lambda record: "MR" not in record.modalities)
    field_names = (
        "patient_id",
        "issuer",
        "study_date",
        "study_time",
        "accession_number",
        "description",
    )
    merged_fields = {
        name: value
        for ranked_record in reversed(ranked_records)
        for name in field_names
        if (value := vars(ranked_record)[name])
    }
    modalities = {modality for record in records for modality in record.modalities}
    return replace(ranked_records[0], **merged_fields, modalities=tuple(sorted(modalities)))


def read_birth_date(parts: Sequence[StudyPart]) -> date | None:
    """Read the birth date from the first file of each local part, until one has it."""
    for part in parts:
        with suppress(PrognodeError, KeyError, *READ_ERRORS):
            header = _read_header(part, part.file_names[0]) if part.kind in _LOCAL_KINDS else None
            if header is not None and (birth_date := header.get_date("PatientBirthDate")):
                return birth_date
    return None


def prepare_local_files(
    parts: Sequence[StudyPart], temp_directory: Path, limits: LimitSettings
) -> list[Path]:
    """Return the local paths of `parts`, extracting zip members into `temp_directory`.

    Extracted files get generated names.
    """
    paths = [
        Path(part.location, name)
        for part in parts
        if part.kind == "folder"
        for name in part.file_names
    ]
    # Otherwise the analysis would skip them, and be checkpointed as covering all files.
    if unreadable_count := sum(not os.access(path, os.R_OK) for path in paths):
        raise BatchError(f"{unreadable_count} of its {len(paths)} files cannot be opened.")
    try:
        zip_parts = [
            (open_zip(Path(part.location)), part.file_names) for part in parts if part.kind == "zip"
        ]
        members = [
            (zip_file, zip_file.getinfo(name)) for zip_file, names in zip_parts for name in names
        ]
        _check_size_limits([member.file_size for _, member in members], len(paths), limits)
        for index, (zip_file, member) in enumerate(members):
            paths.append(temp_directory / f"{index}.dcm")
            # zipfile stops at the declared size, and checks the CRC.
            with zip_file.open(member) as source, paths[-1].open("wb") as target:
                shutil.copyfileobj(source, target)
    except (KeyError, *READ_ERRORS) as error:
        raise BatchError(
            f"Its zip file cannot be unpacked: {describe_read_error(error)}."
        ) from None
    return paths


def _check_size_limits(sizes: list[int], other_file_count: int, limits: LimitSettings) -> None:
    """Check the declared `sizes` of zip members, so that nothing oversized is extracted."""
    if max(sizes, default=0) > limits.instance_bytes:
        raise BatchError(f"The study exceeds limits.instance_mb ({limits.instance_mb:g}).")
    if sizes:
        check_study_size(len(sizes) + other_file_count, sum(sizes), limits)


def _read_header(batch: FileBatch | StudyPart, name: str) -> DicomAttributes | None:
    """Return the header attributes of the file `name`, or None if it is not DICOM."""
    from pipelines.dicom.series import read_study_attributes

    for size in HEADER_READ_SIZES:
        with _open_file(batch, name) as file:
            header_bytes = file.read(size)
        attributes = read_study_attributes(io.BytesIO(header_bytes))
        # SeriesInstanceUID follows StudyInstanceUID, so its presence shows that the latter is
        # complete.
        if attributes is not None and "SeriesInstanceUID" in attributes:
            return attributes
        is_dicom = header_bytes[128:132] == b"DICM" or name.lower().endswith(".dcm")
        # Some archives store data sets without a preamble, starting at group 0002 or 0008.
        if len(header_bytes) < size or not (is_dicom or header_bytes[:2] in (b"\2\0", b"\x08\0")):
            break
    if is_dicom:
        raise BatchError("its header is truncated, or lacks the study or series UID")
    return None


def _open_file(batch: FileBatch | StudyPart, name: str) -> IO[bytes]:
    location = Path(batch.location)
    return open_zip(location).open(name) if batch.kind == "zip" else (location / name).open("rb")


def _build_study_record(attributes: DicomAttributes) -> StudyRecord:
    from pipelines.dicom.study_keys import read_patient_key, read_study_date

    patient_id, issuer = read_patient_key(attributes)
    return StudyRecord(
        study_uid=attributes.get_string("StudyInstanceUID"),
        patient_id=patient_id,
        issuer=issuer,
        study_date=read_study_date(attributes),
        study_time=attributes.get_string("StudyTime").replace(":", ""),
        accession_number=attributes.get_string("AccessionNumber"),
        description=attributes.get_string("StudyDescription"),
        modalities=(attributes.get_string("Modality").upper(),),
    )
