"""Generated studies as pydicom datasets, for tests that imitate a scanner's traits."""

import copy
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import EnhancedMRImageStorage

from node.demo.breast import BreastStudy, write_breast_study
from tests.support.dicom_datasets import create_dataset

COARSE_GRID = {"pixel_mm": 4, "slice_mm": 4}
SAGITTAL_GRID = {"plane": "sagittal", "breasts": "left", "pixel_mm": 3, "slice_mm": 7}


@cache
def _generate_series(**options):
    with tempfile.TemporaryDirectory() as directory:
        study = write_breast_study(Path(directory), BreastStudy(**options))
        return {name: list(map(pydicom.dcmread, paths)) for name, paths in study.series.items()}


def generate_series(**options):
    """Return a study's datasets by series name; `options` are fields of `BreastStudy`."""
    return copy.deepcopy(_generate_series(**options))


def flatten_series(series):
    return [image for images in series.values() for image in images]


def scale_pixels(images, factor):
    for image in images:
        image.PixelData = np.rint(image.pixel_array * float(factor)).astype("<u2").tobytes()


def add_private_elements(dataset, group, block, creator, elements):
    """Reserve `block` for `creator`, and add `elements`, a mapping of offset to (VR, value)."""
    dataset.add_new((group, block), "LO", creator)
    for offset, (vr, value) in elements.items():
        dataset.add_new((group, block << 8 | offset), vr, value)


def convert_to_enhanced(images):
    """Return one Enhanced MR dataset with a frame for each of `images`."""
    enhanced = copy.deepcopy(images[0])
    del enhanced.ImagePositionPatient
    enhanced.SOPClassUID, enhanced.NumberOfFrames = EnhancedMRImageStorage, len(images)
    enhanced.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=image.ImagePositionPatient)]
        )
        for image in images
    ]
    enhanced.PixelData = b"".join(image.PixelData for image in images)
    return enhanced
