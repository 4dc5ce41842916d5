"""Merges of patient IDs, requested by an ADT^A40 message or by a user."""

from collections.abc import Collection

from node.store import jobs, patients, studies
from node.store.audit import record_audit_event
from node.store.clinical import get_clinical_values
from node.store.database import Store, StoreError
from node.store.patients import IssuedId, MergeRule, PatientCorrection
from node.workflow.patients import correct_patient, enqueue_prior_fetches, load_study_identity


def merge_patients(
    store: Store, old: IssuedId, new: PatientCorrection, actor: str, forced_issuers: Collection[str]
) -> tuple[int, int]:
    """Move the studies and clinical values of `old` to `new`, and return the count of each.

    Data that arrives later under `old` is filed under `new` too. Data with another birth date than
    `new` is refused, unless its issuer is one of `forced_issuers`.
    """
    (old_id, old_issuer), study_count, value_count = old, 0, 0
    with store.atomic():
        if (surviving_id := patients.get_surviving_id(store, *new.issued_id)) != old:
            new = new.model_copy(update={"patient_id": surviving_id[0], "issuer": surviving_id[1]})
        # As in scoring, a missing issuer matches a present one, unless two issuers have this ID.
        issuers = patients.get_known_issuers(store, old_id) | {old_issuer, ""}
        for issuer in sorted(issuers) if len(issuers) <= 2 else [old_issuer]:
            # Data without an issuer stays so, since the PACS matches results to it.
            survivor = _add_stored_demographics(store, new, new.issuer or issuer).model_copy(
                update={"issuer": issuer if new.issuer in ("", old_issuer) else new.issuer}
            )
            if survivor.issued_id != (old_id, issuer):
                merge = MergeRule(survivor, issuer in forced_issuers)
                counts = _apply_merge(store, (old_id, issuer), merge, actor)
                study_count, value_count = study_count + counts[0], value_count + counts[1]
        patients.delete_merged_conflicts(store, new.patient_id)
        jobs.enqueue_patient_reports(store, [old_id, new.patient_id])
        enqueue_prior_fetches(store, new.patient_id)
        if study_count or value_count:
            detail = f"studies: {study_count}, values: {value_count}"
            record_audit_event(store, actor, "patients merged", detail=detail)
    return study_count, value_count


def merge_stored_patients(
    store: Store, old_id: str, new_id: str, issuer: str | None, actor: str, is_forced: bool
) -> tuple[int, int]:
    """Merge two IDs of one issuer as a user names them. `old_id` must be on file."""
    if not new_id or old_id == new_id:
        raise StoreError("NEW_ID must be a patient ID other than OLD_ID.")
    with store.atomic():
        issuers = patients.get_known_issuers(store, old_id) if old_id else set()
        if issuer is None and len(issuers - {""}) > 1:
            issuer_list = ", ".join(f'"{name}"' for name in sorted(issuers))
            raise StoreError(
                f"OLD_ID is on file under the issuers {issuer_list}. Name one with --issuer."
            )
        if not issuers or issuer not in (None, *issuers):
            raise StoreError("The node holds nothing under OLD_ID and this issuer.")
        named_issuers = issuers if issuer is None else {issuer}
        new = PatientCorrection(patient_id=new_id, issuer=max(named_issuers))
        return merge_patients(
            store, (old_id, new.issuer), new, actor, named_issuers if is_forced else ()
        )


def _apply_merge(store: Store, old: IssuedId, merge: MergeRule, actor: str) -> tuple[int, int]:
    old_id, issuer = old
    study_uids = [
        study.study_uid
        for study in studies.find_studies_by_patient_id(store, old_id)
        if study.issuer == issuer
    ]
    birth_dates = [load_study_identity(store, uid, issuer).birth_date for uid in study_uids]
    birth_dates += [
        value.birth_date for value in get_clinical_values(store, old_id) if value.issuer == issuer
    ]
    if not all(map(merge.accepts_birth_date, birth_dates)):
        raise StoreError(
            "The two patient IDs have different birth dates. If they are one patient, run "
            "`prognode merge` with --force."
        )
    for study_uid in study_uids:
        correct_patient(store, study_uid, merge.survivor, actor, "patient merged")
    return len(study_uids), patients.add_merge(store, old, merge)


def _add_stored_demographics(
    store: Store, patient: PatientCorrection, issuer: str
) -> PatientCorrection:
    """Fill the attributes that `patient` omits from the latest study of that ID and `issuer`."""
    for study in reversed(studies.find_studies_by_patient_id(store, patient.patient_id)):
        if study.is_issuer_compatible(issuer) and study.state != "conflict":
            identity = load_study_identity(store, study.study_uid, study.issuer)
            stored = PatientCorrection.from_identity(identity).drop_empty_attributes()
            return stored.model_copy(
                update={"accession_number": None} | patient.model_dump(exclude_none=True)
            )
    return patient
