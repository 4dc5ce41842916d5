"""Published values: PyRadiomics' baselines and the IBSI digital phantom."""

import ast
import csv
import json

import numpy as np
import pytest

from pipelines.features import averaged, mazda
from pipelines.features.base import FeatureError
from pipelines.features.extraction import extract_role_features
from pipelines.features.levels import GrayLevels, MaskLayout
from pipelines.features.loader import read_region
from pipelines.features.sets import FEATURE_CLASSES, load_feature_set
from pipelines.measurements.pet import compute_suv_peak
from tests.support.feature_regions import create_site_set, extract_site_features


def read_baselines(directory, case):
    """Return the settings and values of each configuration and feature class."""
    configurations = {}
    for feature_class in FEATURE_CLASSES:
        with (directory / f"baseline_{feature_class}.csv").open() as file:
            (_, *titles), *rows = csv.reader(file)
        for column, title in enumerate(titles, start=1):
            cells = {row[0]: row[column] for row in rows}
            if cells["diagnostics_Configuration_TestCase"] == case:
                settings = ast.literal_eval(cells["diagnostics_Configuration_Settings"])
                values = {
                    name: float(cell)
                    for name, cell in cells.items()
                    if name.startswith("original_")
                }
                configurations[title, feature_class] = settings, values
    return configurations


@pytest.mark.parametrize("case", ["brain2", "breast1"])
def test_pyradiomics_baselines(realdata, tmp_path, case):
    directory = realdata("radiomics") / "pyradiomics"
    files = directory / f"{case}_image.nrrd", directory / f"{case}_label.nrrd"
    region, _ = read_region(*files, load_feature_set("shrinkage"))
    compared_count, rejected_count = 0, 0
    for (title, feature_class), (settings, expected) in read_baselines(directory, case).items():
        classes = {feature_class: [name.rpartition("_")[2] for name in expected]}
        (tmp_path / "set.json").write_text(
            json.dumps({"setting": settings, "featureClass": classes})
        )
        feature_set = load_feature_set(tmp_path / "set.json")
        if title.endswith("flatRegion"):
            with pytest.raises(FeatureError, match=r"one grey level.*bin width of 5000"):
                extract_role_features(feature_set, None, region)
            rejected_count += 1
        else:
            assert extract_role_features(feature_set, None, region) == pytest.approx(
                expected, rel=1e-6
            ), title
            compared_count += len(expected)
    assert (compared_count, rejected_count) == (590, 5)


def parse_tag_mapping(text):
    return dict(pair.split("=") for pair in text.split())


GLCM_TAGS = parse_tag_mapping("""
    MaximumProbability=joint_max JointAverage=joint_avg SumSquares=joint_var JointEntropy=joint_entr
    DifferenceAverage=diff_avg DifferenceVariance=diff_var DifferenceEntropy=diff_entr
    SumAverage=sum_avg SumEntropy=sum_entr JointEnergy=energy Contrast=contrast Id=inv_diff
    Idn=inv_diff_norm Idm=inv_diff_mom Idmn=inv_diff_mom_norm InverseVariance=inv_var
    Correlation=corr Autocorrelation=auto_corr ClusterTendency=clust_tend ClusterShade=clust_shade
    ClusterProminence=clust_prom Imc1=info_corr1 Imc2=info_corr2
""")
GLRLM_TAGS = parse_tag_mapping("""
    ShortRunEmphasis=sre LongRunEmphasis=lre LowGrayLevelRunEmphasis=lgre
    HighGrayLevelRunEmphasis=hgre ShortRunLowGrayLevelEmphasis=srlge
    ShortRunHighGrayLevelEmphasis=srhge LongRunLowGrayLevelEmphasis=lrlge
    LongRunHighGrayLevelEmphasis=lrhge GrayLevelNonUniformity=glnu
    GrayLevelNonUniformityNormalized=glnu_norm RunLengthNonUniformity=rlnu
    RunLengthNonUniformityNormalized=rlnu_norm RunPercentage=r_perc GrayLevelVariance=gl_var
    RunVariance=rl_var RunEntropy=rl_entr
""")
# Each class's pattern of IBSI tags, and its features' parts in that pattern.
IBSI_TAGS = {
    "glcm": ("cm_{}_3D_avg", GLCM_TAGS),
    "glrlm": ("rlm_{}_3D_avg", GLRLM_TAGS),
    "shape": ("morph_{}", parse_tag_mapping("""
        MeshVolume=volume VoxelVolume=vol_approx SurfaceArea=area_mesh SurfaceVolumeRatio=av
        Sphericity=sphericity Maximum3DDiameter=diam MajorAxisLength=pca_maj_axis
        MinorAxisLength=pca_min_axis LeastAxisLength=pca_least_axis Elongation=pca_elongation
        Flatness=pca_flatness
    """)),
    "firstorder": ("{}", parse_tag_mapping("""
        Mean=stat_mean Variance=stat_var Skewness=stat_skew Median=stat_median Minimum=stat_min
        10Percentile=stat_p10 90Percentile=stat_p90 Maximum=stat_max InterquartileRange=stat_iqr
        Range=stat_range MeanAbsoluteDeviation=stat_mad RobustMeanAbsoluteDeviation=stat_rmad
        Energy=stat_energy RootMeanSquared=stat_rms Entropy=ih_entropy Uniformity=ih_uniformity
    """)),
    "glszm": ("szm_{}_3D", parse_tag_mapping("""
        SmallAreaEmphasis=sze LargeAreaEmphasis=lze LowGrayLevelZoneEmphasis=lgze
        HighGrayLevelZoneEmphasis=hgze SmallAreaLowGrayLevelEmphasis=szlge
        SmallAreaHighGrayLevelEmphasis=szhge LargeAreaLowGrayLevelEmphasis=lzlge
        LargeAreaHighGrayLevelEmphasis=lzhge GrayLevelNonUniformity=glnu
        GrayLevelNonUniformityNormalized=glnu_norm SizeZoneNonUniformity=zsnu
        SizeZoneNonUniformityNormalized=zsnu_norm ZonePercentage=z_perc GrayLevelVariance=gl_var
        ZoneVariance=zs_var ZoneEntropy=zs_entr
    """)),
    "gldm": ("ngl_{}_3D", parse_tag_mapping("""
        SmallDependenceEmphasis=lde LargeDependenceEmphasis=hde LowGrayLevelEmphasis=lgce
        HighGrayLevelEmphasis=hgce SmallDependenceLowGrayLevelEmphasis=ldlge
        SmallDependenceHighGrayLevelEmphasis=ldhge LargeDependenceLowGrayLevelEmphasis=hdlge
        LargeDependenceHighGrayLevelEmphasis=hdhge GrayLevelNonUniformity=glnu
        DependenceNonUniformity=dcnu DependenceNonUniformityNormalized=dcnu_norm
        GrayLevelVariance=gl_var DependenceVariance=dc_var DependenceEntropy=dc_entr
    """)),
    "ngtdm": ("ngt_{}_3D", parse_tag_mapping("""
        Coarseness=coarseness Contrast=contrast Busyness=busyness Complexity=complexity
        Strength=strength
    """)),
}  # fmt: skip


@pytest.fixture
def phantom(realdata):
    directory = realdata("radiomics") / "ibsi"
    files = directory / "image" / "phantom.nii.gz", directory / "mask" / "mask.nii.gz"
    return read_region(*files, create_site_set(setting={"binWidth": 1}))[0].crop_to_mask(10)


@pytest.fixture
def reference_value(realdata):
    """A lookup of a tag's value, within its tolerance plus three-digit rounding."""
    path = realdata("radiomics") / "ibsi" / "ibsi_1_reference_values_digital_phantom.csv"
    with path.open(encoding="utf-8-sig") as file:
        rows = {row["tag"]: row for row in csv.DictReader(file)}

    def get_expected(tag):
        value = float(rows[tag]["reference value"])
        rounding = 0.0051 * 10 ** np.floor(np.log10(abs(value)))
        return pytest.approx(value, abs=float(rows[tag]["tolerance"]) + rounding)

    return get_expected


def test_ibsi_phantom_pyradiomics_features(phantom, reference_value):
    values = extract_site_features(phantom, setting={"binWidth": 1})
    for axis in ("Major", "Minor", "Least"):
        # The IBSI divides the covariance of the 74 voxels by 73.
        values[f"original_shape_{axis}AxisLength"] *= (74 / 73) ** 0.5
    expected = {
        f"original_{feature_class}_{name}": reference_value(pattern.format(part))
        for feature_class, (pattern, parts) in IBSI_TAGS.items()
        for name, part in parts.items()
    }

    assert {name: values[name] for name in expected} == expected
    assert values["original_firstorder_Kurtosis"] - 3 == reference_value("stat_kurt")
    assert {name.rpartition("_")[2] for name in values.keys() - expected.keys()} == {
        *("Kurtosis", "TotalEnergy", "MCC"),
        *(f"Maximum2DDiameter{plane}" for plane in ("Slice", "Row", "Column")),
    }


def test_ibsi_phantom_averaged_features(phantom, reference_value):
    mask = phantom.mask.array
    levels = GrayLevels.from_levels(phantom.image.array[mask].astype(int), MaskLayout(mask))
    cooccurrence, runs = (
        averaged.compute_glcm_features(levels, 6),
        averaged.compute_glrlm_features(levels),
    )

    for name, radiomics_name in averaged.GLCM_FEATURES.items():
        assert cooccurrence[name] == reference_value(f"cm_{GLCM_TAGS[radiomics_name]}_3D_comb"), (
            name
        )
    assert cooccurrence["SumVariance"] == reference_value("cm_sum_var_3D_comb")
    assert cooccurrence["Dissimilarity"] == reference_value("cm_dissimilarity_3D_comb")
    for name in averaged.GLRLM_FEATURES:
        # The IBSI sums the 13 matrices, whereas the paper averages them.
        factor = 13 if name in averaged.NON_UNIFORMITY_FEATURES else 1
        assert factor * runs[name] == reference_value(f"rlm_{GLRLM_TAGS[name]}_3D_comb"), name


def test_ibsi_phantom_mazda_features(phantom, reference_value, monkeypatch):
    """The IBSI's 2D values are the means of our per-slice, per-direction values."""
    monkeypatch.setattr(mazda, "MIN_TEXTURE_VOXELS", 1)
    cooccurrence, runs = [], []
    for image, mask in zip(phantom.image.array, phantom.mask.array, strict=True):
        levels = GrayLevels.from_levels(image[mask].astype(int), MaskLayout(mask[None]))
        cooccurrence += [
            mazda.compute_glcm_features(levels, angle, 1) for angle in mazda.DIRECTIONS
        ]
        runs += [mazda.compute_glrlm_features(levels, angle) for angle in mazda.DIRECTIONS]
    histogram = mazda.compute_histogram_features(
        phantom.image.array[phantom.mask.array].astype(float)
    )

    for name, radiomics_name in mazda.GLCM_FEATURES.items():
        mean = np.mean([result[name] for result in cooccurrence])
        assert mean == reference_value(f"cm_{GLCM_TAGS[radiomics_name]}_2D_avg"), name
    for name, radiomics_name in mazda.GLRLM_FEATURES.items():
        assert np.mean([result[name] for result in runs]) == reference_value(
            f"rlm_{GLRLM_TAGS[radiomics_name]}_2D_avg"
        )
    parts = parse_tag_mapping(
        "Mean=mean Variance=var Skewness=skew Kurtosis=kurt Perc10=p10 Perc50=median Perc90=p90"
    )
    for name, part in parts.items():
        assert histogram[name] == reference_value(f"stat_{part}"), name


def test_ibsi_phantom_global_peak(phantom, reference_value):
    assert compute_suv_peak(phantom) == reference_value("loc_peak_glob")
