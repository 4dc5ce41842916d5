"""The demo's studies and clinical values."""

from dataclasses import replace
from datetime import date, timedelta
from typing import NamedTuple

from node.demo.breast import BreastStudy
from node.demo.breast_phantom import Mass
from node.demo.scanner import Visit


class DemoScenario(NamedTuple):
    title: str
    study: BreastStudy


def build_scenarios(today: date) -> list[DemoScenario]:
    """Return a cancer before and after treatment, a normal study and a failed one."""

    def create_visit(number: int, name: str, birth_year: int, days_ago: int = 0) -> Visit:
        study_date = today - timedelta(days=days_ago)
        accession_number = f"DEMO{number}{study_date:%m%d}"
        return Visit(
            f"DEMO-{number}",
            f"Phantom^{name}",
            "",
            date(birth_year, 5, 20),
            "F",
            study_date,
            accession_number,
        )

    tumor = Mass(centre=(86, -54, 12), radii=(18, 15, 14))
    treated_tumor = Mass(centre=(85, -53, 12), radii=(9, 8, 7), early_pct=115, delayed_pct=5)
    high_resolution_study = BreastStudy(pixel_mm=1.0, slice_mm=2.5, t2=True, adc=True, motion_mm=2)
    return [
        DemoScenario(
            "a cancer before treatment",
            replace(
                high_resolution_study,
                visit=create_visit(1, "One", 1974, days_ago=150),
                masses=(tumor,),
            ),
        ),
        DemoScenario(
            "the same patient after treatment",
            replace(
                high_resolution_study,
                visit=create_visit(1, "One", 1974),
                masses=(treated_tumor,),
                seed=1,
            ),
        ),
        DemoScenario(
            "a normal screening study", BreastStudy(create_visit(2, "Two", 1981), masses=(), seed=2)
        ),
        DemoScenario(
            "a failed injection",
            BreastStudy(create_visit(3, "Three", 1963), contrast=False, seed=3),
        ),
    ]


def build_clinical_csv(today: date) -> str:
    """Return the first patient's biopsy results and treatment dates as CSV."""
    biopsy_date, treatment_start, treatment_end = (
        today - timedelta(days=days) for days in (156, 140, 7)
    )
    return (
        "patient_id,date,side,er,pr,her2,ki67,grade,treatment_start,treatment_end\n"
        f"DEMO-1,{biopsy_date},left,negative,negative,3+,45%,3,{treatment_start},{treatment_end}\n"
    )
