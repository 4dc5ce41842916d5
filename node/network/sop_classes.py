"""The SOP classes and transfer syntaxes that the node negotiates."""

from collections.abc import Iterable

from pydicom import uid
from pydicom.uid import UID
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.service_class import ServiceClass, StorageServiceClass
from pynetdicom.sop_class import uid_to_service_class

VERIFICATION = UID("1.2.840.10008.1.1")
LABEL_MAP_SEGMENTATION = UID("1.2.840.10008.5.1.4.1.1.66.7")

ANALYZED_SOP_CLASSES = (
    uid.MRImageStorage,
    uid.EnhancedMRImageStorage,
    uid.LegacyConvertedEnhancedMRImageStorage,
    uid.PositronEmissionTomographyImageStorage,
    uid.EnhancedPETImageStorage,
    uid.LegacyConvertedEnhancedPETImageStorage,
    uid.SegmentationStorage,
    LABEL_MAP_SEGMENTATION,
    uid.RTStructureSetStorage,
)
RESULT_SOP_CLASSES = {
    "sr": uid.Comprehensive3DSRStorage,
    "seg": uid.SegmentationStorage,
    "summary": uid.SecondaryCaptureImageStorage,
    "subtraction": uid.MRImageStorage,
    "kinetics": uid.SecondaryCaptureImageStorage,
    "pdf": uid.EncapsulatedPDFStorage,
    "rejection": uid.KeyObjectSelectionDocumentStorage,
}
UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
LOSSLESS_SYNTAXES = (
    *UNCOMPRESSED_SYNTAXES,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
)
# Implicit VR loses the VRs of private attributes, and big endian is retired.
FALLBACK_SYNTAX_RANKS: dict[str, int] = {uid.ImplicitVRLittleEndian: 1, uid.ExplicitVRBigEndian: 2}

# C-GET must propose in advance every other SOP class that a study may contain.
AUXILIARY_SOP_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    uid.BasicTextSRStorage,
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
    uid.KeyObjectSelectionDocumentStorage,
    uid.RadiopharmaceuticalRadiationDoseSRStorage,
    uid.EncapsulatedPDFStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.ColorSoftcopyPresentationStateStorage,
    uid.CTImageStorage,
    uid.EnhancedMRColorImageStorage,
    uid.MRSpectroscopyStorage,
    uid.ParametricMapStorage,
    uid.RawDataStorage,
    uid.RealWorldValueMappingStorage,
    uid.SpatialRegistrationStorage,
    # Private SOP classes that Siemens and Philips store within MR studies.
    UID("1.3.12.2.1107.5.9.1"),
    UID("1.3.46.670589.11.0.0.12.1"),
    UID("1.3.46.670589.11.0.0.12.2"),
    UID("1.3.46.670589.11.0.0.12.4"),
)


def build_retrieval_contexts() -> list[PresentationContext]:
    """Build one context per compressed syntax, so the archive need not transcode."""
    compressed = [
        syntax for syntax in LOSSLESS_SYNTAXES if syntax not in uid.UncompressedTransferSyntaxes
    ]
    uncompressed: list[str | UID] = [*UNCOMPRESSED_SYNTAXES]
    return [
        *(
            build_context(sop_class, uncompressed)
            for sop_class in (*ANALYZED_SOP_CLASSES, *AUXILIARY_SOP_CLASSES)
        ),
        *(
            build_context(sop_class, transfer_syntax)
            for sop_class in ANALYZED_SOP_CLASSES
            for transfer_syntax in compressed
        ),
        *(
            build_context(sop_class, uid.JPEGBaseline8Bit)
            for sop_class in AUXILIARY_SOP_CLASSES[:4]
        ),
    ]


def build_supported_contexts(
    proposed_contexts: Iterable[PresentationContext],
) -> list[PresentationContext]:
    """Build the contexts to accept from `proposed_contexts`.

    The proposed order is preserved, as a sender lists first the syntax that needs no transcoding.
    """
    syntaxes: dict[UID, list[UID]] = {}
    for context in proposed_contexts:
        if (sop_class := context.abstract_syntax) and _is_supported_sop_class(sop_class):
            supported = [
                transfer_syntax
                for transfer_syntax in context.transfer_syntax
                if is_supported_syntax(sop_class, transfer_syntax)
            ]
            syntaxes.setdefault(sop_class, []).extend(supported)
    return [
        build_context(
            sop_class,
            sorted(
                supported, key=lambda transfer_syntax: FALLBACK_SYNTAX_RANKS.get(transfer_syntax, 0)
            )
            or [*LOSSLESS_SYNTAXES],
        )
        for sop_class, supported in syntaxes.items()
    ]


def is_supported_syntax(sop_class: str, syntax: str) -> bool:
    if sop_class in ANALYZED_SOP_CLASSES:
        return syntax in LOSSLESS_SYNTAXES
    return syntax.startswith(uid.ImplicitVRLittleEndian)


def get_sop_class_name(sop_class: str) -> str:
    if sop_class == LABEL_MAP_SEGMENTATION:
        return "Label Map Segmentation Storage"
    return UID(sop_class).name


def _is_supported_sop_class(sop_class: UID) -> bool:
    # Private, retired and new SOP classes have no known service class; treat them as storage.
    service = uid_to_service_class(sop_class)
    return sop_class == VERIFICATION or service in (StorageServiceClass, ServiceClass)
