"""The study data model. Headers are read eagerly; pixel data is read by `load`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pipelines.catalog import PipelineName
from pipelines.dicom.geometry import LazyVolume
from pipelines.findings import LossyCompression, Scanner, SeriesRole, Side, StudyIdentity
from pipelines.imaging.volume import Volume

Anatomy = Literal["breast", "rectum", "other", "unknown"]
# The role of the series that a mask was drawn on.
SourceRole = Literal["dce", "t2", "dwi", "adc", "pet"]


@dataclass(frozen=True, eq=False)
class DcePhase:
    volume: LazyVolume
    # Time from contrast arrival to the phase midpoint; None if the headers have no timing.
    seconds: float | None


@dataclass(frozen=True, eq=False)
class DceAcquisition:
    """One dynamic acquisition on one grid. Phase 0 is pre-contrast."""

    phases: tuple[DcePhase, ...]
    early_index: int
    # None if no phase follows the early phase.
    late_index: int | None
    # Set if the headers indicate a unilateral acquisition.
    side: Side | None
    # Report sentences: the selected phases and the ordering criterion.
    notes: tuple[str, ...] = ()
    repetition_time_ms: float | None = None
    flip_angle_degrees: float | None = None
    field_strength_tesla: float | None = None

    @property
    def early_volume(self) -> LazyVolume:
        return self.phases[self.early_index].volume


@dataclass(frozen=True, eq=False)
class TumorSegment:
    """One tumor segment of a SEG."""

    label: str
    # "rough" is a box or seed whose label requests refinement; "outline" is a final mask.
    kind: Literal["outline", "rough"]
    tracking_uid: str | None
    # Loads the mask on the grid of its source sequence, or on a crop of that grid. An empty segment
    # gives an all-false mask.
    load: Callable[[], Volume]
    description: str = ""
    # Set if the label is one that Prognode wrote.
    lesion_number: int | None = None
    # False if the segment is a person's statement that this is a neoplasm, whatever its voxels.
    may_be_automatic: bool = False


@dataclass(frozen=True, eq=False)
class TumorSegmentation:
    """A SEG or RTSTRUCT with at least one tumor segment."""

    sop_instance_uid: str
    is_manual: bool
    frame_of_reference_uid: str
    # The role of the source sequence, if known.
    source_role: SourceRole | None
    segments: tuple[TumorSegment, ...]
    # The series of the volume onto which the masks are resampled.
    series_uid: str = ""
    modality: str = "SEG"
    # True for ground truth, which is never compared with the automatic findings.
    is_reference: bool = False

    @property
    def note(self) -> str:
        author = "a person" if self.is_manual else "another program"
        source = "a SEG" if self.modality == "SEG" else f"an {self.modality}"
        return f"The outlines are from {source} made by {author}."


@dataclass(frozen=True)
class PetTracer:
    # Empty if the study does not state it.
    name: str = ""
    is_fdg: bool = False


@dataclass(frozen=True, eq=False)
class Study:
    uid: str
    identity: StudyIdentity
    series: tuple[SeriesRole, ...]
    anatomy: Anatomy
    # One acquisition, or one for each breast.
    dce: tuple[DceAcquisition, ...] = ()
    # In order of preference; then one for the contralateral breast, and the source of any tumor
    # SEG.
    t2: tuple[LazyVolume, ...] = ()
    adc: tuple[LazyVolume, ...] = ()
    pet: LazyVolume | None = None
    # In order of preference: manual before automatic, then newest first.
    tumor_segmentations: tuple[TumorSegmentation, ...] = ()
    # Report sentences about excluded series.
    notes: tuple[str, ...] = ()
    # The evidence for breast or rectum; otherwise the rejection message.
    anatomy_reason: str = ""
    # An error that excludes every pipeline, such as instances from two patients.
    rejection_reason: str | None = None
    # Missing or invalid inputs by role; they block any pipeline that requires the role.
    errors_by_role: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The Modality of each series; empty if the images are not DICOM, or a file is unreadable.
    modalities: frozenset[str] = frozenset()
    scanner: Scanner = Scanner()
    # Images by feature role, for a manifest row with a mask but without its pipeline's images.
    masked_images: Mapping[str, LazyVolume] = field(default_factory=dict)
    # The side of that mask, if the manifest states it.
    masked_side: Side | None = None
    pet_tracer: PetTracer = PetTracer()
    lossy_compressions: tuple[LossyCompression, ...] = ()


@dataclass(frozen=True)
class RoutingDecision:
    """The pipeline selected for a study, and whether its inputs are complete."""

    pipeline: PipelineName | None
    # Missing or invalid inputs. The study is ready if `pipeline` is set and this is empty.
    missing: tuple[str, ...]
    # Why the pipeline was selected, or why the study is not assessable, listing all of `missing`.
    reason: str
    # Changes if and only if the pipeline's input instances change.
    input_digest: str
    # A breast or rectal study requires a report even if it is not assessed.
    reportable: bool = False
