"""Builders of findings, clinical values and small models, without pixel data."""

import itertools
import math
from datetime import date, timedelta

import numpy as np

from models.bundle.card import ModelCard, ModelInput, ValidationMetrics
from models.bundle.formula import DirectFormula, Predictor, Preprocessor
from models.bundle.learners import LinearLearner
from models.bundle.scoring import ApplicabilityDomain, FittedModel, ModelBundle
from models.registry import SHADOW_FILE, ModelRegistry
from node.clinical.values import ClinicalValue, parse_manual_entry
from node.config.loader import Config
from node.scoring.patient import PatientRecord
from node.scoring.score import score_study
from pipelines.findings import (
    DetectionSummary,
    Findings,
    Lesion,
    PackedMask,
    ReferenceVolume,
    StudyIdentity,
)
from pipelines.options import AnalysisRequest
from tests.support.analysis import analyze_files

LEFT_CENTER, RIGHT_CENTER = (80, -40, 0), (-80, -40, 0)
_uids = (f"2.25.{number}" for number in itertools.count(1))


def to_date(day):
    return None if day is None else date(2024, 1, 1) + timedelta(day)


def offset_point(point, x=0, y=0, z=0):
    return (point[0] + x, point[1] + y, point[2] + z)


def build_lesion(diameter=30, center=LEFT_CENTER, **fields):
    volume_ml = math.pi / 6000 * diameter**3
    defaults = {
        "number": 0,
        "tracking_uid": next(_uids),
        "source": "automatic",
        "side": "left" if center[0] > 0 else "right",
        "measurements": {"extent_mm": diameter, "ftv_ml": 0.8 * volume_ml},
        "outline": PackedMask(reference=0, offset=(0, 0, 0), shape=(1, 1, 1), bits=b"\x80"),
    }
    return Lesion(
        centre_lps_mm=center, volume_ml=volume_ml, diameter_mm=diameter, **defaults | fields
    )


def build_reference(center=(0, 0, 0), width=320):
    x, y, z = center
    return ReferenceVolume(
        series_uid="1.2",
        series_number=1,
        description="",
        frame_of_reference_uid=next(_uids),
        shape=(161, 301, width + 1),
        affine=((0, 0, 1, x - width / 2), (0, 1, 0, y - 150), (1, 0, 0, z - 80), (0, 0, 0, 1)),
        slice_thickness_mm=1,
        frames=(),
    )


def build_study(
    *lesions, day=0, volume=None, pipeline="breast-mri", priority=None, search_fields=(), **identity
):
    """Build findings; `search_fields` overrides fields of the breast search record."""
    volume = volume or build_reference()
    min_x, max_x = volume.affine[0][3], volume.affine[0][3] + volume.shape[2]
    search = DetectionSummary(
        sides=("left",) * (max_x > 0) + ("right",) * (min_x < 0), **dict(search_fields)
    )
    sorted_lesions = sorted(lesions, key=lambda item: -item.volume_ml)
    return Findings(
        study_uid=next(_uids),
        pipeline=pipeline,
        priority=priority,
        identity=StudyIdentity(
            **{"patient_id": "P", "age_years": 50, "study_date": to_date(day)} | identity
        ),
        references=(volume,),
        searches=(search,) if pipeline and pipeline.startswith("breast") else (),
        lesions=tuple(
            item.model_copy(update={"number": number, "is_index": number == 1})
            for number, item in enumerate(sorted_lesions, start=1)
        ),
    )


def build_values(day=None, side=None, issuer="", surgical=False, **values):
    """Build clinical values; `day` and date variables are day offsets for `to_date`."""
    return [
        ClinicalValue(
            "P",
            issuer,
            name,
            to_date(value).isoformat()
            if name.endswith(("_start", "_end", "_date"))
            else float(value),
            date=to_date(day),
            side=side,
            surgical=surgical or name in ("pathology_size_mm", "positive_nodes"),
        )
        for name, value in values.items()
    ]


def run_scoring(findings, values=(), priors=(), models_directory=None, issuers=(), **config):
    record = PatientRecord(values, priors, frozenset(issuers))
    return score_study(findings, record, ModelRegistry(models_directory), Config(**config))


def get_prediction(result, model):
    (prediction,) = (item for item in result.findings.predictions if item.model == model)
    return prediction


def install_model(models_directory, name, inputs, shadow=False, **card):
    """Install a model whose log odds equal 0.01 times the sum of its `inputs`."""
    inputs = [ModelInput(name=item) if isinstance(item, str) else item for item in inputs]
    names, zeros = tuple(item.name for item in inputs), np.zeros(len(inputs))
    preparation = Preprocessor(columns=names, fill=zeros, centre=zeros, scale=zeros + 1)
    formula = DirectFormula(preparation=preparation, learner=LinearLearner(weights=zeros + 0.01))
    fitted = FittedModel(
        predictor=Predictor(formula=formula),
        typical=zeros,
        domain=ApplicabilityDomain(preparation=preparation, farthest=1e6),
        leading=names,
        check_rows=zeros[None],
        check_probabilities=np.array([0.5]),
    )
    card = {
        "version": "1",
        "recipe": "auto",
        "endpoint": "response",
        "pipelines": ["breast-mri"],
    } | card
    validation = ValidationMetrics(method="made up", patients=100, events=50, auc=0.5)
    ModelBundle(ModelCard(name=name, inputs=inputs, validation=validation, **card), fitted).save(
        models_directory / name
    )
    if shadow:
        (models_directory / name / SHADOW_FILE).touch()


def get_input_sum(prediction):
    """Recover the input sum from the `prediction` of an `install_model` model."""
    assert prediction.probability is not None, prediction.withheld
    return round(100 * math.log(prediction.probability / (1 - prediction.probability)), 6)


def analyze_and_score(paths, **clinical_values):
    """Return the findings of `paths` scored with `clinical_values`, and subtractions."""
    analysis = analyze_files(paths, AnalysisRequest())
    return score_findings(analysis.findings, **clinical_values), analysis.subtractions


def score_findings(findings, **clinical_values):
    values = [
        value
        for entry in clinical_values.items()
        for value in parse_manual_entry(findings.identity, *entry)
    ]
    return score_study(findings, PatientRecord(values), ModelRegistry(None), Config()).findings
