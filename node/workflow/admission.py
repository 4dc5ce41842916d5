"""The checks that an instance must pass to join its study, from whichever source it comes."""

import filecmp
import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from node.config.network import LimitSettings
from node.errors import InstanceConflictError, LimitExceededError
from pipelines.errors import NotAssessedError

if TYPE_CHECKING:
    from pipelines.dicom.attributes import DicomAttributes
    from pipelines.dicom.instances import DicomInstance

# Attributes whose values affect a measurement.
_MEASUREMENT_KEYWORDS = (
    "SOPClassUID",
    "SeriesInstanceUID",
    "Rows",
    "Columns",
    "NumberOfFrames",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "RescaleSlope",
    "RescaleIntercept",
    "AcquisitionTime",
)
_PET_KEYWORDS = ("PatientWeight", "PatientSize", "Units", "DecayCorrection")
_DOSE_KEYWORDS = ("RadionuclideTotalDose", "RadiopharmaceuticalStartTime")


class PatientReference(Protocol):
    @property
    def patient_id(self) -> str: ...

    @property
    def issuer(self) -> str: ...


def is_other_patient(study: PatientReference, instance: PatientReference) -> bool:
    """Return whether `instance` names another patient than `study`. An empty value names none."""
    is_other_id = instance.patient_id not in ("", study.patient_id)
    return is_other_id or len({study.issuer, instance.issuer} - {""}) > 1


def check_study_size(instance_count: int, size_bytes: int, limits: LimitSettings) -> None:
    if instance_count > limits.study_instances:
        raise LimitExceededError(
            f"the study exceeds limits.study_instances ({limits.study_instances} objects)"
        )
    if size_bytes > limits.study_bytes:
        raise LimitExceededError(f"the study exceeds limits.study_mb ({limits.study_mb:g} MB)")


class AdmittedFiles(NamedTuple):
    paths: list[Path]
    # Whether rejection notes leave the study no MR, PET or SEG instance.
    is_retracted: bool
    # The series UID of each instance that a rejection note among the files names.
    rejected_instances: dict[str, str]


def admit_files(
    paths: Iterable[Path],
    limits: LimitSettings,
    rejected_uids: Collection[str] = (),
    check_identity: bool = True,
) -> AdmittedFiles:
    """Check the files of one study as the C-STORE receiver would, and return those to analyze.

    Omits `rejected_uids`, and what rejection notes in `paths` name. Raises `StorageFailureError`
    for a conflict, since files have no order of arrival that could decide it. Unreadable files
    pass, so that the reader reports their cause.
    """
    from node.workflow.retraction import REJECTION_NOTE_SOP_CLASS, read_rejected_instances
    from pipelines.dicom.series import read_study_attributes

    admitted_paths, rejected_instances = list[Path](), dict[str, str]()
    headers: dict[Path, DicomAttributes] = {}
    for path in paths:
        header = read_study_attributes(path)
        if header is None or "SOPInstanceUID" not in header:
            admitted_paths.append(path)
            continue
        headers[path] = header
        if header.get_string("SOPClassUID") == REJECTION_NOTE_SOP_CLASS:
            rejected_instances |= read_rejected_instances(path)
    rejected_uids = {*rejected_uids, *rejected_instances}
    copies_by_uid: dict[str, dict[Path, DicomAttributes]] = {}
    for path, header in headers.items():
        if (uid := header.get_string("SOPInstanceUID")) not in rejected_uids:
            copies_by_uid.setdefault(uid, {})[path] = header
    headers = {path: copies[path] for copies in copies_by_uid.values() for path in copies}
    size_bytes = sum(next(iter(copies)).stat().st_size for copies in copies_by_uid.values())
    check_study_size(len(copies_by_uid), size_bytes, limits)
    if check_identity:
        _check_single_patient(headers.values())
    for copies in copies_by_uid.values():
        if len(copies) > 1:
            _check_copies(copies, check_identity)
    is_retracted = bool(rejected_uids) and not any(map(_is_input, headers.values()))
    return AdmittedFiles([*headers, *admitted_paths], is_retracted, rejected_instances)


def _check_single_patient(headers: Iterable[DicomAttributes]) -> None:
    from pipelines.dicom.study_keys import PatientKey, read_patient_key

    patients = {PatientKey("", ""), *map(read_patient_key, headers)}
    # The greatest value of each attribute is nonempty if any is.
    study = PatientKey(*map(max, zip(*patients, strict=True)))
    if any(is_other_patient(study, patient) for patient in patients):
        raise InstanceConflictError(
            "The files of this study have conflicting patient IDs. Remove the wrong copies."
        )


def _check_copies(copies: dict[Path, DicomAttributes], check_identity: bool) -> None:
    from pipelines.dicom.series import normalize_text

    for keyword in ("PatientName", "PatientBirthDate") if check_identity else ():
        values = {normalize_text(header.get_string(keyword)) for header in copies.values()}
        if len(values - {""}) > 1:
            raise InstanceConflictError(
                f"Copies of one image conflict in {keyword}. Remove the outdated copies."
            )
    reference_path, *other_paths = copies
    for path in other_paths:
        try:
            if not is_same_image(reference_path, path):
                raise InstanceConflictError(
                    "The files of this study have conflicting images under one SOP Instance UID. "
                    "Remove the wrong copies."
                )
        except NotAssessedError:
            # The reader prefers an intact copy to an undecodable one.
            reference_path = path if is_decodable(path) else reference_path


def is_decodable(path: Path) -> bool:
    from pipelines.dicom.instances import read_instance

    with suppress(NotAssessedError):
        return bool((instance := read_instance(path)) and _compute_pixel_digest(instance))
    return False


def is_same_image(first_path: Path, second_path: Path) -> bool:
    """Return whether two files with one SOP Instance UID contain the same image.

    A PACS transcodes forwarded instances and corrects names, so the bytes may differ. Decodes pixel
    data, so it must run in a worker. Raises `NotAssessedError` if either file is undecodable.
    """
    from pipelines.dicom.instances import read_instance

    if filecmp.cmp(first_path, second_path, shallow=False):
        return True
    first, second = read_instance(first_path), read_instance(second_path)
    if not (first and second):
        raise NotAssessedError("it is not DICOM")
    return _compute_pixel_digest(first) == _compute_pixel_digest(second) and (
        _get_measurement_values(first) == _get_measurement_values(second)
    )


def _is_input(attributes: DicomAttributes) -> bool:
    from pipelines.dicom.series import INPUT_MODALITIES

    return attributes.get_string("Modality").upper() in INPUT_MODALITIES


def _get_measurement_values(instance: DicomInstance) -> list[object]:
    dose_items = instance.attributes.get_items("RadiopharmaceuticalInformationSequence")
    keywords = _MEASUREMENT_KEYWORDS + (_PET_KEYWORDS if dose_items else ())
    elements = [(instance.attributes, keyword) for keyword in keywords]
    elements += [(item, keyword) for item in dose_items for keyword in _DOSE_KEYWORDS]
    # Numbers are compared by value, since a PACS may format them differently.
    return [
        attributes.get_floats(keyword) or attributes.get_strings(keyword)
        for attributes, keyword in elements
    ]


def _compute_pixel_digest(instance: DicomInstance) -> bytes:
    """Digest an RTSTRUCT's contours, or decoded MR, PET or SEG pixels. Others are never read."""
    from pipelines.dicom.instances import Frame, get_pixel_data_error
    from pipelines.dicom.pixels import iter_stored_frames

    digest, attributes = hashlib.sha256(), instance.attributes
    for roi in attributes.get_items("ROIContourSequence"):
        for contour in roi.get_items("ContourSequence"):
            digest.update(contour.get_string("ContourData").encode())
    if _is_input(attributes) and attributes.get_int("SamplesPerPixel") == 1:
        if error := get_pixel_data_error(instance):
            raise NotAssessedError(error)
        frames = [Frame(instance, index, attributes) for index in range(instance.frame_count)]
        for _, values in iter_stored_frames(frames):
            digest.update(values.astype("<f8").data)
    return digest.digest()
