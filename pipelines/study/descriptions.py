"""Keyword matching on Series Description. Acquisition parameters take precedence."""

import re
from typing import Literal

from pipelines.dicom.series import normalize_text
from pipelines.findings import Side


def compile_word_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` to match only where no letter is adjacent; digits may be adjacent."""
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


_NO_FAT_SAT_REGEX = r"(no|non|not|without|wo|w o|ohne|sans|sin|sem) ?(fs|f s|fat ?(sat\w*|sup\w*)?)"
_FAT_SAT_REGEX = r"fat ?(s|sat\w*|sa|sup\w*|nul\w*)|water ?(exc\w*|sat\w*|sup\w*)"
_EXCLUSION_KEYWORDS = {
    "a localiser": r"loc|locs|\w*locali[sz]\w*|locator|\w*scout\w*|surv|survey|smartbreast"
    r"|3 ?pl(ane?s?)?|tri ?pl\w*|pilot|reperage|topogram|plan ?scan",
    "a calibration scan": r"cal|calib\w*|ref ?scan|sense ref|coil ?survey|^shim\w*",
    "a projection (MIP)": r"\w?mips?|pjn|tumble|proj\w*|collapse|mobiview",
    "a subtraction": r"[ds]?subs?|subt|subtr\w*|sottr\w*|soustr\w*|sustr\w*|resta"
    # GE names a subtraction after its operands: "(6273/501/8)-(6273/500/8)".
    r"|^(\d+ ){5,7}\d+$",
    "a reformat": r"mpr|reform(at\w*)?|rfmt",
    "an attenuation map": r"[uμ] ?map|mu ?map|mrac|ac ?map|attenuation ?map|pseudo ?ct",
    "a computed map": r"^cad|cad (map|overlay)|cadstream|dynacad|wash ?(in|out)|pei|ttp|mipt"
    r"|ktrans|kep|iauc|tram|ser$|pe\d|(dyna?views|fl3d)\w* .*w[io]$|colou?r\w*|fat ?frac\w*"
    r"|(t1|t2|t2\*|b0|b1|r2\*?|field|para\w*) ?map\w*|e ?adc|exp\w* (adc|apparent)|exp$|colfa|fa$"
    r"|fractional aniso\w*|calc ?b ?val\w*|cdwi|synthetic|^average$|stddev\w*|segmentation|roi$"
    r"|(analysis|dwi) mask",
    "a screen capture": r"screen ?(save|shot|capture)|key images?|report",
    "a test bolus": r"test ?bolus|care ?bolus|bolus ?track\w*",
    "a silicone image": r"silicone?(?! (sup|sat))|water ?(sat\w*|sup\w*)",
}
_EXCLUSION_PATTERNS = {
    category: compile_word_pattern(pattern) for category, pattern in _EXCLUSION_KEYWORDS.items()
}
_FAT_SAT_TERM_PATTERN = compile_word_pattern(f"{_NO_FAT_SAT_REGEX}|{_FAT_SAT_REGEX}")
_DIXON_COMPONENT_PATTERNS = {
    "fat": re.compile(
        r"^(\w+\d )?fat\b|(dixon|ideal|flex).* fat\b|\bfat (only|image|.*(dixon|ideal|flex))"
        r"|(?<!no) f$"
    ),
    "opposed": compile_word_pattern(r"opp|op|oop|out ?(of )?phase|opposed"),
    "in-phase": compile_word_pattern(r"in ?phase|ip|(?<= )in$"),
    "water": compile_word_pattern("water|(?<= )w$"),
}
ADC_PATTERN = compile_word_pattern(r"[dse]?adc|apparent diff\w*|cda|isoadc")
DWI_PATTERN = compile_word_pattern(
    r"\w*dwi\w*|dw|dwibs|dwssfse|diff|diffus\w*|difus\w*|dti|tracew?|resolve|\d*bvals?"
)
T2_PATTERN = re.compile(r"t2(?!\d|\*| ?star)")
STIR_PATTERN = compile_word_pattern(
    r"\w?stir|tirm|fse ?ir|ir ?[ft]se|(ax|axl|axial|sag|cor|res) ir(?! ?\w*(gre|spgr))"
)
FLAIR_PATTERN = compile_word_pattern("flair|dark ?fluid")
SPIN_ECHO_PATTERN = compile_word_pattern("se|fse|tse|frfse")
T1_PATTERN = re.compile(r"t1(?![0-24-9])")
GRADIENT_ECHO_PATTERN = compile_word_pattern(
    r"\w*vibe|vibrant\w*|\w?thrive|lava\w*|bliss|\w*fl3d\w*|flash\w*|\w*spgr|\w*f?gre|[ft]fe\w*"
    r"|grass|radiance|tigre|quick ?3d\w*|fe ?3d|disco|twist"
)
DYNAMIC_PATTERN = re.compile(
    r"dyn|(?<![a-z])(din|dy|dce|mph?|ph(ase)? ?\d+|pass|views|perf\w*)(?![a-z])|dinam|multi ?phase"
)
DERIVED_COPY_PATTERN = compile_word_pattern(r"registered|moco|reg|cropped|volser|motion ?corr\w*")
NO_FAT_SAT_PATTERN = compile_word_pattern(_NO_FAT_SAT_REGEX)
UNCORRECTED_PET_PATTERN = compile_word_pattern(
    r"nac|no ?ac|non ?ac|uncorr\w*|(non?|not) (atten\w*|corr\w*)"
)
AXIAL_PATTERN = compile_word_pattern(r"ax|axl|\w*axial\w*|tra|trans\w*|assiale|perp\w*")

_PRE_CONTRAST_PATTERN = compile_word_pattern(
    r"pre|pre ?(con|gad|gd)\w*|mask|nativ\w*|unenhanced|baseline|(sin|sem|senza|ohne) (c\w*|km|mdc)"
)
_NON_CONTRAST_TERM_PATTERN = compile_word_pattern(
    r"pre ?(sat\w*|scan|op|biopsy|bx)|post ?(op|biopsy|bx|chemo|nac|proc\w*)"
)
_POST_CONTRAST_PATTERN = compile_word_pattern(
    r"(min|sec)?post|pos|post ?(con|gad|gd)\w*|delay(ed)? \d+|delayed|late|tardi\w*"
)
_PHASE_NUMBER_PATTERN = re.compile(
    r"(?:^| )(?:ph ?(\d{1,2})|(\d{1,2})(?:st|nd|rd|th) (?:pass|post)|post ?(\d{1,2}))(?: |$)"
)
_LATERALITY_PATTERNS: dict[Side, re.Pattern[str]] = {
    "left": compile_word_pattern("left|lt|l|links?|gauche|izq\\w*|esq\\w*|sinistra|sx"),
    "right": compile_word_pattern("right|rt|r|rechts?|droite?|derech[ao]|direit[ao]|destra|dx"),
}


def get_exclusion_category(text: str) -> str | None:
    """Return the category of excluded series that `text` names, if any."""
    return next(
        (category for category, pattern in _EXCLUSION_PATTERNS.items() if pattern.search(text)),
        None,
    )


def parse_dixon_component(text: str) -> str | None:
    text = _FAT_SAT_TERM_PATTERN.sub("", _NON_CONTRAST_TERM_PATTERN.sub("", text))
    return next(
        (
            component
            for component, pattern in _DIXON_COMPONENT_PATTERNS.items()
            if pattern.search(text)
        ),
        None,
    )


def parse_weighting(text: str) -> Literal["adc", "dwi", "t2", "t1", "spin-echo t1"] | None:
    """Return the image weighting that `text` names; "t1" denotes a DCE candidate."""
    if ADC_PATTERN.search(text):
        return "adc"
    if DWI_PATTERN.search(text):
        return "dwi"
    gradient_echo = GRADIENT_ECHO_PATTERN.search(text)
    if (T2_PATTERN.search(text) or STIR_PATTERN.search(text)) and not T1_PATTERN.search(text):
        return None if gradient_echo or FLAIR_PATTERN.search(text) else "t2"
    if SPIN_ECHO_PATTERN.search(text) and not gradient_echo:
        return "spin-echo t1" if T1_PATTERN.search(text) else None
    is_t1 = (
        gradient_echo
        or T1_PATTERN.search(text)
        or DYNAMIC_PATTERN.search(text)
        or parse_contrast_label(text)
    )
    return "t1" if is_t1 else None


def parse_contrast_label(text: str) -> Literal["pre", "post"] | None:
    """Return "pre" or "post"; None if `text` names neither or, as protocol names do, both."""
    text = _NON_CONTRAST_TERM_PATTERN.sub(" ", text)
    pre_match, post_match = _PRE_CONTRAST_PATTERN.search(text), _POST_CONTRAST_PATTERN.search(text)
    if parse_phase_number(text):
        return "post"
    return None if bool(pre_match) == bool(post_match) else "pre" if pre_match else "post"


def parse_phase_number(text: str) -> int | None:
    """Return the phase number in "Ph2/…", "2nd pass" or "post 2"."""
    match = _PHASE_NUMBER_PATTERN.search(text)
    if match is None or (match[3] and _PRE_CONTRAST_PATTERN.search(text)):
        return None
    return int(match[1] or match[2] or match[3])


def parse_laterality(text: str) -> Side | None:
    matching_sides = [
        side
        for side, pattern in _LATERALITY_PATTERNS.items()
        if pattern.search(normalize_text(text))
    ]
    return matching_sides[0] if len(matching_sides) == 1 else None
