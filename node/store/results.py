"""Stored analyses, results, corrections and shadow scores."""

import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from node.results.objects import ResultObject
from node.store.database import Store, StoreError, hash_study_uid
from node.store.statistics import save_result_statistics
from node.store.studies import IS_MRI_STUDY_SQL
from pipelines.findings import Findings, LesionPrediction, StudyIdentity
from pipelines.options import Corrections, FeatureRequest


class StudyAnalysis(NamedTuple):
    """The unscored findings of a study. A replay's ledger stores the fields by position."""

    findings: Findings
    input_digest: str
    # False for a study of another organ, which gets no SR.
    reportable: bool = True
    # The feature requests of the analysis, as JSON.
    features: str = "[]"
    # The directory that passes the volumes of derived series to publication.
    subtractions_directory: Path | None = None
    # The instance and series UIDs that rejection notes among a replayed study's files name.
    rejected_instances: tuple[tuple[str, str], ...] = ()


class StoredResult(NamedTuple):
    findings: Findings
    # 0 for a result that is not sent: that of a prior, or of a study of another organ.
    version: int
    digest: str
    objects: list[ResultObject]


class PublishedVersion(NamedTuple):
    """The version that the next one supersedes. An empty `digest` matches no findings."""

    version: int = 0
    digest: str = ""
    objects: Sequence[ResultObject] = ()
    # None where only the digest is stored.
    findings: Findings | None = None


def serialize_feature_requests(requests: Sequence[FeatureRequest]) -> str:
    return json.dumps([request.model_dump(mode="json") for request in requests], sort_keys=True)


def save_analysis(store: Store, analysis: StudyAnalysis) -> None:
    findings, subtractions_path = analysis.findings, analysis.subtractions_directory
    store.table("analyses").insert(
        {
            "study_uid": findings.study_uid,
            "input_digest": analysis.input_digest,
            "features": analysis.features,
            "subtractions": subtractions_path and store.to_relative_path(subtractions_path),
            "findings": findings.model_dump_json(),
        },
        replace=True,
    )
    store.execute(
        "UPDATE studies SET assessed = ? WHERE study_uid = ?",
        (findings.priority != "not-assessed", findings.study_uid),
    )


def load_analysis(store: Store, study_uid: str) -> StudyAnalysis | None:
    sql = (
        "SELECT findings, input_digest, reportable, features, subtractions "
        "FROM analyses JOIN studies USING (study_uid) WHERE study_uid = ?"
    )
    if not (row := store.execute(sql, (study_uid,)).fetchone()):
        return None
    findings, digest, reportable, features, subtractions_path = row
    return StudyAnalysis(
        Findings.model_validate_json(findings),
        digest,
        bool(reportable),
        features,
        subtractions_path and store.directory / subtractions_path,
    )


def save_result(store: Store, result: StoredResult) -> None:
    findings = result.findings
    objects = [
        item.model_dump(mode="json") | {"path": store.to_relative_path(item.path)}
        for item in result.objects
    ]
    store.table("results").insert(
        {
            "study_uid": findings.study_uid,
            "version": result.version,
            "digest": result.digest,
            "objects": json.dumps(objects),
            "findings": findings.model_dump_json(),
        },
        replace=True,
    )
    store.execute(
        "UPDATE studies SET changed_at = iif(version = :version AND priority IS :priority, "
        "changed_at, :now), priority = :priority, reason = :reason, version = :version "
        "WHERE study_uid = :uid",
        {
            "now": time.time(),
            "priority": findings.priority,
            "reason": findings.reason,
            "version": result.version,
            "uid": findings.study_uid,
        },
    )
    if result.version:
        sql = "UPDATE analyses SET subtractions = NULL WHERE study_uid = ?"
        store.execute(sql, (findings.study_uid,))
    save_result_statistics(store, findings, is_reported=result.version > 0)
    record_issued_instances(store, (item.sop_instance_uid for item in result.objects))


def get_current_result(store: Store, study_uid: str) -> StoredResult | None:
    sql = "SELECT findings, version, digest, objects FROM results WHERE study_uid = ?"
    if not (row := store.execute(sql, (study_uid,)).fetchone()):
        return None
    findings, version, digest, objects_json = row
    objects = [
        ResultObject.model_validate_json(
            json.dumps(item | {"path": str(store.directory / item["path"])})
        )
        for item in json.loads(objects_json)
    ]
    return StoredResult(Findings.model_validate_json(findings), version, digest, objects)


def save_erased_report(store: Store, study_uid: str) -> None:
    """Store the UIDs of the current SR of `study_uid` before the study is erased."""
    if (result := get_current_result(store, study_uid)) and result.objects:
        report = result.objects[-1].model_copy(update={"path": Path(), "made_from": ""})
        store.execute(
            "REPLACE INTO erased_reports VALUES (?, ?, ?)",
            (hash_study_uid(study_uid), result.version, report.model_dump_json()),
        )


def get_erased_report(store: Store, study_uid: str) -> tuple[int, list[ResultObject]]:
    """Return the last version and SR of an erased study, or `(0, [])` if it was not erased."""
    sql = "SELECT version, report FROM erased_reports WHERE study = ?"
    row = store.execute(sql, (hash_study_uid(study_uid),)).fetchone()
    return (row[0], [ResultObject.model_validate_json(row[1])]) if row else (0, [])


def get_published_version(store: Store, study_uid: str) -> PublishedVersion:
    """Return the last version that was sent for `study_uid`, even if the study was erased."""
    if (result := get_current_result(store, study_uid)) and result.version:
        return PublishedVersion(result.version, result.digest, result.objects, result.findings)
    version, reports = get_erased_report(store, study_uid)
    return PublishedVersion(version, "", reports)


def get_analyzed_identity(store: Store, study_uid: str) -> StudyIdentity | None:
    sql = "SELECT findings -> '$.identity' FROM analyses WHERE study_uid = ?"
    row = store.execute(sql, (study_uid,)).fetchone()
    return StudyIdentity.model_validate_json(row[0]) if row else None


def list_unscored_findings(store: Store, patient_id: str) -> list[Findings]:
    """Return the findings of each MRI study of `patient_id`, with only their first view."""
    # Schema 1 has only a result for a study whose analysis failed.
    rows = store.execute(
        "SELECT json_set(stored, '$.views', iif(stored -> '$.views[0]' IS NULL, json_array(), "
        "json_array(stored -> '$.views[0]'))) "
        "FROM (SELECT coalesce(analyses.findings, results.findings) AS stored "
        "FROM studies LEFT JOIN analyses USING (study_uid) LEFT JOIN results USING (study_uid) "
        f"WHERE patient_id = ? AND {IS_MRI_STUDY_SQL})",
        (patient_id,),
    )
    return [Findings.model_validate_json(findings) for (findings,) in rows if findings]


def record_issued_instances(store: Store, sop_instance_uids: Iterable[str]) -> None:
    """Record UIDs issued by this node, so that they are ignored when a PACS forwards them."""
    with store.atomic():
        store.conn.executemany(
            "INSERT OR IGNORE INTO issued VALUES (?)", ((uid,) for uid in sop_instance_uids)
        )


def save_shadow_scores(
    store: Store, study_uid: str, predictions: Sequence[LesionPrediction]
) -> None:
    """Replace the study's scores of the models in `predictions`; retain all other scores."""
    for model in {prediction.model for prediction in predictions}:
        sql = "DELETE FROM shadow_scores WHERE study_uid = ? AND model = ?"
        store.execute(sql, (study_uid, model))
    store.conn.executemany(
        "INSERT INTO shadow_scores VALUES (?, ?, ?)",
        [(study_uid, score.model, score.model_dump_json()) for score in predictions],
    )


def list_shadow_scores(store: Store, model: str) -> list[dict[str, Any]]:
    """Return one row per score of the shadow `model`, oldest study first, without priors."""
    rows = store.execute(
        "SELECT patient_id, issuer, study_uid, study_date, prediction "
        "FROM shadow_scores JOIN studies USING (study_uid) "
        "WHERE model = ? AND origin != 'prior' ORDER BY study_date, study_time, study_uid",
        (model,),
    ).fetchall()
    if not rows:
        model_names = [
            name for (name,) in store.execute("SELECT DISTINCT model FROM shadow_scores")
        ]
        hint = f" There are some of {', '.join(sorted(model_names))}." if model_names else ""
        raise StoreError(f"The node holds no shadow scores of {model}.{hint}")
    included_fields = {"lesion", "model", "version", "probability", "withheld"}
    return [
        dict(zip(("patient_id", "issuer", "study_id", "study_date"), row, strict=False))
        | LesionPrediction.model_validate_json(row[-1]).model_dump(include=included_fields)
        for row in rows
    ]


def get_corrections(store: Store, study_uid: str) -> Corrections:
    sql = "SELECT corrections FROM studies WHERE study_uid = ?"
    row = store.execute(sql, (study_uid,)).fetchone()
    return Corrections.model_validate_json(row[0]) if row else Corrections()


def save_corrections(store: Store, study_uid: str, corrections: Corrections) -> None:
    sql = "UPDATE studies SET corrections = ? WHERE study_uid = ?"
    store.execute(sql, (corrections.model_dump_json(), study_uid))
