"""Discovery of the SRs that a restored node sent after its backup, by querying the PACS."""

import re
from collections.abc import Iterator
from pathlib import Path

from node.config.loader import Config
from node.errors import RetrievalError
from node.network.clients import create_archive_client, create_instance_destinations
from node.network.retrieval import QueryRetrieveClient
from node.network.sop_classes import RESULT_SOP_CLASSES
from node.results.objects import ResultObject
from node.store import instances, jobs, outbox, restores
from node.store.audit import record_audit_event
from node.store.database import Store

# Matches what `format_series_description` gives for an SR.
_REPORT_DESCRIPTION_PATTERN = re.compile(r"\bv(\d{1,3}) - Prognode report\b")


def find_unknown_reports(store: Store, config: Config, job: jobs.Job) -> None:
    """Store each destination's unknown SRs of the study, and enqueue a version to supersede them.

    Raises `RetrievalError` while a destination may be down. One that has taken the study's
    deliveries and still fails the query does not permit it, and is skipped.
    """
    study_uid, errors = job.study_uid, list[RetrievalError]()
    for name in create_instance_destinations(config):
        try:
            reports = [*_iter_reports(create_archive_client(name, config), study_uid)]
        except RetrievalError as error:
            deliveries = outbox.list_deliveries(store, study_uid)
            is_undelivered = jobs.has_job(store, study_uid, "report") or any(
                (row.destination, row.state) == (name, "pending") for row in deliveries
            )
            if is_undelivered or not job.attempts:
                errors.append(error)
            else:
                record_audit_event(store, name, "earlier SRs not listed", study_uid, str(error))
            continue
        with store.atomic():
            unknown_reports = [
                (version, report)
                for version, report in reports
                if not instances.is_issued_instance(store, report.sop_instance_uid)
            ]
            if jobs.is_job_claimed(store, job) and restores.add_unknown_reports(
                store, study_uid, unknown_reports
            ):
                jobs.enqueue_job(store, study_uid, "report")
    if errors:
        raise errors[0]


def _iter_reports(
    client: QueryRetrieveClient, study_uid: str
) -> Iterator[tuple[int, ResultObject]]:
    for match, series_uid, sop_instance_uid in client.find_instances(
        study_uid, _REPORT_DESCRIPTION_PATTERN
    ):
        yield (
            int(match[1]),
            ResultObject(
                kind="sr",
                path=Path(),
                sop_class_uid=RESULT_SOP_CLASSES["sr"],
                sop_instance_uid=sop_instance_uid,
                series_uid=series_uid,
            ),
        )
