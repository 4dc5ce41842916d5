"""Construction of model input rows, for live scoring and cohort tables."""

from collections.abc import Iterable
from typing import Any

from models.bundle.card import ModelCard
from models.clinical.receptors import derive_subtype
from models.registry import ModelRegistry
from node.clinical.selection import ClinicalValueSelection
from node.scoring.context import StudyContext
from node.scoring.matching import LesionTrack
from node.scoring.tracking import (
    compute_change,
    compute_current_sizes,
    compute_sizes,
    is_target_lesion,
)
from pipelines.findings import Findings, Lesion
from pipelines.options import FeatureRequest

ModelInputRow = dict[str, float | str]


def get_required_features(registry: ModelRegistry) -> tuple[FeatureRequest, ...]:
    """Return the features that installed models use, including shadow models."""
    return build_feature_requests(entry.card for entry in registry.list_entries())


def build_feature_requests(cards: Iterable[ModelCard]) -> tuple[FeatureRequest, ...]:
    """Return one request per feature set; the first definition of a name is used."""
    requests: dict[str, FeatureRequest] = {}
    for card in cards:
        if card.feature_set and card.feature_names:
            name, definition = card.feature_set.name, card.feature_set.definition
            request = requests.get(name, FeatureRequest(feature_set=name, definition=definition))
            if request.definition == definition:
                names = tuple(sorted({*(request.names or ()), *card.feature_names}))
                requests[name] = request.model_copy(update={"names": names})
    return tuple(requests.values())


def build_input_row(
    context: StudyContext, lesion: Lesion, feature_set: str | None = None
) -> ModelInputRow:
    """Return the clinical values, measurements and features of `lesion`, with changes."""
    selection = context.select_clinical_values(
        lesion.side, is_surgical=context.timing == "post-surgery"
    )
    return build_track_input_row(context, get_lesion_track(context, lesion), selection, feature_set)


def get_lesion_track(context: StudyContext, lesion: Lesion) -> LesionTrack:
    """Return the target track led by `lesion`, or a new track without a baseline."""
    tracks = (
        track for track in context.tracks if track.current_lesions and is_target_lesion(track)
    )
    return next(
        (candidate for candidate in tracks if candidate.current_lesions[0].number == lesion.number),
        LesionTrack((), (lesion,)),
    )


def build_track_input_row(
    context: StudyContext,
    track: LesionTrack,
    selection: ClinicalValueSelection,
    feature_set: str | None,
) -> ModelInputRow:
    """Return the input row of `track`, which may have no current lesion."""
    row: ModelInputRow = dict(selection.values)
    numeric_values = {name: value for name, value in row.items() if isinstance(value, float)}
    if receptor_subtype := derive_subtype(numeric_values.get("hr"), numeric_values.get("her2")):
        row["subtype"] = receptor_subtype
    return (
        row
        | context.findings.measurements
        | _build_measurement_inputs(track, context)
        | _build_feature_inputs(track, feature_set)
    )


def build_acquisition_columns(findings: Findings, reference_index: int) -> dict[str, Any]:
    """Describe the segmenter, the scanner, the tracer and the geometry of one reference volume."""
    # Deferred, so that a batch coordinator does not import SimpleITK.
    from pipelines.imaging.packing import create_reference_grid
    from pipelines.imaging.volume import get_slice_normal

    columns = {name: value or None for name, value in findings.scanner}
    columns["tracer"] = findings.pet_tracer or None
    if segmenter := findings.segmenter:
        columns |= {"segmenter": segmenter.name, "segmenter_version": segmenter.version}
    if findings.references:
        grid = create_reference_grid(findings.references[reference_index])
        columns["voxel_size_mm"] = "x".join(f"{round(size, 2):g}" for size in grid.spacing[::-1])
        columns["plane"] = ("sagittal", "coronal", "axial")[abs(get_slice_normal(grid)).argmax()]
    return columns


def _build_measurement_inputs(track: LesionTrack, context: StudyContext) -> dict[str, float]:
    current_values = track.current_lesions[0].measurements if track.current_lesions else {}
    if not track.baseline_lesions:
        return (
            current_values | compute_sizes(track.current_lesions) if track.current_lesions else {}
        )
    current_values = current_values | compute_current_sizes(track, context.tracks)
    row = dict(current_values)
    for name, baseline_value in (
        track.baseline_lesions[0].measurements | compute_sizes(track.baseline_lesions)
    ).items():
        row[f"baseline_{name}"] = baseline_value
        if (
            name in current_values
            and (percent := compute_change(baseline_value, current_values[name]).percent)
            is not None
        ):
            row[f"{name}_change_pct"] = percent
    return row


def _build_feature_inputs(track: LesionTrack, feature_set: str | None) -> dict[str, float]:
    current_features = track.current_lesions[0].features if track.current_lesions else {}
    baseline_features = track.baseline_lesions[0].features if track.baseline_lesions else {}
    row: dict[str, float] = {}
    for name in (
        sorted(current_features.keys() | baseline_features.keys())
        if feature_set is None
        else (feature_set,)
    ):
        current, baseline = current_features.get(name), baseline_features.get(name)
        values = current.values if current else {}
        row |= values
        # Features with different fingerprints are not comparable.
        if baseline and (current is None or current.fingerprint == baseline.fingerprint):
            for feature, value in baseline.values.items():
                row[f"baseline_{feature}"] = value
                if feature in values:
                    row[f"{feature}_change"] = values[feature] - value
    return row
