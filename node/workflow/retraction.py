"""IOCM rejection notes, with which a hospital retracts images."""

from contextlib import suppress
from pathlib import Path

from pydicom.uid import KeyObjectSelectionDocumentStorage

from pipelines.dicom.instances import read_instance
from pipelines.errors import NotAssessedError

RETRACTED_REASON = "The hospital has withdrawn the images of this study with a rejection note."
REJECTION_NOTE_SOP_CLASS = KeyObjectSelectionDocumentStorage
# Rejected for quality reasons, for patient safety reasons, or for an incorrect worklist entry.
# 113039 only ends the archive's retention, and leaves the images valid.
_REJECTION_CODES = {"113001", "113037", "113038"}


def read_rejected_instances(path: Path) -> dict[str, str]:
    """Map each MR, PET or SEG instance that the note at `path` rejects to its series UID.

    Returns nothing for any other key object selection, or for references to another study.
    """
    # Deferred, since it imports pynetdicom, which batch workers do not otherwise need.
    from node.network.sop_classes import ANALYZED_SOP_CLASSES

    note = None
    with suppress(NotAssessedError):
        note = read_instance(path)
    if not note:
        return {}
    title = note.attributes.get_first_item("ConceptNameCodeSequence")
    if (
        title.get_string("CodingSchemeDesignator") != "DCM"
        or title.get_string("CodeValue") not in _REJECTION_CODES
    ):
        return {}
    return {
        item.get_string("ReferencedSOPInstanceUID"): series.get_string("SeriesInstanceUID")
        for study in note.attributes.get_items("CurrentRequestedProcedureEvidenceSequence")
        if study.get_string("StudyInstanceUID") == note.attributes.get_string("StudyInstanceUID")
        for series in study.get_items("ReferencedSeriesSequence")
        for item in series.get_items("ReferencedSOPSequence")
        if item.get_string("ReferencedSOPClassUID") in ("", *ANALYZED_SOP_CLASSES)
    }
