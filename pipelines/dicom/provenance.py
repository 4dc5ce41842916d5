"""The manufacturer name and SEG checksum that identify Prognode's own objects."""

import hashlib

from pydicom import Dataset

MANUFACTURER_NAME = "Prognode"
# Starts the value of Software Versions that holds the checksum.
CHECKSUM_PREFIX = "seal "


def compute_seg_checksum(segmentation: Dataset) -> str:
    """Hash the editable content of `segmentation`, to detect edits to Prognode's own SEG.

    UIDs are excluded because anonymizers replace them.
    """
    digest = hashlib.sha256(segmentation.get("PixelData") or b"")
    for segment in segmentation.get("SegmentSequence", ()):
        codes = [
            code.get("CodeValue") for code in segment.get("SegmentedPropertyTypeCodeSequence", ())
        ]
        fields = segment.get("SegmentLabel"), segment.get("SegmentAlgorithmType"), *codes
        digest.update("|".join(map(str, fields)).encode())
    return CHECKSUM_PREFIX + digest.hexdigest()[:32]


def has_valid_checksum(segmentation: Dataset) -> bool:
    """Return whether `segmentation`, read with pixel data, is as Prognode wrote it."""
    software_versions = segmentation.get("SoftwareVersions") or ()
    return compute_seg_checksum(segmentation) in software_versions
