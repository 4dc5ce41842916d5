"""The base class of SEG and RTSTRUCT objects."""

from dataclasses import dataclass
from typing import ClassVar

from pipelines.dicom.instances import DicomInstance
from pipelines.dicom.series import DicomSeries


@dataclass(frozen=True, eq=False)
class MaskInstance:
    modality: ClassVar[str]
    # A series containing only this instance.
    series: DicomSeries

    @property
    def instance(self) -> DicomInstance:
        return self.series.instances[0]

    @property
    def display_name(self) -> str:
        return f"{self.modality} in {self.series.display_name}"

    @property
    def truncation_message(self) -> str:
        return f"The {self.display_name} is cut short or names no segments."
