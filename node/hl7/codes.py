"""Built-in LOINC observation codes and coded answers."""

_LOINC_CODES_BY_VARIABLE = {
    "er": "16112-5 40556-3 85337-4 14228-1 85329-1",
    "pr": "16113-3 40557-1 85339-0 14230-7 85325-9",
    "her2": "48676-1 18474-7 85319-2",
    "her2_ish": "31150-6 85318-4",
    "ki67": "29593-1 85330-9",
    "grade": "44648-4",
    "ct": "21905-5",
    "cn": "21906-3",
    "stage": "21908-9",
    "pathology_size_mm": "33728-7",
    "positive_nodes": "21893-3",
    "bmi": "39156-5",
    "glucose": "1558-6 14771-0",
    "insulin": "27873-9",
    "hba1c": "4548-4",
    "homa": "47214-2",
    "bilirubin": "1975-2 14631-6",
    "creatinine": "2160-0 14682-9",
    "cea": "2039-6",
    "ca19_9": "24108-3",
    "haemoglobin": "718-7",
    "red_cells": "789-8",
    "white_cells": "6690-2",
    "neutrophils": "751-8",
    "lymphocytes": "731-0",
    "monocytes": "742-7",
    "platelets": "777-3",
    "albumin": "1751-7",
    "globulin": "2336-6 10834-0",
    "occult_blood": "2335-8",
}
LOINC_VARIABLES = {
    code: name for name, codes in _LOINC_CODES_BY_VARIABLE.items() for code in codes.split()
}

# Radiology and biopsy reports also use this code, so it applies only to resection reports.
TUMOR_SIZE_CODE = "33728-7"

# The observation that gives the laterality of the other observations in its report.
LATERALITY_CODE = "20228-3"

# SNOMED CT and LOINC answer codes, for coded results without display text.
ANSWER_CODES = {
    "10828004": "positive",
    "LA6576-8": "positive",
    "260385009": "negative",
    "LA6577-6": "negative",
    "42425007": "equivocal",
    "LA11885-3": "equivocal",
    "82334004": "indeterminate",
    "LA11884-6": "indeterminate",
}
