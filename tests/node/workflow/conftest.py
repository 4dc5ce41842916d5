from datetime import date, timedelta

import pytest

from node.workflow import analysis
from pipelines.analysis import analyze_study
from pipelines.study.routing import route_study
from tests.support.harness import write_small_study


@pytest.fixture(scope="session")
def visits(tmp_path_factory):
    """Three visits of one patient, whose tumor shrinks from 44 to 28 to 22 mm."""
    return [
        write_small_study(
            tmp_path_factory.mktemp("visit"), radius, study_date=date.today() - timedelta(days=days)
        )
        for radius, days in ((22, 150), (14, 90), (11, 0))
    ]


@pytest.fixture(scope="session")
def analysis_cache():
    return {}


@pytest.fixture
def cached_pipeline(analysis_cache, monkeypatch):
    """Run the pipeline once for each distinct set of instances and request."""

    def analyze_once(study, request):
        key = study.uid, route_study(study).input_digest, request.model_dump_json()
        if key not in analysis_cache:
            analysis_cache[key] = analyze_study(study, request)
        result = analysis_cache[key]
        findings = result.findings.model_copy(update={"identity": study.identity})
        return type(result)(findings, result.subtractions)

    monkeypatch.setattr(analysis, "analyze_study", analyze_once)
