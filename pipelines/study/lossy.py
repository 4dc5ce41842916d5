"""Detection of lossy compression, including that of images decompressed since."""

import re
from collections.abc import Mapping, Sequence

from pydicom import uid

from pipelines.dicom.geometry import LazyVolume
from pipelines.dicom.instances import DicomInstance
from pipelines.dicom.series import DicomSeries
from pipelines.findings import LossyCompression

_METHODS_BY_SYNTAX = {
    uid.JPEGBaseline8Bit: "ISO_10918_1",
    uid.JPEGExtended12Bit: "ISO_10918_1",
    uid.JPEGLSNearLossless: "ISO_14495_1",
    uid.JPEG2000: "ISO_15444_1",
    uid.JPEG2000MC: "ISO_15444_1",
    uid.HTJ2K: "ISO_15444_15",
}
# The other syntaxes also have a reversible mode, which Lossy Image Compression "00" declares.
_IRREVERSIBLE_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_CODE_STRING_PATTERN = re.compile("[A-Z0-9_ ]{1,16}")
_LOSSY_DERIVATION_CODE = "113040"


def find_lossy_compressions(
    series_list: Sequence[DicomSeries], volumes_by_role: Mapping[str, Sequence[LazyVolume]]
) -> tuple[LossyCompression, ...]:
    """Return the strongest compression of each role in `volumes_by_role` with a lossy instance."""
    instances = {instance.uid: instance for series in series_list for instance in series.images}
    strongest_compressions = []
    for role, volumes in volumes_by_role.items():
        compressions = [
            _read_compression(role, instances[instance_uid])
            for volume in volumes
            for instance_uid in volume.instance_uids
            if _is_lossy(instances[instance_uid])
        ]
        if compressions:
            strongest_compressions.append(
                max(compressions, key=lambda item: (max(item.ratios, default=0), item.methods))
            )
    return tuple(strongest_compressions)


def format_lossy_note(compression: LossyCompression) -> str:
    ratio_text = (
        f", at a ratio of up to {max(compression.ratios):.3g}:1" if compression.ratios else ""
    )
    return (
        f"The {compression.role.upper()} images have undergone lossy compression{ratio_text}. "
        "Measurements and texture features may differ from those of the original images."
    )


def _is_lossy(instance: DicomInstance) -> bool:
    flag = instance.attributes.get_int("LossyImageCompression")
    return (
        flag == 1
        or instance.transfer_syntax in _IRREVERSIBLE_SYNTAXES
        or (flag is None and instance.transfer_syntax in _METHODS_BY_SYNTAX)
        or any(
            item.get_string("CodeValue") == _LOSSY_DERIVATION_CODE
            for item in instance.attributes.get_items("DerivationCodeSequence")
        )
    )


def _read_compression(role: str, instance: DicomInstance) -> LossyCompression:
    methods = instance.attributes.get_strings("LossyImageCompressionMethod")
    if not methods and instance.transfer_syntax in _METHODS_BY_SYNTAX:
        methods = (_METHODS_BY_SYNTAX[instance.transfer_syntax],)
    return LossyCompression(
        role=role,
        methods=tuple(method for method in methods if _CODE_STRING_PATTERN.fullmatch(method)),
        ratios=instance.attributes.get_floats("LossyImageCompressionRatio"),
    )
