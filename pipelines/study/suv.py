"""Conversion factors from rescaled PET values to body-weight SUV."""

import math
import re

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.series import normalize_text
from pipelines.errors import NotAssessedError
from pipelines.study.model import PetTracer
from pipelines.study.uptake_time import compute_uptake_seconds

# Enhanced PET encodes its unit in the Real World Value Mapping Sequence.
_UNITS_BY_CODE = {"Bq/ml": "BQML", "g/ml{SUVbw}": "GML", "{SUVbw}g/ml": "GML"}
# SNOMED CT, SNOMED RT and UMLS.
_FDG_CODES = {"35321007", "C-B1031", "C0046056"}
_FDG_PATTERN = re.compile(r"(?<![a-z])f?fdg(?![a-z])|fl\w+ ?(2 )?des?oxy ?(d )?gl[uy][ck]os")


def compute_suv_factor(attributes: DicomAttributes) -> float:
    """Return the SUVbw factor; raise `NotAssessedError` if an input is missing or invalid."""
    units = attributes.get_string("Units").upper() or _UNITS_BY_CODE.get(
        get_unit_code(attributes), ""
    )
    if units == "BQML":
        return _compute_activity_factor(attributes)
    if units == "GML":
        return (
            1.0
            if attributes.get_string("SUVType") in ("", "BW")
            else _get_weight_kg(attributes) / _compute_lean_mass_kg(attributes)
        )
    if units == "CM2ML":
        surface_area_m2 = (
            0.007184 * _get_height_cm(attributes) ** 0.725 * _get_weight_kg(attributes) ** 0.425
        )
        return _get_weight_kg(attributes) * 1000 / (surface_area_m2 * 1e4)
    if units == "CNTS":
        if (factor := attributes.get_float("PhilipsSuvFactor") or 0) > 0:
            return factor
        if (factor := attributes.get_float("PhilipsActivityFactor") or 0) > 0:
            return factor * _compute_activity_factor(attributes)
        raise NotAssessedError("its values are counts, with no factor to activity or SUV")
    units_label = units if units.isalnum() else "not stated"
    raise NotAssessedError(f"its units ({units_label}) cannot be turned into SUV")


def read_tracer(attributes: DicomAttributes) -> PetTracer:
    """Read the radiopharmaceutical. It is FDG only if every name that the header gives says so."""
    information = attributes.get_first_item("RadiopharmaceuticalInformationSequence")
    code = information.get_first_item("RadiopharmaceuticalCodeSequence")
    coded_name = code.get_string("CodeMeaning")
    if code.get_string("CodeValue") in _FDG_CODES:
        coded_name = "Fluorodeoxyglucose"
    names = [
        " ".join(name.replace("^", " ").split())
        for name in (coded_name, information.get_string("Radiopharmaceutical"))
        if normalize_text(name) not in ("", "solution", "unknown", "other")
    ]
    if other_names := [name for name in names if not _FDG_PATTERN.search(normalize_text(name))]:
        return PetTracer(other_names[0])
    if names or _FDG_PATTERN.search(normalize_text(attributes.get_string("SeriesDescription"))):
        return PetTracer("FDG", is_fdg=True)
    return PetTracer()


def get_unit_code(attributes: DicomAttributes) -> str:
    mapping = attributes.get_first_item("RealWorldValueMappingSequence")
    return mapping.get_first_item("MeasurementUnitsCodeSequence").get_string("CodeValue")


def _require_positive_float(attributes: DicomAttributes, keyword: str, label: str) -> float:
    value = attributes.get_float(keyword)
    if value is None or value <= 0:
        raise NotAssessedError(f"{label} is missing")
    return value


def _get_weight_kg(attributes: DicomAttributes) -> float:
    weight = _require_positive_float(attributes, "PatientWeight", "the patient's weight")
    weight = weight / 1000 if weight > 1000 else weight
    if not 1 < weight < 500:
        raise NotAssessedError("the patient's weight is not plausible")
    return weight


def _get_height_cm(attributes: DicomAttributes) -> float:
    size = _require_positive_float(attributes, "PatientSize", "the patient's height")
    return size * 100 if size < 3 else size


def _compute_lean_mass_kg(attributes: DicomAttributes) -> float:
    """Return the lean or ideal body mass that the scanner used for normalization."""
    weight, height = _get_weight_kg(attributes), _get_height_cm(attributes)
    squared_ratio, bmi = (weight / height) ** 2, weight / (height / 100) ** 2
    female_james = 1.07 * weight - 148 * squared_ratio
    formulas = {
        "LBM": (1.10 * weight - 120 * squared_ratio, female_james),
        "LBMJAMES128": (1.10 * weight - 128 * squared_ratio, female_james),
        "LBMJANMA": (9270 * weight / (6680 + 216 * bmi), 9270 * weight / (8780 + 244 * bmi)),
        "IBW": (48 + 1.06 * (height - 152), 45.5 + 0.91 * (height - 152)),
    }
    if attributes.get_string("SUVType") not in formulas:
        raise NotAssessedError("its SUV type does not go with units of g/ml")
    male_mass, female_mass = formulas[attributes.get_string("SUVType")]
    mass = {"M": male_mass, "F": female_mass, "O": (male_mass + female_mass) / 2}.get(
        attributes.get_string("PatientSex")
    )
    if mass is None or mass <= 0:
        raise NotAssessedError("the patient's sex or size does not give a lean or ideal mass")
    return mass


def _compute_activity_factor(attributes: DicomAttributes) -> float:
    radiopharmaceutical = attributes.get_first_item("RadiopharmaceuticalInformationSequence")
    dose = _require_positive_float(
        radiopharmaceutical, "RadionuclideTotalDose", "the injected dose"
    )
    dose = dose * 1e6 if dose < 1e4 else dose
    uncorrected_factor = _get_weight_kg(attributes) * 1000 / dose
    if attributes.get_string("DecayCorrection") == "ADMIN":
        return uncorrected_factor
    decay_constant = math.log(2) / _require_positive_float(
        radiopharmaceutical, "RadionuclideHalfLife", "the half-life"
    )
    return uncorrected_factor * math.exp(
        decay_constant * compute_uptake_seconds(attributes, radiopharmaceutical, decay_constant)
    )
