import numpy as np
import pandas as pd
import pytest

from pipelines.options import BodyPartRule, RoleRule
from pipelines.study.classification import classify_description
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    AXIAL_AFFINE,
    EPI_ATTRIBUTES,
    T1_ATTRIBUTES,
    T2_ATTRIBUTES,
    create_code_sequence,
    create_dce_series,
    create_sagittal_affine,
    create_seg,
    create_series,
    create_tissue_array,
    create_tumor_mask,
    get_series_roles,
    save_and_read_study,
    save_instances,
)


@pytest.mark.parametrize(
    ("name", "pipeline", "expected"),
    [
        ("breast-axial", "breast-mri", {2: "dce", 4: "dce", 17: "dce", 300: "seg"}),
        ("breast-sagittal", "breast-mri", {2: "dce", 21000: "other", 21001: "other", 22101: "seg"}),
        ("breast-multiparametric", "breast-mri", {3: "t2", 6: "dwi", 7: "adc", 8: "dce", 9: "dce"}),
        ("pelvis", None, {4: "t2", 6: "dwi", 7: "adc"}),
    ],
)
def test_real_study_roles_and_pipeline(realdata, name, pipeline, expected):
    study = read_study([realdata(name)])
    assert get_series_roles(study) == expected
    assert (route_study(study).pipeline, route_study(study).missing) == (pipeline, ())


@pytest.mark.parametrize(
    ("attributes", "role"),
    [
        (T2_ATTRIBUTES | {"SeriesDescription": "T1 post"}, "t2"),
        (T2_ATTRIBUTES | {"SeriesDescription": "T2 right breast FAT SAT post op wo"}, "t2"),
        (T2_ATTRIBUTES | {"ScanningSequence": "IR", "EchoTime": 42, "InversionTime": 170}, "t2"),
        (T2_ATTRIBUTES | {"InversionTime": 2500}, "other"),
        (
            T2_ATTRIBUTES | {"RepetitionTime": 600, "EchoTime": 9, "SeriesDescription": "T2"},
            "other",
        ),
        (T2_ATTRIBUTES | {"SeriesDescription": "FAT: Ax T2 FSE-IDEAL"}, "other"),
        (T2_ATTRIBUTES | {"SeriesDescription": "3 plane loc SSFSE"}, "other"),
        (T2_ATTRIBUTES | {"SeriesDescription": "STIR silicone only"}, "other"),
        (T2_ATTRIBUTES | {"DiffusionBValue": 800}, "dwi"),
        (EPI_ATTRIBUTES | {"ImageComments": "b=800(0.0,0.0,1.0)"}, "dwi"),
        (EPI_ATTRIBUTES | {"SequenceName": "*re_b800t"}, "dwi"),
        (
            EPI_ATTRIBUTES | {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "CALC_BVALUE"]},
            "other",
        ),
        (
            EPI_ATTRIBUTES | {"ImageType": ["ORIGINAL", "PRIMARY", "EADC_UNSPECIFIED", "EADC"]},
            "other",
        ),
        (EPI_ATTRIBUTES | {"ImageType": ["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED", "ADC"]}, "adc"),
        (
            EPI_ATTRIBUTES | {"SeriesDescription": "Exponential Apparent Diffusion Coefficient"},
            "other",
        ),
        (
            EPI_ATTRIBUTES
            | {"SeriesDescription": "DWI+ADC", "ImageType": ["DERIVED", "", "TRACEW"]},
            "dwi",
        ),
        (EPI_ATTRIBUTES | {"SeriesDescription": "DWI ADC", "DiffusionBValue": 800}, "adc"),
        (T1_ATTRIBUTES | {"SeriesDescription": "Thorax_MRAC_PET_UMAP"}, "other"),
        ({"SeriesDescription": "T2W_TSE"}, "t2"),
        ({"ProtocolName": "t2_tse_tra"}, "t2"),
    ],
)
def test_parameters_take_precedence_over_description(tmp_path, attributes, role):
    assert get_series_roles(
        save_and_read_study(tmp_path, create_series(3, create_tissue_array()[:2], **attributes))
    ) == {3: role}


def test_common_real_descriptions_are_classified(realdata):
    table = pd.read_csv(realdata("series-names") / "idc_v25_breast_colorectal_series.csv.gz")
    counts = table[table.Modality == "MR"].SeriesDescription.value_counts()
    unrecognized = counts[
        [classify_description(text).reason == "not recognised" for text in counts.index]
    ]
    assert set(unrecognized.index) & set(counts.index[:200]) == {"ISPY2: WATER:IDEAL"}
    assert unrecognized.sum() < 0.03 * counts.sum()


def test_dwi_described_as_adc_is_fitted(tmp_path):
    defaults = EPI_ATTRIBUTES | {"SeriesDescription": "Ax DWI with ADC"}
    images = create_series(6, create_tissue_array() * 10, DiffusionBValue=0, **defaults)
    images += create_series(
        6, create_tissue_array() * 5, first_instance_number=7, DiffusionBValue=800, **defaults
    )
    assert save_and_read_study(tmp_path, images).adc[0].load().array == pytest.approx(
        1e6 * np.log(2) / 800, 1e-3
    )


def test_first_matching_rule_assigns_role(tmp_path):
    images = create_series(
        3, create_tissue_array(), SeriesDescription="Odd [1]"
    ) + create_dce_series(SeriesDescription="Odd dyn")
    rules = [RoleRule(description="ODD [1]", role="t2"), RoleRule(description="odd*", role="other")]
    study = save_and_read_study(tmp_path, images, roles=rules)
    assert get_series_roles(study) == {3: "t2", 10: "other", 11: "other", 12: "other"}
    assert "pinned" in study.series[0].reason


@pytest.mark.parametrize(
    "attributes",
    [
        {"BodyPartExamined": "CHEST", "ReceiveCoilName": "8Ch_Breast"},
        {"StudyDescription": "IRM des seins"},
        {"StudyDescription": "MRT Mamma bds."},
        {"StudyDescription": "RM MAMÁRIA"},
        {"StudyDescription": "МРТ молочных желез", "SpecificCharacterSet": "ISO_IR 144"},
        {"StudyDescription": "両側乳腺造影MRI", "SpecificCharacterSet": "ISO_IR 192"},
        {"ProcedureCodeSequence": create_code_sequence("1", "MR Breast bilateral")},
        {"AnatomicRegionSequence": create_code_sequence("76752008", "?")},
        {"SeriesDescription": "Ax VIBRANT"},
        {"PatientPosition": "HFP", "PixelSpacing": [20, 15]},
        {"BodyPartExamined": "BREAST", "StudyDescription": "MRI BRAIN AND BREAST"},
    ],
)
def test_breast_detected_from_any_attribute(tmp_path, attributes):
    study = save_and_read_study(
        tmp_path, create_dce_series(2, **{"BodyPartExamined": ""} | attributes)
    )
    assert route_study(study).pipeline == "breast-mri"


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({}, "do not say which part"),
        ({"PatientPosition": "HFP"}, "do not say which part"),
        ({"BodyPartExamined": "BRAIN"}, "the body part says head"),
        ({"StudyDescription": "MRT Leber"}, "the study description says liver"),
        ({"StudyDescription": "Liver MRI, breast cancer"}, "several parts"),
        ({"BodyPartExamined": "LIVER", "StudyDescription": "Breast ca staging"}, "contradict"),
        ({"BodyPartExamined": "ABDOMEN", "StudyDescription": "Breast ca staging"}, "contradict"),
        ({"BodyPartExamined": "BREAST", "ReceiveCoilName": "HeadNeck_20"}, "contradict"),
        ({"BodyPartExamined": "RECTUM", "StudyDescription": "MR prostaat"}, "contradict"),
        ({"StudyDescription": "Pelvis with endorectal coil"}, "Nothing says that this is a rectal"),
    ],
)
def test_unsupported_or_conflicting_anatomy_has_no_pipeline(tmp_path, attributes, expected_message):
    attributes = {"BodyPartExamined": ""} | attributes
    t2 = create_series(3, create_tissue_array(), **T2_ATTRIBUTES, **attributes)
    decision = route_study(
        save_and_read_study(
            tmp_path,
            [
                *create_dce_series(2, **attributes),
                *t2,
                create_seg(create_tumor_mask(), source_series_number=3),
            ],
        )
    )
    assert (decision.pipeline, decision.missing) == (None, ())
    assert expected_message in decision.reason


PRONE_ATTRIBUTES = {"PatientPosition": "FFP", "PixelSpacing": [20, 15]}
SUPINE_ATTRIBUTES = {"PatientPosition": "HFS"}
TRIAL_ATTRIBUTES = {
    "StudyDescription": "ACRIN-6698_ISPY2_MRI_T2",
    "SeriesDescription": "ISPY2: dyn eTHRIVE",
}
BREAST_DESCRIPTION_ATTRIBUTES = {"StudyDescription": "MRI breast", "ProtocolName": "Breast dyn"}


@pytest.mark.parametrize(
    ("body_part", "attributes", "pipeline"),
    [
        ("TSPINE", TRIAL_ATTRIBUTES, "breast-mri"),
        ("TSPINE", PRONE_ATTRIBUTES | {"ReceiveCoilName": "SENSE-Breast-7"}, "breast-mri"),
        ("HEAD", {"ReceiveCoilName": "Breast_18", "StudyDescription": "Mamma"}, "breast-mri"),
        ("ABDOMEN", PRONE_ATTRIBUTES | BREAST_DESCRIPTION_ATTRIBUTES, "breast-mri"),
        ("TSPINE", PRONE_ATTRIBUTES | {"StudyDescription": "Breast ca staging"}, None),
        ("LIVER", BREAST_DESCRIPTION_ATTRIBUTES, None),
        ("", SUPINE_ATTRIBUTES | {"StudyDescription": "MRI staging, breast cancer"}, None),
        ("", SUPINE_ATTRIBUTES | {"StudyDescription": "MRI breast, breast cancer"}, "breast-mri"),
        ("BRAIN", SUPINE_ATTRIBUTES | TRIAL_ATTRIBUTES, None),
        ("PROSTATE", {"ReceiveCoilName": "Breast_18"}, None),
        ("TSPINE", PRONE_ATTRIBUTES | TRIAL_ATTRIBUTES | {"ProtocolName": "Liver dyn"}, None),
    ],
)
def test_independent_evidence_overrides_body_part(tmp_path, body_part, attributes, pipeline):
    study = save_and_read_study(
        tmp_path, create_dce_series(2, BodyPartExamined=body_part, **attributes)
    )
    assert route_study(study).pipeline == pipeline


def test_head_series_does_not_conflict_with_breast_dce(tmp_path):
    head = create_series(
        3,
        create_tissue_array(),
        AXIAL_AFFINE + np.outer([0, 0, 300, 0], [0, 0, 0, 1]),
        **T2_ATTRIBUTES,
        BodyPartExamined="HEAD",
    )
    study = save_and_read_study(tmp_path, create_dce_series() + head)
    assert route_study(study).pipeline == "breast-mri"
    assert not study.t2


def create_rectal_series(affine=AXIAL_AFFINE, **attributes):
    defaults = {"BodyPartExamined": "PELVIS", "StudyDescription": "MRT Becken Rektum"}
    return create_series(3, create_tissue_array(), affine, **T2_ATTRIBUTES, **defaults | attributes)


@pytest.mark.parametrize(
    ("images", "expected_missing"),
    [
        (
            lambda: [
                *create_rectal_series(),
                create_seg(create_tumor_mask(), source_series_number=3),
            ],
            [],
        ),
        (
            lambda: [
                *create_rectal_series(StudyDescription=""),
                create_seg(create_tumor_mask(), label="Rectal tumour"),
            ],
            [],
        ),
        (
            lambda: [
                *create_rectal_series(),
                *create_dce_series(BodyPartExamined="LIVER"),
                create_seg(create_tumor_mask(), source_series_number=3),
            ],
            [],
        ),
        (create_rectal_series, ["A tumour SEG is missing"]),
        (
            lambda: create_rectal_series(create_sagittal_affine(0)),
            ["oblique-axial T2 is missing", "A tumour SEG is missing"],
        ),
        (lambda: [*create_rectal_series()[1:], create_seg(create_tumor_mask())], []),
        (
            lambda: [*create_rectal_series(ImagesInAcquisition=7), create_seg(create_tumor_mask())],
            ["Only 6 of the 7", "waiting"],
        ),
    ],
)
def test_rectal_study_requires_axial_t2_and_seg(tmp_path, images, expected_missing):
    decision = route_study(save_and_read_study(tmp_path, images()))
    assert decision.pipeline == "rectal-mri"
    assert len(decision.missing) == len(expected_missing)
    assert all(
        substring in message
        for substring, message in zip(expected_missing, decision.missing, strict=True)
    )


def test_input_digest_depends_only_on_selected_instances(tmp_path):
    paths = save_instances(
        tmp_path, create_dce_series() + create_series(3, create_tissue_array(), **T2_ATTRIBUTES)
    )

    def compute_digest(*extra_instances):
        return route_study(
            read_study(paths[::-1] + save_instances(tmp_path, extra_instances))
        ).input_digest

    baseline_digest = route_study(read_study(paths)).input_digest
    assert baseline_digest == compute_digest(
        *create_series(1, create_tissue_array(), SeriesDescription="localizer", **T1_ATTRIBUTES),
        *create_series(2, create_tissue_array(), create_sagittal_affine(5), **T2_ATTRIBUTES),
        *create_series(99, create_tissue_array()[:1], Modality="SR"),
        create_seg(create_tumor_mask(), label="Breast", property_type=("76752008", "Breast")),
    )
    changed_digests = [
        compute_digest(create_seg(create_tumor_mask())),
        compute_digest(*create_dce_series(4)[18:]),
        compute_digest(*create_series(4, create_tissue_array(), **T2_ATTRIBUTES)),
    ]
    assert len({baseline_digest, *changed_digests}) == 4


@pytest.mark.parametrize(
    ("rule_text", "description"),
    [
        ("Odd\u00a0scan", "Odd scan"),
        ("odd scan", "Odd\u00a0scan"),
        ("\u200bodd  scan\u202f", "ODD SCAN"),
        ("re\u0301pe\u0301tition*", "Répétition 2"),
    ],
)
def test_rule_ignores_spelling_of_spaces_and_accents(tmp_path, rule_text, description):
    images = create_series(
        3, create_tissue_array(), SeriesDescription=description, SpecificCharacterSet="ISO_IR 100"
    )
    rules = [RoleRule(description=rule_text, role="t2")]
    assert get_series_roles(save_and_read_study(tmp_path, images, roles=rules)) == {3: "t2"}


@pytest.mark.parametrize("keyword", ["StudyDescription", "ProtocolName", "SeriesDescription"])
@pytest.mark.parametrize(
    ("stated_body_part", "body_part", "expected_pipeline"),
    [
        ("BRAIN", "breast", "breast-mri"),
        ("PROSTATE", "rectum", "rectal-mri"),
        ("BREAST", "other", None),
    ],
)
def test_rule_overrules_body_part(
    tmp_path, keyword, stated_body_part, body_part, expected_pipeline
):
    images = create_dce_series(BodyPartExamined=stated_body_part, **{keyword: "Trial 12 v2"})
    rules = [
        BodyPartRule(description="trial 7*", body_part="breast"),
        BodyPartRule(description="trial 12*", body_part=body_part),
    ]
    study = save_and_read_study(tmp_path, images, body_parts=rules)
    assert route_study(study).pipeline == expected_pipeline
    assert "pinned by the rule for 'trial 12*'" in study.anatomy_reason
