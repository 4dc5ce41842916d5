"""The files of a training run beside its bundle: report, figures, predictions and methods."""

import base64
import json
from pathlib import Path

import numpy as np
import pandas as pd

from models.bundle.storage import REPORT_FILE
from models.files import write_atomically
from models.report.coefficients import extract_coefficients
from models.report.methods import build_provenance, format_methods, format_sample_size_note
from models.report.plots import SVG_URI_PREFIX
from models.report.renderer import ModelReportSection, build_training_sections, render_page
from models.report.results import TrainingResult
from models.report.tabulation import ModelReportTable
from models.tables import normalize_column_name, write_table


def write_training_report(
    result: TrainingResult, directory: Path, command: str, release: str
) -> None:
    """Write the report and its supplements. `release` is the version of Prognode."""
    provenance = build_provenance(result, command, release)
    methods, sample_size_note = format_methods(result, release), format_sample_size_note(result)
    provenance_table = ModelReportTable(["Item", "Value"], list(provenance.items()), wraps=True)
    sections = [
        *build_training_sections(result),
        ModelReportSection("Sample size", sample_size_note),
        ModelReportSection("Methods", methods, [provenance_table]),
    ]
    for name, text in {
        REPORT_FILE: render_page(result.bundle, result.bundle.card.validation, sections),
        "methods.txt": f"{methods}\n\n{sample_size_note}\n",
        "provenance.json": json.dumps(provenance, indent=2) + "\n",
    }.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    with write_atomically(directory / "report-figures") as figure_directory:
        figure_directory.mkdir()
        for section in sections:
            for caption, uri in section.charts.items():
                stem = normalize_column_name(f"{section.title} {caption}").replace("_", "-")
                svg = base64.b64decode(uri.removeprefix(SVG_URI_PREFIX))
                (figure_directory / f"{stem}.svg").write_bytes(svg)
    write_table(tabulate_predictions(result), directory / "held-out-predictions.csv")
    if coefficients := extract_coefficients(result.bundle.fitted.predictor.formula):
        write_table(pd.DataFrame(coefficients), directory / "coefficients.csv")
    else:
        (directory / "coefficients.csv").unlink(missing_ok=True)


def tabulate_predictions(result: TrainingResult, include_ids: bool = False) -> pd.DataFrame:
    """Return each row's held-out probability: the mean of the rounds, and that of each round."""
    frames, patient_count = [], 0
    for name, evaluation in result.evaluations.items():
        rows, probability = evaluation.rows, evaluation.predictions.probability
        outcome = rows.labels.outcome
        patient_numbers = pd.factorize(rows.patients)[0] + patient_count + 1
        patient_count = int(patient_numbers.max())
        frame = pd.DataFrame({"patient_number": patient_numbers})
        if include_ids and rows.id_key:
            frame["patient_id"] = rows.table.get_raw_column(rows.id_key)
        frame = frame.assign(
            cohort=name.lower(), line=rows.table.line_numbers, outcome=outcome.events.astype(int)
        )
        if outcome.years is not None:
            frame["follow_up_years"] = outcome.years.round(2)
        columns = {"probability": probability.mean(axis=0).round(6)}
        if evaluation is result.internal_evaluation:
            folds = np.zeros(probability.shape, dtype=int)
            for round_index, test_indices in result.cross_validation.folds:
                folds[round_index, test_indices] = folds[round_index].max() + 1
            for index, round_probability in enumerate(probability.round(6)):
                columns[f"round_{index + 1}_fold"] = pd.array(folds[index], dtype="Int64")
                columns[f"round_{index + 1}_probability"] = round_probability
        frames.append(pd.concat([frame, pd.DataFrame(columns)], axis=1))
    return pd.concat(frames, ignore_index=True)
