"""A tiny model, planned and trained by nnU-Net, gives that library's own mask as a segmenter."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from pipelines.imaging.morphology import merge_masks
from pipelines.imaging.volume import Volume
from pipelines.options import AnalysisSettings
from pipelines.segmentation.segmenter import SegmenterError
from tests.support.batch import run_in_process
from tests.support.breast_studies import compute_findings, generate_breast_study, get_lesion_mask
from tests.support.manifests import write_volume

DATASET_NAME = "Dataset901_Tiny"
DATASET = {
    "channel_names": {"0": "T1 post"},
    "labels": {"background": 0, "tumor": 1},
    "numTraining": 1,
    "file_ending": ".nii.gz",
}
PATCH_SIZE = [16, 32, 32]
CPU = torch.device("cpu")


def create_plans(root, image, mask):
    """Run nnU-Net's planner, then shrink its network."""
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import (
        ExperimentPlanner,
    )

    raw, preprocessed = (root / name / DATASET_NAME for name in ("raw", "preprocessed"))
    write_volume(raw / "imagesTr/a_0000.nii.gz", image)
    write_volume(raw / "labelsTr/a.nii.gz", mask)
    (raw / "dataset.json").write_text(json.dumps(DATASET))
    fingerprint = {
        # Not the study's spacing, so that nnU-Net resamples.
        "spacings": [[3.0, 2.5, 2.5]],
        "shapes_after_crop": [PATCH_SIZE],
        "foreground_intensity_properties_per_channel": {"0": {}},
        "median_relative_size_after_cropping": 1.0,
    }
    preprocessed.mkdir(parents=True)
    (preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    plans = ExperimentPlanner(DATASET_NAME).plan_experiment()
    arguments = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"] = [6] * arguments["n_stages"]
    return json.loads(json.dumps(plans))


def train_fold(plans, fold, image, mask):
    """Train on patches of one study, and return the directory of nnU-Net's results."""
    from nnunetv2.training.nnUNetTrainer.variants.network_architecture import (
        nnUNetTrainerNoDeepSupervision as variant,
    )

    torch.manual_seed(fold)
    trainer = variant.nnUNetTrainerNoDeepSupervision(
        plans | {"continue_training": False}, "3d_fullres", fold, DATASET, CPU
    )
    # The trainer looks for preprocessed cases, although the patches are drawn here.
    (cases_directory := Path(trainer.preprocessed_dataset_folder)).mkdir(exist_ok=True)
    (cases_directory / "a.b2nd").touch()
    trainer.initialize()
    trainer.inference_allowed_mirroring_axes = (2,)
    trainer.optimizer = torch.optim.Adam(trainer.network.parameters(), 0.02)
    pixels = (image.array - image.array.mean()) / image.array.std()
    volumes = torch.tensor(np.stack([pixels, mask.array]), dtype=torch.float32)
    generator = np.random.default_rng(fold)
    for _ in range(60):
        center = np.argwhere(mask.array).mean(axis=0) + generator.uniform(-0.8, 0.8, 3) * PATCH_SIZE
        starts = np.clip(
            center - np.divide(PATCH_SIZE, 2), 0, np.subtract(pixels.shape, PATCH_SIZE)
        )
        box = (
            slice(int(start), int(start) + size)
            for start, size in zip(starts, PATCH_SIZE, strict=True)
        )
        patch = volumes[None, :, *box]
        loss = trainer.train_step({"data": patch[:, :1], "target": patch[:, 1:]})["loss"]
    trainer.logger.log("train_losses", np.mean([loss]), 0)
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
    directory = Path(trainer.output_folder_base)
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(DATASET))
    return directory


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("nnunet")
    generated, study = generate_breast_study(root / "dicom", plane="sagittal", breasts="left")
    image = study.dce[0].early_volume.load()
    mask = merge_masks(generated.masks, image.grid)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            patch.setenv(f"nnUNet_{name}", str(root / name))
        plans = create_plans(root, image, mask)
        return [train_fold(plans, fold, image, mask) for fold in range(2)][-1]


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))


def test_installed_model_gives_mask_of_nnunet(tmp_path, results_directory):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    generated, study = generate_breast_study(
        tmp_path / "dicom", plane="sagittal", breasts="left", seed=1
    )
    image = study.dce[0].early_volume.load()
    write_volume(tmp_path / "in/b_0000.nii.gz", image)
    (tmp_path / "out").mkdir()
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(results_directory), None)
    predictor.predict_from_files_sequential(str(tmp_path / "in"), str(tmp_path / "out"))
    expected = Volume.from_sitk(sitk.ReadImage(tmp_path / "out/b.nii.gz")).array > 0
    truth = merge_masks(generated.masks, image.grid).array
    assert expected[truth].mean() > 0.5

    # A second installation of the same model changes nothing.
    for _ in range(2):
        run_in_process("segmenters", "install", results_directory.parent, "--name", "tiny")
    settings = AnalysisSettings(breast_segmenter=str(tmp_path / "home/prognode/segmenters/tiny"))
    findings = compute_findings(study, settings=settings)
    masks = (get_lesion_mask(findings, lesion) for lesion in findings.lesions)
    assert findings.segmenter.name == "tiny"
    np.testing.assert_array_equal(merge_masks(masks, image.grid).array, expected)


def test_checkpoint_with_other_objects_is_refused(tmp_path, results_directory):
    directory = shutil.copytree(results_directory, tmp_path / "model")
    path = directory / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False) | {"extra": Path("a")}, path)
    with pytest.raises(SegmenterError, match="holds code"):
        run_in_process("segmenters", "install", directory)


def test_plans_with_other_network_are_refused(tmp_path, results_directory):
    directory = shutil.copytree(results_directory, tmp_path / "model")
    plans = json.loads((directory / "plans.json").read_text())
    plans["configurations"]["3d_fullres"]["architecture"]["network_class_name"] = "builtins.dict"
    (directory / "plans.json").write_text(json.dumps(plans))
    with pytest.raises(SegmenterError, match="names code"):
        run_in_process("segmenters", "install", directory)
