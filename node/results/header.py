"""Patient, study, equipment and image plane attributes of result instances."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Any
from uuid import NAMESPACE_OID, uuid5

import highdicom as hd
import numpy as np
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.sr.coding import Code
from pydicom.uid import UID, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import validate_value

from node import __version__
from pipelines.catalog import get_organ
from pipelines.dicom.provenance import MANUFACTURER_NAME
from pipelines.findings import Findings, ReferenceVolume, SourceFrame

UTF8_CHARACTER_SET = "ISO_IR 192"
DEVICE_UID = "2.25.171905832640917450286513904772618355201"

# A PACS matches on these attributes, so they are copied unchanged even when nonconformant.
VERBATIM_KEYWORDS = ("PatientName", "PatientID", "IssuerOfPatientID", "AccessionNumber")
ISSUER_SEQUENCE_KEYWORDS = (
    "IssuerOfPatientIDQualifiersSequence",
    "IssuerOfAccessionNumberSequence",
)
ISSUER_ITEM_KEYWORDS = ("LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType")
# Attributes that are copied only when valid.
VALIDATED_KEYWORDS = (
    *("PatientBirthDate", "PatientSex", "PatientAge", "PatientSize", "PatientWeight"),
    *("StudyDate", "StudyTime", "StudyID", "StudyDescription", "ReferringPhysicianName"),
)
# Attributes that must be present, but may be empty.
TYPE_2_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyDate", "StudyTime", "StudyID", "StudyDescription", "ReferringPhysicianName"),
)
PATIENT_SEX_CODES = {"F": "F", "FEMALE": "F", "M": "M", "MALE": "M", "O": "O", "OTHER": "O"}


@dataclass(frozen=True)
class ReferencedSeries:
    """A referenced series; for a SEG source, one frame per reference slice."""

    series_uid: str
    frames: tuple[SourceFrame, ...]


def create_uid() -> UID:
    return generate_uid(prefix=None)


def build_patient_study_header(findings: Findings) -> Dataset:
    """Build conformant patient and study attributes from the source header."""
    string_values = {
        keyword: _get_json_string(findings.identity.header, keyword)
        for keyword in VERBATIM_KEYWORDS + VALIDATED_KEYWORDS
    }
    string_values |= {
        keyword: _normalize_value(keyword, string_values[keyword]) for keyword in VALIDATED_KEYWORDS
    }
    header = _build_dataset(string_values | {"StudyInstanceUID": findings.study_uid})
    for keyword in ISSUER_SEQUENCE_KEYWORDS:
        for source in _get_json_values(findings.identity.header, keyword)[:1]:
            if issuer := _build_dataset(
                {
                    item_keyword: _get_json_string(source, item_keyword)
                    for item_keyword in ISSUER_ITEM_KEYWORDS
                }
            ):
                setattr(header, keyword, [issuer])
    return header


def _build_dataset(string_values: dict[str, str]) -> Dataset:
    dataset = Dataset()
    for keyword, text in string_values.items():
        if text or keyword in TYPE_2_KEYWORDS:
            # pydicom's validation would log patient data.
            vr = dictionary_VR(keyword)
            dataset.add(DataElement(keyword, vr, text, validation_mode=config.IGNORE))
    return dataset


def _get_json_values(header: dict[str, Any], keyword: str) -> list[Any]:
    return header.get(f"{tag_for_keyword(keyword):08X}", {}).get("Value") or []


def _get_json_string(header: dict[str, Any], keyword: str) -> str:
    values = _get_json_values(header, keyword)
    return "\\".join(
        _format_person_name(value) if isinstance(value, dict) else str(value or "")
        for value in values
    )


def _format_person_name(name_groups: dict[str, str]) -> str:
    """Join `name_groups` into a PN value without surplus trailing delimiters."""
    groups = (
        name_groups.get(group_name, "") for group_name in ("Alphabetic", "Ideographic", "Phonetic")
    )
    trimmed_groups = (group.rstrip("^") if group.count("^") > 4 else group for group in groups)
    return "=".join(trimmed_groups).rstrip("=")


def _normalize_value(keyword: str, text: str) -> str:
    """Return `text` in the standard format of its VR, or "" if it is invalid."""
    vr, text = dictionary_VR(keyword), text.strip()
    if keyword == "PatientSex":
        return PATIENT_SEX_CODES.get(text.upper(), "")
    if vr in ("DA", "TM"):
        text = re.sub("[-./]" if vr == "DA" else ":", "", text)
    # Reject multiple values, control characters, and names with more than five components.
    if re.search(r"[\\\x00-\x1f]", text) or (vr == "PN" and re.search(r"(\^[^=^]*){5}", text)):
        return ""
    try:
        validate_value(vr, text, config.RAISE)
        if vr == "DA":
            date.fromisoformat(text)
    except ValueError:
        return ""
    return text


def build_series_kwargs(series_number: int, description: str) -> dict[str, Any]:
    """Return the keyword arguments common to all highdicom SOP class constructors."""
    return {
        "series_instance_uid": create_uid(),
        "series_number": series_number,
        "series_description": description,
        "sop_instance_uid": create_uid(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER_NAME,
        "manufacturer_model_name": MANUFACTURER_NAME,
        "software_versions": __version__,
        "device_serial_number": DEVICE_UID,
        "specific_character_set": UTF8_CHARACTER_SET,
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def build_contributing_equipment() -> hd.ContributingEquipment:
    return hd.ContributingEquipment(
        purpose_of_reference=Code("109102", "DCM", "Processing Equipment"),
        manufacturer=MANUFACTURER_NAME,
        manufacturer_model_name=MANUFACTURER_NAME,
        software_versions=__version__,
    )


def build_source_stub(
    study_uid: str, series_uid: str, sop_class_uid: str, sop_instance_uid: str
) -> Dataset:
    """Build a minimal source dataset for highdicom, without patient attributes.

    The caller adds the patient attributes to the result afterwards.
    """
    source = Dataset()
    for keyword in TYPE_2_KEYWORDS:
        setattr(source, keyword, None)
    source.StudyInstanceUID = study_uid
    source.SeriesInstanceUID = series_uid
    source.SOPClassUID = sop_class_uid
    source.SOPInstanceUID = sop_instance_uid
    return source


def build_instance_reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = sop_class_uid
    item.ReferencedSOPInstanceUID = sop_instance_uid
    return item


def build_frame_reference(frame: SourceFrame) -> Dataset:
    item = build_instance_reference(frame.sop_class_uid, frame.sop_instance_uid)
    if frame.frame_number:
        item.ReferencedFrameNumber = frame.frame_number
    return item


def build_instance_references(referenced_series: ReferencedSeries) -> list[Dataset]:
    """Return one reference item per distinct instance in `referenced_series`."""
    instances = {frame.sop_instance_uid: frame.sop_class_uid for frame in referenced_series.frames}
    return [build_instance_reference(sop_class, uid) for uid, sop_class in instances.items()]


def set_anatomy_attributes(image: Dataset, findings: Findings, side: str | None) -> None:
    if get_organ(findings.pipeline) == "rectum":
        image.BodyPartExamined = "RECTUM"
        return
    if findings.pipeline:
        image.BodyPartExamined = "BREAST"
    image.Laterality = side[0].upper() if side else ""


def set_lossy_attributes(image: Dataset, findings: Findings) -> None:
    """Mark `image` as lossy if the series from which it derives is."""
    source_role = "t2" if get_organ(findings.pipeline) == "rectum" else "dce"
    for compression in findings.lossy_compressions:
        if compression.role == source_role:
            image.LossyImageCompression = "01"
            if compression.methods:
                image.LossyImageCompressionMethod = list(compression.methods)
            if compression.ratios:
                image.LossyImageCompressionRatio = [f"{ratio:.6g}" for ratio in compression.ratios]


def set_image_plane_attributes(image: Dataset, reference: ReferenceVolume) -> None:
    """Set the image plane attributes common to all slices of `reference`."""
    axes = np.array(reference.affine)[:3, :3].T
    spacing = np.linalg.norm(axes, axis=1)
    column_direction, row_direction = axes[1:] / spacing[1:, None]
    slice_spacing = abs(float(axes[0] @ np.cross(row_direction, column_direction)))
    # Some anonymizers remove Frame of Reference UID, which result instances require.
    image.FrameOfReferenceUID = (
        reference.frame_of_reference_uid or f"2.25.{uuid5(NAMESPACE_OID, reference.series_uid).int}"
    )
    image.PositionReferenceIndicator = None
    image.ImageOrientationPatient = _format_decimal_strings([*row_direction, *column_direction])
    image.PixelSpacing = _format_decimal_strings(spacing[1:])
    image.SliceThickness, image.SpacingBetweenSlices = _format_decimal_strings(
        [reference.slice_thickness_mm or slice_spacing, slice_spacing]
    )


def compute_image_position(reference: ReferenceVolume, index: int) -> list[str]:
    return _format_decimal_strings((np.array(reference.affine) @ (index, 0, 0, 1))[:3])


def _format_decimal_strings(numbers: Iterable[float]) -> list[str]:
    return [f"{round(number, 9) + 0:.10g}" for number in numbers]
