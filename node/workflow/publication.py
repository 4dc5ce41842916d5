"""Creation of the next version of a scored study's result. Runs in a worker."""

from collections.abc import Collection, Iterable
from pathlib import Path

from node.config.network import ResultKind
from node.results.digest import compute_result_digest, is_same_result
from node.results.objects import ResultObject
from node.results.writer import write_results
from node.store.results import PublishedVersion, StoredResult, StudyAnalysis
from node.store.volumes import load_volumes
from pipelines.findings import Findings


def has_result_changed(findings: Findings, previous: PublishedVersion) -> bool:
    return not (previous.version and is_same_result(findings, previous.digest, previous.findings))


def write_next_version(
    findings: Findings,
    analysis: StudyAnalysis,
    previous: PublishedVersion,
    directory: Path,
    requested_kinds: Collection[ResultKind] = (),
    unknown_reports: Iterable[tuple[int, ResultObject]] = (),
) -> StoredResult:
    """Write a version that supersedes `previous` to `directory`, if `findings` differ from it.

    It also supersedes `unknown_reports`: versions and SRs that the node has no record of issuing.
    """
    version, digest, objects = (
        previous.version,
        compute_result_digest(findings),
        [*previous.objects],
    )
    if not analysis.reportable or not has_result_changed(findings, previous):
        return StoredResult(findings, version, digest, objects)
    for report_version, report in unknown_reports:
        version, objects = max(version, report_version), [report, *objects]
    objects = write_results(
        findings,
        directory,
        version=version + 1,
        previous=objects,
        subtractions=load_volumes("subtraction", analysis.subtractions_directory),
        kinetic_overlays=load_volumes("kinetics", analysis.subtractions_directory),
        requested_kinds=requested_kinds,
    )
    return StoredResult(findings, version + 1, digest, objects)
