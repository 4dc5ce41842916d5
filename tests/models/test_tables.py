import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.tables import (
    TableError,
    formats,
    read_raw_table,
    read_table,
    write_table,
    write_table_chunks,
)
from models.tables.number_parser import parse_number

CANONICAL_CSV = "patient_id,age,extent_mm\n007,51,12.5\n012,,1234.5\n"
FORMAT_VARIANTS = {
    "semicolons and decimal commas": "patient_id;age;extent_mm\n007;51;12,5\n012;;1.234,5\n",
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "byte order mark": "\ufeff" + CANONICAL_CSV,
    "UTF-16": CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
    "Windows code page": ("Größen der Tumoren\n" + CANONICAL_CSV).encode("cp1252"),
    "old Mac line ends": CANONICAL_CSV.replace("\n", "\r"),
    "title and empty rows": "Our cohort,,\nExported,2024,\n,,\n\n" + CANONICAL_CSV + ",,\n\n",
    "header case and spacing": CANONICAL_CSV.replace("patient_id,age", " Patient ID , AGE"),
    "missing spelled out": CANONICAL_CSV.replace(",,", ",N/A,"),
    "dash for missing": CANONICAL_CSV.replace(",,", ",-,"),
    "grouped thousands": CANONICAL_CSV.replace("1234.5", '"1,234.5"'),
    "empty columns": CANONICAL_CSV.replace("\n", ",,\n"),
    "header repeated": CANONICAL_CSV + "patient_id,age,extent_mm\n",
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
}


@pytest.mark.parametrize("content", FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)
def test_format_variants_parse_identically(write_file, content):
    table = read_raw_table(write_file(content))
    assert table.keys == ("patient_id", "age", "extent_mm")
    assert list(table.get_strings("patient_id")) == ["007", "012"]
    np.testing.assert_array_equal(table.get_floats("age"), [51, np.nan])
    assert list(table.get_floats("extent_mm")) == [12.5, 1234.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("cell", ["≥1%", "−", "−0.5", "µmol/l"])
def test_unicode_is_not_decoded_as_cp1252(write_file, encoding, cell):
    text = f"patient_id,er,x\r\n0,+,{cell}\r\n1,-,1.5\r\n"
    assert read_raw_table(write_file(text.encode(encoding))).get_strings("x")[0] == cell


def test_rows_retain_line_numbers(write_file):
    table = read_raw_table(write_file('Title\n\nid,note,age\n1,"two\nlines",50\n\n2,x,old\n'))
    assert list(table.line_numbers) == [4, 7]
    with pytest.raises(TableError, match="line 7, column age: 'old'"):
        table.get_floats("age")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n"1,234",2\n', "line 2, column a: '1,234': this could be 1234"),
        ("a;b\n1.234;2,5\n", "line 2, column a: '1.234': this could be 1234"),
        ("a,b\n1,2\n1,5,2\n3,4\n5,6\n7,8\n", "line 3 has 3 cells under 2"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells under 2"),
        ("a,b,A\n1,2,3\n", "two different columns named A"),
        ('a,b\n1,"2\n3,4\n', "line 2.*never closed"),
        ('a,b\n1,"big\n2,"small\n3,x\n', "line 2.*never closed"),
        ("\n\n", "is empty"),
        (b"\xd0\xcf\x11\xe0 an old workbook", "Save it as .xlsx"),
        (b"PK\x03\x04 cut short", "not a valid .xlsx"),
        (b"PAR1 cut short", "not a valid Parquet"),
        (bytes(range(256)), "not a text table"),
    ],
)
def test_invalid_table_raises_with_cause(write_file, content, message):
    with pytest.raises(TableError, match=message):
        read_raw_table(write_file(content), expected=["a"]).get_floats("a")


def test_headers_differing_in_punctuation_are_distinct(write_file):
    table = read_table(write_file('"S(1,1)","S(1,-1)"\n1,2\n'))
    assert table.to_dict("list") == {"S(1,1)": [1], "S(1,-1)": [2]}


def test_workbook_number_formats_are_applied(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the data"])
    sheet = workbook.create_sheet("Data")
    for row in (
        ["Cohort"],
        [],
        ["patient_id", "ki67", "seen"],
        [7, 0.35, pd.Timestamp("2024-01-31")],
    ):
        sheet.append(row)
    sheet["A4"].number_format, sheet["B4"].number_format = "00000", "0%"
    workbook.save(tmp_path / "table.xlsx")
    table = read_raw_table(tmp_path / "table.xlsx")
    assert (table.keys, list(table.line_numbers)) == (("patient_id", "ki67", "seen"), [4])
    assert table.grid.tolist() == [["00007", "35%", "2024-01-31"]]


def test_decompressed_size_limit(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_TABLE_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", " " * 20_000)
    for path in (
        tmp_path / "big.xlsx",
        write_file(gzip.compress(b"a,b\n" * 5000)),
        write_file("a\n" * 6000, "x"),
    ):
        with pytest.raises(TableError, match="holds more than"):
            read_raw_table(path)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_chunked_write_round_trip(tmp_path, suffix):
    frame = pd.DataFrame(
        {"patient_id": ["007", "1e5"], "note": ["=1+1", "-"], "value": [-0.1234567890123, np.nan]}
    )
    write_table_chunks([frame[:1], frame[1:]], tmp_path / f"out{suffix}")
    pd.testing.assert_frame_equal(read_table(tmp_path / f"out{suffix}"), frame, check_dtype=False)
    assert [path.name for path in tmp_path.iterdir()] == [f"out{suffix}"]


def test_formulas_are_escaped(tmp_path):
    write_table(pd.DataFrame({"=a": ["=cmd()", "@x", "+1+1", "-2", "+"]}), tmp_path / "out.csv")
    written = (tmp_path / "out.csv").read_text().split()
    assert written == ["'=a", "'=cmd()", "'@x", "'+1+1", "-2", "+"]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_parse_number_accepts_both_decimal_separators(number):
    assert parse_number(repr(number)) == number
    assert parse_number(repr(number).replace(".", ","), decimal_comma=True) == number
