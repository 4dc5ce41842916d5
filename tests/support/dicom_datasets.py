"""Factories for minimal DICOM datasets whose attributes tests can override."""

from itertools import count

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    MRImageStorage,
    RTStructureSetStorage,
    SegmentationStorage,
)
from skimage.measure import find_contours

from pipelines.imaging.volume import Grid
from pipelines.options import AnalysisSettings
from pipelines.study.reader import read_study

F18_HALF_LIFE_SECONDS = 6586.2


def create_pet_series(injected="090000", dose=200e6, half_life=F18_HALF_LIFE_SECONDS, **attributes):
    radiopharmaceutical = create_dataset(
        RadiopharmaceuticalStartTime=injected,
        RadionuclideTotalDose=dose,
        RadionuclideHalfLife=half_life,
    )
    defaults = {
        "Modality": "PT",
        "CorrectedImage": ["ATTN", "DECY"],
        "Units": "BQML",
        "DecayCorrection": "START",
        "PatientWeight": 50,
        "SeriesTime": "100000",
        "AcquisitionTime": "100500",
        "RadiopharmaceuticalInformationSequence": [radiopharmaceutical],
    }
    return create_series(50, np.full(VOLUME_SHAPE, 4000, np.uint16), **defaults | attributes)


VOLUME_SHAPE = (6, 12, 16)
AXIAL_AFFINE = np.array([[0, 0, 1.5, -12], [0, 2.0, 0, -10], [3.0, 0, 0, 5], [0, 0, 0, 1]])
T1_ATTRIBUTES = {"ScanningSequence": "GR", "RepetitionTime": 4.5, "EchoTime": 1.7, "FlipAngle": 10}
T2_ATTRIBUTES = {
    "ScanningSequence": "SE",
    "RepetitionTime": 4000,
    "EchoTime": 100,
    "FlipAngle": 150,
}
EPI_ATTRIBUTES = {"ScanningSequence": "EP", "RepetitionTime": 6000, "EchoTime": 70, "FlipAngle": 90}
NEOPLASM_CODE = ("108369006", "Neoplasm")
TISSUE_CODE = ("85756007", "Tissue")

_serial_numbers = count(1)


def create_sagittal_affine(left_edge):
    return np.array([[-3.0, 0, 0, left_edge], [0, 0, 1.5, -10], [0, -2.0, 0, 30], [0, 0, 0, 1]])


def create_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def create_code_sequence(value, meaning):
    return [create_dataset(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning)]


def _create_instance(sop_class, series_number, pixels, **attributes):
    instance = create_dataset(
        SOPClassUID=sop_class,
        SOPInstanceUID=f"1.2.9.{next(_serial_numbers)}",
        StudyInstanceUID="1.2.3",
        SeriesInstanceUID=f"1.2.4.{series_number}",
        FrameOfReferenceUID="1.2.5",
        SeriesNumber=series_number,
        PatientID="ID-4711",
        PatientName="Secret^Sally",
        StudyDate="20240506",
        Rows=pixels.shape[-2],
        Columns=pixels.shape[-1],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=pixels.itemsize * 8,
        BitsStored=pixels.itemsize * 8,
        HighBit=pixels.itemsize * 8 - 1,
        PixelRepresentation=int(pixels.dtype.kind == "i"),
        PixelData=pixels.tobytes(),
    )
    instance.update(attributes)
    instance.file_meta = FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return instance


def _format_decimal_strings(values):
    return [f"{value:.6f}" for value in values]


def _get_plane_attributes(grid):
    directions = grid.affine[:3, :3] / grid.spacing
    return _format_decimal_strings([*directions[:, 2], *directions[:, 1]]), _format_decimal_strings(
        grid.spacing[1:]
    )


def create_series(series_number, array, affine=AXIAL_AFFINE, first_instance_number=1, **attributes):
    grid = Grid(array.shape, affine)
    orientation, spacing = _get_plane_attributes(grid)
    defaults = {
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
        "BodyPartExamined": "BREAST",
        "ImageOrientationPatient": orientation,
        "PixelSpacing": spacing,
        "SliceThickness": _format_decimal_strings(grid.spacing)[0],
    }
    return [
        _create_instance(
            MRImageStorage,
            series_number,
            pixels,
            InstanceNumber=first_instance_number + index,
            ImagePositionPatient=_format_decimal_strings(grid.to_lps([index, 0, 0])),
            **defaults | attributes,
        )
        for index, pixels in enumerate(array)
    ]


def create_tissue_array(seed=0):
    """Return noisy tissue with air on one side."""
    image = np.random.default_rng(seed).integers(195, 205, VOLUME_SHAPE).astype(np.uint16)
    image[:, :, :4] = 3
    return image


def create_phase_array(index):
    """Return phase `index`: 0 is pre-contrast; then a vessel washes out as tissue enhances."""
    image = create_tissue_array(index)
    if index:
        image[:, :2, 4:8] += 900 - 100 * index
        image[:, 4:10, 8:] += 60 + 40 * index
    return image


def format_dicom_time(seconds):
    seconds = (36_000 + seconds) % 86_400
    return f"{seconds // 3600:02}{seconds // 60 % 60:02}{seconds % 60:02}"


def create_dce_series(phase_count=3, series_number=10, affine=AXIAL_AFFINE, **attributes):
    """Create one series per phase, 90 s apart."""
    return [
        image
        for index in range(phase_count)
        for image in create_series(
            series_number + index,
            create_phase_array(index),
            affine,
            **T1_ATTRIBUTES | {"AcquisitionTime": format_dicom_time(90 * index)} | attributes,
        )
    ]


def create_seg(
    mask,
    affine=AXIAL_AFFINE,
    series_number=300,
    label="Tumour",
    property_type=NEOPLASM_CODE,
    source_series_number=None,
    **attributes,
):
    """Create a single-segment SEG with empty frames omitted."""
    grid = Grid(mask.shape, affine)
    orientation, spacing = _get_plane_attributes(grid)
    nonempty_indices = [index for index in range(len(mask)) if mask[index].any()] or [0]
    segment = create_dataset(
        SegmentNumber=1,
        SegmentLabel=label,
        SegmentAlgorithmType=attributes.pop("algorithm", "MANUAL"),
        SegmentedPropertyTypeCodeSequence=create_code_sequence(*property_type),
    )
    shared_groups = create_dataset(
        PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=orientation)],
        PixelMeasuresSequence=[
            create_dataset(PixelSpacing=spacing, SliceThickness=grid.spacing[0])
        ],
    )
    frames = [
        create_dataset(
            PlanePositionSequence=[
                create_dataset(
                    ImagePositionPatient=_format_decimal_strings(grid.to_lps([slice_index, 0, 0]))
                )
            ],
            SegmentIdentificationSequence=[create_dataset(ReferencedSegmentNumber=1)],
        )
        for slice_index in nonempty_indices
    ]
    if source_series_number is not None:
        attributes["ReferencedSeriesSequence"] = [
            create_dataset(SeriesInstanceUID=f"1.2.4.{source_series_number}")
        ]
    defaults = {
        "Modality": "SEG",
        "SegmentationType": "BINARY",
        "NumberOfFrames": len(nonempty_indices),
        "BitsAllocated": 1,
        "BitsStored": 1,
        "HighBit": 0,
        "PixelData": np.packbits(mask[nonempty_indices], bitorder="little").tobytes(),
        "SegmentSequence": [segment],
        "SharedFunctionalGroupsSequence": [shared_groups],
        "PerFrameFunctionalGroupsSequence": frames,
    }
    return _create_instance(
        SegmentationStorage, series_number, mask.astype(np.uint8), **defaults | attributes
    )


def create_structure_set(rois, source_series_number=11, frame_of_reference_uid="1.2.5"):
    """Create an RTSTRUCT from (name, RT ROI Interpreted Type, contours of LPS points) tuples."""
    series = create_dataset(SeriesInstanceUID=f"1.2.4.{source_series_number}")
    frame = create_dataset(
        FrameOfReferenceUID=frame_of_reference_uid,
        RTReferencedStudySequence=[create_dataset(RTReferencedSeriesSequence=[series])],
    )
    instance = _create_instance(
        RTStructureSetStorage,
        400,
        np.zeros((1, 2), np.uint8),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    del instance.PixelData, instance.FrameOfReferenceUID, instance[0x00280000:0x00290000]
    for number, (name, roi_type, contours) in enumerate(rois, 1):
        items = [
            create_dataset(
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{value:.2f}" for value in np.ravel(points)],
            )
            for points in contours
        ]
        instance.StructureSetROISequence.append(create_dataset(ROINumber=number, ROIName=name))
        instance.ROIContourSequence.append(
            create_dataset(ReferencedROINumber=number, ContourSequence=items)
        )
        instance.RTROIObservationsSequence.append(
            create_dataset(ReferencedROINumber=number, RTROIInterpretedType=roi_type)
        )
    return instance


def trace_contours(mask):
    """Return the boundaries between the inside and the outside of `mask`, as LPS points."""
    return [
        mask.grid.to_lps(np.insert(vertices - 1, 0, index, axis=1))
        for index, pixels in enumerate(mask.array)
        for vertices in find_contours(np.pad(pixels, 1), 0.5)
    ]


def create_tumor_mask():
    """Return an asymmetric mask with an empty interior slice."""
    mask = np.zeros(VOLUME_SHAPE, bool)
    mask[1, 4:8, 9:12] = mask[2, 5:7, 8:14] = mask[4, 6, 10:13] = True
    return mask


def save_instances(directory, instances):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{next(_serial_numbers):06}" for _ in instances]
    for path, instance in zip(paths, instances, strict=True):
        instance.save_as(path, enforce_file_format=True)
    return paths


def save_and_read_study(directory, instances, **settings):
    return read_study(save_instances(directory, instances), AnalysisSettings(**settings))


def get_series_roles(study):
    return {series_role.number: series_role.role for series_role in study.series}


def get_phase_indices(acquisition):
    """Return the `create_phase_array` index that matches each phase of `acquisition`."""
    arrays = [dce_phase.volume.load().array for dce_phase in acquisition.phases]
    return [
        next(index for index in range(8) if np.array_equal(image, create_phase_array(index)))
        for image in arrays
    ]


def get_mask_positions(volume):
    """Return the LPS positions of the non-zero voxels of `volume`."""
    return {
        tuple(position)
        for position in volume.grid.to_lps(np.argwhere(volume.array)).round(2).tolist()
    }
