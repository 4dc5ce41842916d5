"""The result of a study, from which every report, DICOM object, message and page is built.

A pipeline sets the imaging fields. Scoring adds the comparison, predictions and priority without
reading pixel data. Findings are stored as JSON and round-trip through it.
"""

import json
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from pipelines.catalog import PipelineName

Priority = Literal["high", "routine", "not-assessed"]
Side = Literal["left", "right"]
Role = Literal["dce", "t2", "dwi", "adc", "pet", "seg", "other"]
Point = tuple[float, float, float]
Interval = tuple[float, float]
LesionType = Literal["mass", "non-mass", "focus"]
Depth = Literal["anterior", "middle", "posterior"]
InitialPhase = Literal["slow", "medium", "fast"]
DelayedPhase = Literal["persistent", "plateau", "washout"]
FgtCategory = Literal["almost entirely fat", "scattered", "heterogeneous", "extreme"]
BpeCategory = Literal["minimal", "mild", "moderate", "marked"]
Focality = Literal["unifocal", "multifocal", "multicentric"]

RESEARCH_NOTICE = "For research use only. Not verified by a physician."
MARKED_BPE_NOTE = (
    "The gland enhances strongly throughout, which can hide lesions "
    "that enhance no more than it does."
)


class FrozenRecord(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class StudyIdentity(FrozenRecord):
    """Patient and study identification from the DICOM headers."""

    patient_id: str = ""
    issuer: str = ""
    patient_name: str = ""
    birth_date: date | None = None
    sex: str = ""
    age_years: float | None = None
    study_date: date | None = None
    study_time: str = ""
    accession_number: str = ""
    description: str = ""
    urgent: bool = False
    # True for a generated study. Models trained on synthetic studies never score real patients.
    synthetic: bool = False
    # The patient and study modules as DICOM JSON, copied into every result object.
    header: dict[str, Any] = {}


class Scanner(FrozenRecord):
    """The MR scanner. The field names are columns of manifests and cohort tables."""

    manufacturer: str = ""
    scanner_model: str = ""
    field_strength_t: float | None = None


class SegmenterIdentity(FrozenRecord):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def note(self) -> str:
        return f"The outlines are automatic, by {self.name}, version {self.version}."


class SeriesRole(FrozenRecord):
    series_uid: str
    number: int | None
    description: str
    role: Role
    reason: str


class SourceFrame(FrozenRecord):
    sop_class_uid: str
    sop_instance_uid: str
    instance_number: int | None = None
    # 1-based; set only for multi-frame objects.
    frame_number: int | None = None


class ReferenceVolume(FrozenRecord):
    """The volume on which masks are defined and shown: the early DCE phase, or the T2."""

    series_uid: str
    series_number: int | None
    description: str
    frame_of_reference_uid: str
    shape: tuple[int, int, int]
    affine: tuple[tuple[float, ...], ...]
    slice_thickness_mm: float
    # One for each slice, in slice order.
    frames: tuple[SourceFrame, ...]
    # True when the series contains several phases, in which case viewers misplace a SEG.
    shares_series: bool = False


class LossyCompression(FrozenRecord):
    """Irreversible compression that the analysed images of one role have undergone."""

    role: str
    # Defined terms of Lossy Image Compression Method, and a ratio for each; empty if not stated.
    methods: tuple[str, ...] = ()
    ratios: tuple[float, ...] = ()


class PackedMask(FrozenRecord):
    """A bit-packed mask, cropped to its bounding box in a reference volume."""

    reference: int
    offset: tuple[int, int, int]
    shape: tuple[int, int, int]
    bits: bytes


class DetectionSummary(FrozenRecord):
    """The coverage and limitations of lesion detection in one DCE acquisition."""

    sides: tuple[Side, ...]
    # True when background parenchymal enhancement is strong enough to obscure lesions.
    is_masked: bool = False
    # Locations of enhancement too faint, small or diffuse to segment.
    traces: tuple[Point, ...] = ()


class CurvePoint(FrozenRecord):
    phase: int
    seconds: float | None
    enhancement_pct: float


class FeatureValues(FrozenRecord):
    fingerprint: str
    values: dict[str, float] = {}
    # Maps a feature name to the reason that it has no value.
    missing: dict[str, str] = {}


class Lesion(FrozenRecord):
    number: int
    tracking_uid: str
    # "seg" is a manual segmentation; "automatic" is Prognode's or another program's.
    source: Literal["automatic", "seg"]
    is_index: bool = False
    suspicious: bool = True
    # The segmenter's confidence from 0 to 1; None for a mask from a SEG and in 0.1.0's results.
    confidence: float | None = None
    # Listed and shown, but never suspicious, the index lesion or a model's input.
    low_confidence: bool = False
    side: Side | None = None
    # That of the centroid, or "central".
    quadrant: str | None = None
    # BI-RADS descriptors; unset where the anatomy or the phases do not support them.
    lesion_type: LesionType | None = None
    clock_position: int | None = None
    depth: Depth | None = None
    # The quadrants that the lesion spans, by descending share.
    quadrants: tuple[str, ...] = ()
    initial_phase: InitialPhase | None = None
    delayed_phase: DelayedPhase | None = None
    centre_lps_mm: Point
    volume_ml: float
    diameter_mm: float
    # Keyed by measurement name.
    measurements: dict[str, float] = {}
    # Maps a measurement name to the reason that it is withheld.
    withheld: dict[str, str] = {}
    curve: tuple[CurvePoint, ...] = ()
    # Keyed by the feature set's name.
    features: dict[str, FeatureValues] = {}
    # Features from other readers' masks of this lesion, newest first, for reproducibility filters.
    other_readers: tuple[dict[str, FeatureValues], ...] = ()
    outline: PackedMask


class LymphNode(FrozenRecord):
    """An enhancing lymph node, measured on the segmenter's grid and not rated."""

    side: Side
    centre_lps_mm: Point
    short_axis_mm: float
    long_axis_mm: float
    volume_ml: float
    confidence: float


class BreastAssessment(FrozenRecord):
    """Fibroglandular tissue (FGT) and background parenchymal enhancement (BPE) of one breast."""

    side: Side
    fgt_ml: float
    # Of the imaged breast, without its lesions.
    fgt_pct: float
    fgt_category: FgtCategory
    # The median early enhancement of the FGT; None if there is too little of it.
    bpe_pct: float | None = None
    bpe_category: BpeCategory | None = None
    # Of the suspicious lesions; None if there is none.
    focality: Focality | None = None


class View(FrozenRecord):
    """A rendered picture.

    A "slice" has contours and kinetic colors, and "plain" is the same slice without them.
    Scoring adds "baseline", the baseline study's key slice.
    """

    kind: Literal["slice", "plain", "mip", "baseline"]
    caption: str
    png: bytes
    # The number of the lesion shown, and the field of view; None in 0.1.0's results.
    lesion: int | None = None
    width_mm: float | None = None


class MeasurementChange(FrozenRecord):
    """The baseline and current values of one measurement."""

    baseline: float
    current: float
    # None when the baseline is zero.
    percent: float | None


class LesionChange(FrozenRecord):
    tracking_uid: str
    # The lesion's number in this study; None if its status is "vanished".
    number: int | None
    side: Side | None
    status: Literal["matched", "new", "vanished"]
    # Keyed by diameter_mm, extent_mm, volume_ml and ftv_ml.
    changes: dict[str, MeasurementChange] = {}


class VisitSize(FrozenRecord):
    """The total size of the baseline's suspicious lesions at one visit."""

    study_date: date | None
    diameter_mm: float
    volume_ml: float


class BaselineComparison(FrozenRecord):
    baseline_study_uid: str
    baseline_date: date | None
    category: Literal["complete-response", "partial-response", "stable", "progression"] | None
    summary: str
    lesions: tuple[LesionChange, ...] = ()
    # From the baseline to this study, without visits at which a lesion could not be verified.
    trend: tuple[VisitSize, ...] = ()


class PredictionContribution(FrozenRecord):
    input: str
    value: float | str | None
    # Positive when the input raises the probability.
    effect: float


class SubtypeEvidence(FrozenRecord):
    """A model's validation in the patient's receptor subtype."""

    name: str
    patient_count: int
    event_count: int
    base_rate: float
    # The AUC or C-index with its interval and method.
    performance: str
    has_shown_skill: bool


class LesionPrediction(FrozenRecord):
    model: str
    version: str = ""
    endpoint: str = ""
    performance: str = ""
    lesion: int | None = None
    probability: float | None = None
    withheld: str | None = None
    contributions: tuple[PredictionContribution, ...] = ()
    imputed: tuple[str, ...] = ()
    # The values of the model's most influential inputs, for drift monitoring. Never reported.
    inputs: dict[str, float | str] = {}
    # The 95% confidence interval of `probability`; None for a bundle without resamples.
    interval: Interval | None = None
    # The event rate of all patients in the model's validation.
    base_rate: float | None = None
    subtype: SubtypeEvidence | None = None
    # All inputs of a model that has only a few; otherwise empty.
    sole_inputs: tuple[str, ...] = ()


class Findings(FrozenRecord):
    study_uid: str
    pipeline: PipelineName | None
    # None before scoring, unless the study is not assessed.
    priority: Priority | None = None
    reason: str = ""
    identity: StudyIdentity
    series: tuple[SeriesRole, ...] = ()
    scanner: Scanner = Scanner()
    # Empty without PET, or if the study does not state it.
    pet_tracer: str = ""
    # None if every mask is from a SEG, and in 0.1.0's results, which rules segmented.
    segmenter: SegmenterIdentity | None = None
    references: tuple[ReferenceVolume, ...] = ()
    # One for each reference of a breast study.
    searches: tuple[DetectionSummary, ...] = ()
    # Sorted by descending volume, with those of low confidence last.
    lesions: tuple[Lesion, ...] = ()
    # The number of findings that a reader rejected, which are not in `lesions`.
    rejected_count: int = 0
    # Empty for another organ, and in 0.1.0's results.
    breasts: tuple[BreastAssessment, ...] = ()
    # Sorted by descending short axis.
    lymph_nodes: tuple[LymphNode, ...] = ()
    # Study-level measurements, keyed by measurement name.
    measurements: dict[str, float] = {}
    # Report sentences from the analysis: the phases used, and excluded sequences with reasons.
    notes: tuple[str, ...] = ()
    lossy_compressions: tuple[LossyCompression, ...] = ()
    # The first is the key image of the study.
    views: tuple[View, ...] = ()
    comparison: BaselineComparison | None = None
    predictions: tuple[LesionPrediction, ...] = ()
    # Report sentences from scoring: assumptions about clinical values.
    assumptions: tuple[str, ...] = ()

    @property
    def confident_lesions(self) -> tuple[Lesion, ...]:
        return tuple(lesion for lesion in self.lesions if not lesion.low_confidence)

    @property
    def low_confidence_lesions(self) -> tuple[Lesion, ...]:
        return tuple(lesion for lesion in self.lesions if lesion.low_confidence)

    @property
    def index_lesion(self) -> Lesion | None:
        return next((lesion for lesion in self.lesions if lesion.is_index), None)

    def get_segmenter(self, lesion: Lesion) -> SegmenterIdentity | None:
        """Return the segmenter of `lesion`, or None for a mask from a SEG or from 0.1.0."""
        return None if lesion.confidence is None else self.segmenter

    @property
    def key_lesion(self) -> Lesion | None:
        """The lesion of the key image."""
        return self.index_lesion or next(iter(self.lesions), None)

    def to_summary_json(self) -> str:
        """Serialize for `findings.json`, without pixels, frames, features or identity."""
        excluded_fields: dict[str, Any] = dict.fromkeys(SUMMARY_EXCLUDED_FIELDS[Findings], True)
        excluded_fields["lesions"] = {"__all__": SUMMARY_EXCLUDED_FIELDS[Lesion]}
        document = self.model_dump(mode="json", exclude=excluded_fields)
        document["predictions"] = [
            prediction.model_dump(
                mode="json", exclude_none=True, exclude=SUMMARY_EXCLUDED_FIELDS[LesionPrediction]
            )
            for prediction in self.predictions
        ]
        return json.dumps(document | {"notice": RESEARCH_NOTICE}, indent=2, ensure_ascii=False)


# The fields that `findings.json` omits.
SUMMARY_EXCLUDED_FIELDS: dict[type[FrozenRecord], set[str]] = {
    Findings: {"identity", "views", "references", "searches", "lossy_compressions"},
    Lesion: {"outline", "features", "other_readers"},
    LesionPrediction: {"inputs"},
}
