"""Stored metadata of the DICOM instances that the node has created."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from node.config.network import ResultKind
from pipelines.findings import FrozenRecord, SourceFrame

if TYPE_CHECKING:
    from pydicom import Dataset


class PredecessorDocument(NamedTuple):
    series_uid: str
    sop_instance_uid: str


class ResultObject(FrozenRecord):
    kind: ResultKind
    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    series_uid: str
    # Digests that let a later version reuse this instance: `made_from` covers its inputs, and
    # `pixels` the pixel data of a derived series.
    made_from: str = ""
    pixels: str = ""
    # For an SR: all predecessor documents, newest first.
    replaces: tuple[PredecessorDocument, ...] = ()
    # For an SR: the names of all series that this or an earlier version withdrew.
    withdrawn: tuple[str, ...] = ()

    @classmethod
    def from_dataset(
        cls, kind: ResultKind, path: Path, dataset: Dataset, **extra_fields: Any
    ) -> Self:
        return cls(
            kind=kind,
            path=path,
            sop_class_uid=str(dataset.SOPClassUID),
            sop_instance_uid=str(dataset.SOPInstanceUID),
            series_uid=str(dataset.SeriesInstanceUID),
            **extra_fields,
        )

    @property
    def frame(self) -> SourceFrame:
        """A reference to this instance."""
        return SourceFrame(sop_class_uid=self.sop_class_uid, sop_instance_uid=self.sop_instance_uid)
