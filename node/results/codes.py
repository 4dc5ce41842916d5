"""The coded concepts of the SEG and the SR."""

import hashlib

from pydicom.sr.coding import Code

from pipelines.catalog import BREAST_MRI, BREAST_PET_MRI, PipelineName, get_organ
from pipelines.findings import Findings, Lesion
from pipelines.measurements.quantities import ADC_UNIT, QUANTITIES

PRIVATE_CODING_SCHEME = "99PROGNODE"
MAX_CODE_MEANING_LENGTH = 64

# OHIF crashes on the general title, 126000, when groups reference only a SEG.
ONCOLOGY_REPORT = Code("126001", "DCM", "Oncology Measurement Report")
DOCUMENT_TITLES: dict[PipelineName | None, Code] = {
    BREAST_MRI.name: Code("126002", "DCM", "Dynamic Contrast MR Measurement Report"),
    BREAST_PET_MRI.name: Code("126003", "DCM", "PET Measurement Report"),
}
MRI_PROCEDURE = Code("25056-3", "LN", "MRI unspecified body region")
ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
LATERALITY_CODES = {
    "left": Code("7771000", "SCT", "Left"),
    "right": Code("24028007", "SCT", "Right"),
}

STANDARD_QUANTITIES = {
    "volume_ml": ("118565006", "SCT"),
    "in_plane_diameter_mm": ("103339001", "SCT"),
    "length_mm": ("410668003", "SCT"),
    "nipple_distance_mm": ("121242", "DCM"),
    "skin_distance_mm": ("121243", "DCM"),
    "chest_wall_distance_mm": ("121244", "DCM"),
    "mtv_ml": ("126032", "DCM"),
    "tlg_g": ("126033", "DCM"),
    "mean_transit_s": ("113052", "DCM"),
}
DERIVATION = Code("121401", "DCM", "Derivation")
_MEAN = Code("373098007", "SCT", "Mean")
# These are sent under their private code, as in 0.1.0, and also as a standard concept and its
# derivation. A viewer may hide the derivation, so the concept's meaning repeats it.
DERIVED_QUANTITIES = {
    "adc_mean": (Code("113041", "DCM", "Apparent Diffusion Coefficient (mean)"), _MEAN),
    "suv_mean": (Code("126401", "DCM", "SUVbw (mean)"), _MEAN),
    "suv_max": (Code("126401", "DCM", "SUVbw (maximum)"), Code("56851009", "SCT", "Maximum")),
    "suv_min": (Code("126401", "DCM", "SUVbw (minimum)"), Code("255605001", "SCT", "Minimum")),
    "suv_peak": (
        Code("126401", "DCM", "SUVbw (peak)"),
        Code("126031", "DCM", "Peak Value Within ROI"),
    ),
}

LESION_TYPE = Code("lesion-type", PRIVATE_CODING_SCHEME, "Lesion type")
MASS = Code("4147007", "SCT", "Mass")
CLOCKFACE = Code("111014", "DCM", "Clockface or region")
CENTRAL_REGION = Code("129786000", "SCT", "Central region of breast")
# CID 6019, from 1 to 12 o'clock.
_CLOCK_CODE_VALUES = (
    *("129772004", "129773009", "129774003", "129775002", "129776001", "129777005"),
    *("129778000", "129779008", "129780006", "129781005", "129782003", "129783008"),
)
QUADRANT = Code("111048", "DCM", "Quadrant location")
QUADRANT_CODES = {
    "upper outer": Code("76365002", "SCT", "Upper outer quadrant of breast"),
    "upper inner": Code("77831004", "SCT", "Upper inner quadrant of breast"),
    "lower outer": Code("33564002", "SCT", "Lower outer quadrant of breast"),
    "lower inner": Code("19100000", "SCT", "Lower inner quadrant of breast"),
}
DEPTH = Code("111020", "DCM", "Depth")
DEPTH_CODES = {
    "anterior": Code("255549009", "SCT", "Anterior"),
    "middle": Code("C25569", "NCIt", "Middle"),
    "posterior": Code("255551008", "SCT", "Posterior"),
}
INITIAL_PHASE = Code("RID49530", "RADLEX", "Early phase wash-in")
DELAYED_PHASE = Code("RID11081", "RADLEX", "Delayed phase")
DELAYED_PHASE_CODES = {
    "persistent": Code("RID34331", "RADLEX", "Persistent delayed phase"),
    "plateau": Code("RID34332", "RADLEX", "Plateau delayed phase"),
    "washout": Code("RID34333", "RADLEX", "Washout delayed phase"),
}
BREAST_COMPOSITION = Code("129715009", "SCT", "Breast composition")
FGT_CODES = {
    "almost entirely fat": Code("129716005", "SCT", "Almost entirely fat"),
    "scattered": Code("129717001", "SCT", "Scattered fibroglandular densities"),
    "heterogeneous": Code("129718006", "SCT", "Heterogeneously dense"),
    "extreme": Code("129719003", "SCT", "Extremely dense"),
}
RESPONSE_METHOD = Code("112021", "DCM", "Response Evaluation Method")
RECIST_1_1 = Code("126081", "DCM", "RECIST 1.1")
CURRENT_RESPONSE = Code("112048", "DCM", "Current Response")
RESPONSE_CODES = {
    "complete-response": Code("112041", "DCM", "Target Lesion Complete Response"),
    "partial-response": Code("112042", "DCM", "Target Lesion Partial Response"),
    "progression": Code("112043", "DCM", "Target Lesion Progressive Disease"),
    "stable": Code("112044", "DCM", "Target Lesion Stable Disease"),
}
IMAGING_REPORT = Code("18748-4", "LN", "Diagnostic Imaging Report")

UCUM_UNITS = {
    "": "1",
    ADC_UNIT: "10-6.mm2/s",
    "g/ml": "g/ml{SUVbw}",
    "mm²": "mm2",
    "ml/100 ml": "ml/(100.ml)",
    "ml/100 ml/min": "ml/(100.ml)/min",
}


def create_private_code(value: str, meaning: str) -> Code:
    """Create a private code, truncating `value` and `meaning` to their VR limits."""
    if len(value) > 16 or not value.isascii():
        hash_suffix = hashlib.sha256(value.encode()).hexdigest()[:4]
        value = f"{value.encode('ascii', 'ignore').decode()[:11]}-{hash_suffix}"
    meaning = " ".join(meaning.replace("\\", "/").split())
    if len(meaning.encode()) > MAX_CODE_MEANING_LENGTH:
        meaning = meaning.encode()[: MAX_CODE_MEANING_LENGTH - 3].decode(errors="ignore") + "..."
    return Code(value, PRIVATE_CODING_SCHEME, meaning)


def get_quantity_code(name: str) -> Code:
    label = QUANTITIES[name].label
    if name in STANDARD_QUANTITIES:
        return Code(*STANDARD_QUANTITIES[name], label)
    return create_private_code(name, label)


def get_clock_code(hour: int) -> Code:
    return Code(_CLOCK_CODE_VALUES[hour - 1], "SCT", f"{hour} o'clock position")


def get_unit_code(display_unit: str) -> Code:
    code = UCUM_UNITS.get(display_unit, display_unit)
    return Code(code, "UCUM", "no units" if code == "1" else code)


def get_organ_code(findings: Findings) -> Code:
    if get_organ(findings.pipeline) == "rectum":
        return Code("34402009", "SCT", "Rectum")
    return Code("76752008", "SCT", "Breast")


def get_finding_code(lesion: Lesion) -> Code:
    """Return Neoplasm for a manually segmented `lesion`, and Lesion otherwise."""
    if lesion.source == "seg":
        return Code("108369006", "SCT", "Neoplasm")
    return Code("52988006", "SCT", "Lesion")
