"""Text and JSON summaries of a study, and NIfTI export of its volumes."""

import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from models.errors import PrognodeError
from pipelines.dicom.geometry import LazyVolume
from pipelines.errors import NotAssessedError
from pipelines.formatting import replace_control_characters
from pipelines.options import AnalysisSettings
from pipelines.study.model import Study
from pipelines.study.routing import route_study


def describe_study(study: Study, settings: AnalysisSettings = AnalysisSettings()) -> dict[str, Any]:
    decision = route_study(study, settings)
    return {
        "study_uid": study.uid,
        "pipeline": decision.pipeline,
        "ready": decision.pipeline is not None and not decision.missing,
        "reason": decision.reason,
        "missing": list(decision.missing),
        "notes": [*(note for dce in study.dce for note in dce.notes), *study.notes],
        "series": [series.model_dump() for series in study.series],
    }


def format_study_report(report: dict[str, Any]) -> str:
    """Format a `report` from `describe_study` for a terminal."""
    status = "ready" if report["ready"] else "not assessed"
    lines = [f"Study {report['study_uid']}", f"Pipeline: {report['pipeline'] or 'none'} ({status})"]
    lines += [f"Missing: {message}" for message in report["missing"]] or [report["reason"]]
    lines += ["", "Series  Role   Description and reason"]
    for series in report["series"]:
        number = "" if series["number"] is None else series["number"]
        lines.append(f"{number:>6}  {series['role']:<5}  {series['description'] or '(none)'}")
        lines.append(" " * 17 + series["reason"])
    footer = [f"Note: {note}" for note in report["notes"]]
    footer += [f"Wrote {path}" for path in report.get("exported", ())]
    return "\n".join(map(_wrap_line, lines + ["", *footer] * bool(footer)))


def export_volumes(study: Study, output_directory: Path) -> dict[str, list[str]]:
    """Write owner-only NIfTI files to `output_directory/<study UID>/`.

    A second DCE, T2 or ADC is written to the subdirectory `set-2/`.
    """
    study_directory = output_directory / re.sub(r"[^0-9A-Za-z.-]|^\.|^$", "_", study.uid[:128])
    named_volumes: list[tuple[int, str, LazyVolume]] = []
    # Do not export the images of two patients as one study.
    if not study.rejection_reason:
        for index, dce in enumerate(study.dce):
            named_volumes += [
                (index, f"dce-{phase_index}", phase.volume)
                for phase_index, phase in enumerate(dce.phases)
            ]
        for name, volumes in (("t2", study.t2), ("adc", study.adc), ("pet", [study.pet])):
            named_volumes += [
                (index, name, volume) for index, volume in enumerate(volumes) if volume
            ]
    result: dict[str, list[str]] = {"exported": [], "not_exported": []}
    for index, name, volume in named_volumes:
        path = (
            study_directory / f"set-{index + 1}" if index else study_directory
        ) / f"{name}.nii.gz"
        try:
            _write_image(volume.load().to_sitk(), path)
            result["exported"].append(str(path))
        except NotAssessedError as error:
            result["not_exported"].append(str(error))
    return result


def _write_image(image: sitk.Image, path: Path) -> None:
    try:
        for directory in reversed(path.parents):
            if not directory.is_dir():
                directory.mkdir(mode=0o700)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600)
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)
    except OSError, RuntimeError:
        raise PrognodeError(f"{path} cannot be written.") from None


def _wrap_line(line: str) -> str:
    """Replace control characters in `line` and wrap it to the terminal width."""
    line = replace_control_characters(line)
    width = shutil.get_terminal_size((1000, 0)).columns
    indent = " " * max(len(line) - len(line.lstrip()), 2)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
