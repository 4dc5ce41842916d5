"""The return value of a pipeline."""

from dataclasses import dataclass, field

from pipelines.catalog import PipelineName
from pipelines.findings import Findings
from pipelines.imaging.volume import Volume
from pipelines.study.model import Study


@dataclass(frozen=True)
class AnalysisResult:
    findings: Findings
    # Motion-corrected early minus pre-contrast volumes, keyed by the index of the reference volume
    # with the same grid. Computed only for references that share a series, unless `always_subtract`
    # is set.
    subtractions: dict[int, Volume] = field(default_factory=dict)
    # Volumes of `pipelines.kinetic_overlay`, keyed alike; computed only on request.
    kinetic_overlays: dict[int, Volume] = field(default_factory=dict)


def create_initial_findings(study: Study, pipeline: PipelineName | None) -> Findings:
    """Create findings with only the fields derived from the DICOM headers."""
    return Findings(
        study_uid=study.uid,
        pipeline=pipeline,
        identity=study.identity,
        series=study.series,
        scanner=study.scanner,
        pet_tracer=study.pet_tracer.name,
        lossy_compressions=study.lossy_compressions,
    )
