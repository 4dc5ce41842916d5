"""The parameters of `prognode train`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from models.bundle.card import TargetSpec, Timing
from models.dataset.source import TableSource


@dataclass(frozen=True)
class TrainingRequest:
    table: Path
    recipe: str
    target: TargetSpec
    name: str = "model"
    id_column: str | None = None
    joins: tuple[str, ...] = ()
    mappings: tuple[str, ...] = ()
    groups: Path | None = None
    test: Path | None = None
    timing: Timing | None = None
    pipelines: tuple[str, ...] = ()
    # The names of all known pipelines, from which `pipelines` is validated or inferred.
    pipelines_by_organ: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rounds: int | None = None
    input_groups: bool = False
    # Column names, in which * matches any text.
    included_columns: tuple[str, ...] = ()
    excluded_columns: tuple[str, ...] = ()
    # Permit learners that store training rows in the bundle.
    allow_patient_rows: bool = False
    # The column to leave one value of out in each fold.
    site_column: str | None = None
    harmonize: bool = False
    subgroup_columns: tuple[str, ...] = ()
    # With repeated readings, a column whose ICC is at most this is excluded.
    icc_threshold: float = 0.75
    seed: int = 0
    jobs: int = -1
    # The unit of each measurement that a node computes, by name.
    measurements: Mapping[str, str] = field(default_factory=dict)

    @property
    def source(self) -> TableSource:
        return TableSource(
            self.table, self.id_column, self.joins, self.mappings, shares_mappings=bool(self.test)
        )

    @property
    def test_source(self) -> TableSource | None:
        if self.test is None:
            return None
        return replace(self.source, path=self.test, is_secondary=True)

    @property
    def per_lesion(self) -> bool:
        return self.recipe == "nodes"
