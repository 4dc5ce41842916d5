"""Parsing of the result status and the value of an OBX segment."""

from models.clinical.values import parse_clinical_value, strip_annotations
from models.clinical.variables import VARIABLES
from models.errors import ClinicalError
from node.clinical.values import ResultStatus
from node.hl7.codes import ANSWER_CODES
from node.hl7.parser import Hl7Segment

# HL7 table 0085. None means that the test is ordered or in progress.
_STATUS_BY_CODE: dict[str, ResultStatus | None] = {
    **dict.fromkeys(("F", "U", "V"), "final"),
    **dict.fromkeys(("C", "A", "B"), "corrected"),
    **dict.fromkeys(("P", "R", "S"), "preliminary"),
    **dict.fromkeys(("D", "W", "X"), "withdrawn"),
    **dict.fromkeys(("I", "N", "O"), None),
    "M": "corrected-preliminary",
}
# The codes that have another meaning in OBR-25 (table 0123) than in OBX-11.
_CODE_BY_REPORT_CODE = {"A": "P", "S": "I", "Y": "N", "Z": "N", "": "F"}
_CORRECTED_STATUSES: dict[ResultStatus | None, ResultStatus] = {
    "final": "corrected",
    "preliminary": "corrected-preliminary",
}


def is_corrected_report(obr: Hl7Segment) -> bool:
    return obr.get_string(25).upper() in ("C", "M")


def parse_result_status(obx: Hl7Segment, obr: Hl7Segment) -> ResultStatus | None:
    """Return the status of `obx` in the report `obr`, or None if it has no result yet."""
    report_code = obr.get_string(25).upper()
    code = obx.get_string(11).upper() or _CODE_BY_REPORT_CODE.get(report_code, report_code)
    if report_code == "X" or (code == "I" and is_corrected_report(obr)):
        return "withdrawn"
    if code == "U" and not obx.get_components(5):
        return "confirmed"
    if code not in _STATUS_BY_CODE:
        raise ClinicalError("the result status in OBX-11 is not defined by HL7")
    status = _STATUS_BY_CODE[code]
    return _CORRECTED_STATUSES.get(status, status) if is_corrected_report(obr) else status


def parse_observation_value(name: str, obx: Hl7Segment) -> float | str | None:
    """Parse OBX-5 as variable `name`. Return None if it denotes an unknown value."""
    value_type = obx.get_string(2)
    if value_type in ("CE", "CWE", "CNE"):
        text = _get_coded_answer(obx)
    else:
        text = ("" if value_type == "SN" else " ").join(obx.get_components(5)).removeprefix("=")
    unit = obx.get_string(6) or obx.get_string(6, 2)
    if VARIABLES[name].convertible and not strip_annotations(unit) and text[-1:].isdigit():
        raise ClinicalError("OBX-6 gives no unit")
    return parse_clinical_value(name, text, "hl7", unit)


def _get_coded_answer(obx: Hl7Segment) -> str:
    if obx.count_repetitions(5) > 1:
        raise ClinicalError("expected one result, not several")
    code = obx.get_string(5)
    # The display text, the alternate display text and the original text.
    texts = (obx.get_string(5, component) for component in (2, 5, 9))
    if text := ANSWER_CODES.get(code) or next(filter(None, texts), ""):
        return text
    if obx.get_string(5, 3) in ("SCT", "LN", "CAPECC"):
        raise ClinicalError("the coded result has no text in OBX-5.2")
    return code
