"""Manifests as a source of a batch run's studies and clinical values."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from models.clinical.dates import DateOrder
from node.batch.checkpoint import StudyPart
from node.batch.errors import BatchError
from node.batch.indexing import compute_fingerprint
from node.clinical.table import ClinicalTable, parse_clinical_table
from node.network.query import StudyRecord
from pipelines.catalog import Organ
from pipelines.study.manifest import (
    ManifestRow,
    NotManifestError,
    is_manifest_column,
    parse_manifest,
    read_manifest_table,
)

# These headers name a data file beside them.
DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")


@dataclass(frozen=True)
class Manifests:
    parts: list[StudyPart]
    # The columns that do not describe images, one table for each manifest.
    clinical_tables: list[ClinicalTable]
    # A message for each listed file that does not exist.
    problems: list[str]
    notes: list[str]


def load_manifests(
    paths: Sequence[Path],
    is_only_source: bool,
    issuer: str,
    date_order: DateOrder | None,
    default_organ: Organ | None,
    with_clinical_values: bool,
) -> Manifests:
    """Load the manifests among `paths`. Other tables are skipped, unless `is_only_source`."""
    manifests, paths_by_uid = Manifests([], [], [], []), dict[str, Path]()
    for path in paths:
        table = read_manifest_table(path)
        try:
            rows = parse_manifest(table, date_order, default_organ)
        except NotManifestError:
            if is_only_source:
                raise
            continue
        if empty_count := len(table.line_numbers) - len(rows):
            manifests.notes.append(f"Rows of {path} that name no file, left out: {empty_count}.")
        for row in rows:
            if (other_path := paths_by_uid.setdefault(row.study_uid, path)) != path:
                raise BatchError(
                    f"{other_path} and {path} have rows with the same patient_id and study_date."
                )
            manifests.parts.append(_build_part(path, row, manifests.problems))
        if with_clinical_values:
            indices = [index for index, key in enumerate(table.keys) if not is_manifest_column(key)]
            clinical_columns = replace(
                table,
                header=tuple(table.header[index] for index in indices),
                keys=tuple(table.keys[index] for index in indices),
                grid=table.grid[:, indices],
            )
            manifests.clinical_tables.append(
                parse_clinical_table(clinical_columns, issuer, date_order)
            )
    return manifests


def open_manifest_row(part: StudyPart) -> ManifestRow:
    """Return the row of `part`, if this machine can open its files."""
    row = ManifestRow.model_validate_json(part.manifest_row_json)
    # Otherwise the study would be checkpointed as not assessed, and not tried again.
    for column, path in row.paths.items():
        if not os.access(path, os.R_OK):
            raise BatchError(f"The {column} file does not exist or cannot be opened.")
    return row


def _build_part(manifest_path: Path, row: ManifestRow, problems: list[str]) -> StudyPart:
    signatures = []
    for path in row.paths.values():
        try:
            is_detached = path.suffix.lower() in DETACHED_HEADER_SUFFIXES
            siblings = sorted(path.parent.iterdir()) if is_detached else []
            for file in (path, *(file for file in siblings if file.name.startswith(path.stem))):
                signatures.append(((status := file.stat()).st_size, status.st_mtime_ns))
        except OSError as error:
            problems.append(f"{path} cannot be read: {error.strerror}.")
    record = StudyRecord(
        row.study_uid,
        row.patient_id,
        study_date=row.study_date,
        description=row.organ,
        modalities=("MR", "PT") if "pet" in row.paths else ("MR",),
    )
    row_json = row.model_dump_json()
    fingerprint = compute_fingerprint(row_json, signatures)
    return StudyPart(record, "manifest", str(manifest_path), (), fingerprint, row_json)
