"""Stored results of two scanners over several months."""

import random
from datetime import date
from functools import cache

from models.registry import ModelRegistry
from pipelines.findings import Findings, LesionPrediction, Scanner, StudyIdentity
from tests.support.console_client import add_reported_study
from tests.support.result_builders import build_lesion, build_reference

SIEMENS = Scanner(manufacturer="SIEMENS", scanner_model="Avanto", field_strength_t=1.494)
GE = Scanner(manufacturer="GE", scanner_model="Signa Premier", field_strength_t=3)
SIEMENS_NAME, GE_NAME = "SIEMENS Avanto 1.5 T", "GE Signa Premier 3 T"


def build_monitored_findings(study_uid, study_date, scanner=SIEMENS, inputs=None, **fields):
    """Build a result with one lesion and, given `inputs`, one prediction of breast-pcr."""
    identity = StudyIdentity(
        patient_id=f"SECRET-{study_uid}", patient_name="Secret^Sam", study_date=study_date
    )
    prediction = LesionPrediction(
        model="breast-pcr", version=get_pcr_version(), probability=0.3, inputs=inputs or {}
    )
    defaults = {
        "pipeline": "breast-mri",
        "priority": "routine",
        "references": [build_reference()],
        "lesions": [build_lesion(build_reference())],
        "predictions": [prediction] if inputs else [],
    }
    return Findings(study_uid=study_uid, identity=identity, scanner=scanner, **defaults | fields)


@cache
def get_pcr_version():
    return ModelRegistry().get_entry("breast-pcr").card.version


def draw_training_inputs(generator, extent_shift_mm=0):
    """Draw inputs with the means and standard deviations of breast-pcr's training data."""
    return {
        "age": generator.gauss(48.3, 10.2),
        "extent_mm": generator.gauss(43.3, 21.6) + extent_shift_mm,
        "hr": float(generator.random() < 0.578),
        "her2": float(generator.random() < 0.234),
    }


def add_monitored_studies(store, count_per_group=15):
    """Add studies of both scanners in January and February. GE's February tumors are larger."""
    generator = random.Random(0)
    with store.atomic():
        for index in range(4 * count_per_group):
            scanner, month = (SIEMENS, GE)[index % 2], 1 + index // 2 % 2
            inputs = draw_training_inputs(generator, 40 if (scanner, month) == (GE, 2) else 0)
            findings = build_monitored_findings(
                f"1.77.{index}", date(2026, month, 15), scanner, inputs
            )
            add_reported_study(store, findings)
