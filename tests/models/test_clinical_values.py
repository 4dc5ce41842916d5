import contextlib
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.clinical.dates import infer_date_order, parse_date
from models.clinical.values import parse_clinical_value
from models.clinical.variables import VARIABLES, parse_variable_header
from models.errors import ClinicalError

SPELLINGS_BY_VALUE = {
    ("er", 1): "positive|Pos|+|+++|90%|90 %|1%|>95%|80-90%|≥1%|1|95|Allred 7/8|ER+"
    "|Positive (90%, strong)|low positive, 5%|weakly positive|2,5%|Positive - 90%|10% - 20%|yes",
    ("er", 0): "negative|NEG|-|−|0|0%|<1%|less than 1%|0.5%|Allred 2|Negative (0%)|no|no staining",
    ("her2", 1): "positive|+|3+|+++|IHC 3+|Positive (score 3+)|2+ FISH amplified|2+/ISH+|1|HER2+"
    "|HER2 - 3+|2+ - FISH amplified|2+, positive by FISH|HER-2/neu positive|2+ amplified",
    ("her2", 0): "negative|-|0|1+|IHC 1|HER2-low|2+, FISH negative|2+ (FISH-)|2+ not amplified"
    "|equivocal, ISH not amplified|Negative (1+)|HER2-|HER2 -|1+ - negative|HER2-low (2+)",
    ("her2", "equivocal"): "Equivocal - 2+|HER2 - 2+|2+ - equivocal|weakly positive (2+)"
    "|weakly positive|negative (2+)",
    ("hr", 1): "ER+|positive",
    ("her2_ihc", 2): "2|2+|++|Equivocal (2+)",
    ("her2_ish", 0): "not amplified|Non-amplified|FISH negative|0",
    ("ki67", 25): "25|25%|20-30%|~25%|25,0|about 25 %",
    ("ki67", 2.5): "<5%",
    ("grade", 2): "2|II|G2|Grade 2|2.0",
    ("ct", 1): "cT1|T1c|1|T1mi",
    ("ct", 0): "Tis|cT0",
    ("cn", 2): "cN2a|N2|2",
    ("stage", 2): "IIB|Stage II|2a",
    ("histology", "ductal"): "IDC|Invasive carcinoma of no special type|invasive ductal with DCIS"
    "|Invasive ductal carcinoma, not otherwise specified",
    ("histology", "lobular"): "lobular|invasive lobular carcinoma with ductal carcinoma in situ",
    ("histology", "dcis"): "DCIS|ductal carcinoma in situ|intraductal carcinoma"
    "|non-invasive ductal carcinoma",
    ("histology", "other"): "mixed ductal and lobular|Metaplastic carcinoma",
    ("menopause", 1): "post|Postmenopausal|post-menopause|yes",
    ("glucose", 90.08): "5 mmol/L|90.08|90,08 mg/dL",
    ("pathology_size_mm", 23): "23|2.3 cm|23mm",
    ("platelets", 250): "250|250 10*3/uL|250 ×10⁹/L|250000 /µl",
    ("cea", 0.25): "<0.5",
    ("treatment_start", "2024-01-31"): "2024-01-31|31/01/2024|1/31/24|31 Jan 2024|20240131103000",
    ("grade", None): "|NA|unknown|-|GX",
}
AMBIGUOUS_SPELLINGS = {
    "er": "2|0.9|<10%|negative (90%)|not positive|120%|+/-|0-5%|borderline"
    "|no tumour|no tumor cells|ER - PR +|HER2 negative",
    "hr": "72|ER-|PR negative",
    "her2": "2+|2|++|equivocal|3+ FISH negative|positive (1+)|4+|2+ FISH pending|1"
    "|2+, no FISH|2+ FISH no|2+ FISH 1.0|no tumour|ER positive|HER2 - 2",
    "her2_ish": "1.0|1.8|no",
    "her2_ihc": "+|positive (1+)",
    "ki67": "0.3|>20%|<20%|high|101|10-60%",
    "grade": "4|high|2-3",
    "ct": "pT2|ypT0|T5",
    "histology": "benign|no carcinoma seen|C50|intraductal papilloma|usual ductal hyperplasia|LCIS"
    "|lobular carcinoma in situ|lobular neoplasia|duct ectasia|suspicious for carcinoma",
    "glucose": "5.5|90 mmol|1,234",
    "age": "450|-3|1e2|45-50",
    "positive_nodes": "<4",
    "surgery_date": "01/02/2024|2024-13-01|45321|Jan 2024",
}


@pytest.mark.parametrize(("name", "expected"), SPELLINGS_BY_VALUE)
def test_spellings_parse_to_expected_value(name, expected):
    texts = SPELLINGS_BY_VALUE[name, expected].split("|")
    parsed = {text: parse_clinical_value(name, text, "table") for text in texts}
    assert parsed == dict.fromkeys(texts, expected)


@pytest.mark.parametrize("name", AMBIGUOUS_SPELLINGS)
def test_ambiguous_spellings_are_rejected(name):
    accepted = {}
    for text in AMBIGUOUS_SPELLINGS[name].split("|"):
        with contextlib.suppress(ClinicalError):
            accepted[text] = parse_clinical_value(name, text, "console")
    assert accepted == {}


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("ER status", ("er", "")),
        ("PgR (%)", ("pr", "%")),
        ("Ki-67 %", ("ki67", "%")),
        ("HER2 (IHC)", ("her2_ihc", "")),
        ("HER-2/neu", ("her2", "")),
        ("Glucose [mmol/L]", ("glucose", "mmol/L")),
        ("Menopausal status", ("menopause", "")),
        ("pcr", (None, "")),
        ("ER at surgery", (None, "")),
        ("ER (surgery)", (None, "")),
        ("HER2 (post-NAC)", (None, "")),
        ("Stage (pathological)", (None, "")),
        ("ER (right)", (None, "")),
        ("Progesterone", (None, "")),
        ("HR (0/1)", ("hr", "")),
        ("ER (% positive cells)", ("er", "%")),
        ("Distance from anal verge (mm)", ("anal_verge_cm", "mm")),
    ],
)
def test_heading_maps_to_variable_and_unit(heading, expected):
    assert parse_variable_header(heading) == expected


def test_date_order_requires_consistent_column():
    assert infer_date_order(["01/02/2024", "25/02/2024"]) == "day-first"
    assert infer_date_order(["01/02/2024", "02/25/2024"]) == "month-first"
    assert infer_date_order(["25/02/2024", "02/25/2024"]) is None


@given(st.dates(date(1900, 1, 1), date(2100, 1, 1)))
def test_date_formats_round_trip(day):
    for date_format in ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d 10:30", "%d %b %Y", "%B %d, %Y"):
        assert parse_date(day.strftime(date_format)) == day
    assert parse_date(day.strftime("%d.%m.%Y"), "day-first") == day
    assert parse_date(day.strftime("%m/%d/%Y"), "month-first") == day


TOKENS = st.sampled_from(
    [*"0123589+-<>%.,/( )²٣", "fish", "positive", "neg", "allred", "cm", "T", "ii", "Jan", "to"]
)


@settings(max_examples=300)
@given(st.lists(TOKENS, max_size=8).map("".join) | st.text(max_size=300))
def test_arbitrary_text_is_in_range_or_rejected(text):
    for name, variable in VARIABLES.items():
        with contextlib.suppress(ClinicalError):
            value = parse_clinical_value(name, text, "console")
            if isinstance(value, float):
                assert variable.limits[0] <= value <= variable.limits[1]
