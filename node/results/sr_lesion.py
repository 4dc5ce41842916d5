"""The identity, descriptors and numbers in a lesion's measurement group."""

from collections.abc import Iterator

from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import SegmentationStorage

from node.results import codes
from node.results.sr_content import (
    CONTAINS,
    HAS_CONCEPT_MOD,
    HAS_OBS_CONTEXT,
    add_laterality,
    build_code_item,
    build_item,
    build_num_item,
    build_sop_reference,
)
from node.text import LESION_TYPE_LABELS, format_lesion_name, get_lesion_measurements
from pipelines.findings import Findings, Lesion, LesionPrediction
from pipelines.measurements.quantities import QUANTITIES


def iter_identity_items(
    findings: Findings, lesion: Lesion, seg_uid: str, segment_number: int, source_series_uid: str
) -> Iterator[Dataset]:
    """Yield the tracking identifiers, finding, segment and site of `lesion` (TID 1411)."""
    name = Code("112039", "DCM", "Tracking Identifier")
    # Tree views hide laterality, so the tracking identifier includes it too.
    yield build_item("TEXT", name, HAS_OBS_CONTEXT, TextValue=format_lesion_name(findings, lesion))
    name = Code("112040", "DCM", "Tracking Unique Identifier")
    yield build_item("UIDREF", name, HAS_OBS_CONTEXT, UID=lesion.tracking_uid)
    yield build_code_item(Code("121071", "DCM", "Finding"), codes.get_finding_code(lesion))
    name = Code("121191", "DCM", "Referenced Segment")
    segment = build_sop_reference(
        SegmentationStorage, seg_uid, ReferencedSegmentNumber=segment_number
    )
    yield build_item("IMAGE", name, CONTAINS, ReferencedSOPSequence=[segment])
    name = Code("121232", "DCM", "Source Series for Segmentation")
    yield build_item("UIDREF", name, CONTAINS, UID=source_series_uid)
    name = Code("363698007", "SCT", "Finding Site")
    site = build_code_item(name, codes.get_organ_code(findings), HAS_CONCEPT_MOD)
    yield add_laterality(site, lesion.side)


def iter_descriptor_items(lesion: Lesion) -> Iterator[Dataset]:
    """Yield the BI-RADS descriptors of `lesion` as codes."""
    if lesion_type := lesion.lesion_type:
        value = codes.create_private_code(lesion_type, LESION_TYPE_LABELS[lesion_type].capitalize())
        yield build_code_item(codes.LESION_TYPE, codes.MASS if lesion_type == "mass" else value)
    if lesion.clock_position:
        yield build_code_item(codes.CLOCKFACE, codes.get_clock_code(lesion.clock_position))
    elif lesion.quadrant == "central":
        yield build_code_item(codes.CLOCKFACE, codes.CENTRAL_REGION)
    for quadrant in lesion.quadrants:
        yield build_code_item(codes.QUADRANT, codes.QUADRANT_CODES[quadrant])
    if lesion.depth:
        yield build_code_item(codes.DEPTH, codes.DEPTH_CODES[lesion.depth])
    if phase := lesion.initial_phase:
        value = codes.create_private_code(f"initial-{phase}", phase.capitalize())
        yield build_code_item(codes.INITIAL_PHASE, value)
    if lesion.delayed_phase:
        yield build_code_item(codes.DELAYED_PHASE, codes.DELAYED_PHASE_CODES[lesion.delayed_phase])


def iter_measurement_items(findings: Findings, lesion: Lesion) -> Iterator[Dataset]:
    """Yield the measurements of `lesion`, their changes, and its predictions."""
    for name, value in get_lesion_measurements(lesion).items():
        value, unit = round(value, QUANTITIES[name].decimals), QUANTITIES[name].unit
        segmenter = findings.get_segmenter(lesion) if name == "volume_ml" else None
        algorithm = segmenter and _build_algorithm_items(segmenter.name, segmenter.version)
        yield build_num_item(codes.get_quantity_code(name), value, unit, algorithm or ())
        if name in codes.DERIVED_QUANTITIES:
            concept, derivation = codes.DERIVED_QUANTITIES[name]
            modifier = build_code_item(codes.DERIVATION, derivation, HAS_CONCEPT_MOD)
            yield build_num_item(concept, value, unit, [modifier])
    for change in findings.comparison.lesions if findings.comparison else ():
        for name, values in change.changes.items():
            if change.number == lesion.number and values.percent is not None:
                code = codes.create_private_code(
                    f"d-{name}", f"{QUANTITIES[name].label}, change since baseline"
                )
                yield build_num_item(code, round(values.percent), "%")
    for prediction in findings.predictions:
        if prediction.lesion == lesion.number or (
            not prediction.lesion and lesion is findings.key_lesion
        ):
            yield from _iter_prediction_items(prediction)


def _iter_prediction_items(prediction: LesionPrediction) -> Iterator[Dataset]:
    if prediction.probability is None:
        return
    model, subtype = prediction.model, prediction.subtype
    base_rate = subtype.base_rate if subtype else prediction.base_rate
    low, high = prediction.interval or (None, None)
    algorithm = _build_algorithm_items(model, prediction.version or "none")
    for prefix, label, value, modifiers in (
        ("b", f"Base rate{f' in {subtype.name}' if subtype else ''} for {model}", base_rate, ()),
        ("p", f"Probability by model {model}", prediction.probability, algorithm),
        ("l", f"Lower 95% limit by model {model}", low, ()),
        ("u", f"Upper 95% limit by model {model}", high, ()),
    ):
        if value is not None:
            code = codes.create_private_code(f"{prefix}-{model}", label)
            yield build_num_item(code, round(100 * value, 1), "%", modifiers)
    if subtype and not subtype.has_shown_skill:
        yield build_code_item(
            codes.create_private_code(f"s-{model}", f"Skill of model {model}"),
            codes.create_private_code("no-skill", "None shown in this subtype"),
        )


def _build_algorithm_items(name: str, version: str) -> list[Dataset]:
    return [
        build_item("TEXT", Code(code, "DCM", meaning), HAS_CONCEPT_MOD, TextValue=text)
        for code, meaning, text in (
            ("111001", "Algorithm Name", name),
            ("111003", "Algorithm Version", version),
        )
    ]
