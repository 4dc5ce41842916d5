"""Selection of the studies that count as earlier visits."""

from collections.abc import Iterable, Sequence
from datetime import date

from node.scoring.matching import get_imaged_sides, has_common_anatomy
from pipelines.catalog import get_organ
from pipelines.findings import Findings

# An examination can continue past midnight, or on the next day.
MAX_EXAMINATION_DAYS = 1
# A recall completes an examination under its accession number. The interval is bounded because
# de-identification can give all of a patient's studies one accession number.
MAX_RECALL_DAYS = 7
_MR_ROLES = {"dce", "t2", "dwi", "adc"}


def list_related_studies(findings: Findings, studies: Iterable[Findings]) -> list[Findings]:
    """Return the MRI `studies` that share an anatomy with `findings`, oldest first."""
    return sorted(
        (study for study in studies if has_common_anatomy(study, findings) and _is_mri(study)),
        key=get_study_sort_key,
    )


def select_priors(findings: Findings, earlier_studies: Sequence[Findings]) -> list[Findings]:
    """Return the sorted `earlier_studies` that belong to other examinations than `findings`.

    Where one examination is stored as several studies, a failed or negative study is omitted if
    another shows more in the same breasts.
    """
    priors: list[Findings] = []
    for study in earlier_studies:
        if _is_same_examination(study, findings):
            continue
        if priors and _is_same_examination(priors[-1], study):
            if _is_more_informative(priors[-1], study):
                continue
            if _is_more_informative(study, priors[-1]):
                priors.pop()
        priors.append(study)
    return priors


def continues_examination(findings: Findings, studies: Iterable[Findings]) -> bool:
    """Return whether an earlier one of `studies` belongs to the examination of `findings`."""
    return bool(findings.identity.study_date) and any(
        get_organ(study.pipeline) == get_organ(findings.pipeline)
        and get_study_sort_key(study) < get_study_sort_key(findings)
        and _is_same_examination(study, findings)
        for study in studies
    )


def is_assessed(study: Findings) -> bool:
    return study.pipeline is not None and study.priority != "not-assessed"


def has_suspicious_lesion(study: Findings) -> bool:
    return is_assessed(study) and any(lesion.suspicious for lesion in study.lesions)


def get_study_date(study: Findings) -> date:
    # An undated study sorts last, so it is never selected as a prior.
    return study.identity.study_date or date.max


def get_study_sort_key(study: Findings) -> tuple[date, str, str]:
    return get_study_date(study), study.identity.study_time.replace(":", ""), study.study_uid


def _is_mri(study: Findings) -> bool:
    """Return False for a SEG without its images, and for a PET/CT that 0.1.0 gave a pipeline."""
    roles = {series.role for series in study.series}
    return is_assessed(study) or bool(roles & _MR_ROLES) or not roles & {"pet", "seg"}


def _is_same_examination(earlier: Findings, later: Findings) -> bool:
    interval_days = (get_study_date(later) - get_study_date(earlier)).days
    accession_number = earlier.identity.accession_number
    is_same_order = bool(accession_number) and accession_number == later.identity.accession_number
    if interval_days <= (MAX_RECALL_DAYS if is_same_order else MAX_EXAMINATION_DAYS):
        return True
    # An import can store the same images again under a new Study Instance UID and date.
    return bool(_get_first_instance_uids(earlier) & _get_first_instance_uids(later))


def _get_first_instance_uids(study: Findings) -> set[str]:
    frames = (frame for reference in study.references for frame in reference.frames[:1])
    return {frame.sop_instance_uid for frame in frames} - {""}


def _is_more_informative(study: Findings, other: Findings) -> bool:
    if not is_assessed(other):
        return is_assessed(study)
    return (
        has_suspicious_lesion(study)
        and not has_suspicious_lesion(other)
        and get_imaged_sides(study) >= get_imaged_sides(other)
    )
