"""The live node and replay give the same findings, in any order of arrival."""

import json
import shutil
from itertools import permutations

import pytest

from tests.support.batch import read_findings_json, run_in_process


@pytest.fixture(scope="module")
def expected_findings(visits, tmp_path_factory):
    """The findings of one replay of all visits."""
    directory = tmp_path_factory.mktemp("replay")
    paths = [path for visit in visits for path in visit.paths]
    run_in_process("replay", *{path.parent for path in paths}, "--out", directory)
    findings = [read_findings_json(directory, visit) for visit in visits]
    assert [bool(item["comparison"]) for item in findings] == [False, True, True]
    assert len({item["lesions"][0]["tracking_uid"] for item in findings}) == 1
    return findings


@pytest.mark.usefixtures("cached_pipeline")
@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_findings_are_independent_of_arrival_order(
    order, visits, expected_findings, harness, tmp_path
):
    archive, output_directory = tmp_path / "archive", tmp_path / "out"
    for index in order:
        harness.receive_and_process(*visits[index].paths)
        (directory := archive / str(index)).mkdir(parents=True)
        for number, path in enumerate(visits[index].paths):
            shutil.copy(path, directory / str(number))
        run_in_process("replay", archive, "--out", output_directory)
    live = [json.loads(harness.get_result(visit).findings.to_summary_json()) for visit in visits]
    replayed = [read_findings_json(output_directory, visit) for visit in visits]
    assert live == replayed == expected_findings
