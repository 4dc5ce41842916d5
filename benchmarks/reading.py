"""Reading studies, against SimpleITK's series reader and highdicom.

Run as `python -m benchmarks.reading`.
"""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.uid import JPEG2000Lossless, JPEGLosslessSV1, JPEGLSLossless

from benchmarks.measure import print_speedup, time_call, unpack_dataset
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.seg_writer import write_seg
from pipelines.imaging.volume import Volume
from pipelines.study.reader import read_study
from tests.support.environment import find_program

SYNTAXES = {
    "lossless JPEG": JPEGLosslessSV1,
    "JPEG-LS": JPEGLSLossless,
    "JPEG 2000": JPEG2000Lossless,
}


def read_with_prognode(directory: Path) -> None:
    for phase in read_study([directory]).dce[0].phases:
        phase.volume.load()


def read_with_itk(directory: Path) -> None:
    """Read each phase directory with SimpleITK, without classifying or ordering series."""
    for series in sorted(directory.iterdir()):
        if "seg" not in series.name:
            sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))


def write_compressed_copy(directory: Path, syntax: pydicom.uid.UID) -> Path:
    """Copy a quarter of the real study's slices to `directory`, encoded in `syntax`."""
    for path in unpack_dataset("breast-axial").glob("*/1-0[6-9]?.dcm"):
        copy = directory / path.parent.name / path.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if syntax == JPEGLosslessSV1:
            # pydicom has no encoder for it.
            subprocess.run([find_program("dcmcjpeg"), path, copy], check=True)
        else:
            image = pydicom.dcmread(path)
            image.compress(syntax)
            image.save_as(copy)
    return directory


def create_seg_readers(directory: Path) -> tuple[Callable[[], Any], Callable[[], Any]]:
    study = write_breast_study(
        directory, BreastStudy(t2=False, adc=False, pixel_mm=1.5, slice_mm=3)
    )
    grid, masks = study.masks[0].grid, []
    for number in range(50):
        array = np.zeros(grid.shape, bool)
        array[number % 10 : number % 10 + 10, 20:40, 3 * number : 3 * number + 3] = True
        masks.append(Volume(array, grid))
    path = write_seg(directory / "seg" / "seg.dcm", study.reference, masks)

    def run_prognode() -> None:
        for segment in read_study([directory]).tumor_segmentations[0].segments:
            segment.load()

    def run_peer() -> None:
        seg = hd.seg.segread(path)
        for number in seg.segment_numbers:
            seg.get_volume(segment_numbers=[number])

    return run_prognode, run_peer


def compare_functions(
    title: str, name: str, run_prognode: Callable[[], Any], run_peer: Callable[[], Any]
) -> None:
    own_seconds, peer_seconds = (
        min(time_call(function)[0] for _ in range(2)) for function in (run_prognode, run_peer)
    )
    print_speedup(title, own_seconds, name, peer_seconds)


def compare_readers(title: str, directory: Path) -> None:
    compare_functions(
        title, "SimpleITK", lambda: read_with_prognode(directory), lambda: read_with_itk(directory)
    )


def main() -> None:
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    compare_readers("Read `breast-axial`, 480 slices", unpack_dataset("breast-axial"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for label, syntax in SYNTAXES.items():
            compare_readers(
                f"Read 120 slices of {label}", write_compressed_copy(scratch / label, syntax)
            )
        for count in (7, 70):
            times = tuple(range(2, 4 * (count - 1), 4))
            write_breast_study(
                scratch / str(count), BreastStudy(post_seconds=times, t2=False, adc=False)
            )
            compare_readers(f"Read a DCE of {count} phases", scratch / str(count))
        compare_functions(
            "Read a SEG of 50 segments, and its study's headers",
            "highdicom",
            *create_seg_readers(scratch / "seg"),
        )


if __name__ == "__main__":
    main()
