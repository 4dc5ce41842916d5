import tracemalloc

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from node.results.writer import write_results
from pipelines.dicom.provenance import has_valid_checksum
from pipelines.imaging.packing import create_reference_grid, get_packed_mask_slices, unpack_mask
from pipelines.imaging.volume import Volume
from tests.support.dicom_validators import get_dciodvfy_errors, run_tool
from tests.support.result_builders import (
    AXIAL_AFFINE,
    OBLIQUE_AFFINE,
    build_findings,
    build_lesion,
    build_noise_volume,
    build_reference,
)


def read_datasets(results, kind):
    return [pydicom.dcmread(result.path) for result in results if result.kind == kind]


def build_full_mask(findings, lesion):
    mask = np.zeros(findings.references[lesion.outline.reference].shape, bool)
    mask[get_packed_mask_slices(lesion.outline)] = unpack_mask(
        lesion.outline, findings.references
    ).array
    return mask


def are_points_equal(actual, expected):
    def sort_points(points):
        return points[np.argsort(points @ (1, np.pi * 100, np.e * 10_000))]

    return actual.shape == expected.shape and np.allclose(
        sort_points(actual), sort_points(expected), atol=1e-4
    )


@pytest.mark.parametrize("affine", [AXIAL_AFFINE, OBLIQUE_AFFINE], ids=["axial", "oblique"])
def test_segments_match_lesions_in_patient_coordinates(tmp_path, affine):
    reference = build_reference(affine=affine)
    overlapping_lesion = build_lesion(reference, 2, (9, 28, 56), 4, side="right", source="seg")
    findings = build_findings([reference], [build_lesion(reference), overlapping_lesion])
    results = write_results(findings, tmp_path)
    seg = hd.seg.segread(results[0].path)

    assert get_dciodvfy_errors(results) == []
    assert (seg.SegmentationType, seg.Rows, seg.Columns) == ("BINARY", 75, 83)
    assert seg.SegmentsOverlap == "YES"
    assert [
        (segment.SegmentLabel, segment.SegmentAlgorithmType, segment.TrackingUID)
        for segment in seg.SegmentSequence
    ] == [
        ("Lesion 1, left breast", "AUTOMATIC", "1.2.5.1"),
        ("Lesion 2, right breast", "MANUAL", "1.2.5.2"),
    ]
    for number, lesion in enumerate(findings.lesions, 1):
        decoded = seg.get_volume(segment_numbers=[number], combine_segments=True)
        expected = create_reference_grid(reference).to_lps(
            np.argwhere(build_full_mask(findings, lesion))
        )
        assert are_points_equal(
            decoded.map_indices_to_reference(np.argwhere(decoded.array)), expected
        )


def test_single_voxel_lesion_at_corner(tmp_path):
    reference = build_reference()
    single_voxel_lesion = build_lesion(reference, center=(19, 74, 82), radius=0, side=None)
    results = write_results(build_findings([reference], [single_voxel_lesion]), tmp_path)
    (seg,) = read_datasets(results, "seg")
    assert get_dciodvfy_errors(results) == []
    assert np.argwhere(seg.pixel_array).tolist() == [[74, 82]]


def test_dcmqi_reads_segment_position(tmp_path):
    findings = build_findings([build_reference(affine=OBLIQUE_AFFINE)])
    seg = write_results(findings, tmp_path)[0]
    run_tool("segimage2itkimage", "--inputDICOM", seg.path, "--outputDirectory", tmp_path)
    decoded = Volume.from_sitk(sitk.ReadImage(next(tmp_path.glob("*.nrrd"))))
    mask = unpack_mask(findings.lesions[0].outline, findings.references)
    points = [volume.grid.to_lps(np.argwhere(volume.array)) for volume in (decoded, mask)]
    assert are_points_equal(*points)


def test_enhanced_source_is_referenced_per_frame(tmp_path):
    findings = build_findings([build_reference(enhanced=True)])
    results = write_results(findings, tmp_path)
    seg = hd.seg.segread(results[0].path)

    assert get_dciodvfy_errors(results) == []
    (source,) = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert source.ReferencedSOPClassUID == pydicom.uid.EnhancedMRImageStorage
    mask = build_full_mask(findings, findings.lesions[0])
    for group, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        frame = group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        assert np.array_equal(pixels, mask[20 - frame])


def test_one_seg_per_reference_series(tmp_path):
    left, right = build_reference(1), build_reference(2, shape=(16, 64, 70))
    lesions = [
        build_lesion(right, 1, (8, 20, 20), reference_index=1, side="right"),
        build_lesion(left, 2),
    ]
    results = write_results(build_findings([left, right], lesions), tmp_path)
    segs = read_datasets(results, "seg")

    assert get_dciodvfy_errors(results) == []
    assert [seg.ReferencedSeriesSequence[0].SeriesInstanceUID for seg in segs] == [
        left.series_uid,
        right.series_uid,
    ]
    groups = hd.sr.srread(results[-1].path).content.get_volumetric_roi_measurement_groups()
    assert [
        (group.referenced_segment.referenced_sop_instance_uid, group.tracking_identifier)
        for group in groups
    ] == [
        (segs[1].SOPInstanceUID, "Lesion 1, right breast"),
        (segs[0].SOPInstanceUID, "Lesion 2, left breast"),
    ]


def test_seg_references_subtraction_series(tmp_path):
    reference = build_reference(affine=OBLIQUE_AFFINE, enhanced=True)
    subtraction = build_noise_volume(reference)
    results = write_results(build_findings([reference]), tmp_path, subtractions={0: subtraction})
    images, (seg,) = read_datasets(results, "subtraction"), read_datasets(results, "seg")

    assert get_dciodvfy_errors(results) == []
    assert np.array_equal([image.pixel_array for image in images], subtraction.array)
    for index, image in enumerate(images):
        position = hd.spatial.PixelToReferenceTransformer.for_image(image)(np.array([[80, 7]]))
        assert np.allclose(position, subtraction.grid.to_lps((index, 7, 80)))
        assert image.file_meta.MediaStorageSOPInstanceUID == image.SOPInstanceUID
    (series,) = seg.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == images[0].SeriesInstanceUID
    assert [item.ReferencedSOPInstanceUID for item in series.ReferencedInstanceSequence] == [
        image.SOPInstanceUID for image in images
    ]


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_out_of_range_subtraction_is_rescaled(tmp_path, factor):
    findings = build_findings()
    image = build_noise_volume(findings.references[0])
    scaled = Volume(image.array.astype(np.float32) * factor, image.grid)
    results = write_results(findings, tmp_path, subtractions={0: scaled})
    written_pixels = np.array(
        [dataset.pixel_array for dataset in read_datasets(results, "subtraction")]
    )
    assert np.corrcoef(written_pixels.ravel(), image.array.ravel())[0, 1] > 0.9999


def test_fifty_segments_peak_memory(tmp_path):
    reference = build_reference(shape=(160, 512, 512))
    lesions = [
        build_lesion(reference, index + 1, (5 + 3 * index, 20 + 9 * index, 490 - 9 * index), 1)
        for index in range(50)
    ]
    findings = build_findings([], []).model_copy(
        update={"references": [reference], "lesions": lesions}
    )
    write_results(build_findings(), tmp_path)
    tracemalloc.start()
    try:
        results = write_results(findings, tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    (seg,) = read_datasets(results, "seg")

    assert peak_bytes < 100e6
    assert (len(seg.SegmentSequence), seg.NumberOfFrames, seg.SegmentsOverlap) == (50, 150, "NO")
    assert seg.pixel_array.sum() == 50 * 7


def test_seg_checksum_ignores_uids_and_detects_edits(tmp_path):
    results = write_results(build_findings(), tmp_path)
    anonymized, edited, approved = (pydicom.dcmread(results[0].path) for _ in range(3))
    anonymized.SOPInstanceUID = anonymized.SeriesInstanceUID = "1.2.9"
    anonymized.PatientName = ""
    anonymized.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    anonymized.save_as(tmp_path / "anonymised")
    edited.PixelData = b"\x01" + edited.PixelData[1:]
    approved.SegmentSequence[0].SegmentAlgorithmType = "MANUAL"

    assert has_valid_checksum(pydicom.dcmread(tmp_path / "anonymised"))
    assert not has_valid_checksum(edited)
    assert not has_valid_checksum(approved)
