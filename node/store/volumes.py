"""Files that pass the volumes of derived series from the analysis worker to the report worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from node import files
from pipelines.imaging.volume import Grid, Volume

SeriesKind = Literal["subtraction", "kinetics"]
# A file's name is this prefix and the index of its reference volume.
_FILE_PREFIXES: dict[SeriesKind, str] = {"subtraction": "", "kinetics": "kinetics-"}


def save_volumes(
    volumes_by_kind: Mapping[SeriesKind, Mapping[int, Volume]], directory: Path
) -> Path | None:
    """Save the volumes to a new subdirectory of `directory`, or return None if there are none."""
    if not any(volumes_by_kind.values()):
        return None
    output_directory = files.create_directory(files.generate_unique_path(directory))
    for kind, volumes in volumes_by_kind.items():
        for reference_index, volume in volumes.items():
            path = output_directory / f"{_FILE_PREFIXES[kind]}{reference_index}.npz"
            np.savez(path, array=volume.array, affine=volume.grid.affine)
    files.secure_directory(output_directory)
    return output_directory


def load_volumes(kind: SeriesKind, directory: Path | None) -> dict[int, Volume]:
    volumes, prefix = {}, _FILE_PREFIXES[kind]
    for path in directory.glob(f"{prefix}[0-9]*.npz") if directory else ():
        with np.load(path) as npz_file:
            array = npz_file["array"]
            grid = Grid(array.shape, npz_file["affine"])
            volumes[int(path.stem.removeprefix(prefix))] = Volume(array, grid)
    return volumes
