"""Analysis settings, feature requests and radiologist corrections."""

import re
import unicodedata
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pipelines.catalog import Organ
from pipelines.findings import FrozenRecord, Point

SEGMENTER_SETTING_NAMES: dict[Organ, str] = {
    "breast": "breast_segmenter",
    "rectum": "rectal_segmenter",
}


class Settings(BaseModel):
    """A section of `config.toml`. Descriptions and examples become that file's comments."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _normalize_description(text: str) -> str:
    """Fold letter case, compatibility characters and whitespace, and drop invisible characters."""
    characters = unicodedata.normalize("NFKC", text).casefold()
    visible_text = "".join(item for item in characters if unicodedata.category(item) != "Cf")
    return " ".join(visible_text.split())


class DescriptionRule(Settings):
    description: str

    def matches(self, text: str) -> bool:
        pattern = re.sub(r"([\[?])", r"[\1]", _normalize_description(self.description))
        return fnmatchcase(_normalize_description(text), pattern)


class RoleRule(DescriptionRule):
    description: str = Field(
        description="Series description to match, in any letter case; * stands for any text."
    )
    role: Literal["dce", "t2", "dwi", "adc", "pet", "other"] = Field(
        description="The role that matching series get."
    )


class BodyPartRule(DescriptionRule):
    description: str = Field(
        pattern=r"\S",
        description="Study description, protocol name or series description to match, in any "
        "letter case; * stands for any text.",
    )
    body_part: Literal["breast", "rectum", "other"] = Field(
        description="The body part of matching studies, whatever their headers say."
    )


class AnalysisSettings(Settings):
    early_seconds: float = Field(
        default=120,
        gt=0,
        description="The early phase is the one nearest this time after contrast.",
    )
    late_seconds: float = Field(
        default=450, gt=0, description="The late phase is the one nearest this time after contrast."
    )
    correct_motion: bool = Field(default=True, description="Register the DCE phases.")
    always_subtract: bool = Field(
        default=False,
        description="Make the subtraction series even when each phase has a series of its own.",
    )
    # Loading the config replaces both names with the directories of their bundles.
    breast_segmenter: str = Field(
        default="", description="An installed segmenter to use instead of the shipped one."
    )
    rectal_segmenter: str = Field(
        default="", description="An installed segmenter for rectal studies that have no SEG."
    )
    roles: tuple[RoleRule, ...] = Field(
        default=(),
        description="Pin the role of series that Prognode reads wrongly. The first match wins.",
        examples=[[{"description": "*TEST BOLUS*", "role": "other"}]],
    )
    body_parts: tuple[BodyPartRule, ...] = Field(
        default=(),
        description="Overrule a wrong or missing body part. The first match wins.",
        examples=[[{"description": "RESEARCH 12*", "body_part": "breast"}]],
    )

    @property
    def site_segmenters(self) -> dict[Organ, str]:
        """The value of each segmenter setting that is set."""
        values = {organ: getattr(self, name) for organ, name in SEGMENTER_SETTING_NAMES.items()}
        return {organ: value for organ, value in values.items() if value}


class FeatureRequest(FrozenRecord):
    feature_set: str
    # PyRadiomics parameters of a site-defined set; None for the built-in sets.
    definition: dict[str, Any] | None = None
    # None requests every feature of the set.
    names: tuple[str, ...] | None = None


class Corrections(FrozenRecord):
    """A radiologist's corrections, stored as lesion centroids so that they survive reanalysis."""

    rejected: tuple[Point, ...] = ()
    index: Point | None = None


class AnalysisRequest(FrozenRecord):
    settings: AnalysisSettings = AnalysisSettings()
    features: tuple[FeatureRequest, ...] = ()
    corrections: Corrections = Corrections()
    # Used when the instances have no Issuer of Patient ID.
    default_issuer: str = ""
    # Also extract features from the masks of superseded readers.
    all_readers: bool = False
    # Also extract features from this many perturbed copies of each mask, as further readers.
    perturbation_count: int = 0
    # Also compute the volumes of the kinetic color series.
    with_kinetic_overlays: bool = False
