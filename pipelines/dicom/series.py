"""File discovery, and grouping of instances into series and studies."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import BinaryIO

from pydicom.uid import UID

from models.errors import PrognodeError
from pipelines.dicom.attributes import DicomAttributes, get_dictionary_entry
from pipelines.dicom.directories import walk_directory
from pipelines.dicom.instances import (
    DicomInstance,
    Frame,
    get_frames,
    get_pixel_data_error,
    read_instance,
)
from pipelines.dicom.parser import parse_header
from pipelines.errors import NotAssessedError
from pipelines.formatting import format_series_name

MASK_MODALITIES = ("SEG", "RTSTRUCT")
INPUT_MODALITIES = ("MR", "PT", *MASK_MODALITIES)


@dataclass(frozen=True, eq=False)
class DicomSeries:
    uid: str
    # Sorted by Instance Number.
    instances: tuple[DicomInstance, ...]

    @property
    def attributes(self) -> DicomAttributes:
        return (self.images or self.instances)[0].attributes

    @cached_property
    def number(self) -> int | None:
        return self.attributes.get_int("SeriesNumber")

    @cached_property
    def description(self) -> str:
        return self.attributes.get_string("SeriesDescription")

    @property
    def modality(self) -> str:
        return self.attributes.get_string("Modality").upper()

    @property
    def display_name(self) -> str:
        """The name used in messages. Never Series Description, which may identify the patient."""
        return format_series_name(self.number, self.uid)

    @property
    def sort_key(self) -> tuple[int, str]:
        return self.number or 0, self.uid

    @cached_property
    def images(self) -> tuple[DicomInstance, ...]:
        """Image instances, excluding presentation states, raw data and secondary captures."""
        images = [instance for instance in self.instances if _is_image(instance)]
        primary_images = [
            image
            for image in images
            if "Secondary Capture" not in get_sop_class_name(image.attributes)
        ]
        return tuple(primary_images or images)

    @cached_property
    def frames(self) -> tuple[Frame, ...]:
        return tuple(frame for image in self.images for frame in get_frames(image))

    def validate_instances(self) -> None:
        """Raise `NotAssessedError` if any image instance is corrupt."""
        if self._validation_error:
            raise NotAssessedError(self._validation_error)

    @cached_property
    def _validation_error(self) -> str | None:
        for image in self.images:
            if error_message := get_pixel_data_error(image):
                instance_number = image.attributes.get_int("InstanceNumber")
                return (
                    f"Instance {image.uid if instance_number is None else instance_number} of "
                    f"{self.display_name} {error_message}."
                )
        declared_frame_count = sum(image.frame_count for image in self.images)
        if len(self.frames) < declared_frame_count:
            return (
                f"Only {len(self.frames)} of the {declared_frame_count} frames of "
                f"{self.display_name} are described."
            )
        return None


def read_series(paths: Iterable[Path]) -> tuple[list[DicomSeries], list[str]]:
    """Return the series in `paths` by number, and a message per unreadable DICOM file."""
    instances: dict[str, DicomInstance] = {}
    error_messages = []
    for path in iter_files(paths):
        try:
            instance = read_instance(path)
        except NotAssessedError as error:
            error_messages.append(str(error))
            continue
        if instance is None:
            continue
        if not instance.attributes.get_string("SeriesInstanceUID"):
            error_messages.append("its header is cut short or names no series")
        elif instance.uid not in instances or get_pixel_data_error(instances[instance.uid]):
            instances[instance.uid] = instance
    instances_by_series: dict[str, list[DicomInstance]] = {}
    for instance in sorted(instances.values(), key=_get_instance_sort_key):
        instances_by_series.setdefault(
            instance.attributes.get_string("SeriesInstanceUID"), []
        ).append(instance)
    series_list = [
        DicomSeries(uid, tuple(series_instances))
        for uid, series_instances in instances_by_series.items()
    ]
    return sorted(series_list, key=lambda series: series.sort_key), error_messages


def format_series_names(series: Sequence[DicomSeries]) -> str:
    """Format the numbers of `series`, for example "series 2, 4 and 17"."""
    labels = list(
        dict.fromkeys(dicom_series.display_name.removeprefix("series ") for dicom_series in series)
    )
    if len(labels) > 8:
        return f"series {labels[0]} to {labels[-1]}"
    return "series " + " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


def normalize_text(text: str) -> str:
    """Case-fold `text`, strip accents and replace punctuation with single spaces."""
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return re.sub(r"(?:[^\w+*]|_)+", " ", unicodedata.normalize("NFC", unaccented)).strip()


def _get_instance_sort_key(instance: DicomInstance) -> tuple[int, str]:
    return instance.attributes.get_int("InstanceNumber") or 0, instance.uid


def get_sop_class_name(attributes: DicomAttributes) -> str:
    return _get_uid_name(attributes.get_string("SOPClassUID"))


@lru_cache(maxsize=64)
def _get_uid_name(uid: str) -> str:
    return UID(uid).name


def _is_image(instance: DicomInstance) -> bool:
    return instance.pixel_offset is not None or bool(
        re.search(
            "Image Storage|^(Label Map )?Segmentation Storage",
            get_sop_class_name(instance.attributes),
        )
    )


def find_studies(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group the files in `paths` by Study Instance UID, skipping files without one."""
    paths_by_study: dict[str, list[Path]] = {}
    for path in iter_files(paths):
        if (attributes := read_study_attributes(path)) is not None:
            paths_by_study.setdefault(attributes.get_string("StudyInstanceUID"), []).append(path)
    return paths_by_study


def read_study_attributes(source: Path | BinaryIO) -> DicomAttributes | None:
    """Read the patient, study and series attributes of `source`.

    Return None if it is not DICOM or has no Study Instance UID.
    """
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                return read_study_attributes(file)
        header = parse_header(source, get_dictionary_entry("SeriesInstanceUID")[0] + 1)
    except NotAssessedError:
        return None
    except OSError as error:
        raise PrognodeError(f"{error.filename} cannot be read: {error.strerror}.") from None
    attributes = DicomAttributes.from_dataset(header.elements if header else {})
    return attributes if attributes.get_string("StudyInstanceUID") else None


def iter_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield every file under `paths` in sorted order, visiting linked directories once."""
    visited: set[str] = set()
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        for directory, file_names in walk_directory(path, visited):
            yield from filter(Path.is_file, (directory / name for name in file_names))
