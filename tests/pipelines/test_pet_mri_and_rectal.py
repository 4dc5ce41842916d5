"""The PET/MRI and rectal pipelines, on generated studies."""

import csv
from dataclasses import replace
from datetime import datetime

import numpy as np
import pydicom
import pytest
from scipy import ndimage

from node.config.loader import Config
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.demo.rectal import RectalStudy, write_rectal_study
from node.demo.seg_writer import write_seg
from node.scoring.context import build_study_context
from node.scoring.inputs import build_input_row
from node.scoring.patient import PatientRecord
from pipelines.analysis import analyze_study
from pipelines.features.extraction import extract_role_features
from pipelines.features.loader import read_region
from pipelines.features.sets import load_feature_set
from pipelines.imaging.size import compute_volume_ml
from pipelines.imaging.volume import Volume
from pipelines.measurements.perfusion import PERFUSION_MEASUREMENTS
from pipelines.options import AnalysisRequest, AnalysisSettings, Corrections, FeatureRequest
from pipelines.study.model import PetTracer
from pipelines.study.reader import read_study
from tests.support.analysis import analyze_files
from tests.support.environment import run_prognode
from tests.support.node_process import start_node
from tests.support.orthanc import find_current_reports

NO_MOTION_CORRECTION = AnalysisSettings(correct_motion=False)
LEFT_MASS = Mass(heterogeneity=0, suv=6, adc=900)
RIGHT_MASS = Mass(centre=(-76, -48, 0), radii=(11, 10, 10), heterogeneity=0, suv=3.5, adc=1150)
PET_MRI = BreastStudy(masses=(LEFT_MASS, RIGHT_MASS), t2=True, adc=True, pet=True)
PET_VOLUME_FEATURE = "PET_original_shape_VoxelVolume"
NODES_REQUESTS = (FeatureRequest(feature_set="nodes", names=(PET_VOLUME_FEATURE,)),)


def analyze_paths(paths, **request):
    return analyze_files(paths, AnalysisRequest(settings=NO_MOTION_CORRECTION, **request)).findings


def compute_ellipsoid_ml(radii):
    return 4 / 3 * np.pi * np.prod(radii) / 1000


@pytest.fixture(scope="module")
def pet_mri(tmp_path_factory):
    return write_breast_study(tmp_path_factory.mktemp("pet-mri"), PET_MRI)


@pytest.fixture(scope="module")
def rectal(tmp_path_factory):
    return write_rectal_study(tmp_path_factory.mktemp("rectal"), RectalStudy())


def test_uptake_and_diffusion_per_lesion(pet_mri):
    findings = analyze_paths(pet_mri.paths, features=NODES_REQUESTS)

    assert findings.pipeline == "breast-pet-mri"
    for lesion, mass in zip(findings.lesions, PET_MRI.masses, strict=True):
        measurements = lesion.measurements
        assert [measurements["suv_max"], measurements["suv_peak"]] == pytest.approx(
            [mass.suv] * 2, rel=0.03
        )
        assert (
            0.9 * mass.suv
            <= measurements["suv_min"]
            <= measurements["suv_mean"]
            <= measurements["suv_max"]
        )
        assert measurements["mtv_ml"] == pytest.approx(compute_ellipsoid_ml(mass.radii), rel=0.12)
        assert measurements["tlg_g"] == pytest.approx(
            mass.suv * compute_ellipsoid_ml(mass.radii), rel=0.12
        )
        assert measurements["adc_darkest"] == pytest.approx(mass.adc, rel=0.04)
        assert measurements["suv_parenchyma"] == pytest.approx(1, rel=0.1)
        assert measurements["adc_parenchyma"] == pytest.approx(1700, rel=0.05)
        assert "ftv_ml" in measurements
        assert all("too slow" in lesion.withheld[name] for name in PERFUSION_MEASUREMENTS)
        texture_ml = lesion.features["nodes"].values[PET_VOLUME_FEATURE] / 1000
        assert texture_ml == pytest.approx(measurements["mtv_ml"], rel=0.02)


def test_lesion_glycolysis_is_withheld_for_other_tracers(pet_mri):
    study = replace(read_study(pet_mri.paths), pet_tracer=PetTracer("Fluoroestradiol"))
    findings = analyze_study(study, AnalysisRequest(settings=NO_MOTION_CORRECTION)).findings
    assert "PET tracer: Fluoroestradiol." in findings.notes
    assert "FDG only" in findings.lesions[0].withheld["tlg_g"]
    assert findings.lesions[0].measurements.keys() & {"suv_max", "tlg_g"} == {"suv_max"}


def test_notes_use_lesion_number_retained_from_seg(tmp_path):
    spec = replace(PET_MRI, masses=(replace(LEFT_MASS, suv=1),), t2=False, pixel_mm=3, slice_mm=5)
    generated = write_breast_study(tmp_path, spec)
    label = "Lesion 3, left breast"
    # A SEG that repeats the automatic mask would be ignored.
    edited = Volume(np.roll(generated.masks[0].array, 1, axis=2), generated.masks[0].grid)
    seg = write_seg(tmp_path / "seg.dcm", generated.reference, [edited], label=label)
    study = read_study([*generated.paths, seg])
    first_slice_grid = study.adc[0].grid.crop((slice(1), slice(None), slice(None)))
    study = replace(study, adc=(replace(study.adc[0], grid=first_slice_grid),))

    findings = analyze_study(study, AnalysisRequest(settings=NO_MOTION_CORRECTION)).findings

    assert findings.index_lesion.number == 3
    assert "Lesion 3 barely stands out on PET" in " ".join(findings.notes)
    assert "ADC was left out for lesion 3." in " ".join(findings.notes)


def test_pet_seg_is_used_for_pet(pet_mri, tmp_path):
    pet = read_study(pet_mri.paths).pet
    core = Volume(ndimage.binary_erosion(pet.load().array > 5), pet.grid)
    files = {pydicom.dcmread(path).SOPInstanceUID: path for path in pet_mri.series["pet"]}
    sources = [files[frame.sop_instance_uid] for frame in pet.reference.frames]
    pet_seg = write_seg(tmp_path / "pet.dcm", sources, [core])
    dce_seg = write_seg(tmp_path / "dce.dcm", pet_mri.reference, pet_mri.masks)

    left, right = analyze_paths([*pet_mri.paths, pet_seg, dce_seg], features=NODES_REQUESTS).lesions

    assert left.volume_ml == pytest.approx(compute_volume_ml(pet_mri.masks[0]))
    assert left.measurements["mtv_ml"] == pytest.approx(compute_volume_ml(core))
    assert left.features["nodes"].values[PET_VOLUME_FEATURE] / 1000 == pytest.approx(
        compute_volume_ml(core), rel=0.02
    )
    assert right.measurements["mtv_ml"] == pytest.approx(
        compute_ellipsoid_ml(RIGHT_MASS.radii), rel=0.12
    )


def test_fast_dce_provides_all_nodes_measurements(tmp_path):
    fast_spec = replace(
        PET_MRI,
        masses=(replace(LEFT_MASS, necrosis=0.4),),
        t2=False,
        pixel_mm=3,
        slice_mm=7,
        post_seconds=tuple(range(7, 130, 14)),
    )

    findings = analyze_paths(write_breast_study(tmp_path, fast_spec).paths, features=NODES_REQUESTS)

    context = build_study_context(findings, PatientRecord(), Config().clinical)
    row = build_input_row(context, context.findings.lesions[0])
    assert all(
        row[name] > 0 for name in (*load_feature_set("nodes").measurements, PET_VOLUME_FEATURE)
    )
    assert any("population arterial input" in note for note in findings.notes)


def test_rectal_study_without_seg_is_not_assessed(rectal):
    findings = analyze_paths(rectal.paths)

    assert (findings.pipeline, findings.priority) == ("rectal-mri", "not-assessed")
    assert "tumour SEG" in findings.reason


def test_empty_rectal_seg_is_not_assessed(rectal, tmp_path):
    empty = Volume(np.zeros_like(rectal.masks[0].array), rectal.masks[0].grid)

    findings = analyze_paths(
        [*rectal.paths, write_seg(tmp_path / "0.dcm", rectal.reference, [empty])]
    )

    assert findings.priority == "not-assessed"


def test_rough_rectal_seg_is_not_assessed(rectal, tmp_path):
    box = write_seg(tmp_path / "box.dcm", rectal.reference, rectal.masks, label="Tumour rough box")

    assert "finished outline" in analyze_paths([*rectal.paths, box]).reason


def test_rejected_rectal_lesion_is_excluded(rectal, tmp_path):
    seg = write_seg(tmp_path / "seg.dcm", rectal.reference, rectal.masks)

    findings = analyze_paths([*rectal.paths, seg], corrections=Corrections(rejected=[(6, 25, 0)]))

    assert findings.lesions == ()
    assert findings.rejected_count == 1


def test_unnumbered_series_is_named_by_uid(tmp_path):
    study = write_rectal_study(tmp_path, RectalStudy(pixel_mm=2))
    seg = write_seg(tmp_path / "seg.dcm", study.reference, study.masks)
    for path in study.reference:
        dataset = pydicom.dcmread(path)
        dataset.SeriesNumber = None
        dataset.save_as(path)

    findings = analyze_paths([*study.paths, seg])

    name = f"series {dataset.SeriesInstanceUID}"
    assert f"measured on {name} (" in " ".join(findings.notes)
    assert f"placed on {name}" in " ".join(series.reason for series in findings.series)


def test_two_reader_cohort_rows_match_extract(tmp_path):
    study = write_rectal_study(tmp_path / "study", RectalStudy())
    full_mask = study.masks[0]
    eroded_mask = Volume(ndimage.binary_erosion(full_mask.array), full_mask.grid)
    newest, older = (
        write_seg(
            tmp_path / "study" / f"{day}.dcm",
            study.reference,
            [mask],
            content_datetime=datetime(2026, 3, day),
        )
        for day, mask in ((5, full_mask), (3, eroded_mask))
    )
    cohort = tmp_path / "cohort.csv"

    options = ["--features", "rectal", "--out", cohort, "--key", tmp_path / "key", "--workers", 1]
    run_prognode("cohort", tmp_path / "study", *options, cwd=tmp_path)

    with cohort.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    assert rows[0]["T2_histogram_Mean"] != rows[1]["T2_histogram_Mean"]
    for row, seg in zip(rows, (newest, older), strict=True):
        region, role = read_region(study.reference[0].parent, seg, load_feature_set("rectal"))
        extracted = extract_role_features(load_feature_set("rectal"), role, region)
        values = {name: value for name, value in extracted.items() if isinstance(value, float)}
        assert {name: float(row[name]) for name in values} == pytest.approx(values)


def collect_numeric_values(items):
    """Return the first NUM value for each concept name in an SR content tree."""
    measurements = {}
    for item in items:
        if item.ValueType == "NUM":
            name = item.ConceptNameCodeSequence[0].CodeMeaning
            measurements.setdefault(name, float(item.MeasuredValueSequence[0].NumericValue))
        measurements = collect_numeric_values(item.get("ContentSequence", ())) | measurements
    return measurements


def test_pet_mri_and_rectal_values_reach_orthanc(pet_mri, rectal, orthanc, tmp_path):
    def get_current_report(study):
        (report,) = find_current_reports(orthanc, study.study_uid)
        return report

    with start_node(tmp_path / "node", orthanc, node={"give_up_seconds": 8}) as node:
        node.send_files([*pet_mri.paths, *rectal.paths])
        node.wait_until_idle()
        not_assessed_report = get_current_report(rectal)
        node.send_files([write_seg(tmp_path / "seg.dcm", rectal.reference, rectal.masks)])
        node.wait_until_idle()

    assert "tumour SEG" in not_assessed_report.to_json()
    measurements = collect_numeric_values(get_current_report(rectal).ContentSequence)
    assert measurements["Volume"] == pytest.approx(
        compute_ellipsoid_ml(RectalStudy().radii), rel=0.01
    )
    assert measurements["Tumour length"] == 42
    assert measurements["Largest cross-sectional area"] == pytest.approx(np.pi * 15 * 12, rel=0.01)
    measurements = collect_numeric_values(get_current_report(pet_mri).ContentSequence)
    assert measurements["Maximum SUV"] == pytest.approx(LEFT_MASS.suv, rel=0.01)
    assert measurements["Metabolic tumour volume"] == pytest.approx(
        compute_ellipsoid_ml(LEFT_MASS.radii), rel=0.05
    )
    assert measurements["Mean ADC of the darkest part"] == pytest.approx(LEFT_MASS.adc, rel=0.04)
    assert len(measurements) < 40
    for study in (pet_mri, rectal):
        assert orthanc.find_datasets(Modality="SEG", StudyInstanceUID=study.study_uid)
