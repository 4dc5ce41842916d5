from datetime import date

import pandas as pd
import pydicom
import pytest
from PIL import Image

from node.batch.pseudonyms import Pseudonymizer, is_identifying_column, redact_uids
from node.batch.table_writer import write_rows
from tests.support.batch import run_in_process, write_small_breast_study, write_small_rectal_study

CLINICAL_CSV = """\
MRN;Surname;ER;HER2;pCR;Seen on;Comment;Treatment start
40071234;Quixote;90%;0;yes;2026-01-05;lives at 12 Windmill Road;2026-03-10
40075678;Panza;negative;3+;no;2026-01-06;=cmd();
"""


def build_rectal_cohort(*options):
    run_in_process("cohort", "archive", "--features", "rectal", "--out", "c.csv", *options)
    return pd.read_csv("c.csv")


def test_cohort_has_pseudonymized_row_per_lesion_and_visit(tmp_path):
    first_study = write_small_breast_study(tmp_path / "archive/1", "40071234", radius=14)
    write_small_breast_study(tmp_path / "archive/2", "40071234", date(2026, 6, 1), radius=10)
    write_small_breast_study(tmp_path / "archive/3", "40075678").series["dce-1"][9].unlink()
    (tmp_path / "sheet.csv").write_text(CLINICAL_CSV)
    command = ("cohort", "archive", "--features", "cad-pcr", "--clinical", "sheet.csv", "--out")

    result = run_in_process(*command, "cohort.csv")
    table = pd.read_csv("cohort.csv")
    assert table.patient_id.is_monotonic_increasing
    table = table.sort_values(["pcr", "visit"], ascending=[False, True], ignore_index=True)
    assert list(table.status) == ["ok", "ok", "not-assessed"]
    assert list(table.visit) == [1, 2, 1]
    assert list(table.pcr) == ["yes", "yes", "no"]
    assert table.patient_id.nunique() == 2
    assert (table.er[0], table.her2[0], table.timing[0]) == (1, 0, "pre-treatment")
    assert list(table.days_since_start[:2]) == [-8, 83]
    assert table.diameter_mm_change_pct[1] == pytest.approx(-28, abs=6)
    assert table.filter(regex="^DCE_").iloc[0].count() == 27
    assert "surname, seen_on, comment" in result.stdout
    text = (tmp_path / "cohort.csv").read_text()
    for identifier in ("40071234", "Quixote", "Windmill", "2026-", first_study.study_uid):
        assert identifier not in text
    assert Image.open("cohort-outlines/sheet-001.png").getbbox()

    run_in_process(*command, "real.parquet", "--real-ids")
    identified_table = pd.read_parquet("real.parquet")
    assert (identified_table.patient_id[0], identified_table.study_id[0]) == (
        "40071234",
        first_study.study_uid,
    )
    assert identified_table.volume_ml[0] == pytest.approx(table.volume_ml[0])


def test_cohort_separates_patients_by_issuer(tmp_path):
    write_small_rectal_study(tmp_path / "archive/1", "7", issuer="NORTH")
    write_small_rectal_study(tmp_path / "archive/2", "7", date(2026, 9, 1), issuer="SOUTH")
    (tmp_path / "sheet.csv").write_text("patient_id,issuer,cea,good\n7,NORTH,2,1\n7,SOUTH,9,0\n")
    table = build_rectal_cohort("--clinical", "sheet.csv").sort_values("cea")
    assert table.patient_id.nunique() == 2
    assert table[["visit", "cea", "good"]].to_numpy().tolist() == [[1, 2, 1], [1, 9, 0]]


def test_ambiguous_patient_id_gets_no_outcome(tmp_path):
    write_small_rectal_study(tmp_path / "archive/1", "7", birth_date=date(1950, 1, 1))
    write_small_rectal_study(
        tmp_path / "archive/2", "7", date(2026, 9, 1), birth_date=date(1970, 1, 1)
    )
    (tmp_path / "sheet.csv").write_text("patient_id,good\n7,1\n")
    table = build_rectal_cohort("--clinical", "sheet.csv")
    assert table.patient_id.nunique() == 2
    assert table.good.isna().all()


def test_placeholder_patient_id_links_no_studies(tmp_path, monkeypatch):
    monkeypatch.setattr("node.batch.checkpoint.MAX_STUDIES_PER_PATIENT", 1)
    for month in (3, 6):
        write_small_rectal_study(tmp_path / f"archive/{month}", "ANON", date(2026, month, 1))
    (tmp_path / "sheet.csv").write_text("patient_id,cea,good\nANON,4,1\n")
    table = build_rectal_cohort("--clinical", "sheet.csv")
    assert table.patient_id.nunique() == 2
    assert list(table.timing) == ["pre-treatment"] * 2
    assert table[["cea", "good"]].isna().all(axis=None)


def test_clinical_columns_are_preserved_in_order(tmp_path):
    first_study = write_small_rectal_study(tmp_path / "archive/1", "1")
    write_small_rectal_study(tmp_path / "archive/2", "2")
    (tmp_path / "sheet.csv").write_text("patient_id,status,cea,surgeon\n1,dead,4,A\n2,,,\n")
    options = ("--clinical", "sheet.csv", "--real-ids")
    table = build_rectal_cohort(*options)
    assert (table.status[0], table.outcome_status[0]) == ("ok", "dead")
    first_study.series["t2"][5].unlink()
    assert list(build_rectal_cohort(*options)) == list(table)
    assert "surgeon" not in build_rectal_cohort("--clinical", "sheet.csv")
    assert "surgeon" in build_rectal_cohort("--clinical", "sheet.csv", "--keep", "Surgeon")


def test_conflicting_clinical_columns_are_prefixed(tmp_path):
    write_small_rectal_study(tmp_path / "archive", "1")
    (tmp_path / "sheet.csv").write_text("patient_id,subtype,volume_ml_change_pct\n1,x,-80\n")
    table = build_rectal_cohort("--clinical", "sheet.csv")
    assert (table.outcome_subtype[0], table.outcome_volume_ml_change_pct[0]) == ("x", -80)
    assert not {"subtype", "volume_ml_change_pct"} & set(table)


def test_only_known_variables_and_outcomes_are_shared(tmp_path):
    write_small_rectal_study(tmp_path / "archive", "1")
    (tmp_path / "sheet.csv").write_text(
        "patient_id,chart,plz,ward,pathology_no,follow_up_no,relapse_date,"
        "cea,ct,ypt,rfs_days,cured,site\n"
        "1,4711,8001,b,2291,1183,2026-05-01,4,3,0,1203,yes,north\n"
    )
    supplied = set(pd.read_csv("sheet.csv")) - {"patient_id"}
    shared = supplied & set(build_rectal_cohort("--clinical", "sheet.csv", "--keep", "ward"))
    assert shared == {"cea", "ct", "ypt", "rfs_days", "cured", "site", "ward"}
    assert supplied <= set(build_rectal_cohort("--clinical", "sheet.csv", "--real-ids"))


def test_work_directory_is_moved_away_from_table(tmp_path):
    write_small_rectal_study(tmp_path / "archive", "40071234")
    command = "cohort", "archive", "--features", "rectal", "--out", "shared/c.csv"
    run_in_process(*command)
    (work_directory,) = (tmp_path / "home/prognode/cohorts").iterdir()
    # Where 0.1.0 had it.
    work_directory.rename("shared/.c.csv.work")
    assert "1 unchanged" in run_in_process(*command).stdout
    assert work_directory.stat().st_mode & 0o777 == 0o700
    assert {path.name for path in (tmp_path / "shared").iterdir()} == {"c.csv", "c-outlines"}


def test_reason_uids_are_redacted(tmp_path):
    study = write_small_rectal_study(tmp_path / "archive")
    study.series["t2"].pop(5).unlink()
    for path in study.series["t2"]:
        image = pydicom.dcmread(path)
        image.SeriesNumber = None
        image.save_as(path)
    assert image.SeriesInstanceUID in build_rectal_cohort("--real-ids").reason[0]
    assert image.SeriesInstanceUID not in build_rectal_cohort().reason[0]
    assert redact_uids("a gap of 1.5 mm.") == "a gap of 1.5 mm."


def test_pseudonyms_are_deterministic_per_key(tmp_path):
    pseudonymizer, other_pseudonymizer = (
        Pseudonymizer(tmp_path / "a.key"),
        Pseudonymizer(tmp_path / "b.key"),
    )
    assert pseudonymizer("P", "7") == Pseudonymizer(tmp_path / "a.key")("P", "7")
    assert (
        len({pseudonymizer("P", "7"), pseudonymizer("P", "8"), other_pseudonymizer("P", "7")}) == 3
    )
    assert (tmp_path / "a.key").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("pcr", ["1", "0", "1"], False),
        ("follow_up_days", ["1203", "88", "4410"], False),
        ("pattern", ["concentric", "diffuse", "concentric", "diffuse"], False),
        ("tumour", ["Ann Ames", "Bea Bell", "Cy Cole"], True),
        ("chart", ["40071234", "40075678"], True),
        ("operated", ["05.01.2026"] * 4, True),
        ("first_name", ["Ann"] * 4, True),
        ("pcr", ["1", "0", "1", "0", "pending"], False),
        ("response", ["complete", "partial", "none"], False),
        ("response", ["CR", "PR", "PR", "CR", "Not evaluable"], False),
        ("rcb_class", ["RCB-I", "RCB-II", "RCB-III", "RCB 0"], False),
        ("regimen_name", ["AC-T", "TCHP"] * 2, False),
        ("births", ["0", "2", "1"], False),
        ("initial_response", ["0", "1"], False),
        ("voxels", ["912", "104522", "1e-05", "8800"], False),
        ("operated", ["46027", "46031", "45990"], True),
        ("operated", ["March 2026"] * 4, True),
        ("relapse", ["no"] * 9 + ["ask Mrs Ames"], True),
        ("who", ["Ames", "Bell", "Cole"], True),
        ("who", ["AMES^ANN", "BELL^BEA"], True),
        ("pcr", ["TRUE", "FALSE"], False),
    ],
)
def test_is_identifying_column(name, cells, expected):
    assert is_identifying_column(name, cells) is expected


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_write_rows_includes_columns_of_later_chunks(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("node.batch.table_writer.MAX_CELLS_PER_CHUNK", 4)
    rows = [{"n": index} for index in range(9)] + [{"n": 9, "text": "late", "x": 0.5}]
    path = tmp_path / f"table{suffix}"
    write_rows(lambda: iter(rows), path, ["n"])
    table = pd.read_csv(path) if suffix == ".csv" else pd.read_parquet(path)
    assert table.iloc[-1].tolist() == [9, "late", 0.5]
    assert table.x.count() == 1
