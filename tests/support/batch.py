import contextlib
import json
import zipfile
from datetime import date

import pytest
from typer.testing import CliRunner

from node.batch.executor import WorkerPool
from node.cli import app
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.demo.rectal import RectalStudy, write_rectal_study
from node.demo.scanner import Visit
from node.demo.seg_writer import write_seg


def run_in_process(*arguments, expected_status=0):
    """Run a CLI command and its tasks in this process, which saves two seconds of imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "node.batch.executor.open_local_pool", lambda *_: contextlib.nullcontext(WorkerPool())
        )
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def write_small_breast_study(
    directory, patient_id="P-1", study_date=date(2026, 3, 2), radius=12, **visit_fields
):
    study_visit = Visit(patient_id=patient_id, study_date=study_date, **visit_fields)
    mass = Mass(radii=(radius, radius, radius))
    return write_breast_study(directory, BreastStudy(study_visit, (mass,), "sagittal", "left"))


def write_small_rectal_study(
    directory, patient_id="R-1", study_date=date(2026, 3, 2), seed=0, **visit_fields
):
    study_visit = Visit(patient_id=patient_id, study_date=study_date, **visit_fields)
    study = write_rectal_study(
        directory, RectalStudy(study_visit, pixel_mm=1.5, slice_mm=6, seed=seed)
    )
    study.series["seg"] = [write_seg(directory / "seg.dcm", study.reference, study.masks)]
    return study


def read_findings_json(output_directory, study):
    return json.loads((output_directory / study.study_uid / "findings.json").read_text())


def write_zip_file(paths, zip_path):
    with zipfile.ZipFile(zip_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, path in enumerate(paths):
            archive.write(path, f"../../export/{index}")
    return zip_path
