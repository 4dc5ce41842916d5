"""Prognode's SEG, saved again through dcmqi with and without edits."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from node.demo.breast_phantom import Mass
from node.results.writer import write_results
from pipelines.segmentation.seg_lesions import extract_lesion_masks
from pipelines.segmentation.seg_review import assign_lesion_numbers, restore_automatic_masks
from pipelines.study.reader import read_study
from tests.support.breast_studies import compute_findings, generate_breast_study
from tests.support.dicom_validators import run_tool

MASSES = (Mass(), Mass(centre=(55, -35, -14), radii=(8, 8, 8)))
TOOL_METADATA = {
    "SegmentAlgorithmType": "MANUAL",
    "SegmentedPropertyCategoryCodeSequence": {
        "CodeValue": "49755003",
        "CodingSchemeDesignator": "SCT",
        "CodeMeaning": "Morphologically Altered Structure",
    },
    "SegmentedPropertyTypeCodeSequence": {
        "CodeValue": "4147007",
        "CodingSchemeDesignator": "SCT",
        "CodeMeaning": "Mass",
    },
}


@pytest.fixture(scope="module")
def automatic(tmp_path_factory):
    """The generated study, its findings, and the directory that dcmqi exports their SEG to."""
    directory = tmp_path_factory.mktemp("review")
    generated, study = generate_breast_study(directory / "images", masses=MASSES, breasts="left")
    findings = compute_findings(study)
    assert len(findings.lesions) >= 2
    results = write_results(findings.model_copy(update={"priority": "high"}), directory)
    (path,) = (result.path for result in results if result.kind == "seg")
    run_tool("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", directory)
    return generated, findings, directory


def save_with_dcmqi(automatic, output_directory, edit=None, keep_metadata=True):
    """Return the study with a SEG by dcmqi. `edit` modifies a {segment number: mask} dict."""
    generated, findings, directory = automatic
    metadata = json.loads((directory / "meta.json").read_text())
    images = [sitk.ReadImage(path) for path in sorted(directory.glob("*.nrrd"))]
    labels = sum(map(sitk.GetArrayFromImage, images))
    masks = {lesion.number: labels == lesion.number for lesion in findings.lesions}
    if edit:
        edit(masks)
    segments = {item["labelID"]: item for group in metadata["segmentAttributes"] for item in group}
    segments = segments if keep_metadata else {}
    metadata["segmentAttributes"] = [
        [segments.get(number, TOOL_METADATA | {"labelID": number}) for number in masks]
    ]
    image = sitk.GetImageFromArray(sum(mask * np.int16(number) for number, mask in masks.items()))
    image.CopyInformation(images[0])
    sitk.WriteImage(image, output_directory / "labels.nrrd")
    (output_directory / "meta.json").write_text(json.dumps(metadata))
    run_tool(
        "itkimage2segimage",
        *("--inputImageList", output_directory / "labels.nrrd"),
        *("--inputDICOMDirectory", generated.reference[0].parent),
        *("--inputMetadata", output_directory / "meta.json"),
        *("--outputDICOM", output_directory / "seg.dcm"),
    )
    study = read_study([*generated.paths, output_directory / "seg.dcm"])
    assert len(study.tumor_segmentations) == 1
    return study


def summarize_lesions(findings):
    return {
        lesion.number: (
            lesion.source,
            lesion.tracking_uid,
            lesion.confidence,
            lesion.low_confidence,
        )
        for lesion in findings.lesions
    }


def erase_one_voxel(mask):
    mask.flat[mask.argmax()] = False


@pytest.mark.parametrize("keep_metadata", [True, False])
def test_unedited_seg_changes_nothing(automatic, tmp_path, keep_metadata):
    findings = compute_findings(save_with_dcmqi(automatic, tmp_path, None, keep_metadata))
    original = automatic[1]
    assert findings.model_copy(update={"series": original.series}) == original


@pytest.mark.parametrize("keep_metadata", [True, False])
def test_only_edited_segment_becomes_manual(automatic, tmp_path, keep_metadata):
    def shrink_first(masks):
        masks[1].flat[np.flatnonzero(masks[1])[masks[2].sum() // 2 :]] = False

    findings = compute_findings(save_with_dcmqi(automatic, tmp_path, shrink_first, keep_metadata))
    edited = {1: ("seg", automatic[1].lesions[0].tracking_uid, None, False)}
    assert summarize_lesions(findings) == summarize_lesions(automatic[1]) | edited
    assert findings.lesions[0].number == 2
    assert not any("leaves out" in note for note in findings.notes)


def test_deleted_finding_is_reported_and_its_number_is_not_reused(automatic, tmp_path):
    def replace_first(masks):
        masks[99] = np.zeros_like(masks.pop(1))
        masks[99][0, 5:8, 5:8] = True

    findings = compute_findings(save_with_dcmqi(automatic, tmp_path, replace_first))
    actual, original = summarize_lesions(findings), summarize_lesions(automatic[1])
    assert actual.pop(len(original) + 1)[0] == "seg"
    assert actual == {number: summary for number, summary in original.items() if number != 1}
    diameter_mm = automatic[1].lesions[0].diameter_mm
    expected = f"The SEG leaves out an automatic finding: {diameter_mm:.0f} mm in the left breast"
    assert any(note.startswith(expected) for note in findings.notes)


def test_unedited_segment_is_recognized_after_segmenter_changes(automatic, tmp_path):
    study = save_with_dcmqi(automatic, tmp_path, lambda masks: erase_one_voxel(masks[2]))
    image = study.dce[0].early_volume.load()
    masks = extract_lesion_masks(study.tumor_segmentations[0], image, study.uid)
    restored = restore_automatic_masks(masks, [], image.grid)
    assert [mask.number for mask in restored if mask.source == "seg"] == [2]
    assert len(restored) == len(automatic[1].lesions)


def test_reference_seg_is_not_compared(automatic, tmp_path):
    study = save_with_dcmqi(automatic, tmp_path)
    reference = replace(study.tumor_segmentations[0], is_reference=True)
    findings = compute_findings(replace(study, tumor_segmentations=(reference,)))
    assert {lesion.source for lesion in findings.lesions} == {"seg"}


def test_lesion_numbers_are_unique():
    assert assign_lesion_numbers([None, 1, 5, 1, None]) == [2, 1, 5, 3, 4]
