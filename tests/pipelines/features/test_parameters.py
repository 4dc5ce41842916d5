"""Site-defined PyRadiomics parameter files."""

import json

import pytest
import SimpleITK as sitk

from pipelines.features.base import FeatureError
from pipelines.features.extraction import extract_features, list_feature_names
from pipelines.features.sets import get_required_roles, load_feature_set
from pipelines.options import FeatureRequest
from tests.support.feature_regions import create_textured_region

VALID_YAML = """\
roles: [t2]
setting:
  binWidth: 10
imageType:
  Original: {}
  LoG: {sigma: [2.0]}
featureClass:
  glcm: [Contrast]
  firstorder: [Mean]
"""
ALIAS_EXPANSION_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)
)


def load_yaml_set(directory, text, encoding="utf-8"):
    (directory / "ours.yaml").write_bytes(text.encode(encoding))
    return load_feature_set(directory / "ours.yaml")


def test_definition_round_trip(tmp_path):
    feature_set = load_yaml_set(tmp_path, VALID_YAML)
    stored = json.loads(json.dumps(feature_set.definition, sort_keys=True))
    request = FeatureRequest(feature_set=feature_set.name, definition=stored)

    features = extract_features([request], {"t2": create_textured_region()})[feature_set.name]

    assert get_required_roles([request]) == {"t2"}
    assert features.fingerprint == feature_set.fingerprint
    assert list(features.values) == list_feature_names(feature_set)
    assert list(features.values)[1:3] == [
        "T2_original_glcm_Contrast",
        "T2_log-sigma-2-0-mm-3D_firstorder_Mean",
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID_YAML.replace("\n", "\r\n"), "utf-8-sig"),
        (VALID_YAML.replace("10", "10.0"), "utf-16"),
        ("# Ours\n\n" + VALID_YAML.replace("Original: {}", "Original:"), "utf-8"),
        (
            VALID_YAML.replace("10", "10\n  geometryTolerance: 5.0\n  resampledPixelSpacing:"),
            "utf-8",
        ),
    ],
)
def test_equivalent_files_give_same_set(tmp_path, text, encoding):
    tolerance = sitk.ProcessObject.GetGlobalDefaultCoordinateTolerance()

    assert load_yaml_set(tmp_path, text, encoding) == load_yaml_set(tmp_path, VALID_YAML)
    assert sitk.ProcessObject.GetGlobalDefaultCoordinateTolerance() == tolerance


def test_different_settings_give_different_set(tmp_path):
    first, second = (
        load_yaml_set(tmp_path, VALID_YAML),
        load_yaml_set(tmp_path, VALID_YAML.replace("10", "20")),
    )

    assert first.name != second.name
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one of"),
        ("- a list", "at least one of"),
        ("setting: [", "line 1"),
        ("settings: {binWidth: 5}", "'settings' is not one of"),
        ("setting: 5", "name: value"),
        ("setting: {binwidth: 5}", "binwidth"),
        ("setting: {binWidth: 5, binWidth: 6}", "duplicate key"),
        ("setting: {binWidth: 0}", "binWidth"),
        ("setting: {binWidth: '5'}", "binWidth"),
        ("setting: {binWidth: .nan}", "finite"),
        ("setting: {resampledPixelSpacing: [1, 1]}", "takes 3 values"),
        ("setting: {padDistance: 99999}", "at most 100"),
        ("setting: {interpolator: ReadImage}", "Interpolator"),
        ("imageType: {Log: {}}", "Log is not recognized"),
        ("imageType: {LoG: {}}", "sigma"),
        ("imageType: {LoG: [1, 2]}", "name: value"),
        ("setting: {binWidth: }", "binWidth has no value"),
        ("imageType: {LBP3D: {}}", "LBP3D"),
        ("featureClass: {glcm: [Contrats]}", "Contrats"),
        ("featureClass: {glcm: Contrast}", "list"),
        ("featureClass: {shape2D: }", "force2D"),
        ("roles: [ct]", "roles must be"),
        ("setting: !!python/object/apply:os.getcwd []", "constructor"),
        pytest.param(ALIAS_EXPANSION_YAML, "larger or more deeply nested", id="aliases"),
        pytest.param("[" * 900, "parameter file", id="nesting"),
        pytest.param("#" * 200_000, "bytes long", id="size"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    with pytest.raises(FeatureError, match=message):
        load_yaml_set(tmp_path, text)


def test_unknown_name_error_lists_sets():
    with pytest.raises(FeatureError, match="shrinkage, cad-pcr, nodes, rectal"):
        load_feature_set("shrinkge")
