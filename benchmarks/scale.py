"""The ticks, `status`, worklist and monitoring with 10,000 studies in the database, against 1,000.

Run as `python -m benchmarks.scale`. Studies arrive at 60 a day, so the larger database is the
older one; a second pair has them all on the worklist at once. Times are processor times.
"""

import re
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from fastapi.testclient import TestClient

from benchmarks.measure import print_ratio
from node.config.loader import load_config
from node.console.app import create_app
from node.monitoring.collector import MonitoringCollector
from node.store import jobs, outbox, users
from node.store.database import Store, open_store
from node.store.retention import prune_expired_images
from tests.support.monitoring import get_pcr_version

STUDY_COUNTS = (1_000, 10_000)
INSTANCES_PER_STUDY, UNFINISHED_STUDY_COUNT = 20, 5

POPULATE_SQL = f"""
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :size)
    INSERT INTO studies (study_uid, origin, patient_id, patient_name, study_date, received_at,
        changed_at, stored_at, has_images, pipeline, reportable, assessed, priority, reason)
    SELECT '1.2.' || i, 'live', 'P' || (i / 3), 'Name^' || i,
        date(:now - i * :gap, 'unixepoch'), :now - i * :gap, :now - i * :gap, :now - i * :gap,
        i * :gap < 29 * 86400, 'breast-mri', 1, 1,
        iif(i % 4, 'routine', 'high'), 'A reason.' FROM n;
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {INSTANCES_PER_STUDY})
    INSERT INTO instances (sop_instance_uid, study_uid, analysable)
    SELECT study_uid || '.' || i, study_uid, 1 FROM studies, n;
    INSERT INTO outbox (study_uid, destination, version, kind, state, due, created_at, payload)
    SELECT study_uid, 'pacs', 1, value,
        iif(studies.rowid <= {UNFINISHED_STUDY_COUNT}, 'pending', 'delivered'),
        :now + 9999, :now, '[]' FROM studies, json_each('["seg", "summary", "sr"]');
    INSERT INTO audit (time, actor, action, study_uid, detail)
    SELECT created_at, 'node', 'delivered', study_uid, kind FROM outbox;
    INSERT INTO result_statistics
    SELECT study_uid, json_object('manufacturer', 'Vendor ' || (rowid % 5)), 2, received_at + 90,
        json_array(
            json_array('breast-nodes', '1', 'Missing age.', json_object()),
            json_array('breast-pcr', :version, NULL, json_object('age', 30 + rowid % 40,
                'extent_mm', 10 + rowid % 60, 'hr', rowid % 2, 'her2', rowid % 4 = 0)))
    FROM studies;
    INSERT INTO jobs (study_uid, kind, requested_at, due)
    SELECT study_uid, 'analyse', :now, :now + 9999 FROM studies LIMIT {UNFINISHED_STUDY_COUNT}
"""


def poll_queues(store: Store) -> None:
    for kind in ("analyse", "fetch", "report"):
        jobs.claim_job(store, kind)
    outbox.get_next_delivery(store, "pacs")
    prune_expired_images(store, 30)


def time_function(operation: Callable[[], object], call_count: int = 10) -> float:
    times = timeit.repeat(operation, timer=time.process_time, number=call_count, repeat=5)
    return min(times) / call_count


def time_command(*arguments: object) -> float:
    def run_once() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return min(run_once() for _ in range(3))


def measure_queries(
    study_count: int, interval_seconds: float, with_history: bool
) -> dict[str, float]:
    """Time the queues and the worklist; `with_history` adds what reads all past studies."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "config.toml")
        path.touch()
        config = load_config(path)
        with open_store(config.node.data_dir) as store:
            parameters = {"size": study_count, "gap": interval_seconds, "now": time.time()}
            with store.atomic():
                for statement in POPULATE_SQL.split(";"):
                    store.execute(statement, parameters | {"version": get_pcr_version()})
            users.set_user(store, "reader", password := users.generate_password())
            cookie = f"prognode-{config.console.port}-session"
            session = {cookie: users.create_session(store, "reader", password, 1)}
            client = TestClient(create_app(config), cookies=session)
            assert "A reason." in client.get("/").text
            search_url = client.post("/search", data=build_search_form(client)).url

            def time_page(url: object, call_count: int = 10) -> float:
                return time_function(lambda: client.get(str(url)).raise_for_status(), call_count)

            def time_prognode(*arguments: object) -> float:
                return time_command("-m", "node", *arguments, "--config", path)

            timings = {
                "Ticks": time_function(lambda: poll_queues(store)),
                "Worklist page": time_page("/"),
                "`status`": time_prognode("status"),
                "`worklist`": time_prognode("worklist"),
            }
            if not with_history:
                return timings
            return timings | {
                "Search page": time_page(search_url),
                "Models page": time_page("/models"),
                "Audit page": time_page("/audit"),
                "Monitoring page": time_page("/monitoring", 1),
                "Monitoring metrics, uncached": time_function(
                    lambda: MonitoringCollector(store.directory).collect(), 1
                ),
                "`monitor`": time_prognode("monitor", "--out", path.with_name("report.html")),
            }


def build_search_form(client: TestClient) -> dict[str, str]:
    match = re.search(r'name="csrf" value="(.+?)"', client.get("/").text)
    assert match
    return {"csrf": match[1], "query": "Name"}


def main() -> None:
    for arrival_rate, interval_seconds, with_history in (
        ("60 a day", 86400 / 60, True),
        ("all on the worklist", 1, False),
    ):
        small, large = (
            measure_queries(study_count, interval_seconds, with_history)
            for study_count in STUDY_COUNTS
        )
        for operation, seconds in large.items():
            title = f"{operation}, {STUDY_COUNTS[1]:,} studies, {arrival_rate}"
            peer_name = f"{STUDY_COUNTS[0]:,} studies"
            print_ratio(title, 1000 * seconds, peer_name, 1000 * small[operation], "ms")


if __name__ == "__main__":
    main()
