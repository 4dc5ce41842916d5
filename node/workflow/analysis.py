"""Reading, routing and analysis of one study. Runs in a worker."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from node.store.patients import PatientCorrection
from node.store.results import StudyAnalysis, serialize_feature_requests
from node.store.volumes import save_volumes
from node.workflow.identity import apply_correction
from node.workflow.retraction import RETRACTED_REASON
from pipelines.analysis import analyze_study
from pipelines.findings import Findings, StudyIdentity
from pipelines.options import AnalysisRequest, AnalysisSettings
from pipelines.result import AnalysisResult
from pipelines.study.model import RoutingDecision, Study
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study


class RoutedStudy(NamedTuple):
    study: Study
    routing: RoutingDecision
    # Whether the study gets an SR.
    reportable: bool


def read_routed_study(
    paths: Iterable[Path],
    request: AnalysisRequest,
    has_inputs: bool,
    patient: PatientCorrection | None = None,
) -> RoutedStudy:
    """Read the headers in `paths`. `has_inputs` means that they include MR, PET or SEG."""
    study = read_study(paths, request.settings, request.default_issuer, patient is None)
    return build_routed_study(study, has_inputs, patient, request.settings)


def build_retracted_study(study_uid: str, identity: StudyIdentity) -> RoutedStudy:
    """Stand in for a study whose inputs are all rejected. It has no pipeline, so it is no visit."""
    study = Study(study_uid, identity, (), "other", rejection_reason=RETRACTED_REASON)
    return build_routed_study(study, has_inputs=False)


def build_routed_study(
    study: Study,
    has_inputs: bool = True,
    patient: PatientCorrection | None = None,
    settings: AnalysisSettings = AnalysisSettings(),
) -> RoutedStudy:
    study = replace(study, identity=apply_correction(study.identity, patient))
    routing = route_study(study, settings)
    # Secondary captures and mammograms are not reported, even if they show a breast.
    return RoutedStudy(study, routing, routing.reportable and has_inputs)


def run_analysis(routed: RoutedStudy, request: AnalysisRequest, directory: Path) -> StudyAnalysis:
    return build_analysis(routed, request, analyze_study(routed.study, request), directory)


def build_analysis(
    routed: RoutedStudy, request: AnalysisRequest, result: AnalysisResult, directory: Path
) -> StudyAnalysis:
    """Convert `result` for storage. Its volumes go to a new subdirectory of `directory`."""
    return StudyAnalysis(
        # The round trip gives the values that storage would, and drops pydicom's types.
        Findings.model_validate_json(result.findings.model_dump_json()),
        routed.routing.input_digest,
        routed.reportable,
        serialize_feature_requests(request.features),
        save_volumes(
            {"subtraction": result.subtractions, "kinetics": result.kinetic_overlays}, directory
        ),
    )
