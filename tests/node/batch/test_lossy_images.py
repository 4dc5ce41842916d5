import pandas as pd
import pydicom

from tests.support.batch import read_findings_json, run_in_process, write_small_rectal_study


def test_replay_and_cohort_mark_lossy_images(tmp_path):
    lossy_study = write_small_rectal_study(tmp_path / "archive/1", "R-1")
    write_small_rectal_study(tmp_path / "archive/2", "R-2")
    for path in lossy_study.reference:
        image = pydicom.dcmread(path)
        image.LossyImageCompression = "01"
        image.save_as(path)

    run_in_process("replay", "archive/1", "--out", "out")
    notes = read_findings_json(tmp_path / "out", lossy_study)["notes"]
    assert "The T2 images have undergone lossy compression." in " ".join(notes)
    [seg_path] = tmp_path.glob("out/*/seg*.dcm")
    assert pydicom.dcmread(seg_path).LossyImageCompression == "01"

    run_in_process("cohort", "archive", "--features", "rectal", "--real-ids", "--out", "c.csv")
    table = pd.read_csv("c.csv")
    assert dict(zip(table.patient_id, table.lossy, strict=True)) == {"R-1": 1, "R-2": 0}
