"""`prognode extract`, on generated files and on public scans."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from typer.testing import CliRunner

from models.errors import PrognodeError
from models.tables import read_table
from node.cli import app
from pipelines.dicom.series import iter_files
from pipelines.imaging.volume import Grid, Volume
from pipelines.options import AnalysisRequest
from pipelines.study.loader import load_image
from pipelines.study.reader import read_study
from tests.support.analysis import analyze_files
from tests.support.feature_regions import compute_distance_map, create_textured_region

# In the right breast of the public scan.
FGT_POINT = (-51.5, 7.5, -3.8)


def invoke_extract(*arguments):
    return CliRunner().invoke(app, ["extract", *map(str, arguments)], catch_exceptions=False)


def extract_values(*arguments):
    lines = [line.split("\t") for line in invoke_extract(*arguments).stdout.splitlines()]
    return {name: float(value) for name, value in lines if value}


def save_volume(volume, path):
    sitk.WriteImage(volume.to_sitk(), path)
    return path


@pytest.fixture
def image_and_mask_paths(tmp_path):
    region = create_textured_region().crop_to_mask(12)
    return save_volume(region.image, tmp_path / "t2.nii.gz"), save_volume(
        region.mask, tmp_path / "mask.nrrd"
    )


def test_output_table_has_one_row_and_definition_sidecar(image_and_mask_paths, tmp_path):
    definition = {"setting": {"binWidth": 10}, "featureClass": {"firstorder": ["Mean"]}}
    (tmp_path / "ours.json").write_text(json.dumps(definition))

    invoke_extract(
        *image_and_mask_paths,
        "--features",
        tmp_path / "ours.json",
        "--role",
        "T2",
        "--out",
        tmp_path / "t.csv",
    )

    table = read_table(tmp_path / "t.csv")
    assert list(table) == ["feature_set", "feature_fingerprint", "T2_original_firstorder_Mean"]
    assert table.iloc[:, -1].tolist() == pytest.approx([700], abs=30)
    assert json.loads((tmp_path / "t.csv.feature-set.json").read_text()) == definition


def test_mask_is_aligned_by_patient_coordinates(image_and_mask_paths, tmp_path):
    mask = create_textured_region(center=(15, 43, 51)).mask
    mirrored = mask.crop(np.s_[::-1, :, ::-1])
    original_values, mirrored_values = (
        extract_values(
            image_and_mask_paths[0],
            save_volume(volume, tmp_path / "other.nii"),
            "--features",
            "cad-pcr",
        )
        for volume in (mask, mirrored)
    )

    assert len(original_values) == 27
    assert (
        original_values
        == mirrored_values
        != extract_values(*image_and_mask_paths, "--features", "cad-pcr")
    )


def test_invalid_mask_or_image_is_rejected(image_and_mask_paths, tmp_path):
    image, mask = image_and_mask_paths[0], create_textured_region().mask
    shifted_affine = mask.grid.affine.copy()
    shifted_affine[0, 3] += 500
    labels = mask.array.astype(np.uint8)
    labels[0:3] *= 2
    (tmp_path / "broken.nii").write_text("Not an image")
    invalid_masks = {
        "outside the image": Volume(mask.array, Grid(mask.grid.shape, shifted_affine)),
        "empty": Volume(np.zeros_like(mask.array), mask.grid),
        "labels 1, 2": Volume(labels, mask.grid),
    }

    for cause, invalid_mask in invalid_masks.items():
        with pytest.raises(PrognodeError, match=cause):
            invoke_extract(
                image, save_volume(invalid_mask, tmp_path / "faulty.nrrd"), "--features", "rectal"
            )
    assert extract_values(image, tmp_path / "faulty.nrrd", "--features", "rectal", "--label", 2)
    with pytest.raises(PrognodeError, match=r"broken\.nii cannot be read"):
        invoke_extract(tmp_path / "broken.nii", image_and_mask_paths[1], "--features", "rectal")
    with pytest.raises(PrognodeError, match="no role 'pet'"):
        invoke_extract(*image_and_mask_paths, "--features", "shrinkage", "--role", "pet")


def test_pelvis_gives_rectal_features_but_is_not_assessed(realdata):
    directory = realdata("pelvis")
    mask = directory / "11373_1001396.nii.gz"
    image = load_image([directory / "t2"])[0]

    values = extract_values(directory / "t2", mask, "--features", "rectal")
    findings = analyze_files(list(iter_files([directory])), AnalysisRequest()).findings

    reference_mask = sitk.GetArrayFromImage(sitk.ReadImage(mask)) == 3
    largest_index = reference_mask.sum(axis=(1, 2)).argmax()
    assert len(values) == 271
    assert values["T2_histogram_Mean"] == pytest.approx(
        image.array[largest_index][reference_mask[largest_index]].mean()
    )
    assert (findings.pipeline, findings.priority, findings.lesions) == (None, "not-assessed", ())


def test_pet_sarcoma_nodes_features(realdata, tmp_path):
    directory = realdata("pet-sarcoma") / "image"
    suv = load_image([directory])[0]
    # The tumour is in the thigh, below the bladder.
    thighs = suv.crop(np.s_[:48, :, :])
    labels, _ = ndimage.label(thighs.array >= 0.6 * thighs.array.max())
    mask = Volume(labels == labels.ravel()[thighs.array.argmax()], thighs.grid)

    values = extract_values(
        directory, save_volume(mask, tmp_path / "mask.nii.gz"), "--features", "nodes"
    )

    assert len(values) == 1118
    volume = mask.array.sum() * suv.grid.voxel_volume_ml
    assert values["PET_original_shape_VoxelVolume"] / 1000 == pytest.approx(volume, rel=0.03)


def test_breast_multiparametric_adc_features(realdata, tmp_path):
    directory = realdata("breast-multiparametric")
    grid = read_study(list(iter_files([directory]))).t2[0].grid
    sphere = Volume(
        compute_distance_map(grid.shape, grid.spacing, grid.to_index(FGT_POINT)) <= 8, grid
    )
    mask = save_volume(sphere, tmp_path / "mask.nrrd")

    adc = extract_values(directory, mask, "--features", "shrinkage", "--role", "adc")

    assert len(adc) == 1395
    assert 700 < adc["ADC_original_firstorder_Median"] < 2200
