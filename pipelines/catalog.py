"""The table of pipelines. It imports only the standard library, so the CLI can load it at start."""

from typing import Literal, NamedTuple

PipelineName = Literal["breast-mri", "breast-pet-mri", "rectal-mri"]
Organ = Literal["breast", "rectum"]


class Pipeline(NamedTuple):
    name: PipelineName
    organ: Organ
    # The results of `find_organs` that a description of this pipeline's studies can give.
    anatomy_keywords: frozenset[str]


BREAST_MRI = Pipeline("breast-mri", "breast", frozenset({"breast"}))
BREAST_PET_MRI = Pipeline("breast-pet-mri", "breast", frozenset({"breast"}))
RECTAL_MRI = Pipeline("rectal-mri", "rectum", frozenset({"rectum", "pelvis", "abdomen"}))

PIPELINES: dict[str, Pipeline] = {
    pipeline.name: pipeline for pipeline in (BREAST_MRI, BREAST_PET_MRI, RECTAL_MRI)
}
PIPELINES_BY_ORGAN: dict[str, tuple[PipelineName, ...]] = {
    organ: tuple(pipeline.name for pipeline in PIPELINES.values() if pipeline.organ == organ)
    for _, organ, _ in PIPELINES.values()
}


def get_organ(pipeline_name: str | None) -> Organ | None:
    """Return the organ of `pipeline_name`, or None for a study that belongs to no pipeline."""
    return PIPELINES[pipeline_name].organ if pipeline_name else None
