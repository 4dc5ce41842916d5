"""Pipeline selection and input completeness checks."""

import hashlib
from collections.abc import Iterable, Sequence

from pipelines.catalog import BREAST_MRI, BREAST_PET_MRI, RECTAL_MRI, PipelineName
from pipelines.dicom.geometry import LazyVolume
from pipelines.dicom.series import MASK_MODALITIES
from pipelines.options import AnalysisSettings
from pipelines.study.model import RoutingDecision, Study
from pipelines.study.series_selection import is_axial

_NON_IMAGE_MODALITIES = {*MASK_MODALITIES, "SR", "PR", "KO"}


def route_study(study: Study, settings: AnalysisSettings = AnalysisSettings()) -> RoutingDecision:
    if not _may_be_mri(study.modalities):
        names = sorted(name if name.isalpha() else "unknown" for name in study.modalities)
        reason = f"This is not an MRI study: it has only {', '.join(names)} series."
        return RoutingDecision(None, (), reason, _compute_digest([reason]))
    if study.rejection_reason:
        return RoutingDecision(
            None,
            (),
            study.rejection_reason,
            _compute_digest([study.rejection_reason]),
            study.anatomy in ("breast", "rectum"),
        )
    if study.masked_images:
        pipeline = (RECTAL_MRI if study.anatomy == "rectum" else BREAST_MRI).name
        volumes = list(study.masked_images.values())
        return _create_decision(study, pipeline, "Images with a mask", [], volumes)
    if study.anatomy == "breast":
        return _route_breast_study(study)
    if study.anatomy == "rectum":
        return _route_rectal_study(study, has_segmenter=bool(settings.rectal_segmenter))
    return RoutingDecision(None, (), study.anatomy_reason, _compute_digest([study.anatomy_reason]))


def _may_be_mri(modalities: frozenset[str]) -> bool:
    """Return False for a study such as a mammogram or PET/CT. A SEG may precede its MR images."""
    if not modalities or modalities & {"MR", ""}:
        return True
    return not modalities.isdisjoint(MASK_MODALITIES) and modalities <= _NON_IMAGE_MODALITIES


def _route_breast_study(study: Study) -> RoutingDecision:
    missing = [*study.errors_by_role.get("dce", ())]
    if not study.dce and not missing:
        missing.append("A DCE is missing: T1-weighted phases from before and after contrast.")
    missing += study.errors_by_role.get("seg", ())
    volumes = [phase.volume for dce in study.dce for phase in dce.phases] + [*study.t2, *study.adc]
    if study.pet is None:
        return _create_decision(
            study, BREAST_MRI.name, "A breast study with a DCE", missing, volumes
        )
    description = "A breast study with a DCE and a PET"
    return _create_decision(study, BREAST_PET_MRI.name, description, missing, [*volumes, study.pet])


def _route_rectal_study(study: Study, has_segmenter: bool) -> RoutingDecision:
    axial_volumes = [volume for volume in study.t2 if is_axial(volume)]
    missing: list[str] = []
    if not axial_volumes:
        missing += study.errors_by_role.get("t2") or ["An axial or oblique-axial T2 is missing."]
    missing += study.errors_by_role.get("seg", ())
    if not (study.tumor_segmentations or has_segmenter or "seg" in study.errors_by_role):
        missing.append("A tumour SEG is missing: outline the tumour on the axial T2 and send it.")
    description = "A rectal study with an axial T2"
    description += " and a tumour SEG" if study.tumor_segmentations else ""
    return _create_decision(study, RECTAL_MRI.name, description, missing, study.t2)


def _create_decision(
    study: Study,
    pipeline: PipelineName,
    description: str,
    missing: list[str],
    volumes: Sequence[LazyVolume],
) -> RoutingDecision:
    if missing:
        # An unreadable file may be the missing input.
        missing = [*missing, *study.errors_by_role.get("other", ())]
    instance_uids = {uid for volume in volumes for uid in volume.instance_uids}
    instance_uids |= {segmentation.sop_instance_uid for segmentation in study.tumor_segmentations}
    reason = " ".join(missing) or f"{description}; {study.anatomy_reason}."
    digest = _compute_digest([pipeline, *missing, *sorted(instance_uids)])
    return RoutingDecision(pipeline, tuple(missing), reason, digest, reportable=True)


def _compute_digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
