import pydicom
import pytest

from node.results.writer import write_results
from pipelines.findings import StudyIdentity
from tests.support.dicom_validators import get_dciodvfy_errors
from tests.support.result_builders import (
    build_findings,
    build_lesion,
    build_noise_volume,
    build_reference,
)


def write_results_with_header(directory, **values):
    """Write all result types for source attributes `values`, which may be invalid."""
    header = {}
    for keyword, value in values.items():
        vr = pydicom.datadict.dictionary_VR(keyword)
        json_values = value if isinstance(value, list) else [value]
        json_values = [{"Alphabetic": name} for name in json_values] if vr == "PN" else json_values
        header[f"{pydicom.datadict.tag_for_keyword(keyword):08X}"] = {
            "vr": vr,
            "Value": json_values,
        }
    reference = build_reference(shape=(14, 40, 70)).model_copy(
        update={"frame_of_reference_uid": ""}
    )
    findings = build_findings(
        [reference],
        [build_lesion(reference, center=(7, 20, 50))],
        identity=StudyIdentity(header=header),
    )
    results = write_results(findings, directory, subtractions={0: build_noise_volume(reference)})
    return results, [pydicom.dcmread(result.path) for result in results[-4:]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({}, {"PatientID": "", "PatientBirthDate": "", "StudyDate": "", "StudyID": ""}),
        (
            {"PatientBirthDate": "1970.02.01", "StudyTime": "10:11:12", "PatientSex": "female"},
            {"PatientBirthDate": "19700201", "StudyTime": "101112", "PatientSex": "F"},
        ),
        (
            {
                "PatientBirthDate": "00000000",
                "StudyDate": "20241340",
                "StudyTime": "256199",
                "PatientSex": "U",
                "PatientAge": "52",
                "PatientWeight": "heavy",
                "StudyID": "x" * 17,
                "StudyDescription": ["two", "values"],
                "ReferringPhysicianName": "a^b^c^d^e^f",
            },
            dict.fromkeys(("PatientBirthDate", "StudyDate", "StudyTime", "PatientSex"), ""),
        ),
        ({"StudyDescription": "[MR] Mamma", "PatientWeight": 61.5, "PatientAge": "052Y"},) * 2,
    ],
    ids=["empty", "old spellings", "invalid", "valid"],
)
def test_results_are_valid_for_any_source_header(tmp_path, caplog, source, expected):
    results, datasets = write_results_with_header(tmp_path, PatientName="A^B^^^^^", **source)
    assert not caplog.text
    assert get_dciodvfy_errors(results) == []
    for dataset in datasets:
        assert {keyword: dataset.get(keyword) for keyword in expected} == expected


@pytest.mark.filterwarnings("ignore:The value length")
def test_patient_identifiers_are_copied_verbatim(tmp_path):
    identifiers = {"PatientID": "7" * 70, "AccessionNumber": "A" * 20, "IssuerOfPatientID": "North"}
    issuer = {"00400032": {"vr": "UT", "Value": ["1.2.8"]}, "00400033": {"Value": ["ISO"]}}
    results, datasets = write_results_with_header(
        tmp_path, PatientName="Plant^Ed", IssuerOfPatientIDQualifiersSequence=issuer, **identifiers
    )
    for dataset in datasets:
        assert dataset.IssuerOfPatientIDQualifiersSequence[0].UniversalEntityID == "1.2.8"
        assert {keyword: dataset.get(keyword) for keyword in identifiers} == identifiers
        assert (dataset.PatientName, dataset.StudyInstanceUID) == ("Plant^Ed", "1.2.3")
    assert not [result for result in results if "Plant" in result.path.name]
