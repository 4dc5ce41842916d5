"""The PDF report as an Encapsulated PDF instance."""

import highdicom as hd
from pydicom import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from node.results import codes
from node.results.header import build_contributing_equipment, build_series_kwargs
from node.results.pdf import build_pdf
from node.results.sr import format_series_description
from pipelines.findings import Findings

PDF_SERIES_NUMBER_BASE = 9500


def build_encapsulated_pdf(findings: Findings, version: int) -> Dataset:
    description = format_series_description("PDF", findings, version)
    instance = hd.SOPClass(
        study_instance_uid=findings.study_uid,
        sop_class_uid=EncapsulatedPDFStorage,
        modality="DOC",
        **build_series_kwargs(PDF_SERIES_NUMBER_BASE + version, description),
    )
    instance.ContributingEquipmentSequence = [build_contributing_equipment()]
    instance.ConversionType = "WSD"
    instance.AcquisitionDateTime = None
    # The pages name the patient.
    instance.BurnedInAnnotation = "YES"
    instance.DocumentTitle = description
    instance.ConceptNameCodeSequence = [hd.sr.CodedConcept.from_code(codes.IMAGING_REPORT)]
    instance.VerificationFlag = "UNVERIFIED"
    instance.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document = build_pdf(findings, version)
    instance.EncapsulatedDocument, instance.EncapsulatedDocumentLength = document, len(document)
    return instance
