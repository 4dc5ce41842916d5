"""A tumor SEG takes precedence over automatic segmentation."""

from datetime import datetime

import numpy as np
import pydicom
import pytest
from pydicom.pixels import pack_bits
from pydicom.sr.codedict import codes

from node.demo.breast_phantom import Mass
from node.demo.scanner import build_ellipsoid_mask, compute_coordinates
from node.demo.seg_writer import write_seg
from node.results.writer import write_results
from pipelines import breast_mri
from pipelines.imaging.volume import Volume
from pipelines.options import AnalysisRequest, FeatureRequest
from pipelines.study.reader import read_study
from tests.support.breast_studies import (
    compute_dice,
    compute_findings,
    generate_breast_study,
    get_lesion_mask,
)

MASS = Mass(clip_mm=3)
SECOND_MASS = Mass(centre=(55, -35, -14), radii=(8, 8, 8))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    spec = {"masses": (MASS, SECOND_MASS), "breasts": "left", "t2": True, "adc": True}
    return generate_breast_study(tmp_path_factory.mktemp("segs"), **spec)[0]


def create_sphere_mask(grid, center, radius):
    return Volume(build_ellipsoid_mask(compute_coordinates(grid), center, (radius,) * 3), grid)


def read_study_with_seg(generated, directory, masks, **options):
    seg = write_seg(directory / "seg.dcm", generated.reference, masks, **options)
    return read_study([*generated.paths, seg])


def test_manual_mask_is_used_unchanged(generated, tmp_path):
    drawn_mask = create_sphere_mask(generated.masks[0].grid, (70, -80, -10), 8)
    study = read_study_with_seg(generated, tmp_path, [drawn_mask])
    findings = compute_findings(study)
    (lesion,) = findings.lesions
    assert (lesion.source, lesion.suspicious) == ("seg", True)
    assert compute_dice(get_lesion_mask(findings, lesion), drawn_mask) == 1


def test_normal_tissue_seg_is_ignored(generated, tmp_path):
    drawn_mask = create_sphere_mask(generated.masks[0].grid, (70, -60, 0), 30)
    study = read_study_with_seg(
        generated, tmp_path, [drawn_mask], label="Gland", meaning=codes.SCT.Breast
    )
    assert [lesion.source for lesion in compute_findings(study).lesions] == ["automatic"] * 2


def test_distant_components_are_separate_lesions(generated, tmp_path):
    first, second = generated.masks
    combined = Volume(first.array | second.array, first.grid)
    findings = compute_findings(read_study_with_seg(generated, tmp_path, [combined]))
    masks = [get_lesion_mask(findings, lesion) for lesion in findings.lesions]
    assert [compute_dice(*pair) for pair in zip(masks, generated.masks, strict=True)] == [1, 1]
    assert len({lesion.tracking_uid for lesion in findings.lesions}) == 2


def test_overlapping_segments_count_once(generated, tmp_path):
    full_mask = generated.masks[0]
    findings = compute_findings(
        read_study_with_seg(
            generated, tmp_path, [full_mask, create_sphere_mask(full_mask.grid, MASS.centre, 8)]
        )
    )
    assert len(findings.lesions) == 2
    assert findings.measurements["total_ftv_ml"] == findings.lesions[0].measurements["ftv_ml"]


@pytest.mark.parametrize("label", ["Tumour box", "Tumour seed", "Tumour"])
def test_rough_segment_refinement_depends_on_label(generated, tmp_path, label):
    ground_truth = generated.masks[0]
    rough_mask = create_sphere_mask(ground_truth.grid, np.add(MASS.centre, (8, 0, 0)), 2.5)
    if label != "Tumour seed":
        rough_mask.array[ground_truth.get_bounding_box(4)] = True
    findings = compute_findings(read_study_with_seg(generated, tmp_path, [rough_mask], label=label))
    (lesion,) = findings.lesions
    assert (
        compute_dice(
            get_lesion_mask(findings, lesion), rough_mask if label == "Tumour" else ground_truth
        )
        > 0.97
    )


@pytest.mark.parametrize("erase_all", [False, True])
def test_edited_result_seg_round_trip(generated, tmp_path, erase_all):
    original = compute_findings(read_study(generated.paths))
    results = write_results(original.model_copy(update={"priority": "high"}), tmp_path)
    (path,) = (result.path for result in results if result.kind == "seg")
    seg = pydicom.dcmread(path)
    pixels = seg.pixel_array.copy()
    pixels[slice(None) if erase_all else pixels.sum(axis=(1, 2)).argmax()] = 0
    seg.PixelData = pack_bits(pixels)
    seg.SOPInstanceUID = seg.file_meta.MediaStorageSOPInstanceUID = pydicom.uid.generate_uid()
    seg.save_as(tmp_path / "edited.dcm")
    edited = compute_findings(read_study([*generated.paths, tmp_path / "edited.dcm"]))
    assert edited.priority is None
    if erase_all:
        assert edited.lesions == ()
        return
    assert [(lesion.tracking_uid, lesion.source) for lesion in edited.lesions] == [
        (original.lesions[0].tracking_uid, "seg"),
        (original.lesions[1].tracking_uid, "automatic"),
    ]
    assert edited.lesions[0].volume_ml < original.lesions[0].volume_ml
    assert edited.lesions[1].outline == original.lesions[1].outline


def test_adc_seg_is_used_for_adc_only(generated, tmp_path):
    adc_grid = read_study(generated.paths).adc[0].grid
    adc_mask = create_sphere_mask(adc_grid, MASS.centre, 7)
    segs = [
        write_seg(tmp_path / "dce.dcm", generated.reference, generated.masks),
        write_seg(tmp_path / "adc.dcm", generated.series["adc"], [adc_mask]),
    ]
    segmented = breast_mri.segment_study(read_study([*generated.paths, *segs]), AnalysisRequest())
    first, second = segmented.tumors
    assert compute_dice(first.mask, generated.masks[0]) == 1
    assert compute_dice(segmented.propagator.propagate_tumor(first, "adc").mask, adc_mask) == 1
    assert not segmented.propagator.propagate_tumor(first, "t2").is_drawn
    assert not segmented.propagator.propagate_tumor(second, "adc").is_drawn


def test_newest_seg_is_reported_with_older_reader_features(generated, tmp_path):
    ground_truth = generated.masks[0]
    masks_by_year = {
        2024: create_sphere_mask(ground_truth.grid, MASS.centre, 9),
        2025: ground_truth,
    }
    segs = [
        write_seg(
            tmp_path / f"{year}.dcm",
            generated.reference,
            [mask],
            content_datetime=datetime(year, 1, 1),
        )
        for year, mask in masks_by_year.items()
    ]
    features = [FeatureRequest(feature_set="cad-pcr")]
    findings = compute_findings(
        read_study([*generated.paths, *segs]), features=features, all_readers=True
    )
    (lesion,) = findings.lesions
    (older_features,) = lesion.other_readers
    assert compute_dice(get_lesion_mask(findings, lesion), ground_truth) == 1
    assert len(older_features["cad-pcr"].values) == len(lesion.features["cad-pcr"].values) == 27
    assert older_features["cad-pcr"].values != lesion.features["cad-pcr"].values
