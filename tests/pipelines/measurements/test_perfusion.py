import csv

import numpy as np
import pytest
from scipy.linalg import expm

from pipelines.dicom.geometry import LazyVolume
from pipelines.imaging.volume import Volume
from pipelines.measurements import perfusion
from pipelines.measurements.deconvolution import (
    HEMATOCRIT,
    RELAXIVITY,
    compute_population_aif,
    convert_to_concentration,
    fit_perfusion,
)
from pipelines.registration.dce import load_registered_dce
from pipelines.study.model import DceAcquisition, DcePhase
from tests.support.feature_regions import create_axial_grid


def read_cases(path):
    with path.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [
        {
            key: np.array(value.split(), float).squeeze()
            for key, value in row.items()
            if key != "label"
        }
        for row in rows
    ]


def compute_truncated_volume(case, seconds):
    """Integrate the two-compartment response up to `seconds`, in ml/100 ml."""
    vp, ve, flow, permeability = case["vp"], case["ve"], case["fp"] / 6000, case["ps"] / 60
    rates = np.array(
        [[-(flow + permeability) / vp, permeability / vp], [permeability / ve, -permeability / ve]]
    )
    integrals = np.linalg.solve(rates, (expm(rates * seconds) - np.eye(2)) @ [flow / vp, 0])
    return 100 * np.dot([vp, ve], integrals)


def compute_median_errors(directory, interval_s, is_measured):
    errors, samples_per_phase = [], round(interval_s / 0.5)
    for case in (case for path in sorted(directory.glob("2cxm*.csv")) for case in read_cases(path)):
        seconds, tissue, plasma = (
            case[name][: 600 // samples_per_phase * samples_per_phase]
            .reshape(-1, samples_per_phase)
            .mean(axis=1)
            for name in ("t", "C_t", "cp_aif")
        )
        fit = fit_perfusion(seconds, tissue, plasma if is_measured else None)
        observed_s = (
            seconds[-1] - case["arterial_delay"] - case["t"][np.argmax(case["cp_aif"] > 0.5)]
        )
        expected = case["fp"], compute_truncated_volume(case, observed_s)
        errors.append(np.abs(np.divide([fit.plasma_flow, fit.distribution_volume], expected) - 1))
    assert len(errors) == 48
    return np.median(errors, axis=0)


@pytest.mark.parametrize(
    ("interval_s", "is_measured", "flow_limit"),
    [(0.5, True, 0.1), (5, True, 0.1), (10, False, 0.1), (20, False, 0.25)],
)
def test_osipi_flow_and_volume(realdata, interval_s, is_measured, flow_limit):
    flow, volume = compute_median_errors(realdata("perfusion"), interval_s, is_measured)

    assert flow < flow_limit
    assert volume < 0.1


def test_osipi_concentrations(realdata):
    for case in read_cases(realdata("perfusion") / "SI2Conc_data.csv"):
        # The reference leaves the first point out of its baseline.
        ratio = case["s"] / case["s"][1 : int(case["numbaselinepts"])].mean()

        actual = convert_to_concentration(ratio, case["T1base"], case["TR"], case["FA"], case["r1"])

        assert actual == pytest.approx(case["conc"], abs=1e-5)


GRID = create_axial_grid((8, 8, 16), (3, 3, 3))
IS_HEART = np.indices(GRID.shape)[2] < 8
HEART, LESION = Volume(IS_HEART, GRID), Volume(~IS_HEART, GRID)


def create_dce(seconds, load=None, **fields):
    phases = tuple(
        DcePhase(LazyVolume(GRID, None, lambda time_s=time_s: load(time_s)), time_s)
        for time_s in seconds
    )
    return DceAcquisition(
        phases, 1, None, None, **{"repetition_time_ms": 4, "flip_angle_degrees": 20} | fields
    )


def simulate_one_compartment(interval_s, dose=1.0, arterial_fraction=1.0):
    """Simulate a DCE with a flow of 50 ml/100 ml/min and a volume of 30 ml/100 ml."""
    fine_times = np.arange(0, 300, 0.05)
    plasma = dose * compute_population_aif(fine_times - 4)
    tissue = 0.05 * np.convolve(plasma, 50 / 6000 * np.exp(-fine_times / 36))[: fine_times.size]

    def compute_signal(curve, seconds, t1):
        mean_concentration = np.interp(
            seconds + np.linspace(-0.5, 0.5, 21) * interval_s, fine_times, curve
        ).mean()
        decay = np.exp(-0.004 * (1 / t1 + RELAXIVITY * mean_concentration))
        return 1e4 * (1 - decay) / (1 - np.cos(np.radians(20)) * decay)

    def load_phase(seconds):
        blood = compute_signal(arterial_fraction * plasma * (1 - HEMATOCRIT), seconds, 1.7)
        return Volume(np.where(IS_HEART, blood, compute_signal(tissue, seconds - 6, 1.5)), GRID)

    return load_registered_dce(
        create_dce([-900, *np.arange(1, 280, interval_s)], load_phase), correct_motion=False
    )


@pytest.mark.parametrize(
    ("registered_dce", "source"),
    [
        (simulate_one_compartment(2, dose=0.6), "measured"),
        (simulate_one_compartment(2, arterial_fraction=0.05), "population"),
        (simulate_one_compartment(8), "population"),
    ],
)
def test_simulated_perfusion_is_recovered(registered_dce, source):
    arterial_input = perfusion.find_arterial_input(registered_dce, HEART)

    actual = perfusion.measure_perfusion(registered_dce, LESION, arterial_input)

    assert perfusion.get_exclusion_reason(registered_dce.dce) is None
    assert source in arterial_input.note
    expected = {"plasma_flow": 50, "distribution_volume": 30, "mean_transit_s": 36}
    assert actual == pytest.approx(expected, rel=0.08)


def test_nonenhancing_lesion_has_no_perfusion():
    registered_dce = simulate_one_compartment(8, dose=0)

    actual = perfusion.measure_perfusion(registered_dce, LESION, perfusion.ArterialInput(None))

    assert "does not follow" in actual


@pytest.mark.parametrize(
    ("dce", "reason"),
    [
        (create_dce([-60, 90, 180, 270, 360, 450]), "too slow"),
        (create_dce([-60, 120]), "too slow"),
        (create_dce([-60, *range(5, 60, 5), 200, 400]), "too slow"),
        (create_dce([-60, *range(60, 300, 5)]), "too slow"),
        (create_dce([-60, *range(5, 60, 5)]), "too short"),
        (create_dce([None] * 40), "no times"),
        (create_dce(range(-5, 200, 5), flip_angle_degrees=None), "flip angle"),
    ],
)
def test_unsuitable_dce_withholds_perfusion(dce, reason):
    assert reason in perfusion.get_exclusion_reason(dce)
