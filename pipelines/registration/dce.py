"""The phases of a DCE acquisition, registered to its early phase."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipelines.imaging.resampling import resample_image
from pipelines.imaging.threads import map_in_threads
from pipelines.imaging.volume import Grid, Volume
from pipelines.registration.motion import MotionEstimate, MotionEstimator
from pipelines.study.gain import equalize_gains
from pipelines.study.model import DceAcquisition

SLAB_SLICE_COUNT = 16


@dataclass(frozen=True, eq=False)
class RegisteredDce:
    """DCE phases as acquired, with their transforms; regions are resampled on demand."""

    dce: DceAcquisition
    phases: tuple[Volume, ...]
    motions: tuple[MotionEstimate, ...]
    gain_notes: tuple[str, ...] = ()

    @property
    def early(self) -> Volume:
        return self.phases[self.dce.early_index]

    @property
    def grid(self) -> Grid:
        return self.early.grid

    @property
    def motion_mm(self) -> float:
        return max(motion.mean_mm for motion in self.motions)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.gain_notes + tuple(
            f"DCE phase {phase_index} could not be lined up with the early phase; "
            "motion may distort the results."
            for phase_index, motion in enumerate(self.motions)
            if motion.failed
        )

    def resample_phase(self, phase_index: int, grid: Grid) -> Volume:
        """Resample one motion-corrected phase onto `grid`, as float32."""
        motion = self.motions[phase_index]
        return resample_image(self.phases[phase_index], grid, motion.transform, motion.max_mm)

    def compute_subtraction(self, phase_index: int, grid: Grid) -> Volume:
        """Subtract the pre-contrast phase on `grid`, slab by slab to limit memory."""
        difference = np.empty(grid.shape, dtype=np.float32)
        for start in range(0, grid.shape[0], SLAB_SLICE_COUNT):
            box = np.s_[start : start + SLAB_SLICE_COUNT, :, :]
            slab = grid.crop(box)
            difference[box] = (
                self.resample_phase(phase_index, slab).array - self.resample_phase(0, slab).array
            )
        return Volume(difference, grid)


def load_registered_dce(dce: DceAcquisition, correct_motion: bool) -> RegisteredDce:
    phases, gain_notes = equalize_gains(
        map_in_threads(lambda phase: phase.volume.load(), dce.phases), dce.early_index
    )
    if not correct_motion:
        return RegisteredDce(dce, phases, (MotionEstimate(),) * len(phases), gain_notes)
    fixed = phases[dce.early_index]
    estimator = MotionEstimator(fixed)
    motions = map_in_threads(
        lambda phase: MotionEstimate() if phase is fixed else estimator.estimate_motion(phase),
        phases,
    )
    return RegisteredDce(dce, phases, tuple(motions), gain_notes)


def threshold_enhancement(
    pre: NDArray[np.float32], post: NDArray[np.float32], min_fraction: float
) -> NDArray[np.bool_]:
    """Return where (post − pre) / pre >= `min_fraction`, exactly for integer signals."""
    return (pre > 0) & (100 * (post - pre) >= round(100 * min_fraction) * pre)
