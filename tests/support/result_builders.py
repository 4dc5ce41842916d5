"""Builders of findings that cover every section of a report."""

from datetime import date

import numpy as np
from pydicom import Dataset
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage

from pipelines import findings as f
from pipelines.imaging.packing import create_reference_grid, pack_mask
from pipelines.imaging.volume import Volume
from pipelines.measurements.quantities import QUANTITIES
from pipelines.views import render_views

# Oblique, with anisotropic pixels and slices ordered opposite to the image normal.
OBLIQUE_AFFINE = ((0, 0.3, 0.96, -30), (-0.0, 0.4, -0.72, 10), (2.5, 0, 0, -20), (0, 0, 0, 1))
AXIAL_AFFINE = ((0, 0, 1.0, -40), (0, 1.0, 0, -40), (2.0, 0, 0, -20), (0, 0, 0, 1))


def build_identity(**attributes):
    header = Dataset()
    attributes = attributes or {"PatientName": "Test^Patient", "PatientID": "P1"}
    for keyword, value in attributes.items():
        setattr(header, keyword, value)
    return f.StudyIdentity(
        patient_id=header.get("PatientID", ""),
        patient_name=str(header.get("PatientName", "")),
        header=header.to_json_dict(),
    )


def build_reference(number=1, shape=(20, 75, 83), affine=AXIAL_AFFINE, enhanced=False):
    frames = [
        f.SourceFrame(
            sop_class_uid=EnhancedMRImageStorage if enhanced else MRImageStorage,
            sop_instance_uid=f"1.2.3.{number}.{1 if enhanced else index + 1}",
            instance_number=1 if enhanced else index + 1,
            frame_number=shape[0] - index if enhanced else None,
        )
        for index in range(shape[0])
    ]
    return f.ReferenceVolume(
        series_uid=f"1.2.3.{number}",
        series_number=number,
        description="DCE",
        frame_of_reference_uid="1.2.4",
        shape=shape,
        affine=affine,
        slice_thickness_mm=2,
        frames=frames,
    )


def build_sphere_mask(reference, center, radius):
    """Build a mask on a crop of `reference`; `center` and `radius` are in voxels."""
    slices = tuple(slice(coordinate - radius, coordinate + radius + 1) for coordinate in center)
    mask = (np.square(np.indices((2 * radius + 1,) * 3) - radius)).sum(axis=0) <= radius**2
    # Remove one octant so that a flip is detectable.
    mask[: radius - 1, : radius - 1, :radius] = False
    return Volume(mask, create_reference_grid(reference).crop(slices))


def build_lesion(reference, number=1, center=(10, 25, 60), radius=6, reference_index=0, **fields):
    mask, grid = build_sphere_mask(reference, center, radius), create_reference_grid(reference)
    curve = [(0, -300, 0), (1, 90, 140), (2, 200, 152), (3, 420, 118)]
    defaults = {
        "source": "automatic",
        "side": "left",
        "is_index": number == 1,
        "measurements": {"ftv_ml": 1.234, "extent_mm": 31.0}
        | {"washout_pct": 55.0, "plateau_pct": 30.0, "persistent_pct": 15.0},
        "curve": [
            f.CurvePoint(phase=phase, seconds=seconds, enhancement_pct=enhancement_pct)
            for phase, seconds, enhancement_pct in curve
        ],
    }
    return f.Lesion(
        number=number,
        tracking_uid=f"1.2.5.{number}",
        centre_lps_mm=tuple(grid.to_lps(center)),
        volume_ml=mask.array.sum() * grid.voxel_volume_ml,
        diameter_mm=4.0 * radius,
        outline=pack_mask(mask, grid, reference_index),
        **defaults | fields,
    )


def build_noise_volume(reference):
    pixels = np.random.default_rng(0).integers(-20, 900, reference.shape, dtype=np.int16)
    return Volume(pixels, create_reference_grid(reference))


def build_findings(references=None, lesions=None, **fields):
    references = [build_reference()] if references is None else references
    defaults = {
        "pipeline": "breast-mri",
        "priority": "high",
        "reason": "A suspicious lesion with no baseline",
        "identity": build_identity(),
    }
    findings = f.Findings(
        study_uid="1.2.3",
        references=references,
        lesions=[build_lesion(references[0])] if lesions is None else lesions,
        **defaults | fields,
    )
    if not references:
        return findings
    pixels = build_noise_volume(references[0])
    return findings.model_copy(
        update={"views": render_views(findings, 0, pixels, subtraction=pixels)}
    )


PREDICTION = f.LesionPrediction(
    model="breast-pcr",
    version="3",
    endpoint="pathological complete response",
    performance="AUC 0.76 on I-SPY1",
    lesion=1,
    probability=0.414,
    contributions=[
        f.PredictionContribution(input="her2", value=1, effect=0.6),
        f.PredictionContribution(input="extent_mm", value=31, effect=-0.2),
    ],
    imputed=["age"],
)


DESCRIPTORS = {
    "lesion_type": "non-mass",
    "clock_position": 2,
    "quadrant": "upper outer",
    "quadrants": ("upper outer", "lower outer"),
    "depth": "middle",
    "initial_phase": "fast",
    "delayed_phase": "washout",
}
BREAST = f.BreastAssessment(
    side="left",
    fgt_ml=80,
    fgt_pct=14,
    fgt_category="scattered",
    bpe_pct=25,
    bpe_category="mild",
    focality="unifocal",
)
NODE = f.LymphNode(
    side="left",
    centre_lps_mm=(120, 40, 50),
    short_axis_mm=7.2,
    long_axis_mm=12,
    volume_ml=0.4,
    confidence=0.9,
)


def build_complete_findings(pipeline="breast-pet-mri", **fields):
    """Build findings with all quantities, two lesions, a comparison and predictions."""
    reference = build_reference()
    changes = {"diameter_mm": f.MeasurementChange(baseline=48, current=24, percent=-50)}
    comparison = f.BaselineComparison(
        baseline_study_uid="1.2.9",
        baseline_date=date(2024, 1, 5),
        category="partial-response",
        summary="Partial response by size, breast lesions only",
        lesions=[
            f.LesionChange(
                tracking_uid="1.2.5.1", number=1, side="left", status="matched", changes=changes
            ),
            f.LesionChange(tracking_uid="1.2.5.7", number=None, side="right", status="vanished"),
        ],
    )
    sides = (None, None) if pipeline == "rectal-mri" else ("left", "right")
    lesions = [
        build_lesion(
            reference,
            side=sides[0],
            measurements=dict.fromkeys(QUANTITIES, 33.3),
            **(DESCRIPTORS if sides[0] else {}),
        ),
        build_lesion(
            reference,
            2,
            (6, 50, 15),
            3,
            side=sides[1],
            source="seg",
            withheld={"plasma_flow": "too few phases", "mean_transit_s": "too few phases"},
        ),
    ]
    defaults = {
        "comparison": comparison,
        "predictions": [PREDICTION, f.LesionPrediction(model="breast-nodes", withheld="no grade")],
        "measurements": {"motion_mm": 1.26},
        "notes": ["Early phase: 1, at 90 s."],
        "assumptions": ["The table has no dates."],
    }
    if sides[0]:
        defaults |= {"breasts": [BREAST], "lymph_nodes": [NODE]}
    return build_findings([reference], lesions, pipeline=pipeline, **defaults | fields)


def build_not_assessed_findings():
    series = [f.SeriesRole(series_uid="1.2", number=3, description="T2", role="t2", reason="T2")]
    reason = "no pre-contrast phase was received"
    return build_findings(
        [], [], pipeline=None, priority="not-assessed", reason=reason, series=series
    )
