"""Classification of the examined body part from DICOM attributes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipelines.catalog import RECTAL_MRI
from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.series import normalize_text
from pipelines.options import BodyPartRule
from pipelines.study.descriptions import compile_word_pattern
from pipelines.study.model import Anatomy

_ORGAN_KEYWORDS = {
    "breast": r"\w*breast\w*|breas|brst|mamm(a|ae|o|ar|ella|elle)\w*|mamas?|mamari\w*|mamografi\w*"
    r"|seins?|senos?|brust|borst\w*|brost\w*|bryst\w*|piersi|meme|prsu|eml[oő]\w*|rinta\w*"
    r"|\w*молочн\w*|\w*μαστ\w*|乳[腺房癌]|유방",
    "rectum": r"rect(um|al|ale|o|ocarcinom\w*)|rekt(um\w*|al\w*)|rett(o|ale)|ret(o|al)|anorectal"
    r"|mesorect\w*|endeldarm|odbytnic\w*|прям\w* кишк\w*|直[腸肠]|직장",
    "prostate": r"prosta+t\w*|\w*простат\w*|предстат\w*|前[立列]腺|전립선",
    "head": r"brain|head(?! first)|headneck|neuro\w*|skull|crani\w*|crane|cerebr\w*|cerveau|hirn"
    r"|gehirn|kopf|scha?e?del|hersen\w*|encefal\w*|encephal\w*|orbits?|pituitary|neck|hals"
    r"|мозг\w*|[脳脑]|頭部",
    "liver": r"liver|hepat\w*|leber|lever|foie|higado|figado|fegato|mrcp|печен\w*|肝",
    "abdomen": r"abdom\w*|abd|pancrea\w*|kidneys?|renal|nieren?|adrenals?|腹部",
    "spine": r"[ctl]?spine|lumbar|[hbl]ws|wirbels\w*|rachis|col[ou]m?n+a",
    "heart": r"heart|cardi(ac|o|aque|aca)|herz|coeur",
    "limb": r"knee|knie|genou|shoulder|ankle|wrist|elbow|foot|hand|hips?|thigh|extremity|leg|arm",
    "pelvic organs": r"uter\w*|cervix|ovar\w*|endometri\w*|bladder|vagina\w*|fistul\w*|gyn\w*",
    "pelvis": r"pelvi\w*|becken|bekken|bassin|bacino|骨盤|盆腔",
}
_ORGAN_PATTERNS = {
    organ: compile_word_pattern(pattern) for organ, pattern in _ORGAN_KEYWORDS.items()
}
# Rectal protocols are labeled with these regions, so they conflict only with breast.
_RECTUM_PARENT_REGIONS = RECTAL_MRI.anatomy_keywords - {RECTAL_MRI.organ}
_ANATOMIC_REGION_CODES = {
    "breast": {"76752008", "80248007", "73056007", "63762007", "T-04000", "T-04020", "T-04030"},
    "rectum": {"34402009", "T-59600"},
}
# Breast-specific vendor sequence names and breast MRI trial names.
_BREAST_SPECIFIC_PATTERN = re.compile(
    r"vibrant|bliss|dyna?views|radiance|\bi ?spy ?\d?\b|acrin 66(57|67|98)"
)
# Scanners populate these from defaults that the operator may leave unchanged.
_DEFAULT_VALUED_SOURCES = {"body part", "anatomic region"}
# Correlated sources count once. An order may name a cancer outside the scanned region.
_SOURCE_GROUP_WEIGHTS = (
    (2, {"coil"}),
    (2, {"name of the sequence"}),
    (2, {"name of the trial"}),
    (1, {"study description", "procedure", "procedure code"}),
    (1, {"protocol", "series description"}),
)
_MIN_OVERRIDE_SCORE = 3
# Wrists and elbows are also scanned prone, but with a smaller field of view.
_MIN_BREAST_FOV_MM = 175
_DIAGNOSIS_PATTERN = compile_word_pattern(
    r"(breast|mamma) ?(ca|cancer|[ck]ar[cz]inoma?|mets?|metast\w*)"
)
_NON_ANATOMIC_PATTERN = re.compile(
    r"endo ?rectal|rectal (coil|gel)|\b(left|right) arm\b|\bhand inj"
)


class AnatomyClassification(NamedTuple):
    anatomy: Anatomy
    # The evidence for breast or rectum; otherwise the rejection message.
    reason: str


def classify_anatomy(
    primary_headers: Sequence[DicomAttributes],
    secondary_headers: Sequence[DicomAttributes] = (),
    segment_texts: Sequence[str] = (),
    has_dce: bool = False,
    rules: Sequence[BodyPartRule] = (),
) -> AnatomyClassification:
    """Classify the anatomy from `primary_headers`, since one study can cover several organs.

    If they name no organ, fall back to `secondary_headers`, then `segment_texts`, then Patient
    Position. The first of `rules` that matches a primary header overrides all evidence.
    """
    if classification := _apply_rules(rules, primary_headers):
        return classification
    # The sources that name each organ, in evaluation order.
    sources_by_organ: dict[str, list[str]] = {}
    ambiguous_organs: set[str] = set()
    evidence_tiers = (
        (
            evidence_item
            for attributes in primary_headers
            for evidence_item in _iter_evidence(attributes)
        ),
        (
            evidence_item
            for attributes in secondary_headers
            for evidence_item in _iter_evidence(attributes)
        ),
        (("tumour SEG", text) for text in segment_texts),
    )
    for evidence in evidence_tiers:
        for source, text in dict.fromkeys(evidence):
            organs = find_organs(text)
            if source == "coil":
                # Spine and body coil elements are active in every examination of the trunk.
                organs &= {"breast", "head"}
            if len(organs) == 1:
                sources_by_organ.setdefault(organs.pop(), []).append(source)
            ambiguous_organs |= organs
        if ambiguous_organs or not sources_by_organ.keys() <= _RECTUM_PARENT_REGIONS:
            break
    if (
        has_dce
        and not sources_by_organ
        and not ambiguous_organs
        and all(map(_is_prone_trunk, primary_headers))
    ):
        return AnatomyClassification("breast", "no organ is named, and the patient lies prone")
    if has_dce and _should_override_body_part(sources_by_organ, primary_headers):
        sources = [
            source for source in sources_by_organ["breast"] if source not in _DEFAULT_VALUED_SOURCES
        ]
        return AnatomyClassification(
            "breast", f"the {sources[0]} and other clues outvote the body part"
        )
    return _resolve_anatomy(sources_by_organ, ambiguous_organs)


def _apply_rules(
    rules: Sequence[BodyPartRule], headers: Sequence[DicomAttributes]
) -> AnatomyClassification | None:
    texts = {
        attributes.get_string(keyword)
        for attributes in headers
        for keyword in ("StudyDescription", "ProtocolName", "SeriesDescription")
    }
    for rule in rules:
        if any(map(rule.matches, texts)):
            reason = f"the body part is pinned by the rule for {rule.description!r}"
            if rule.body_part == "other":
                reason = f"This is not a breast or rectal study: {reason}."
            return AnatomyClassification(rule.body_part, reason)
    return None


def _should_override_body_part(
    sources_by_organ: dict[str, list[str]], primary_headers: Sequence[DicomAttributes]
) -> bool:
    """Return whether independent breast evidence overrides a default-valued attribute."""
    conflicting = {
        source
        for organ in sources_by_organ.keys() - {"breast"}
        for source in sources_by_organ[organ]
    }
    sources = set(sources_by_organ.get("breast", ()))
    is_supine = any(map(_is_supine, primary_headers))
    if (
        not conflicting
        or not conflicting <= _DEFAULT_VALUED_SOURCES
        or (is_supine and "coil" not in sources)
    ):
        return False
    score = sum(weight for weight, source_group in _SOURCE_GROUP_WEIGHTS if source_group & sources)
    return score + all(map(_is_prone_trunk, primary_headers)) >= _MIN_OVERRIDE_SCORE


def _is_supine(attributes: DicomAttributes) -> bool:
    return attributes.get_string("PatientPosition") in ("HFS", "FFS")


def _is_prone_trunk(attributes: DicomAttributes) -> bool:
    fov_mm = (attributes.get_float("PixelSpacing") or 0) * (attributes.get_float("Rows") or 0)
    return (
        attributes.get_string("PatientPosition") in ("HFP", "FFP") and fov_mm >= _MIN_BREAST_FOV_MM
    )


def find_organs(text: str) -> set[str]:
    text = _NON_ANATOMIC_PATTERN.sub(" ", normalize_text(text))
    organs = {organ for organ, pattern in _ORGAN_PATTERNS.items() if pattern.search(text)}
    if organs - _RECTUM_PARENT_REGIONS - {"breast"}:
        return organs - _RECTUM_PARENT_REGIONS
    return organs - {"abdomen"} if "pelvis" in organs else organs


def _iter_evidence(attributes: DicomAttributes) -> Iterator[tuple[str, str]]:
    """Yield (source, text); if supine, drop "breast cancer", an indication and not a region."""
    for source, text in _iter_source_texts(attributes):
        yield (
            source,
            _DIAGNOSIS_PATTERN.sub(" ", normalize_text(text)) if _is_supine(attributes) else text,
        )


def _iter_source_texts(attributes: DicomAttributes) -> Iterator[tuple[str, str]]:
    yield "body part", attributes.get_string("BodyPartExamined")
    for region in attributes.get_items("AnatomicRegionSequence"):
        coded_organs = [
            organ
            for organ, codes in _ANATOMIC_REGION_CODES.items()
            if region.get_string("CodeValue") in codes
        ]
        yield (
            "anatomic region",
            coded_organs[0] if coded_organs else region.get_string("CodeMeaning"),
        )
    yield "coil", attributes.get_string("ReceiveCoilName")
    yield "study description", attributes.get_string("StudyDescription")
    yield "protocol", attributes.get_string("ProtocolName")
    description = attributes.get_string("SeriesDescription")
    yield "series description", description
    if _BREAST_SPECIFIC_PATTERN.search(normalize_text(description)):
        yield "name of the sequence", "breast"
    if _BREAST_SPECIFIC_PATTERN.search(normalize_text(attributes.get_string("StudyDescription"))):
        yield "name of the trial", "breast"
    for dataset in (attributes, *attributes.get_items("RequestAttributesSequence")):
        for prefix in ("RequestedProcedure", "PerformedProcedureStep", "ScheduledProcedureStep"):
            yield "procedure", dataset.get_string(f"{prefix}Description")
        for prefix in ("Procedure", "RequestedProcedure", "PerformedProtocol", "ScheduledProtocol"):
            for meaning in dataset.get_code_meanings(f"{prefix}CodeSequence"):
                yield "procedure code", meaning


def _resolve_anatomy(
    sources_by_organ: dict[str, list[str]], ambiguous_organs: set[str]
) -> AnatomyClassification:
    def format_evidence(organ: str) -> str:
        return f"the {sources_by_organ[organ][0]} says {organ}"

    targets: tuple[Anatomy, ...] = ("breast", "rectum")
    for target in targets:
        if target in sources_by_organ:
            compatible_organs = {target, *(_RECTUM_PARENT_REGIONS if target == "rectum" else ())}
            if conflicting := [
                organ for organ in sources_by_organ if organ not in compatible_organs
            ]:
                return AnatomyClassification(
                    "unknown",
                    f"The headers contradict each other: {format_evidence(target)}, but "
                    f"{format_evidence(conflicting[0])}.",
                )
            return AnatomyClassification(target, format_evidence(target))
    if other_organs := [organ for organ in sources_by_organ if organ != "pelvis"]:
        return AnatomyClassification(
            "other", f"This is not a breast or rectal study: {format_evidence(other_organs[0])}."
        )
    if ambiguous_organs:
        message = (
            f"The headers name several parts of the body ({', '.join(sorted(ambiguous_organs))})"
        )
    elif sources_by_organ:
        message = f"Nothing says that this is a rectal study; {format_evidence('pelvis')}"
    else:
        message = "The headers do not say which part of the body this is"
    return AnatomyClassification(
        "unknown", f"{message}. Set Body Part Examined to BREAST or RECTUM if it is."
    )
