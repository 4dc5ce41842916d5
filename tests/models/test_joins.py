"""Joining tables and sheets, mapping columns, and including or excluding inputs."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.dataset.independence import validate_test_table
from models.dataset.inputs import InputReader
from models.dataset.loader import load_dataset
from models.dataset.source import TableSource
from models.errors import PrognodeError


@pytest.fixture
def read_joined(write_file):
    def read_texts(text, other_text=None, mappings=(), required_names=()):
        joins = (str(write_file(other_text, "other.csv")),) if other_text else ()
        return TableSource(write_file(text), None, joins, mappings).read_table(required_names)

    return read_texts


@pytest.mark.parametrize(
    ("text", "mapping", "expected"),
    [
        ("LD_T0\n3.5", "ld t0:cm=extent_mm", 35),
        ("x;Size (cm)\n1;3,5", "Size (cm)=extent_mm", 35),
        ("size,extent_mm\n3.5,9", "size:CM=extent_mm", 35),
        ("size\n3.5 cm", "size:cm=extent_mm", 35),
        ("a:b\n4", "a:b=extent_mm", 4),
        ("t\n730.5", "t:days=years", 2),
        ("v\n2500", "v:mm³=ftv_ml", 2.5),
        ("c\n-0.5", "c:fraction=ftv_ml_change_pct", -50),
        ("pgr\n9", "pgr:fmol=pr", 0),
        ("pgr\n10", "pgr:fmol=pr", 1),
        ("BZ\n5", "BZ:mmol/l=glucose", 90.08),
        ("BZ (mmol/L)\n5", "BZ (mmol/L)=glucose", 90.08),
    ],
)
def test_mapping_converts_units(read_joined, text, mapping, expected):
    reader, name = InputReader(read_joined(text, None, (mapping,))), mapping.rpartition("=")[2]
    column = reader.read_variable(name) or reader.read_numbers(name)
    assert column.values[0] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("mappings", "message"),
    [
        (("size",), "expected THEIRS=OURS"),
        (("siez=extent_mm",), "no column siez. Did you mean size"),
        (("size:kg=extent_mm",), "Its units are mm, cm, m"),
        (("size:cm=other",), "It has no unit"),
        (("size=extent_mm", "note=extent_mm"), "names two columns"),
        (("note:cm=extent_mm",), "line 2, column note: 'big'"),
    ],
)
def test_invalid_mapping_is_rejected(read_joined, mappings, message):
    with pytest.raises(PrognodeError, match=message):
        read_joined("size,note\n3,big", None, mappings)


def test_join_matches_identifiers_and_retains_each_file_notation(read_joined):
    table = read_joined(
        "patient_id,dose\nA1,1.250\nB2,2.500\nC3,3.125", "Subject ID;size\nb2;1,250\nZ;3,5\nA1;x"
    )
    assert list(table.get_floats("dose")) == [1.25, 2.5, 3.125]
    assert table.notes == ("Rows with no match in other.csv: 1.",)
    np.testing.assert_array_equal(table.select_rows([1, 2]).get_floats("size"), [1.25, np.nan])
    with pytest.raises(PrognodeError, match=r"other.csv, line 4, column size"):
        table.get_floats("size")


def test_join_matches_visits(read_joined):
    table = read_joined("patient_id,visit\nA,1\nA,2", "patient_id,visit,size\nA,2,20\nA,1,10")
    assert list(table.get_floats("size")) == [10, 20]


def test_join_does_not_match_the_contralateral_side(read_joined):
    table = read_joined(
        "patient_id,side\nA,left\nA,right\nB,right", "patient_id,side,pn\nA,L,1\nB,,0"
    )
    np.testing.assert_array_equal(table.get_floats("pn"), [1, np.nan, 0])


@pytest.mark.parametrize(
    ("other_text", "message"),
    [
        ("patient_id,size\n7,1\n7,2", "line 3.*this patient has another row"),
        ("patient_id,size\n007,1\n8,2", "other leading zeros"),
        ("patient_id,size\nX,1", "No patient_id of"),
        ("patient_id,age\n7,51", "both have a column age, with different values"),
        ("size,weight\n7,51", "has no column patient_id"),
    ],
)
def test_ambiguous_join_is_rejected(read_joined, other_text, message):
    with pytest.raises(PrognodeError, match=message):
        read_joined("patient_id,age\n7,50\n8,60", other_text)


@pytest.mark.parametrize("join", ["inputs", "{}:Inputs", "{}"])
def test_sheets_are_joined(run_cli, write_file, tmp_path, patient_table, join):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        patient_table.drop(columns="pcr").to_excel(writer, sheet_name="Inputs", index=False)
        patient_table[["patient_id", "pcr"]][::-1].to_excel(writer, sheet_name="Out", index=False)
    request = TrainingRequest(path, "auto", TargetSpec(column="pcr"), joins=(join.format(path),))
    dataset = load_dataset(request)
    assert list(dataset.values["age"]) == list(patient_table["age"][::-1])
    # A test table's own sheets take precedence over the tables joined for training.
    training_outcomes = write_file(patient_table[["patient_id"]].assign(pcr=0), "outcomes.csv")
    test_source = TableSource(path, joins=(str(training_outcomes),), is_secondary=True)
    assert test_source.read_table(("age", "hr", "pcr")).get_floats("pcr").sum() == 30
    command = ("models", "validate", "breast-pcr", "--json")
    assert run_cli(*command, path) == run_cli(*command, write_file(patient_table))


def test_mapping_may_name_a_column_of_the_test_table(write_file, patient_table):
    test_table = patient_table[40:].rename(columns={"extent_mm": "LD"})
    paths = write_file(patient_table[:40]), write_file(test_table, "test.csv")
    request = TrainingRequest(paths[0], "auto", TargetSpec(column="pcr"), test=paths[1])
    request = replace(request, mappings=("LD=extent_mm",))
    assert validate_test_table(request, load_dataset(request)) == []
    request = replace(request, mappings=("LD=extent_mm", "Alter=age"))
    with pytest.raises(PrognodeError, match="--map Alter: no training or test table"):
        validate_test_table(request, load_dataset(request))


def test_columns_are_included_and_excluded_by_name(write_file, patient_table):
    arms = [f"drug {letter}" for letter in "abcdefghijklmno"] * 4
    path = write_file(patient_table.assign(Arm=arms, wait_days=np.arange(60) % 7, plane="axial"))

    def load_names(**options):
        return set(
            load_dataset(TrainingRequest(path, "auto", TargetSpec(column="pcr"), **options)).values
        )

    assert load_names(included_columns=("ARM", "wait*")) - load_names() == {"arm", "wait_days"}
    assert load_names(excluded_columns=("Age", "dce_*", "T2_*")) == {"hr", "her2", "extent_mm"}
    for name, message in {
        "pcr": "never inputs",
        "plane": "never inputs",
        "Arn": "mean Arm",
    }.items():
        with pytest.raises(PrognodeError, match=message):
            load_names(included_columns=(name,))


@pytest.mark.parametrize(
    ("model", "file_name", "options", "expected"),
    [
        (
            "breast-pcr",
            "ispy1/I-SPY_1_All_Patient_Clinical_and_Outcome_Data.xlsx",
            ("--map", "MRI LD Baseline=extent_mm", "--map", "Her2MostPos=her2"),
            0.77,
        ),
        (
            "breast-nodes",
            "metabric/brca_metabric_clinical_data.tsv",
            (
                "--map",
                "Tumor Size=diameter_mm",
                "--map",
                "Lymph nodes examined positive=positive_nodes",
            ),
            0.64,
        ),
        (
            "breast-recurrence",
            "gbsg_rotterdam/gbsg.csv",
            (
                "--target",
                "status",
                "--time",
                "rfstime",
                "--map",
                "size=pathology_size_mm",
                "--map",
                "nodes=positive_nodes",
                "--map",
                "er:fmol=er",
                "--map",
                "pgr:fmol=pr",
            ),
            0.68,
        ),
    ],
)
def test_published_table_validates_in_one_command(
    realdata, run_cli, model, file_name, options, expected
):
    path = realdata("cohorts") / file_name
    metrics = json.loads(run_cli("models", "validate", model, path, *options, "--json"))
    assert metrics.get("auc", metrics.get("c_index")) == pytest.approx(expected, abs=0.01)
