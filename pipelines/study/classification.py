"""Series classification by site rules, then acquisition parameters, then description."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.instances import Frame
from pipelines.dicom.series import MASK_MODALITIES, DicomSeries, normalize_text
from pipelines.findings import Role
from pipelines.options import RoleRule
from pipelines.study import descriptions

_EXCLUDED_IMAGE_TYPES = {
    "a localiser": r"LOCALIZER|SCOUT|SURVEY",
    "a projection (MIP)": r".*MIP.*|PROJECTION IMAGE|PJN|MAX_IP|COLLAPSE",
    "a subtraction": r"SUB|SUBTRACT.*",
    "a reformat": r"REFORMATTED|MPR|CSA MPR.*",
    "a mosaic of slices": r"MOSAIC",
    "a screen capture": r"SCREEN ?SAVE",
    "an attenuation map": r"MRPET_UMAP.*|U?MU_?MAP|UMAP|AC_MAP",
    "a phase image": r"P|PHASE|PHASE[ _]MAP",
    "a computed map": r"SER|PE\d+|TTP|PEI|WI|WO|WASH.*|EADC|EXP|FA|COLFA|TENSOR.*|CALC_BVALUE"
    r"|(T1|T2|T2_STAR|B0|B1|R2_STAR|FIELD)[ _]?MAP|FAT_FRAC.*|FF|CAD",
}
_COMPLEX_IMAGE_TYPES = {"R", "I", "REAL", "IMAGINARY"}
_GE_COMPLEX_COMPONENTS: dict[int | None, str] = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_DIXON_IMAGE_TYPES = {
    "fat": {"F", "FAT"},
    "opposed": {"OP", "OPP_PHASE", "OUT_PHASE", "OUT_OF_PHASE"},
    "in-phase": {"IP", "IN_PHASE"},
    "water": {"W", "WATER"},
}
_ROLES_BY_WEIGHTING: dict[str | None, Role] = {"adc": "adc", "dwi": "dwi", "t2": "t2", "t1": "dce"}


class SeriesClassification(NamedTuple):
    # "dce" denotes a candidate phase; only a set with pre- and post-contrast phases keeps the role.
    role: Role
    reason: str
    # "water", "fat", "in-phase" or "opposed" for a Dixon acquisition.
    dixon_component: str | None = None
    is_rule_assigned: bool = False


@dataclass(frozen=True, eq=False)
class Subseries:
    """The frames of a series that share a classification. Most series have one subseries."""

    series: DicomSeries
    frames: Sequence[Frame]
    classification: SeriesClassification

    @property
    def attributes(self) -> DicomAttributes:
        return self.frames[0].attributes if self.frames else self.series.attributes

    @property
    def normalized_description(self) -> str:
        return normalize_text(self.series.description or self.attributes.get_string("ProtocolName"))


def classify_series(series: DicomSeries, rules: Sequence[RoleRule]) -> list[Subseries]:
    if series.modality in MASK_MODALITIES:
        return [Subseries(series, (), SeriesClassification("seg", "a segmentation"))]
    if series.modality not in ("MR", "PT") or not series.frames:
        modality = series.modality if series.modality.isalpha() else "unknown"
        reason = (
            f"modality {modality} is not used"
            if modality not in ("MR", "PT")
            else "holds no images"
        )
        return [Subseries(series, (), SeriesClassification("other", reason))]
    frames_by_type: dict[tuple[str, ...], list[Frame]] = {}
    for frame in series.frames:
        frames_by_type.setdefault(get_image_type(frame.attributes), []).append(frame)
    matching_rule = next((rule for rule in rules if rule.matches(series.description)), None)
    classifications = {
        frame_type: _classify_frames(series, frames, frame_type)
        for frame_type, frames in frames_by_type.items()
    }
    if matching_rule:
        # In a series with several image types, a rule does not apply to fat images and
        # subtractions.
        usable_types = [
            frame_type
            for frame_type, classification in classifications.items()
            if classification.role != "other"
        ]
        reason = f"pinned by the rule for {matching_rule.description!r}"
        for frame_type in usable_types or list(classifications):
            classifications[frame_type] = SeriesClassification(
                matching_rule.role,
                reason,
                classifications[frame_type].dixon_component,
                is_rule_assigned=True,
            )
    merged: dict[tuple[Role, str | None], tuple[SeriesClassification, list[Frame]]] = {}
    for frame_type, classification in classifications.items():
        merged.setdefault(
            (classification.role, classification.dixon_component), (classification, [])
        )[1].extend(frames_by_type[frame_type])
    return [Subseries(series, frames, classification) for classification, frames in merged.values()]


def classify_description(description: str) -> SeriesClassification:
    """Classify a series from `description` alone."""
    text = normalize_text(description)
    component = descriptions.parse_dixon_component(text)
    if category := descriptions.get_exclusion_category(text):
        return SeriesClassification("other", f"described as {category}")
    if component in ("fat", "opposed"):
        return SeriesClassification("other", f"described as a Dixon {component} image")
    weighting = descriptions.parse_weighting(text)
    if role := _ROLES_BY_WEIGHTING.get(weighting):
        return SeriesClassification(role, f"described as {str(weighting).upper()}", component)
    return SeriesClassification(
        "other", "described as a spin-echo T1" if weighting else "not recognised"
    )


def get_image_type(attributes: DicomAttributes) -> tuple[str, ...]:
    values = attributes.get_strings("FrameType") or attributes.get_strings("ImageType")
    if "ComplexImageComponent" in attributes:
        values += attributes.get_strings("ComplexImageComponent")
    if component := _GE_COMPLEX_COMPONENTS.get(attributes.get_int("GeComplexComponent")):
        values += (component,)
    return tuple(map(str.upper, values))


def get_b_value(attributes: DicomAttributes) -> float | None:
    """Return the b-value in s/mm² from the standard or private attribute, or Sequence Name."""
    value = attributes.get_float("DiffusionBValue", "SiemensBValue", "PhilipsBValue")
    if value is None and (
        match := re.search(r"_b(\d+)(?![\d_])", attributes.get_string("SequenceName"))
    ):
        value = float(match[1])
    if value is None and (match := re.match(r"b=(\d+)", attributes.get_string("ImageComments"))):
        value = float(match[1])
    # GE reuses this attribute for other values in non-diffusion sequences.
    if (
        value is None
        and "GeBValue" in attributes
        and "GR" not in attributes.get_strings("ScanningSequence")
    ):
        value = attributes.get_float("GeBValue") if _may_be_diffusion(attributes) else None
    if value is None:
        return None
    # GE may add 1e9, and Philips encodes zero as 0.001.
    value %= 1e9
    if has_scaled_gradient(attributes):
        return 5.0 * round(value * (get_ge_gradient_length(attributes) or 0) ** 2 / 5)
    return float(round(value))


def get_ge_gradient_length(attributes: DicomAttributes) -> float | None:
    if "GeBValue" not in attributes or "GeGradientX" not in attributes:
        return None
    return math.hypot(*(attributes.get_float(f"GeGradient{axis}") or 0 for axis in "XYZ"))


def has_scaled_gradient(attributes: DicomAttributes) -> bool:
    """Return whether the header states the series' maximum b-value and not the frame's.

    GE acquires lower b-values with a shorter gradient; b is proportional to its squared length.
    """
    return 0.03 < (get_ge_gradient_length(attributes) or 0) < 0.97


def get_echo_time(attributes: DicomAttributes) -> float | None:
    return attributes.get_float("EchoTime", "EffectiveEchoTime") or None


def is_inversion_recovery(subseries: Subseries) -> bool:
    inversion_time = subseries.attributes.get_float("InversionTime", "InversionTimes") or 0
    is_spectral = re.search("spair|spir", subseries.normalized_description)
    return bool(
        descriptions.STIR_PATTERN.search(subseries.normalized_description)
        or (80 < inversion_time < 350 and not is_spectral)
    )


def _get_b_values(frames: Sequence[Frame]) -> set[float]:
    return {get_b_value(frame.attributes) or 0 for frame in frames}


def _may_be_diffusion(attributes: DicomAttributes) -> bool:
    description_match = descriptions.DWI_PATTERN.search(
        normalize_text(attributes.get_string("SeriesDescription"))
    )
    return "EP" in attributes.get_strings("ScanningSequence") or bool(description_match)


def _classify_frames(
    series: DicomSeries, frames: Sequence[Frame], frame_type: tuple[str, ...]
) -> SeriesClassification:
    attributes = frames[0].attributes
    if (
        attributes.get_int("SamplesPerPixel") or 1
    ) > 1 or "RedPaletteColorLookupTableData" in attributes:
        return SeriesClassification("other", "a colour picture")
    if "SECONDARY" in frame_type and not attributes.get_floats("ImageOrientationPatient"):
        return SeriesClassification("other", "a derived picture with no place in the patient")
    for category, pattern in _EXCLUDED_IMAGE_TYPES.items():
        if any(re.fullmatch(pattern, value) for value in frame_type[2:]):
            return SeriesClassification("other", f"its image type says {category}")
    description = series.description or attributes.get_string("ProtocolName")
    text, description_classification = (
        normalize_text(description),
        classify_description(description),
    )
    if series.modality == "PT":
        return _classify_pet(attributes, text)
    if any("ADC" in re.split("[_ ]", value) for value in frame_type[2:]) and "eadc" not in text:
        return SeriesClassification("adc", "its image type says ADC")
    # Subtractions and maps copy their source's parameters and may have Image Type ORIGINAL.
    if descriptions.get_exclusion_category(text):
        return description_classification
    # The weighted images of a protocol named "DWI with ADC" have the same description.
    if (
        description_classification.role == "adc"
        and "TRACEW" not in frame_type
        and len(_get_b_values(frames)) < 2
    ):
        return description_classification
    if _COMPLEX_IMAGE_TYPES & {*frame_type[2:]}:
        return SeriesClassification("other", "its image type says a real or imaginary image")
    image_type_component = next(
        (
            name
            for name, type_values in _DIXON_IMAGE_TYPES.items()
            if type_values & {*frame_type[2:]}
        ),
        None,
    )
    component = image_type_component or descriptions.parse_dixon_component(text)
    if component in ("fat", "opposed"):
        return SeriesClassification("other", f"a Dixon {component} image")
    if "DIFFUSION" in frame_type or any(_get_b_values(frames)):
        return SeriesClassification("dwi", "diffusion-weighted")
    if description_classification.role in ("dwi", "adc"):
        return SeriesClassification("dwi", "described as DWI")
    return (_classify_parameters(attributes, text) or description_classification)._replace(
        dixon_component=component
    )


def _classify_parameters(attributes: DicomAttributes, text: str) -> SeriesClassification | None:
    repetition_time, echo_time_ms = (
        attributes.get_float("RepetitionTime"),
        get_echo_time(attributes),
    )
    sequence_types = {
        *attributes.get_strings("ScanningSequence"),
        attributes.get_string("EchoPulseSequence"),
    }
    if "EP" in sequence_types or attributes.get_string("EchoPlanarPulseSequence") == "YES":
        if get_b_value(attributes) is not None:
            return SeriesClassification("dwi", "echo-planar with a b-value")
        return SeriesClassification("other", "echo-planar with no b-value")
    if not repetition_time or not echo_time_ms:
        contrast = attributes.get_string("AcquisitionContrast")
        role = _ROLES_BY_WEIGHTING.get(contrast.lower())
        return (
            SeriesClassification(role, f"its acquisition contrast is {contrast}") if role else None
        )
    timing = f"TR {repetition_time:.4g} ms, TE {echo_time_ms:.3g} ms"
    inversion_time = attributes.get_float("InversionTime", "InversionTimes") or 0
    is_gradient_echo = bool(sequence_types & {"GR", "GRADIENT"})
    if echo_time_ms <= 15 and (
        repetition_time <= 60 or (is_gradient_echo and repetition_time <= 500)
    ):
        if re.search("trufi|fiesta|b ?[ft]fe|ciss", text):
            return SeriesClassification("other", f"a balanced steady-state sequence ({timing})")
        return SeriesClassification("dce", f"T1-weighted gradient echo ({timing})")
    if inversion_time > 1200 or descriptions.FLAIR_PATTERN.search(text):
        return SeriesClassification("other", f"fluid-suppressed ({timing})")
    if not is_gradient_echo or "SE" in sequence_types:
        if echo_time_ms >= 55 and repetition_time >= 500:
            return SeriesClassification("t2", f"T2-weighted spin echo ({timing})")
        if (
            echo_time_ms >= 25
            and repetition_time >= 1500
            and descriptions.parse_weighting(text) == "t2"
        ):
            return SeriesClassification("t2", f"described as T2 or STIR ({timing})")
        if echo_time_ms >= 25 and repetition_time >= 1500 and 80 < inversion_time < 350:
            return SeriesClassification("t2", f"STIR ({timing})")
    return SeriesClassification("other", f"neither a T2 nor a fast T1 gradient echo ({timing})")


def _classify_pet(attributes: DicomAttributes, text: str) -> SeriesClassification:
    if category := descriptions.get_exclusion_category(re.sub("mrac", "", text)):
        return SeriesClassification("other", f"described as {category}")
    if (
        "REPROJECTION" in attributes.get_strings("SeriesType")
        or attributes.get_string("Units") == "1CM"
    ):
        return SeriesClassification("other", "a projection or an attenuation map")
    corrections = attributes.get_strings("CorrectedImage")
    if "ATTN" in corrections or attributes.get_string("AttenuationCorrected") == "YES":
        return SeriesClassification("pet", "attenuation-corrected PET")
    is_described_as_corrected = re.search(
        r"\b(ct|mr|m)?ac\b", text
    ) and not descriptions.UNCORRECTED_PET_PATTERN.search(text)
    if is_described_as_corrected and not corrections:
        return SeriesClassification("pet", "described as attenuation-corrected PET")
    return SeriesClassification("other", "PET with no attenuation correction")
