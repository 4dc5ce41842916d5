import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from node.cli import app


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Run a command in an empty directory and return its stdout. Exceptions propagate."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PROGNODE_CONFIG", raising=False)

    def invoke_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke_command


@pytest.fixture
def write_file(tmp_path):
    """Write text, bytes or a DataFrame to a file, and return its path."""

    def write_content(content, name="table.csv"):
        path = tmp_path / name
        if isinstance(content, pd.DataFrame):
            content.to_csv(path, index=False)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def patient_table():
    """Sixty patients whose pCR depends strongly on one feature and weakly on HR status."""
    rng = np.random.default_rng(1)
    pcr = np.arange(60) % 2
    return pd.DataFrame(
        {
            "patient_id": [f"P{index:03d}" for index in range(60)],
            "age": rng.integers(30, 75, 60),
            "hr": np.where(rng.random(60) < 0.7 - 0.4 * pcr, "positive", "negative"),
            "her2": rng.choice(["3+", "1+", "0"], 60),
            "extent_mm": rng.uniform(10, 80, 60).round(1),
            "DCE_original_glcm_Contrast": rng.normal(2.5 * pcr),
            "DCE_original_glcm_Id": rng.normal(size=60),
            "T2_original_firstorder_Mean": rng.normal(size=60),
            "pcr": pcr,
        }
    )


@pytest.fixture
def cohort_table(patient_table):
    """`patient_table` with the metadata columns of `prognode cohort`."""
    return patient_table.assign(
        study_id=[f"S{index}" for index in range(60)],
        visit=1,
        lesion=1,
        is_index=True,
        side="left",
        source="seg",
        reader=1,
        pipeline="breast-mri",
        timing="pre-treatment",
        synthetic=False,
        feature_set="shrinkage",
        feature_fingerprint="00123e45",
        status="ok",
        reason="",
    )
