"""Databases written by previous releases open without data loss.

`dumps/` has one dump for each schema before the current one. If a test here fails, add a migration.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from node.monitoring.summary import UNKNOWN_SCANNER, build_monitoring_report
from node.results.sections import format_report_lines
from node.store import results
from node.store.clinical import get_clinical_values
from node.store.database import DATABASE_NAME, SCHEMA_VERSION
from node.store.results import get_corrections, list_shadow_scores
from pipelines.findings import Findings

STUDY_UID, ERASED_STUDY_UID = "1.2.3", "1.2.4"


@pytest.fixture(params=range(1, SCHEMA_VERSION))
def migrated_harness(request, harness_factory, tmp_path):
    dump_path = Path(__file__).parent / "dumps" / f"schema-{request.param}.sql"
    (directory := tmp_path / "old").mkdir()
    with closing(sqlite3.connect(directory / DATABASE_NAME)) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.executescript(dump_path.read_text(encoding="utf-8"))
    return harness_factory(directory=directory)


def test_migrated_schema_matches_new_schema(migrated_harness, harness):
    sql = "SELECT name, sql FROM sqlite_master"
    assert dict(migrated_harness.store.execute(sql)) == dict(harness.store.execute(sql))


def test_stored_values_survive_migration(migrated_harness):
    store = migrated_harness.store
    for table in ("analyses", "results", "alerts"):
        ((findings_json,),) = store.execute(f"SELECT findings FROM {table}")
        findings = Findings.model_validate_json(findings_json)
        assert json.loads(findings.model_dump_json(exclude_unset=True)) == json.loads(findings_json)
        assert "Lesion 1, left breast" in format_report_lines(findings)
    assert get_corrections(store, STUDY_UID).index == (4, 5, 6)
    assert [(value.name, value.value) for value in get_clinical_values(store, "P1")] == [
        ("grade", 2)
    ]
    assert list_shadow_scores(store, findings.predictions[0].model)[0]["probability"]
    assert results.get_erased_report(store, ERASED_STUDY_UID)[0] == 1


def test_migrated_result_is_monitored(migrated_harness):
    findings = results.get_current_result(migrated_harness.store, STUDY_UID).findings
    summary = build_monitoring_report(migrated_harness.store).scanners[UNKNOWN_SCANNER]
    assert (summary.lesion_count, summary.overruled_count) == (len(findings.lesions), 1)
    assert sum(summary.predictions.values()) == len(findings.predictions)


def test_unfinished_job_resumes_after_migration(migrated_harness):
    previous_report = results.get_current_result(migrated_harness.store, STUDY_UID).objects[-1]
    migrated_harness.run_until_idle()
    result = results.get_current_result(migrated_harness.store, STUDY_UID)
    assert result.version == 2
    assert previous_report.sop_instance_uid.encode() in result.objects[-1].path.read_bytes()
