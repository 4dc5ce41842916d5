"""Classification of segments and ROIs as tumor, from their codes and labels."""

import re

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.series import normalize_text
from pipelines.study.descriptions import compile_word_pattern

# Neoplasm, primary, secondary and malignant, in SNOMED CT and NCIt.
_NEOPLASM_CODES = {"108369006", "86049000", "14799000", "367651003", "C3262", "C9305"}
# Mass, lesion and nodule.
_LESION_CODES = {
    *("4147007", "52988006", "27925004", "M-03000", "M-01100", "M-03010", "C3824", "C113842")
}
_SNOMED_RT_NEOPLASM_PATTERN = re.compile(r"M-[89][0-9A-F]{4}")
_TUMOR_PATTERN = compile_word_pattern(
    r"tumou?r(s|e|en|al)?|tumeur|neoplas\w*|cancer\w*|\w*carcinom\w*|\w*karzinom|sarcoma|malignan\w*"
    r"|mass|masa|masse|lesions?|lesione|lesao|la[e]?sion|laesie|nodule|gtv\w*|dcis|idc|ilc|nme|ftv"
    r"|опухол\w*|[腫肿][瘍瘤]|病[変变灶]"
)
_NON_TUMOR_PATTERN = compile_word_pattern(
    r"non ?(tumou?r\w*|lesion\w*|cancer\w*)|no (tumou?r|lesion)|normal|healthy|background|benign"
    r"|peri ?(tumou?r\w*|lesion\w*)|(tumou?r|lesion) (bed|margin|ring|rim|shell)|necro\w*|o?edema"
    r"|cysts?|clip|marker|lymph\w*|nodes?|gtvl?n\w*|contralateral|fibroadenoma"
    # Radiotherapy volumes that are nodal, or derived from the tumor by a margin or a subtraction.
    r"|gtv ?\d* (n|ln|nodal)|[cpi]tv[a-z]?|gtv\w* ?\+ ?\d\w*|gtv\w* \d+ ?[cm]m"
    r"|gtv(.* )?(ring|margin|shell|rim|exp\w*)|minus|isodose"
)
# Default labels and code meanings of segmentation tools.
_GENERIC_LABEL_PATTERN = re.compile(
    r"|tissue|anatomical structure|morphologically (altered|abnormal) structure|unknown|other"
    r"|segment\w*( \d+)?|region( of interest)?|roi|voi|label( \d+)?|unspecified"
    r"|(roi|voi|contour|structure) ?\d+"
)
_ORGAN_LABEL_PATTERN = re.compile(
    r"((l|r|lt|rt|left|right) )?(body|external|skin|breasts?|heart|lungs?|liver|chest ?wall|rectum"
    r"|mesorectum|bladder|bowel|prostate|couch|table)( (l|r|lt|rt|left|right))?"
)
# As in "Lungs-GTV": TG-263's notation for an organ without the tumor.
_SUBTRACTION_PATTERN = re.compile(r"(.+?) ?- ?gtv\w*", re.IGNORECASE)
# Some exporters give every ROI the RT ROI Interpreted Type ORGAN.
_POSSIBLE_TUMOR_ROI_TYPES = ("", "GTV", "ORGAN", "NONE", "UNDEFINED")
_PROGNODE_LABEL_PATTERN = re.compile(
    r"(?:Lesion|Low-confidence finding) ([1-9]\d{0,3}), (?:(?:left |right )?breast|rectum)"
)
_SEED_LABEL_PATTERN = compile_word_pattern(r"rough|seed|box|bbox|refine\w*")


def is_tumor_segment(segment: DicomAttributes, series_description: str = "") -> bool:
    """Classify `segment` by its property type code, then by its label."""
    roi_type = segment.get_string("RTROIInterpretedType").upper()
    if roi_type not in _POSSIBLE_TUMOR_ROI_TYPES:
        return False
    code = segment.get_first_item("SegmentedPropertyTypeCodeSequence")
    code_value, code_meaning = (
        code.get_string("CodeValue"),
        normalize_text(code.get_string("CodeMeaning")),
    )
    if is_coded_as_neoplasm(segment) or code_value in _LESION_CODES:
        return True
    if not _GENERIC_LABEL_PATTERN.fullmatch(code_meaning):
        return has_tumor_keyword(code_meaning)
    label = segment.get_string("SegmentLabel")
    if _is_non_tumor_label(label):
        return False
    # In a structure set, a box is a planning aid unless its name says tumor.
    is_seed = is_seed_segment(segment) and "ROINumber" not in segment
    if roi_type == "GTV" or is_tumor_label(label) or is_seed:
        return True
    category = " ".join(segment.get_code_meanings("SegmentedPropertyCategoryCodeSequence")).lower()
    fallback_texts = (segment.get_string("SegmentDescription"), series_description)
    return is_generic_label(label) and (
        category.startswith("morphologically") or any(map(has_tumor_keyword, fallback_texts))
    )


def is_tumor_label(label: str) -> bool:
    is_named_tumor = has_tumor_keyword(label) or parse_lesion_number(label) is not None
    return is_named_tumor and not _is_non_tumor_label(label)


def is_generic_label(label: str) -> bool:
    return bool(_GENERIC_LABEL_PATTERN.fullmatch(normalize_text(label)))


def _is_non_tumor_label(label: str) -> bool:
    subtraction = _SUBTRACTION_PATTERN.fullmatch(label)
    organ_text = normalize_text(subtraction[1] if subtraction else label)
    return bool(
        _NON_TUMOR_PATTERN.search(normalize_text(label))
        or _ORGAN_LABEL_PATTERN.fullmatch(organ_text)
    )


def has_tumor_keyword(text: str) -> bool:
    text = normalize_text(text)
    return bool(_TUMOR_PATTERN.search(text)) and not _NON_TUMOR_PATTERN.search(text)


def is_ambiguous_segment(segment: DicomAttributes) -> bool:
    """Return whether the author of non-tumor `segment` may have intended it as tumor."""
    label = normalize_text(segment.get_string("SegmentLabel"))
    code_meaning = normalize_text(
        " ".join(segment.get_code_meanings("SegmentedPropertyTypeCodeSequence"))
    )
    is_target_volume = segment.get_string("RTROIInterpretedType").upper() in ("CTV", "PTV")
    return (
        is_target_volume
        or has_tumor_keyword(label)
        or all(map(_GENERIC_LABEL_PATTERN.fullmatch, (label, code_meaning)))
    )


def is_seed_segment(segment: DicomAttributes) -> bool:
    return bool(_SEED_LABEL_PATTERN.search(normalize_text(segment.get_string("SegmentLabel"))))


def is_coded_as_neoplasm(segment: DicomAttributes) -> bool:
    code_value = segment.get_first_item("SegmentedPropertyTypeCodeSequence").get_string("CodeValue")
    return code_value in _NEOPLASM_CODES or bool(_SNOMED_RT_NEOPLASM_PATTERN.fullmatch(code_value))


def parse_lesion_number(label: str) -> int | None:
    """Return the lesion number in `label`, if Prognode wrote that label."""
    match = _PROGNODE_LABEL_PATTERN.match(label)
    return int(match[1]) if match else None
