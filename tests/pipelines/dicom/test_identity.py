import pytest
from pydicom import Dataset

from pipelines.dicom.identity import read_identity
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    create_code_sequence,
    create_dataset,
    create_dce_series,
    create_seg,
    create_tumor_mask,
    save_and_read_study,
)


@pytest.mark.parametrize(
    ("birth_date", "patient_age", "expected_age"),
    [
        ("19700507", "099Y", 53),
        ("19700506", "", 54),
        ("", "045Y", 45),
        ("19000101", "045Y", 45),
        ("20240506", "018M", 1.5),
        ("", "000Y", None),
    ],
)
def test_age_prefers_dates_over_patient_age(birth_date, patient_age, expected_age):
    dataset = create_dataset(
        StudyDate="20240506", PatientBirthDate=birth_date, PatientAge=patient_age
    )
    assert read_identity(dataset).age_years == expected_age


def test_read_issuer_urgency_and_synthetic_flag():
    default_identity = read_identity(create_dataset(PatientID="7"), "PEER")
    assert (default_identity.issuer, default_identity.urgent, default_identity.synthetic) == (
        "PEER",
        False,
        False,
    )
    request = [create_dataset(RequestedProcedurePriority="STAT")]
    dataset = create_dataset(
        IssuerOfPatientID="A", RequestAttributesSequence=request, SyntheticData="YES"
    )
    identity = read_identity(dataset, "PEER")
    assert (identity.issuer, identity.urgent, identity.synthetic) == ("A", True, True)


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Jürgen"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞=홍^길동"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
    ],
)
def test_patient_name_character_sets(tmp_path, character_set, name):
    name_component = name.split("^")[-1]
    attributes = {
        "PatientName": name,
        "ProcedureCodeSequence": create_code_sequence("1", name_component),
    }
    identity = save_and_read_study(
        tmp_path, create_dce_series(2, SpecificCharacterSet=character_set, **attributes)
    ).identity
    header = Dataset.from_json(identity.header)
    assert identity.patient_name == header.PatientName == name
    assert header.ProcedureCodeSequence[0].CodeMeaning == name_component


@pytest.mark.parametrize(
    ("attributes", "attribute_label"),
    [
        ({"PatientID": "ID-0815"}, "patient ID"),
        ({"PatientName": "Other^Olga"}, "name"),
        ({"PatientBirthDate": "19800101"}, "birth date"),
        ({"IssuerOfPatientID": "B"}, "issuer"),
    ],
)
def test_identity_conflict_is_rejected_without_identifiers(tmp_path, attributes, attribute_label):
    images = create_dce_series(2, PatientBirthDate="19700101", IssuerOfPatientID="A")
    images[8].update(attributes)
    decision = route_study(save_and_read_study(tmp_path, images))
    assert decision.pipeline is None
    assert decision.reason.startswith("Instances of series 10 and 11 disagree about the ")
    assert attribute_label in decision.reason
    assert not any(
        identifier in decision.reason for identifier in ("4711", "0815", "Secret", "Olga")
    )


def test_identity_ignores_name_format_and_empty_values(tmp_path):
    segmentation = create_seg(create_tumor_mask(), PatientName="SECRET^SALLY^^^", PatientID="")
    assert (
        route_study(
            save_and_read_study(tmp_path, [*create_dce_series(2, PatientSex="F"), segmentation])
        ).pipeline
        == "breast-mri"
    )
