"""The functions that a batch run calls in workers, and their arguments."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from node.batch.checkpoint import StudyPart
from node.batch.errors import BatchError
from node.batch.indexing import prepare_local_files
from node.batch.job import Analyzer
from node.batch.patient_data import StudyAmendments
from node.config.network import LimitSettings
from node.logs import format_exception, suppress_library_logs
from node.store.results import StudyAnalysis
from pipelines.findings import StudyIdentity
from pipelines.options import AnalysisRequest

if TYPE_CHECKING:
    from node.workflow.analysis import RoutedStudy


class TaskFailure(NamedTuple):
    message: str


class AnalysisTask[Output](NamedTuple):
    parts: Sequence[StudyPart]
    retrieved_paths: Sequence[Path]
    request: AnalysisRequest
    amendments: StudyAmendments
    analyzer: Analyzer[Output] | None
    limits: LimitSettings
    # Holds the study's retrieved and extracted files.
    temp_directory: Path
    # Receives subtraction volumes, and lasts until the patient's outputs are built.
    patient_directory: Path
    # 0 uses the libraries' defaults.
    thread_count: int


def call_task[Value](function: Callable[[], Value]) -> Value | TaskFailure:
    """Call `function`. An error is returned, since Dask logs exceptions with their arguments."""
    suppress_library_logs()
    try:
        return function()
    except Exception as error:
        return TaskFailure(format_exception(error))


def analyze_parts[Output](task: AnalysisTask[Output]) -> tuple[StudyAnalysis, Output | None]:
    from node.workflow.analysis import build_analysis, run_analysis

    _limit_threads(task.thread_count)
    routed, rejected_instances = _read_parts(task)
    if not routed.study.uid:
        raise BatchError(routed.routing.reason)
    if task.analyzer:
        result, output = task.analyzer(routed.study, task.request)
        analysis = build_analysis(routed, task.request, result, task.patient_directory)
    else:
        analysis, output = run_analysis(routed, task.request, task.patient_directory), None
    return analysis._replace(rejected_instances=tuple(rejected_instances.items())), output


def _read_parts(task: AnalysisTask) -> tuple[RoutedStudy, dict[str, str]]:
    """Return the study, and the series UID of each instance that its rejection notes name."""
    from node.workflow.admission import admit_files
    from node.workflow.analysis import build_retracted_study, build_routed_study, read_routed_study
    from node.workflow.identity import apply_correction, read_file_identity
    from pipelines.dicom.series import INPUT_MODALITIES

    patient = task.amendments.patient
    if task.parts[0].kind == "manifest":
        from node.batch.manifests import open_manifest_row
        from pipelines.study.manifest_reader import read_manifest_study

        row, request = open_manifest_row(task.parts[0]), task.request
        study = read_manifest_study(row, request.settings, request.default_issuer)
        _check_merge(task.amendments, [study.identity])
        return build_routed_study(study, patient=patient, settings=request.settings), {}
    # Dask reruns a task whose worker dies, so a previous attempt may have left files.
    extraction_directory = task.temp_directory / "unpacked"
    shutil.rmtree(extraction_directory, ignore_errors=True)
    extraction_directory.mkdir()
    local_paths = prepare_local_files(task.parts, extraction_directory, task.limits)
    all_paths = [*task.retrieved_paths, *local_paths]
    paths, is_retracted, rejected_instances = admit_files(
        all_paths, task.limits, task.amendments.rejected_uids, check_identity=patient is None
    )
    _check_merge(task.amendments, (read_file_identity(path, "") for path in paths or all_paths))
    if is_retracted:
        identity = read_file_identity(all_paths[0], task.request.default_issuer)
        study_uid = task.parts[0].record.study_uid
        return build_retracted_study(
            study_uid, apply_correction(identity, patient)
        ), rejected_instances
    # A part without known modalities is assumed to be MR.
    modalities = {modality for part in task.parts for modality in part.record.modalities or ["MR"]}
    has_inputs = not modalities.isdisjoint(INPUT_MODALITIES)
    return read_routed_study(paths, task.request, has_inputs, patient), rejected_instances


def _check_merge(amendments: StudyAmendments, identities: Iterable[StudyIdentity]) -> None:
    """Check the birth dates that discovery could not read, such as those of a remote study."""
    merge = amendments.merge
    if merge and not all(merge.accepts_birth_date(item.birth_date) for item in identities):
        raise BatchError(
            "The patient ID of this study was merged into one with another birth date, and the "
            "merge was not forced. Check which patient the study belongs to."
        )


def _limit_threads(thread_count: int) -> None:
    import SimpleITK as sitk
    from threadpoolctl import threadpool_limits

    if thread_count and thread_count != sitk.ProcessObject.GetGlobalDefaultNumberOfThreads():
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(thread_count)
        threadpool_limits(thread_count)
