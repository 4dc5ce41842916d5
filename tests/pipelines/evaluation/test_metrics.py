import numpy as np
import pytest
import SimpleITK as sitk

from pipelines.evaluation import metrics
from pipelines.evaluation.case import CaseEvaluation, LesionMatch
from pipelines.evaluation.summary import summarize_cases
from pipelines.imaging.morphology import crop_to_mask
from pipelines.imaging.volume import Grid, Volume

GRID = Grid((20, 60, 60), np.diag([3.0, 0.5, 0.5, 1]))


def create_box(box):
    array = np.zeros(GRID.shape, bool)
    array[box] = True
    return Volume(array, GRID)


def test_dice_and_surface_distance_match_simpleitk():
    first, second = create_box(np.s_[4:12, 10:40, 10:40]), create_box(np.s_[5:12, 14:48, 10:36])
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(first.to_sitk(), second.to_sitk())
    contours = [sitk.BinaryContour(mask.to_sitk()) for mask in (first, second)]
    distances = []
    for source, target in (contours, contours[::-1]):
        distance_map = sitk.SignedMaurerDistanceMap(target, False, False, useImageSpacing=True)
        distances += [*sitk.GetArrayFromImage(distance_map)[sitk.GetArrayFromImage(source) > 0]]
    masks = [crop_to_mask(first)], [crop_to_mask(second)]
    assert metrics.compute_dice(*masks) == pytest.approx(overlap.GetDiceCoefficient())
    expected = np.abs(distances).mean(), np.percentile(np.abs(distances), 95)
    assert metrics.compute_surface_distance(*masks) == pytest.approx(expected, abs=1e-4)


def test_partial_reference_ignores_other_slices():
    predicted = crop_to_mask(create_box(np.s_[2:15, 10:40, 10:40]))
    reference = crop_to_mask(create_box(np.s_[5:12:6, 10:40, 10:40]))
    scored = metrics.restrict_to_slices(predicted, reference)
    assert metrics.compute_dice([scored], [reference]) == pytest.approx(1)
    assert metrics.compute_surface_distance([scored], [reference], in_plane=True) == (0, 0)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        (np.s_[9:11, 27:30, 27:30], True),
        (np.s_[7:13, 22:38, 22:38], True),
        # The entire breast, and a streak that only starts in the tumor.
        (np.s_[:, :, :], False),
        (np.s_[8:12, 25:35, 30:60], False),
        (np.s_[0:3, 0:9, 0:9], False),
    ],
)
def test_is_hit(box, expected):
    reference = crop_to_mask(create_box(np.s_[8:12, 25:35, 25:35]))
    assert metrics.is_hit(crop_to_mask(create_box(box)), [reference]) is expected


def test_operating_points_count_each_reference_lesion_once():
    def create_case(reference_count, *lesions):
        matches = [
            LesionMatch(confidence=confidence, suspicious=True, detected=detected)
            for confidence, detected in lesions
        ]
        values = {"reference_lesion_count": reference_count}
        return CaseEvaluation(status="ok", metrics=values, matches=matches)

    cases = [
        create_case(1, (0.9, [0]), (0.6, [0]), (0.6, [])),
        create_case(1, (0.3, [0])),
        create_case(0, (0.9, [])),
        create_case(2),
        CaseEvaluation(status="no-reference"),
    ]
    points = [tuple(dict(point).values()) for point in summarize_cases(cases).operating_points]
    assert points == [(0.9, 0.25, 0.25), (0.6, 0.25, 0.5), (0.3, 0.5, 0.5)]
