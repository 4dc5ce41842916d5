"""The entry point that routes a study to its pipeline and runs it."""

from collections.abc import Callable

from pipelines import breast_mri, breast_pet_mri, masked_images, rectal_mri
from pipelines.catalog import BREAST_MRI, BREAST_PET_MRI, RECTAL_MRI, PipelineName
from pipelines.errors import NotAssessedError
from pipelines.options import AnalysisRequest
from pipelines.result import AnalysisResult, create_initial_findings
from pipelines.study.model import Study
from pipelines.study.routing import route_study

PIPELINE_RUNNERS: dict[PipelineName, Callable[[Study, AnalysisRequest], AnalysisResult]] = {
    BREAST_MRI.name: breast_mri.run_pipeline,
    BREAST_PET_MRI.name: breast_pet_mri.run_pipeline,
    RECTAL_MRI.name: rectal_mri.run_pipeline,
}


def analyze_study(study: Study, request: AnalysisRequest) -> AnalysisResult:
    """Run the applicable pipeline, or return not-assessed findings with the reason."""
    decision = route_study(study, request.settings)
    try:
        if decision.pipeline is None or decision.missing:
            raise NotAssessedError(decision.reason)
        if study.masked_images:
            return masked_images.run_pipeline(study, request, decision.pipeline)
        return PIPELINE_RUNNERS[decision.pipeline](study, request)
    except NotAssessedError as error:
        update = {"priority": "not-assessed", "reason": str(error)}
        return AnalysisResult(
            create_initial_findings(study, decision.pipeline).model_copy(update=update)
        )
