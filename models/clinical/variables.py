"""Definitions of the clinical variables: names, units, aliases and plausible ranges."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

from models.clinical import her2, receptors, staging
from models.clinical.dates import parse_date
from models.clinical.histology import parse_histology
from models.clinical.parsers import (
    ValueParser,
    create_quantity_parser,
    parse_hormone_status,
    parse_menopause,
    parse_sex,
    parse_yes_no,
)

# tumour: an attribute of one cancer. It has a side, and implies a cancer diagnosis.
# surgical: like tumour, but known only from a surgical specimen.
# patient: a time-varying value. Values with different dates do not conflict.
# course: a constant of the diagnosis or treatment, independent of the date of its record.
VariableScope = Literal["tumour", "surgical", "patient", "course"]


class ClinicalVariable(NamedTuple):
    label: str
    scope: VariableScope
    parser: ValueParser
    hint: str
    unit: str = ""
    # Alternative column headers, space-separated, in lowercase alphanumeric form.
    aliases: str = ""
    # True if the quantity is also reported in other units.
    convertible: bool = False
    # The valid numeric range; (0, 1) for a Boolean variable.
    limits: tuple[float, float] | None = None


def _define_quantity(
    label: str,
    unit: str,
    limits: tuple[float, float],
    aliases: str = "",
    factors: Mapping[str, float] | None = None,
    scope: VariableScope = "patient",
    extend_parser: Callable[[ValueParser], ValueParser] = lambda parser: parser,
) -> ClinicalVariable:
    factors = factors or {}
    parser = create_quantity_parser(unit, *limits, factors, is_measurement=scope == "patient")
    hint = f"{limits[0]:g} to {limits[1]:g} {unit}".strip()
    convertible = any(factor != 1 for factor in factors.values())
    return ClinicalVariable(
        label, scope, extend_parser(parser), hint, unit, aliases, convertible, limits
    )


def _define_tumor_variable(
    label: str,
    parser: ValueParser,
    hint: str,
    aliases: str,
    limits: tuple[float, float] | None = (0, 1),
    unit: str = "",
) -> ClinicalVariable:
    return ClinicalVariable(label, "tumour", parser, hint, unit, aliases, limits=limits)


def _define_receptor(label: str, aliases: str) -> ClinicalVariable:
    parser = partial(receptors.parse_hormone_receptor, receptors=(label.lower(),))
    return _define_tumor_variable(label, parser, "positive, negative or 90%", aliases)


def _define_date(label: str, aliases: str) -> ClinicalVariable:
    return ClinicalVariable(label, "course", _parse_iso_date, "2024-01-31", aliases=aliases)


def _parse_iso_date(text: str) -> str:
    return parse_date(text).isoformat()


def _define_boolean(label: str, aliases: str, scope: VariableScope = "patient") -> ClinicalVariable:
    return ClinicalVariable(label, scope, parse_yes_no, "yes or no", "", aliases, limits=(0, 1))


_CELL_COUNT_FACTORS = {
    "10^3/µl": 1.0,
    "10^3/mm3": 1.0,
    "K/µl": 1.0,
    "/nl": 1.0,
    "/µl": 0.001,
    "/mm3": 0.001,
}
_PROTEIN_FACTORS = {"g/l": 0.1}

VARIABLES: dict[str, ClinicalVariable] = {
    "er": _define_receptor(
        "ER", "erpos estrogenreceptor oestrogenreceptor estrogenstatus oestrogenstatus"
    ),
    "pr": _define_receptor("PR", "pgr prpos pgrpos progesteronereceptor progesteronestatus"),
    "hr": _define_tumor_variable(
        "HR",
        parse_hormone_status,
        "positive or negative",
        "hrpos hormonereceptor hormonereceptors",
    ),
    "her2": _define_tumor_variable(
        "HER2",
        her2.parse_her2,
        "positive, negative, 3+ or 2+ FISH negative",
        "her2pos her2neu erbb2 cerbb2",
    ),
    "her2_ihc": _define_tumor_variable(
        "HER2 IHC score", her2.parse_her2_score, "0 to 3+", "her2score", (0, 3)
    ),
    "her2_ish": _define_tumor_variable(
        "HER2 FISH", her2.parse_ish, "amplified or not amplified", "her2fish fish ish"
    ),
    "ki67": _define_tumor_variable(
        "Ki-67", receptors.parse_ki67, "0 to 100%", "ki67index mib1", (0, 100), "%"
    ),
    "grade": _define_tumor_variable(
        "grade",
        staging.parse_grade,
        "1 to 3",
        "grading tumorgrade tumourgrade histologicgrade histologicalgrade nottinghamgrade",
        (1, 3),
    ),
    "ct": _define_tumor_variable(
        "cT", staging.parse_t_category, "cT0 to cT4", "ctstage clinicalt clinicaltstage", (0, 4)
    ),
    "cn": _define_tumor_variable(
        "cN", staging.parse_n_category, "cN0 to cN3", "cnstage clinicaln clinicalnstage", (0, 3)
    ),
    "stage": _define_tumor_variable(
        "stage", staging.parse_stage, "0 to IV", "clinicalstage cstage", (0, 4)
    ),
    "histology": _define_tumor_variable(
        "histology",
        parse_histology,
        "ductal, lobular, mucinous, adenocarcinoma, DCIS or other",
        "histologictype histologicaltype",
        None,
    ),
    "anal_verge_cm": _define_quantity(
        "distance from the anal verge",
        "cm",
        (0, 20),
        "analverge distancefromanalverge distancefromtheanalverge",
        {"mm": 0.1},
        "tumour",
    ),
    "pathology_size_mm": _define_quantity(
        "tumour size at surgery",
        "mm",
        (0, 300),
        "pathologysize",
        {"cm": 10},
        "surgical",
        staging.create_size_parser,
    ),
    "positive_nodes": _define_quantity(
        "positive nodes at surgery",
        "",
        (0, 90),
        "positivelymphnodes",
        {},
        "surgical",
        staging.create_node_count_parser,
    ),
    "age": _define_quantity(
        "age",
        "years",
        (10, 120),
        "ageatdiagnosis patientage",
        dict.fromkeys(("y", "a", "yr", "yrs"), 1),
    ),
    "sex": ClinicalVariable("sex", "course", parse_sex, "female or male", aliases="gender"),
    "menopause": ClinicalVariable(
        "menopause",
        "patient",
        parse_menopause,
        "pre or post",
        "",
        "menopausal meno",
        limits=(0, 1),
    ),
    "bmi": _define_quantity("BMI", "kg/m²", (10, 90), "bodymassindex"),
    "diabetes": _define_boolean("type 2 diabetes", "type2diabetes t2d"),
    "glucose": _define_quantity(
        "fasting glucose", "mg/dl", (35, 1000), "fastingglucose glycemia", {"mmol/l": 18.016}
    ),
    "insulin": _define_quantity(
        "fasting insulin",
        "µIU/ml",
        (0, 1000),
        "fastinginsulin",
        {"mIU/l": 1, "mU/l": 1, "µU/ml": 1, "pmol/l": 1 / 6},
    ),
    "hba1c": _define_quantity("HbA1c", "%", (3, 19), "a1c"),
    "homa": _define_quantity("HOMA index", "", (0, 200), "homair homaindex"),
    "bilirubin": _define_quantity(
        "bilirubin", "mg/dl", (0, 40), "totalbilirubin", {"µmol/l": 1 / 17.1}
    ),
    "creatinine": _define_quantity("creatinine", "mg/dl", (0.1, 20), "", {"µmol/l": 1 / 88.42}),
    "cea": _define_quantity("CEA", "ng/ml", (0, 100_000), "", {"µg/l": 1}),
    "ca19_9": _define_quantity("CA 19-9", "U/ml", (0, 1_000_000), "", {"kU/l": 1, "arb'U/ml": 1}),
    "haemoglobin": _define_quantity(
        "haemoglobin", "g/dl", (3, 25), "hemoglobin hb hgb", _PROTEIN_FACTORS
    ),
    "red_cells": _define_quantity(
        "red cells", "10^12/l", (1, 10), "rbc", {"10^6/µl": 1, "M/µl": 1}
    ),
    "white_cells": _define_quantity("white cells", "10^9/l", (0, 200), "wbc", _CELL_COUNT_FACTORS),
    "neutrophils": _define_quantity("neutrophils", "10^9/l", (0, 40), "", _CELL_COUNT_FACTORS),
    "lymphocytes": _define_quantity("lymphocytes", "10^9/l", (0, 15), "", _CELL_COUNT_FACTORS),
    "monocytes": _define_quantity("monocytes", "10^9/l", (0, 4), "", _CELL_COUNT_FACTORS),
    "platelets": _define_quantity("platelets", "10^9/l", (1, 2000), "plt", _CELL_COUNT_FACTORS),
    "albumin": _define_quantity("albumin", "g/dl", (1, 7), "", _PROTEIN_FACTORS),
    "globulin": _define_quantity("globulin", "g/dl", (0.5, 9), "", _PROTEIN_FACTORS),
    "occult_blood": _define_boolean(
        "faecal occult blood", "fobt fecaloccultblood faecaloccultblood"
    ),
    "diagnosis_date": _define_date("diagnosis date", "dateofdiagnosis diagnosed"),
    "treatment_start": _define_date(
        "treatment start",
        "treatmentstartdate startoftreatment therapystart chemostart nacstart nactstart",
    ),
    "treatment_end": _define_date(
        "end of treatment before surgery", "treatmentenddate endoftreatment"
    ),
    "surgery_date": _define_date("surgery date", "dateofsurgery"),
    "neoadjuvant": _define_boolean("treatment before surgery", "neoadjuvanttreatment", "course"),
}

DATE_VARIABLES = frozenset(
    name for name, variable in VARIABLES.items() if variable.parser is _parse_iso_date
)


_VARIABLE_NAME_BY_ALIAS = {
    alias: name
    for name, variable in VARIABLES.items()
    for alias in (name.replace("_", ""), *variable.aliases.split())
}
# Any other qualifier on a tumor variable, as in "ER (surgery)", may change its meaning.
_NEUTRAL_QUALIFIER_PATTERN = re.compile(
    r"ihc|status|(core )?biopsy|core|baseline|clinical|nottingham|pre[- ]?treatment"
    r"|0/1|1/0|[01]-[34]\+?|\+/-|pos\w*/neg\w*|1 ?= ?pos\w*(, ?0 ?= ?neg\w*)?"
)
# A header may state its coding. A nonstandard coding is kept as the unit, so numbers are rejected.
_STANDARD_CODING_PATTERN = re.compile(
    r"0/1|1/0|y(es)?/no?|no?/y(es)?|pre/post|pos\w*/neg\w*"
    r"|((1 ?= ?(yes|pos\w*)|0 ?= ?(no|neg\w*|pre\w*))[,;/]? ?){1,2}"
)
_PERCENT_UNIT_PATTERN = re.compile(r"(%|percent(age)?)( of)?( positive| stained)?( cells| nuclei)?")
_HEADER_WITH_UNIT_PATTERN = re.compile(r"([^(\[]*)[(\[](.*)[)\]]")


def find_variable_name(header: str) -> str | None:
    return parse_variable_header(header)[0]


def parse_variable_header(header: str) -> tuple[str | None, str]:
    """Return the variable name and unit of a `header` such as "Ki-67 %" or "Glucose (mmol/L)"."""
    header = unicodedata.normalize("NFKC", header).strip()
    candidates = [(header, "%" if header.rstrip(")] ").endswith("%") else "")]
    if match := _HEADER_WITH_UNIT_PATTERN.fullmatch(header):
        qualifier = match[2].strip()
        candidates.append(
            (match[1], "%" if _PERCENT_UNIT_PATTERN.fullmatch(qualifier.lower()) else qualifier)
        )
    for text, unit in candidates:
        alias = "".join(filter(str.isalnum, text.lower()))
        base_alias = re.sub("(status|result|pct|percent|percentage|years)$", "", alias)
        if name := _VARIABLE_NAME_BY_ALIAS.get(alias) or _VARIABLE_NAME_BY_ALIAS.get(base_alias):
            if alias.endswith(("pct", "percent", "percentage")):
                return name, "%"
            variable = VARIABLES[name]
            if variable.scope != "tumour" or variable.convertible or unit == "%":
                is_coded = variable.limits == (0, 1) and _STANDARD_CODING_PATTERN.fullmatch(
                    unit.lower()
                )
                is_count = name == "positive_nodes" and unit.lower() in ("n", "count", "number")
                return name, "" if is_coded or is_count else unit
            if not unit or _NEUTRAL_QUALIFIER_PATTERN.fullmatch(unit.lower()):
                return name, ""
    return None, ""


def get_variable_label(name: str) -> str:
    return VARIABLES[name].label if name in VARIABLES else name


def is_tumor_variable(name: str) -> bool:
    return VARIABLES[name].scope in ("tumour", "surgical")
