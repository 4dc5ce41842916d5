"""Answers in the wording of CAP synoptic reports, ASCO/CAP guidelines, AJCC and WHO."""

import pytest

from models.clinical.values import EQUIVOCAL, parse_clinical_value
from models.errors import ClinicalError

REJECTED = "rejected"
ANSWERS = {
    ("er", 1): """
        Positive (greater than 10% of cells demonstrate nuclear positivity)
        Low Positive (1-10% of cells with nuclear positivity)
        Positive (percentage of cells with nuclear positivity: 91-100%)
        Estrogen receptor (ER): Positive, 95% of tumor cells, moderate to strong intensity
        Positive (Allred score 5+3=8)
        Positive (>10%), 90%, H-score 270
        Positive for estrogen receptor expression
        Low positive (5%); internal control cells present and stain as expected
        greater than or equal to 1%
    """,
    ("er", 0): """
        Negative (less than 1%)
        Negative (<1% positive cells)
        Negative (less than 1% of tumor cells positive)
        Negative; internal control cells present and stain as expected
        Negative (0%), internal control positive
        Negative (no nuclear staining)
    """,
    ("er", None): """
        Cannot be determined (indeterminate)
        Cannot be determined: insufficient tumor
        Indeterminate
        Not tested
    """,
    ("er", REJECTED): """
        Negative; internal control cells present but do not stain
        Negative (greater than 10% of cells demonstrate nuclear positivity)
        Internal control positive
        Positive in DCIS, negative in invasive carcinoma
        Positive in normal ducts
        No positive cells
        Progesterone receptor: positive
        nuclear positivity
        Allred 5+3
        90% and 0%
    """,
    ("her2", 0): """
        Negative (Score 0)
        Negative (Score 0+)
        Negative (Score 0): no membrane staining detected
        Negative (Score 1+): incomplete, faint / barely perceptible staining in >10% of cells
        Negative (score 1+) for protein overexpression
        HER2-ultralow (0+)
        Negative (0-1+)
        Not overexpressed
        Negative (not amplified)
        Negative for HER2 gene amplification
        IHC 2+, in situ hybridization negative (ratio 1.2)
        Equivocal (2+); FISH: amplification not detected
        Group 4 (IHC 2+)
        Equivocal (2+), FISH negative (Group 5)
    """,
    ("her2", 1): """
        Positive (Score 3+): circumferential, complete, intense staining in >10% of cells
        Positive (3+, 90%)
        Positive by immunohistochemistry
        Equivocal (Score 2+), FISH positive (amplified)
    """,
    ("her2", EQUIVOCAL): """
        Equivocal (Score 2+): weak to moderate complete membrane staining in >10% of tumor cells
        Equivocal (2+), FISH pending
        Positive (2+), reflex to FISH
        Positive (2+), FISH
        Low (2+), FISH pending
        2+, FISH equivocal
        Equivocal for amplification
        HER2 amplification: equivocal
    """,
    ("her2", REJECTED): """
        3+ in 5% of cells
        90%
        overexpression
        no overexpression
        IHC 3+, not amplified
        Positive on the previous biopsy
    """,
    ("her2_ihc", 2): "Equivocal (Score 2+), FISH pending",
    ("her2_ish", 0): """
        Negative (not amplified)
        Negative (not amplified, Group 5 result)
        Negative, based on IHC and ISH results
        Group 5 (HER2/CEP17 ratio <2.0; average HER2 copy number <4.0 signals/cell)
        Group 2 ISH result (with IHC 0-2+)
        Group 3 ISH result (with IHC 0-1+)
        Group 4 ISH result (with IHC 0-2+)
        Negative (Group 4), see comment
        Negative (HER2:CEP17 ratio 1.2)
        Not amplified (HER2/CEP17 ratio = 1.1)
        No evidence of HER2 gene amplification
    """,
    ("her2_ish", 1): """
        Positive (amplified)
        Positive (amplified, Group 1 result in greater than 10% of cell population)
        Positive based on IHC and ISH results
        Group 2 ISH result (with IHC 3+)
        Group 3 ISH result (with IHC 2-3+)
        Positive for HER2 amplification
        Amplification detected
        Amplified (ratio: 3.1, average HER2 signals per cell 8.2)
    """,
    ("her2_ish", EQUIVOCAL): """
        Equivocal
        Equivocal (Group 4)
        Group 2
    """,
    ("her2_ish", REJECTED): """
        Negative (amplified)
        Positive (Group 5)
        ratio 2.4
        IHC 3+
        Amplified in 5% of cells
        Amplification cannot be excluded
        Group 3 (IHC 1-2+)
    """,
    ("ki67", 25.5): """
        21-30%
        Unfavorable 21-30%
        Ki-67 proliferation index: 21 to 30% positive nuclei
    """,
    ("grade", 2): """
        Grade 2 (scores of 6 or 7)
        G2: Moderately differentiated
        G2, moderately differentiated
        Nottingham grade II of III
        Grade 2 (3+2+1=6)
        2 (3+2+2)
        Nottingham score 7/9
        G2: Intermediate combined histologic grade (moderately favorable); SBR score of 6-7 points
    """,
    ("grade", 1): "Grade 1 (scores of 3, 4 or 5)\nWell differentiated\nGrade I/III",
    ("grade", None): """
        GX: Cannot be assessed
        Only microinvasion present (not graded)
        Score cannot be determined
    """,
    ("grade", REJECTED): """
        Grade 2 (scores of 8 or 9)
        Score 3
        Nuclear grade 2
        Grade 2/3
        II/III
        Grade 2 (3+3+3)
        Well to moderately differentiated
        G4: Undifferentiated
    """,
    ("ct", 2): """
        cT2(m)
        (m)cT2
        cT2 (3)
        cT2: Tumor greater than 20 mm but less than or equal to 50 mm in greatest dimension
        cT2 cN1(f) cM0
        T2N0M0
    """,
    ("ct", 0): "cTis (DCIS)\ncTis (Paget)\ncTis (DCIS): Ductal carcinoma in situ",
    ("ct", 4): "cT4d: Inflammatory carcinoma\ncT4c: Both T4a and T4b are present",
    ("ct", None): "cTX: Primary tumor cannot be assessed\ncT not assigned",
    ("ct", REJECTED): "ycT2\nrT1\ncT2-3\ncT2 or cT3\ncT2 (post-treatment)\nTis (LCIS)\ncN1",
    ("cn", 1): """
        cN1(f)
        cN1mi(sn)
        cN1f
        c1
        cN1: Metastases to movable ipsilateral level I, II axillary lymph node(s)
        cT2 cN1(f) cM0
    """,
    ("cn", 0): "cN0(sn)\ncN0(i+)\ncN0 (No regional lymph node metastases)",
    ("cn", REJECTED): "pN1(sn)\npT2 N1\ncT2\ncN4",
    ("stage", 2): "Clinical Stage IIA\nStage IIB (cT2 cN1 cM0)",
    ("stage", REJECTED): "Pathologic stage IIA\nStage IIA (pT2 pN0)\nStage II-III",
    ("positive_nodes", 2): "2/15\n2 of 3 lymph nodes\nExact number: 2",
    ("positive_nodes", 0): "All regional lymph nodes negative for tumor\n0/2",
    ("positive_nodes", REJECTED): "At least 2\n15/2\n0/0",
    ("pathology_size_mm", 23): """
        1.5 x 2.3 x 1 cm
        Greatest dimension of largest invasive focus: 23 mm
    """,
    ("histology", "other"): """
        APOCRINE
        MICROPAPILLARY
        Adenoid cystic
        Secretory
        Tubular/ cribriform
        Tubulolobular carcinoma
        Neuroendocrine tumor
        Tall cell carcinoma with reversed polarity
        Malignant phyllodes tumor
        Angiosarcoma
        Mucinous cystadenocarcinoma
        Mixed ductal and mucinous
        Invasive carcinoma with mixed ductal and lobular features
        DCIS with microinvasion
        Atypical medullary carcinoma
        8507/3
    """,
    ("histology", "ductal"): """
        Invasive carcinoma of no special type (ductal)
        Invasive ductal carcinoma with mucinous features
        IDC, triple negative, no lymphovascular invasion
        8500/3
    """,
    ("histology", "lobular"): "Pleomorphic lobular carcinoma with DCIS\nLobular with LCIS",
    ("histology", "mucinous"): "Mucinous adenocarcinoma",
    ("histology", "dcis"): """
        Micropapillary DCIS
        DCIS without invasive carcinoma
        Ductal in situ
        Ductal carcinoma-in-situ
        Ductal, non-invasive
        8500/2
    """,
    ("histology", REJECTED): """
        Apocrine metaplasia
        Tubular adenoma
        Benign phyllodes tumor
        Negative for invasive carcinoma
        Pleomorphic LCIS
        Lobular in situ
        Sclerosing lobular hyperplasia
        8520/2
    """,
}


def parse_answer(name, text, unit=""):
    try:
        return parse_clinical_value(name, text, "hl7", unit)
    except ClinicalError:
        return REJECTED


@pytest.mark.parametrize(("name", "expected"), ANSWERS)
def test_answers_parse_to_expected_value(name, expected):
    texts = [line.strip() for line in ANSWERS[name, expected].strip().splitlines()]
    assert {text: parse_answer(name, text) for text in texts} == dict.fromkeys(texts, expected)


@pytest.mark.parametrize(
    ("name", "text", "unit", "expected"),
    [
        ("ki67", "25", "%{cells}", 25),
        ("positive_nodes", "2", "{#}", 2),
        ("neutrophils", "30", "{cells}/uL", 0.03),
        ("neutrophils", "3", "10*3{cells}/uL", 3),
        ("platelets", "250000", "1/mm3", 250),
        ("neutrophils", "30", "{neutrophils}/100{WBC}", REJECTED),
    ],
)
def test_ucum_annotations_do_not_change_the_unit(name, text, unit, expected):
    assert parse_answer(name, text, unit) == expected
