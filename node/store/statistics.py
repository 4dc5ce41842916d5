"""The few values of each result that monitoring reads, stored apart from the large findings."""

import json
import time
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from node.store.database import Store
from pipelines.findings import Findings


class PredictionStatistics(NamedTuple):
    """Stored as a JSON array, so the field order is a storage format."""

    model: str
    version: str
    withheld: str | None
    inputs: dict[str, float | str]


class StudyStatistics(NamedTuple):
    # YYYY-MM of the study date, or of the arrival if there is none.
    month: str
    scanner_json: str
    priority: str
    reason: str
    lesion_count: int
    # From the first instance to the first report. None for a replayed or unreported study.
    turnaround_seconds: float | None
    is_accepted: bool
    is_overruled: bool
    # One for each rejected lesion; None if it was rejected without a reason, under schema 1.
    rejection_reasons: list[str | None]
    predictions: list[PredictionStatistics]


def save_result_statistics(store: Store, findings: Findings, is_reported: bool) -> None:
    predictions = [
        PredictionStatistics(item.model, item.version, item.withheld, item.inputs)
        for item in findings.predictions
    ]
    store.execute(
        "INSERT INTO result_statistics VALUES (:uid, :scanner, :count, :time, :predictions) "
        "ON CONFLICT DO UPDATE SET scanner = :scanner, lesion_count = :count, "
        "first_reported_at = coalesce(first_reported_at, :time), predictions = :predictions",
        {
            "uid": findings.study_uid,
            "scanner": findings.scanner.model_dump_json(),
            "count": len(findings.confident_lesions),
            "time": time.time() if is_reported else None,
            "predictions": json.dumps(predictions),
        },
    )


_SELECT_SQL = """
    SELECT substr(coalesce(study_date, date(received_at, 'unixepoch', 'localtime')), 1, 7),
        coalesce(scanner, '{}'), priority, reason, coalesce(lesion_count, 0),
        iif(origin = 'live', max(first_reported_at - received_at, 0), NULL),
        study_uid IN (SELECT study_uid FROM acceptances),
        coalesce(json_array_length(corrections, '$.rejected'), 0),
        corrections ->> 'index' IS NOT NULL,
        (SELECT group_concat(reason) FROM lesion_rejections WHERE study_uid = studies.study_uid),
        coalesce(predictions, '[]')
    FROM studies LEFT JOIN result_statistics USING (study_uid)
    WHERE origin != 'prior' AND priority IS NOT NULL
      AND coalesce(study_date, date(received_at, 'unixepoch', 'localtime')) >= ?
    ORDER BY received_at
"""


def iter_study_statistics(store: Store, since: date | None = None) -> Iterator[StudyStatistics]:
    """Yield each triaged study dated `since` or later, in order of arrival, without priors."""
    for row in store.execute(_SELECT_SQL, (since.isoformat() if since else "",)):
        *values, is_accepted, rejected_count, has_index, reasons_text, predictions_json = row
        reasons = reasons_text.split(",") if reasons_text else []
        yield StudyStatistics._make(
            (
                *values,
                bool(is_accepted),
                bool(rejected_count or has_index),
                reasons + [None] * (rejected_count - len(reasons)),
                [PredictionStatistics(*item) for item in json.loads(predictions_json)],
            )
        )
