"""Selection of the clinical tables' further columns, such as outcomes, for a cohort table."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from models.bundle.card import get_base_quantity_name
from models.clinical.variables import VARIABLES
from models.dataset.columns import is_outcome
from models.dataset.endpoints import ENDPOINTS
from models.tables import normalize_column_name
from node.batch.errors import BatchError
from node.batch.pseudonyms import is_identifying_column
from node.clinical.table import ClinicalTable
from pipelines.findings import Side
from pipelines.measurements.quantities import QUANTITIES

_ENDPOINT_COLUMNS = {
    column
    for name, endpoint in ENDPOINTS.items()
    for columns in ((name,), *(derivation.columns for derivation in endpoint.derivations))
    for column in columns
}
_KNOWN_COLUMNS = {*VARIABLES, *QUANTITIES, *_ENDPOINT_COLUMNS} | {
    "subtype", "status", "years", "site", "scanner"
}  # fmt: skip
_BINARY_PATTERN = re.compile(r"[01]([.,]0)?|y(es)?|no?|true|false", re.IGNORECASE)


def is_shareable_column(name: str, cells: Sequence[str]) -> bool:
    """Return whether the column is a known variable or an outcome, by name or as yes and no."""
    is_expected = (
        get_base_quantity_name(name) in _KNOWN_COLUMNS
        or is_outcome(name)
        or all(map(_BINARY_PATTERN.fullmatch, cells))
    )
    return is_expected and not is_identifying_column(name, cells)


class ExtraColumns:
    """The columns of `tables` that are not model inputs. A later table overrides an earlier one."""

    def __init__(
        self,
        tables: Sequence[ClinicalTable],
        generated_columns: Collection[str],
        keep_columns: Sequence[str],
        is_pseudonymized: bool,
    ) -> None:
        self._tables = tables
        cells: dict[str, list[str]] = defaultdict(list)
        for table in tables:
            for name, texts in table.get_extra_cells().items():
                cells[name] += texts
        kept_names = set(map(normalize_column_name, keep_columns))
        if unknown_names := kept_names - cells.keys():
            raise BatchError(
                f"--keep {min(unknown_names)} is not a further column of --clinical or of a "
                f"manifest: {', '.join(cells) or 'none'}."
            )
        self.excluded_names = [
            name
            for name in cells
            if is_pseudonymized
            and not (name in kept_names or is_shareable_column(name, cells[name]))
        ]
        # Prefix those, such as "status" or "baseline_volume_ml", that collide with generated ones.
        reserved = {*generated_columns, *QUANTITIES, "subtype"} - VARIABLES.keys()
        self.output_names = {
            name: f"outcome_{name}" if get_base_quantity_name(name) in reserved else name
            for name in cells
            if name not in self.excluded_names
        }

    def get_cells(
        self, patient_id: str, issuer: str, side: Side | None, issuers: Collection[str]
    ) -> dict[str, str | None]:
        """Return one patient's cells by output name."""
        cells: dict[str, str] = {}
        for table in self._tables:
            cells |= table.get_extra_values(patient_id, issuer, side, issuers)
        return {output_name: cells.get(name) for name, output_name in self.output_names.items()}
