"""A synthetic archive and outcome table for trying out model training."""

import csv
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from models.errors import PrognodeError
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.demo.rectal import RectalStudy, write_rectal_study
from node.demo.scanner import Visit
from node.demo.seg_writer import write_seg
from pipelines.catalog import BREAST_PET_MRI, PipelineName, get_organ

FIRST_STUDY_DATE = date(2025, 1, 6)
FOLLOW_UP_YEARS = 8


def write_cohort(
    output_directory: Path, pipeline: PipelineName, patient_count: int, seed: int = 0
) -> Iterator[None]:
    """Write `archive/`, `clinical.csv` and `new-study/`, yielding after each study.

    Every second patient responds. Responders' tumours have coarser texture, and no clinical value
    differs. Relapse comes earlier without a response and with a higher glucose.
    """
    ensure_empty_directory(output_directory)
    rng = np.random.default_rng(seed)
    rows = []
    for patient_number in range(1, patient_count + 2):
        is_new, is_responder = patient_number > patient_count, patient_number % 2 == 1
        visit = Visit(
            patient_id=f"GEN-{patient_number:04}",
            patient_name=f"Generated^{patient_number:04}",
            birth_date=date(int(rng.integers(1950, 1990)), 6, 15),
            study_date=FIRST_STUDY_DATE + timedelta(days=patient_number),
            accession_number=f"ACC{patient_number:05}",
        )
        study_directory = (
            output_directory / "new-study"
            if is_new
            else output_directory / "archive" / f"{patient_number:04}"
        )
        _write_study(study_directory, pipeline, visit, is_responder, rng)
        glucose = round(float(np.clip(rng.normal(100, 12), 65, 160)))
        row = {"patient_id": visit.patient_id} | _generate_clinical_values(pipeline, glucose, rng)
        rows.append(row if is_new else row | _generate_outcomes(is_responder, glucose, rng))
        yield
    with (output_directory / "clinical.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def ensure_empty_directory(directory: Path) -> None:
    """Create `directory` or check that it is empty, to isolate synthetic patients."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise PrognodeError(f"Output path {directory} is not an empty directory.")
    directory.mkdir(parents=True, exist_ok=True)


def _write_study(
    output_directory: Path,
    pipeline: PipelineName,
    visit: Visit,
    is_responder: bool,
    rng: np.random.Generator,
) -> None:
    seed = int(rng.integers(2**31))
    heterogeneity = float(np.clip(rng.normal(0.15 if is_responder else 0.06, 0.025), 0.01, 0.22))
    radius_x, radius_y, radius_z = rng.uniform(9, 13, 3).tolist()
    if get_organ(pipeline) == "rectum":
        rectal_spec = RectalStudy(
            visit,
            radii=(radius_x, radius_y, 1.5 * radius_z),
            heterogeneity=heterogeneity,
            seed=seed,
        )
        study = write_rectal_study(output_directory, rectal_spec)
        write_seg(output_directory / "outline.dcm", study.reference, study.masks)
        return
    is_left = bool(rng.integers(2))
    mass = Mass(
        centre=(78 if is_left else -78, float(rng.uniform(-58, -46)), float(rng.uniform(-8, 8))),
        radii=(radius_x, radius_y, radius_z),
        early_pct=float(rng.uniform(140, 190)),
        heterogeneity=heterogeneity,
        suv=float(rng.uniform(4, 9)),
    )
    breast_spec = BreastStudy(
        visit,
        (mass,),
        plane="sagittal",
        breasts="left" if is_left else "right",
        t2=True,
        adc=True,
        pet=pipeline == BREAST_PET_MRI.name,
        seed=seed,
    )
    write_breast_study(output_directory, breast_spec)


def _generate_clinical_values(
    pipeline: PipelineName, glucose: int, rng: np.random.Generator
) -> dict[str, object]:
    def sample_status(probability: float) -> str:
        return "positive" if rng.random() < probability else "negative"

    common_values: dict[str, object] = {
        "bmi": round(float(np.clip(rng.normal(26, 3), 17, 40)), 1),
        "glucose": glucose,
        "cT": int(rng.integers(2, 4)),
        "cN": int(rng.integers(0, 2)),
    }
    if get_organ(pipeline) == "rectum":
        return common_values | {"cea": round(float(rng.lognormal(1.15, 0.5)), 1)}
    return common_values | {
        "er": sample_status(0.6),
        "pr": sample_status(0.5),
        "her2": sample_status(0.3),
        "ki67": f"{np.clip(rng.normal(35, 13), 5, 95):.0f}%",
    }


def _generate_outcomes(
    is_responder: bool, glucose: int, rng: np.random.Generator
) -> dict[str, object]:
    mean_years = (10 if is_responder else 3) * np.exp((100 - glucose) / 12)
    years_to_relapse = 0.2 + float(rng.exponential(mean_years))
    return {
        "response": int(is_responder),
        "relapse": int(years_to_relapse < FOLLOW_UP_YEARS),
        "follow_up_years": round(min(years_to_relapse, FOLLOW_UP_YEARS), 2),
    }
