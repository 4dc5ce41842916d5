"""Simulated manual segmentations of synthetic studies."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import DA, TM

from pipelines.imaging.volume import Volume


def write_seg(
    path: Path,
    source_paths: Sequence[Path],
    masks: Sequence[Volume],
    label: str = "Tumour",
    meaning: Code = codes.SCT.Neoplasm,
    content_datetime: datetime | None = None,
) -> Path:
    """Write one segment per mask; `source_paths` must be in the masks' slice order."""
    is_tumor = meaning == codes.SCT.Neoplasm
    category = codes.SCT.MorphologicallyAbnormalStructure if is_tumor else codes.SCT.Tissue
    descriptions = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=label if len(masks) == 1 else f"{label} {number}",
            segmented_property_category=category,
            segmented_property_type=meaning,
            algorithm_type=hd.seg.SegmentAlgorithmTypeValues.MANUAL,
        )
        for number in range(1, len(masks) + 1)
    ]
    seg = hd.seg.Segmentation(
        source_images=[pydicom.dcmread(source, stop_before_pixels=True) for source in source_paths],
        pixel_array=np.stack([mask.array for mask in masks], axis=-1),
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=descriptions,
        series_instance_uid=hd.UID(),
        series_number=300,
        series_description=label,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="Prognode",
        manufacturer_model_name="Phantom",
        software_versions="1",
        device_serial_number="1",
        specific_character_set="ISO_IR 192",
    )
    seg.SyntheticData = "YES"
    if content_datetime:
        seg.ContentDate = seg.SeriesDate = DA(content_datetime.date())
        seg.ContentTime = seg.SeriesTime = TM(content_datetime.time())
    path.parent.mkdir(parents=True, exist_ok=True)
    seg.save_as(path)
    return path
