"""Every feature equals PyRadiomics' on seeded random images, masks and settings."""

import numpy as np
import pytest
from radiomics import glcm
from radiomics.featureextractor import RadiomicsFeatureExtractor
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pipelines.features.base import FeatureError
from pipelines.features.extraction import extract_role_features
from pipelines.features.sets import FEATURE_CLASSES, FeatureSet
from pipelines.imaging.volume import Grid, RegionOfInterest, Volume

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# PyRadiomics has a number for these where Prognode gives a reason.
DEGENERATE_FEATURES = ("AxisLength", "Flatness", "Elongation", "Skewness", "Kurtosis")
DEGENERATE_REASONS = ("under 8 voxels", "one grey level", "grey levels for a range")


def select_option(rng, *options):
    return options[rng.integers(len(options))]


def generate_mask(rng, shape):
    kind = select_option(rng, "blob", "blob", "dense", "sparse", "full", "plane", "lattice")
    if kind == "blob":
        field = ndimage.gaussian_filter(rng.standard_normal(shape), 1.5)
        return field >= np.quantile(field, rng.uniform(0.3, 0.9))
    mask = rng.random(shape) < {"sparse": 0.06, "full": 1}.get(kind, 0.75)
    if kind == "plane":
        axis = rng.integers(3)
        mask &= np.indices(shape)[axis] == rng.integers(shape[axis])
    if kind == "lattice":
        mask &= np.indices(shape).sum(axis=0) % 2 == 0
    return mask


def generate_region(rng, min_size, max_size, margin=0):
    mask = generate_mask(rng, tuple(rng.integers(min_size, max_size, 3)))
    mask = np.pad(mask, rng.integers(0, margin + 1, (3, 2)))
    noise = ndimage.gaussian_filter(rng.standard_normal(mask.shape), select_option(rng, 0, 0.7, 2))
    dtype = select_option(rng, np.int16, np.uint16, np.int32, np.float32, np.float64)
    mean = 600 if dtype is np.uint16 else select_option(rng, -40, 600)
    image = (mean + noise / (noise.std() or 1) * rng.uniform(10, 90)).astype(dtype)
    spacing = select_option(rng, (1, 1, 1), (3, 0.5, 0.5), rng.uniform(0.6, 2.5, 3), (2, 0.8, 0.8))
    axes = select_option(rng, np.eye(3), Rotation.random(rng=rng).as_matrix())
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes[::-1] * spacing, rng.uniform(-90, 90, 3)])
    grid = Grid(mask.shape, affine)
    return RegionOfInterest(Volume(image, grid), Volume(mask, grid))


def generate_texture_settings(rng):
    return {
        "force2D": select_option(rng, False, False, True),
        "force2Ddimension": int(rng.integers(3)),
        "distances": select_option(rng, [1], [1], [2], [1, 2], [1, 3]),
        "weightingNorm": select_option(
            rng, None, None, None, "manhattan", "euclidean", "infinity", "no_weighting"
        ),
        "symmetricalGLCM": select_option(rng, True, True, False),
        "gldm_a": select_option(rng, 0, 0, 1, 3),
        "voxelArrayShift": select_option(rng, 0, 300),
        "minimumROIDimensions": 1,
    } | select_option(
        rng,
        {"binWidth": 25.0},
        {"binWidth": rng.uniform(12, 80)},
        {"binCount": int(rng.integers(2, 33))},
    )


def generate_filters(rng):
    wavelet = {
        "wavelet": select_option(rng, "coif1", "haar", "db2", "sym4", "bior1.3"),
        "level": select_option(rng, 1, 1, 2),
        "start_level": select_option(rng, 0, 0, 1),
    }
    other = select_option(rng, "Square", "SquareRoot", "Logarithm", "Gradient")
    return {
        "Original": {},
        "LoG": {"sigma": [select_option(rng, 1.0, 3.0, rng.uniform(0.5, 6))]},
        **select_option(rng, {"Wavelet": wavelet}, {"Wavelet": wavelet}, {other: {}}),
    }


@pytest.fixture
def indeterminate_features(monkeypatch):
    """Collect the features that PyRadiomics decides by the sign of a rounding error.

    Those are Imc2 where the two levels of a pair are exactly independent in some direction, and
    Correlation and Imc1 where one of the levels is constant.
    """
    names_by_image = []
    calculate = glcm.RadiomicsGLCM._calculateCoefficients

    def calculate_and_inspect(calculator):
        calculate(calculator)
        joint, px, py = calculator.P_glcm, *map(calculator.coefficients.get, ("px", "py"))
        has_several_cells = np.count_nonzero(joint, axis=(1, 2)) > 1
        is_independent = np.abs(joint - px * py).max(axis=(1, 2)) < 1e-9
        is_constant = np.maximum(px.max(axis=(1, 2)), py.max(axis=(1, 2))) > 1 - 1e-9
        names_by_image.append(
            ["Imc2"] * int((has_several_cells & is_independent).any())
            + ["Correlation", "Imc1"] * int((has_several_cells & is_constant).any())
        )

    monkeypatch.setattr(glcm.RadiomicsGLCM, "_calculateCoefficients", calculate_and_inspect)
    return names_by_image


def assert_equals_pyradiomics(region, parameters, indeterminate_features=()):
    feature_set = FeatureSet("site", "pyradiomics", ("t2",), parameters)
    extractor = RadiomicsFeatureExtractor(**parameters["setting"], additionalInfo=False)
    extractor.enabledImagetypes = parameters.get("imageType", {"Original": {}})
    extractor.enabledFeatures = parameters["featureClass"]
    try:
        results = extract_role_features(feature_set, None, region)
    except FeatureError as error:
        if "one grey level" not in str(error):
            with pytest.raises(ValueError):
                extractor.execute(region.image.to_sitk(), region.mask.to_sitk())
        return
    try:
        expected = extractor.execute(region.image.to_sitk(), region.mask.to_sitk())
    except RuntimeError:
        # No offset in `distances` fits in the mask's bounding box.
        assert all(isinstance(results[name], str) for name in results if "_gldm_" in name)
        return

    images = dict.fromkeys(name.partition("_")[0] for name in expected if "_glcm_" in name)
    excluded = {
        f"{image}_glcm_{feature}"
        for image, features in zip(images, indeterminate_features, strict=True)
        for feature in features
    }
    values = {name: value for name, value in results.items() if isinstance(value, float)}
    assert values.keys() <= expected.keys() <= results.keys()
    for name in expected.keys() - values.keys():
        assert (
            np.isnan(expected[name])
            or name.endswith(DEGENERATE_FEATURES)
            or any(reason in results[name] for reason in DEGENERATE_REASONS)
        ), name
    differences = {
        name: (value, expected[name])
        for name, value in values.items()
        # Imc2 and MCC are square roots, which magnify a rounding error near zero.
        if name not in excluded
        and value
        != pytest.approx(
            float(np.real(expected[name])),
            rel=1e-6,
            abs=1e-6 if name.endswith(("Imc2", "MCC")) else 1e-9,
        )
    }
    assert not differences, parameters


@pytest.mark.parametrize("seed", range(150))
def test_shape_and_texture_equal_pyradiomics(seed, indeterminate_features):
    rng = np.random.default_rng([1, seed])
    region = generate_region(rng, *select_option(rng, (1, 7), (4, 14), (4, 14), (14, 22)))
    parameters = {
        "setting": generate_texture_settings(rng),
        "featureClass": dict.fromkeys(FEATURE_CLASSES),
    }

    assert_equals_pyradiomics(region, parameters, indeterminate_features)


@pytest.mark.parametrize("seed", range(40))
def test_resampled_and_filtered_features_equal_pyradiomics(seed, indeterminate_features):
    rng = np.random.default_rng([2, seed])
    region = generate_region(rng, 5, 12, margin=select_option(rng, 0, 6, 30))
    preprocessing = {
        "resampledPixelSpacing": select_option(rng, None, [1, 1, 1], [1, 1, 1], [0.9, 1.3, 0]),
        "interpolator": select_option(rng, "sitkBSpline", "sitkBSpline", "sitkLinear"),
        "padDistance": select_option(rng, 5, 5, 0, 9),
        "preCrop": select_option(rng, False, False, True),
        "normalize": select_option(rng, False, False, True),
        "normalizeScale": 100,
    }
    parameters = {
        "setting": generate_texture_settings(rng) | preprocessing | {"distances": [1]},
        "imageType": generate_filters(rng),
        "featureClass": dict.fromkeys(("shape", "firstorder", "glrlm", "glszm", "ngtdm")),
    }

    assert_equals_pyradiomics(region, parameters, indeterminate_features)


@pytest.mark.parametrize("seed", range(6))
def test_runs_and_zones_across_windows_equal_pyradiomics(seed):
    rng = np.random.default_rng([3, seed])
    shape = tuple(rng.permutation([6, 20, 150]))
    field = ndimage.gaussian_filter(rng.standard_normal(shape), (1, 4, 12)[seed % 3])
    grid = Grid(shape, np.eye(4))
    region = RegionOfInterest(Volume(field, grid), Volume(generate_mask(rng, shape), grid))
    parameters = {
        "setting": {"binCount": int(rng.integers(2, 6))},
        "featureClass": dict.fromkeys(("shape", "glrlm", "glszm")),
    }

    assert_equals_pyradiomics(region, parameters)


@pytest.mark.parametrize("interpolator", ["sitkBSpline", "sitkLinear", "sitkNearestNeighbor"])
@pytest.mark.parametrize("spacing", [(5, 1.8, 1.8), (2.5, 0.7, 0.7), (3, 0.4, 0.4)])
def test_rounding_far_from_image_edges_equals_pyradiomics(interpolator, spacing):
    """At these spacings, rounding error decides ties between neighbors and integer truncation."""
    rng = np.random.default_rng(4)
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.diag(spacing)[::-1], rng.uniform(-150, 50, 3)])
    grid = Grid((10, 130, 130), affine)
    mask = np.zeros(grid.shape, bool)
    mask[3:7, 44:58, 45:60] = True
    image = rng.integers(0, 900, grid.shape).astype(np.int16)
    parameters = {
        "setting": {"resampledPixelSpacing": [1, 1, 1], "interpolator": interpolator},
        "featureClass": dict.fromkeys(("shape", "firstorder")),
    }

    assert_equals_pyradiomics(RegionOfInterest(Volume(image, grid), Volume(mask, grid)), parameters)
