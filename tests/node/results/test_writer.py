import numpy as np
import pydicom
import pytest

from node.results.digest import compute_result_digest, is_same_result
from node.results.objects import ResultObject
from node.results.writer import write_results
from pipelines.findings import FeatureValues, Findings, LesionPrediction
from pipelines.imaging.volume import Volume
from pipelines.kinetic_overlay import GRAY_LEVEL_COUNT
from pipelines.views import KINETIC_COLORS
from tests.support.dicom_validators import get_dciodvfy_errors
from tests.support.result_builders import (
    PREDICTION,
    build_complete_findings,
    build_findings,
    build_identity,
    build_lesion,
    build_noise_volume,
    build_not_assessed_findings,
)

FINDINGS = build_findings(predictions=[PREDICTION])
SUBTRACTION = build_noise_volume(FINDINGS.references[0])


def copy_findings(**fields):
    return FINDINGS.model_copy(update=fields)


def replace_lesion_fields(**fields):
    return copy_findings(lesions=(FINDINGS.lesions[0].model_copy(update=fields),))


def replace_probability(probability):
    return copy_findings(predictions=(PREDICTION.model_copy(update={"probability": probability}),))


@pytest.fixture(scope="module")
def first_version(tmp_path_factory):
    results = write_results(FINDINGS, tmp_path_factory.mktemp("v1"), subtractions={0: SUBTRACTION})
    for result in results:
        result.path.unlink()
    return [ResultObject.model_validate_json(result.model_dump_json()) for result in results]


@pytest.mark.parametrize(
    ("findings", "subtraction", "expected_kinds"),
    [
        (replace_probability(0.9), None, set()),
        (replace_lesion_fields(is_index=False), SUBTRACTION, set()),
        (replace_lesion_fields(tracking_uid="1.2.77"), None, {"seg"}),
        (copy_findings(lesions=(build_lesion(FINDINGS.references[0], radius=5),)), None, {"seg"}),
        (FINDINGS, Volume(SUBTRACTION.array + 1, SUBTRACTION.grid), {"seg", "subtraction"}),
        (
            copy_findings(identity=build_identity(PatientID="P2")),
            SUBTRACTION,
            {"seg", "subtraction"},
        ),
    ],
    ids=["new score", "same pixels", "tracked", "new outline", "new pixels", "other patient"],
)
def test_unchanged_objects_are_reused(
    tmp_path, first_version, findings, subtraction, expected_kinds
):
    stored = Findings.model_validate_json(findings.model_dump_json())
    subtractions = {0: subtraction} if subtraction else {}
    second_version = write_results(
        stored, tmp_path, version=2, previous=first_version, subtractions=subtractions
    )
    new_objects = [result for result in second_version if result not in first_version]

    assert [result.kind for result in second_version] == ["subtraction"] * 20 + [
        "seg",
        "summary",
        "sr",
    ]
    assert {result.kind for result in new_objects} == expected_kinds | {"summary", "sr"}
    assert set(tmp_path.iterdir()) == {result.path for result in new_objects}
    assert len({result.sop_instance_uid for result in first_version + new_objects}) == len(
        first_version + new_objects
    )
    assert not {result.series_uid for result in new_objects} & {
        result.series_uid for result in first_version
    }


def test_sr_lists_predecessors_newest_first(tmp_path, first_version):
    second_version = write_results(FINDINGS, tmp_path, version=2, previous=first_version)
    third_version = write_results(
        build_not_assessed_findings(), tmp_path, version=3, previous=second_version
    )
    for new_objects, previous_versions in (
        (second_version, [first_version]),
        (third_version, [second_version, first_version]),
    ):
        (study,) = pydicom.dcmread(new_objects[-1].path).PredecessorDocumentsSequence
        assert [
            (series.SeriesInstanceUID, predecessor.ReferencedSOPInstanceUID)
            for series in study.ReferencedSeriesSequence
            for predecessor in series.ReferencedSOPSequence
        ] == [
            (previous_version[-1].series_uid, previous_version[-1].sop_instance_uid)
            for previous_version in previous_versions
        ]
    assert get_dciodvfy_errors(third_version) == []


def test_digest_ignores_unreported_changes():
    equivalent_findings = [
        Findings.model_validate_json(FINDINGS.model_dump_json()),
        replace_probability(0.4141),
        replace_lesion_fields(features={"nodes": FeatureValues(fingerprint="1")}),
        replace_lesion_fields(diameter_mm=24.001),
    ]
    assert {compute_result_digest(findings) for findings in equivalent_findings} == {
        compute_result_digest(FINDINGS)
    }


def test_digest_detects_reported_changes():
    distinct_findings = [
        FINDINGS,
        replace_probability(0.43),
        copy_findings(priority="routine"),
        copy_findings(assumptions=("No treatment start is on file.",)),
        copy_findings(identity=build_identity(PatientID="P2")),
        copy_findings(views=()),
        replace_lesion_fields(side="right"),
        replace_lesion_fields(is_index=False),
        replace_lesion_fields(
            outline=FINDINGS.lesions[0].outline.model_copy(update={"offset": (4, 9, 9)})
        ),
    ]
    assert len(set(map(compute_result_digest, distinct_findings))) == len(distinct_findings)


OTHER_RELEASE_DIGEST = "0" * 64


@pytest.mark.parametrize(
    "reworded",
    [
        copy_findings(reason="The same reason in other words."),
        copy_findings(assumptions=("An assumption that was not stated before.",)),
        copy_findings(predictions=(PREDICTION.model_copy(update={"interval": (0.3, 0.5)}),)),
        copy_findings(predictions=(PREDICTION, LesionPrediction(model="new", withheld="Too late"))),
    ],
)
def test_sentences_are_compared_only_within_a_release(reworded):
    assert is_same_result(reworded, OTHER_RELEASE_DIGEST, FINDINGS)
    assert not is_same_result(reworded, compute_result_digest(FINDINGS), FINDINGS)


@pytest.mark.parametrize(
    "changed",
    [
        replace_probability(0.43),
        replace_probability(None),
        copy_findings(priority="routine"),
        copy_findings(identity=build_identity(PatientID="P2")),
        copy_findings(lesions=()),
        copy_findings(comparison=build_complete_findings().comparison),
        replace_lesion_fields(is_index=False),
    ],
)
def test_values_are_compared_across_releases(changed):
    assert not is_same_result(changed, OTHER_RELEASE_DIGEST, FINDINGS)


def test_empty_digest_matches_nothing():
    assert not is_same_result(FINDINGS, "", FINDINGS)


def test_optional_kinds_are_written_on_request_and_kinetics_are_reused(tmp_path):
    indices = np.zeros(SUBTRACTION.grid.shape, np.uint16)
    indices[7, 20, 30], indices[7, 21, 30] = 4 * GRAY_LEVEL_COUNT - 1, 200
    first = write_results(
        FINDINGS,
        tmp_path,
        kinetic_overlays={0: Volume(indices, SUBTRACTION.grid)},
        requested_kinds={"pdf"},
    )
    second = write_results(FINDINGS, tmp_path, version=2, previous=first)
    kinetics = [item for item in first if item.kind == "kinetics"]
    image = pydicom.dcmread(kinetics[7].path)

    assert [item.kind for item in first] == ["seg", *["kinetics"] * 20, "summary", "pdf", "sr"]
    assert [item.kind for item in second] == ["seg", *["kinetics"] * 20, "summary", "sr"]
    assert second[1:21] == kinetics
    assert image.pixel_array[20:22, 30].tolist() == [list(KINETIC_COLORS["washout"]), [200] * 3]
    assert (image.InstanceNumber, image.ImagePositionPatient) == (8, [-40, -40, -6])
    assert get_dciodvfy_errors(first) == []
