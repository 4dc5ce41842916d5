import contextlib
from datetime import date

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.clinical.variables import find_variable_name
from models.dataset.inputs import InputReader
from models.errors import ClinicalError, PrognodeError
from models.tables import read_raw_table
from node.clinical.table import load_clinical_table
from node.clinical.values import ClinicalValue, get_current_values


@pytest.fixture
def load_table(tmp_path):
    def load_from_text(text, **options):
        path = tmp_path / "values.csv"
        path.write_text(text, encoding="utf-8")
        return load_clinical_table(path, **options)

    return load_from_text


def get_values_by_key(table):
    return {(value.patient_id, value.name): value.value for value in table.values}


def test_patient_ids_remain_strings(load_table):
    assert load_table("patient_id,hr,her2\n007,1,0\n", default_issuer="A").values == [
        ClinicalValue("007", "A", "hr", 1.0),
        ClinicalValue("007", "A", "her2", 0.0),
    ]


def test_semicolon_table_with_title_and_totals(load_table):
    table = load_table(
        "Breast unit, receptors\n\n"
        "Patient ID;Laterality;Biopsy date;ER status;HER2;FISH;Ki-67 (%);Glucose (mmol/L)\n"
        "A1;L;25.01.2024;90%;2+;amplified;12,5;5\n;;;;;;;\n"
        "A2;Right;01.02.2024;neg;1+;not done;n/a;\nTotal;;;90;;;125;\n"
    )
    assert get_values_by_key(table) == {
        ("A1", "er"): 1,
        ("A1", "her2"): 1,
        ("A1", "her2_ish"): 1,
        ("A1", "ki67"): 12.5,
        ("A1", "glucose"): 90.08,
        ("A2", "er"): 0,
        ("A2", "her2"): 0,
    }
    sample_keys = {(value.name, value.side, value.date) for value in table.values}
    assert {("er", "right", date(2024, 2, 1)), ("glucose", None, date(2024, 1, 25))} <= sample_keys


def test_excel_dates_and_numbers_are_parsed(tmp_path):
    frame = pd.DataFrame({"MRN": [1234], "HR": [1], "Treatment start": [date(2024, 2, 1)]})
    frame.to_excel(tmp_path / "values.xlsx", index=False)
    table = load_clinical_table(tmp_path / "values.xlsx")
    assert get_values_by_key(table) == {
        ("1234", "hr"): 1,
        ("1234", "treatment_start"): "2024-02-01",
    }


def test_long_and_wide_formats_are_equivalent(load_table):
    long_table = load_table(
        "patient_id,variable,value,unit\nA,ER,90,%\nA,HER2,2+,\nA,FISH,neg,\n"
        "A,glucose,5,mmol/l\nA,pcr,1,\n"
    )
    wide_table = load_table("patient_id,er,her2,her2_fish,glucose,pcr\nA,1,0,0,90.08,1\n")
    assert set(long_table.values) == set(wide_table.values)
    assert (
        long_table.get_extra_values("A", "", None)
        == wide_table.get_extra_values("A", "", None)
        == {"pcr": "1"}
    )


def test_extra_columns_are_available_for_joins(load_table):
    table = load_table(
        "patient_id,issuer,side,hr,pCR,Notes,positive_nodes\n"
        "7,A,left,1,1,seen,0\n7,A,right,0,0,,2\n7,B,left,1,0,,\n8,,,1,1,,\n"
    )
    assert table.ignored == ("pCR", "Notes")
    assert {value.name for value in table.values if value.surgical} == {"positive_nodes"}
    assert table.get_extra_values("7", "A", "right") == {"pcr": "0", "positive_nodes": "2"}
    assert table.get_extra_values("7", "B", "left") == {"pcr": "0"}
    assert table.get_extra_values("7", "", "left") == table.get_extra_values("7", "C", "left") == {}
    assert table.get_extra_values("8", "A", "left") == {"pcr": "1"}
    assert table.get_extra_values("8", "A", "left", issuers={"A", "B"}) == {}


def test_extra_columns_normalize_decimal_commas(load_table):
    table = load_table("patient_id;hr;Years;Notes\nA;1;2,5;a, b\nB;0;NA;\n")
    assert table.get_extra_cells() == {"years": ["2.5"], "notes": ["a, b"]}


def test_errors_list_lines_without_patient_ids(load_table):
    with pytest.raises(ClinicalError) as exc_info:
        load_table(
            "patient_id,date,hr,her2,age\n"
            "SECRET1,01/02/2024,1,0,50\nSECRET2,,maybe,2+,500\n,,1,0,40\n"
            "SECRET3,,1,0,40\nSECRET3,,0,0,40\n"
        )
    message = str(exc_info.value)
    for expected_text in (
        "line 2: date is '01/02/2024': the day and the month could be either way round",
        "line 3: hr is 'maybe'",
        "line 3: age is '500': expected 10 to 120 years",
        "line 3: HER2 2+ is equivocal",
        "line 4: the patient ID is empty",
        "line 5, line 6: one patient has two different values for hr",
    ):
        assert expected_text in message
    assert "SECRET" not in message


def test_mixed_decimal_separators_are_rejected(load_table):
    with pytest.raises(ClinicalError, match="the point could mark thousands"):
        load_table("patient_id;bmi;cea\nA;24,5;1.250\n")


def test_date_order_option_resolves_ambiguity(load_table):
    table = load_table("patient_id,date,hr\nA,01/02/2024,1\n", date_order="month-first")
    assert table.values[0].date == date(2024, 1, 2)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("her2", "0 1 3"),
        ("her2", "- + +++"),
        ("er", "positive negative -"),
        ("er", "0 1 9"),
        ("her2", "0 1+ 3+ -"),
        ("her2_fish", "amplified -"),
        ("ER %", "0.9 0 1"),
        ("er", "90% 80% -"),
    ],
)
def test_value_ambiguous_in_its_column_is_rejected(load_table, column, cells):
    rows = "".join(f"P{index},{cell}\n" for index, cell in enumerate(cells.split()))
    with pytest.raises(ClinicalError, match="may be"):
        load_table(f"patient_id,{column}\n{rows}")


def test_biopsy_date_is_not_applied_to_surgical_values(load_table):
    table = load_table("patient_id,biopsy_date,er,pathology_size_mm\nA,2024-01-05,1,20\n")
    assert [(v.date, v.surgical) for v in table.values] == [(date(2024, 1, 5), False), (None, True)]
    table = load_table("patient_id,specimen,er\nA,core biopsy,1\nA,mastectomy,0\n")
    assert [(value.value, value.surgical) for value in table.values] == [(1, False), (0, True)]


def test_node_biopsy_row_is_not_surgery(load_table):
    table = load_table(
        "patient_id,date,specimen,er,positive_nodes,pathology_size_mm\n"
        "A,2024-01-05,sentinel node biopsy,1,1,20\n"
    )
    assert [(v.name, v.date, v.surgical) for v in get_current_values(table.values)] == [
        ("er", date(2024, 1, 5), False),
        ("pathology_size_mm", None, True),
    ]


def test_rare_histology_does_not_reject_the_table(load_table):
    types = ("IDC", "APOCRINE", "MICROPAPILLARY", "MEDULLARY")
    rows = "".join(f"P{index},POS,{histology}\n" for index, histology in enumerate(types))
    values = load_table(f"patient_id,ER.status,Histology\n{rows}").values
    assert [v.value for v in values if v.name == "histology"] == ["ductal", *["other"] * 3]


def test_patient_id_in_scientific_notation_is_rejected(load_table):
    with pytest.raises(ClinicalError, match="line 2: a spreadsheet has rounded the patient ID"):
        load_table("patient_id,er\n1.23457E+11,1\n")


def test_missing_patient_id_column_is_rejected(load_table):
    with pytest.raises(ClinicalError, match="no patient_id column"):
        load_table("er,pr\n1,0\n")


def test_error_list_is_truncated(load_table):
    rows = "".join(f"P{index},word{index},maybe\n" for index in range(2000))
    with pytest.raises(ClinicalError, match="and 1501 more errors") as exc_info:
        load_table(f"patient_id,er,pr\n{rows}")
    assert len(str(exc_info.value).splitlines()) == 502


HEADINGS = [
    "date",
    "side",
    "er",
    "ER %",
    "her2",
    "fish",
    "variable",
    "value",
    "positive_nodes",
    "x",
]
CELLS = ["", "A", "1", "0", "2+", "left", "er", "2024-01-31", "1/2/24", "-", '"', "90%", ";"]


@given(
    st.lists(st.sampled_from(HEADINGS), max_size=5),
    st.lists(st.lists(st.sampled_from(CELLS), max_size=6), max_size=4),
)
def test_arbitrary_table_is_loaded_or_rejected(load_table, headings, rows):
    text = "\n".join(",".join(row) for row in (["patient_id", *headings], *rows))
    with contextlib.suppress(PrognodeError):
        values = load_table(text).values
        assert all(value.patient_id and value.value is not None for value in values)
        assert len({value.version_key for value in values}) == len(values)


def test_column_aliases_are_recognized(load_table):
    (value,) = load_table(
        "ID,Hospital number,Report date,Breast,ER\n1,H7,2024-01-05,R,pos\n"
    ).values
    assert (value.patient_id, value.date, value.side) == ("H7", date(2024, 1, 5), "right")


@pytest.mark.parametrize(
    ("heading", "cell", "expected"),
    [
        ("cea", "1.250", "refused"),
        ("cea", "1,250", "refused"),
        ("cea", "1.250,5", 1250.5),
        ("cea", "1 250,5", 1250.5),
        ("grade", "GX", None),
        ("er", "pending", None),
        ("ER (%)", "-", "refused"),
        ("Menopause (1=pre, 0=post)", "1", "refused"),
        ("Menopause (0=pre, 1=post)", "1", 1),
        ("Diabetes (yes/no)", "0", 0),
        ("Positive nodes (n)", "20", 20),
        ("Positive nodes (%)", "20", "refused"),
    ],
)
def test_import_and_model_input_parse_identically(load_table, tmp_path, heading, cell, expected):
    name = find_variable_name(heading)
    other = "90" if heading == "ER (%)" else ""
    try:
        table = load_table(f"patient_id;bmi;{heading}\nA;24,5;{cell}\nB;22,5;{other}\n")
        imported = get_values_by_key(table).get(("A", name))
    except ClinicalError:
        imported = "refused"
    values, errors = InputReader(read_raw_table(tmp_path / "values.csv")).read_variable(name)
    model_input = "refused" if errors else None if pd.isna(values[0]) else values[0]
    assert imported == model_input == expected
