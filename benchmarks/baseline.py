"""One study processed with SimpleITK's reader, itk-elastix, PyRadiomics and highdicom.

Run by `benchmarks.whole_study`, as `python -m benchmarks.baseline JOB.json`. The job gives each
sequence's directory and the approximate tumour position.
"""

import json
import sys
from pathlib import Path
from typing import Any

import highdicom as hd
import itk
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.sr.codedict import codes
from radiomics.featureextractor import RadiomicsFeatureExtractor

from models.registry import load_bundle

SEARCH_RADIUS_MM = 30


def list_series_files(directory: str) -> tuple[str, ...]:
    return sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory)


def to_itk(image: sitk.Image) -> Any:
    converted = itk.image_from_array(sitk.GetArrayViewFromImage(image))
    converted.SetOrigin(image.GetOrigin())
    converted.SetSpacing(image.GetSpacing())
    converted.SetDirection(itk.matrix_from_array(np.reshape(image.GetDirection(), (3, 3))))
    return converted


def register_phase(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap("bspline", 3, 30.0))
    result, _ = itk.elastix_registration_method(
        to_itk(fixed), to_itk(moving), parameter_object=parameters
    )
    return itk.array_from_image(result)


def segment_tumor(early: sitk.Image, pre: np.ndarray, center_lps: list[float]) -> sitk.Image:
    center_index = np.array(early.TransformPhysicalPointToIndex(center_lps))
    radius_voxels = (SEARCH_RADIUS_MM / np.array(early.GetSpacing())).astype(int)
    box = tuple(
        slice(max(m - r, 0), m + r)
        for m, r in zip(center_index[::-1], radius_voxels[::-1], strict=True)
    )
    enhancing = np.zeros(pre.shape, dtype=np.uint8)
    subtraction = sitk.GetArrayViewFromImage(early)[box] - pre[box]
    enhancing[box] = (subtraction > 0.7 * pre[box]) & (
        subtraction > 0.4 * np.percentile(subtraction, 99.5)
    )
    mask = sitk.GetImageFromArray(enhancing)
    mask.CopyInformation(early)
    return sitk.RelabelComponent(sitk.ConnectedComponent(mask)) == 1


def write_results(
    sources: list[pydicom.Dataset], mask: sitk.Image, probability: float, output_directory: Path
) -> None:
    def create_identifiers(number: int) -> dict[str, Any]:
        uids = {"series_instance_uid": hd.UID(), "sop_instance_uid": hd.UID()}
        return uids | {"series_number": number, "instance_number": 1, "manufacturer": "Baseline"}

    tumor_code = codes.SCT.Neoplasm
    seg = hd.seg.Segmentation(
        sources,
        sitk.GetArrayFromImage(mask),
        "BINARY",
        [hd.seg.SegmentDescription(1, "Tumour", codes.SCT.Tissue, tumor_code, "MANUAL")],
        manufacturer_model_name="Baseline",
        software_versions="1",
        device_serial_number="1",
        **create_identifiers(900),
    )
    seg.save_as(output_directory / "seg.dcm")
    source = hd.sr.SourceSeriesForSegmentation(sources[0].SeriesInstanceUID)
    group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(hd.UID(), "Tumour"),
        referenced_segment=hd.sr.ReferencedSegment(
            seg.SOPClassUID, seg.SOPInstanceUID, 1, source_series=source
        ),
        measurements=[hd.sr.Measurement(codes.DCM.Probability, probability, codes.UCUM.NoUnits)],
    )
    report = hd.sr.MeasurementReport(hd.sr.ObservationContext(), codes.SCT.Breast, [group])
    hd.sr.Comprehensive3DSR([*sources, seg], report, **create_identifiers(901)).save_as(
        output_directory / "sr.dcm"
    )


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    phases = [
        sitk.ReadImage(list_series_files(directory), sitk.sitkFloat32) for directory in job["dce"]
    ]
    early = phases[job["early"]]
    corrected = [register_phase(early, phase) for phase in phases if phase is not early]
    mask = segment_tumor(early, corrected[0], job["centre"])
    images = {"DCE": early} | {
        role: sitk.ReadImage(list_series_files(at)) for role, at in job["more"].items()
    }
    features = {}
    for role, image in images.items():
        resampled_mask = sitk.Resample(mask, image, interpolator=sitk.sitkNearestNeighbor)
        extracted = RadiomicsFeatureExtractor(job["parameters"]).execute(image, resampled_mask)
        features |= {f"{role}_{name}": value for name, value in extracted.items()}
    model = load_bundle(Path(job["model"]))
    score = model.score_patient(
        {name: float(np.real(features[name])) for name in model.card.feature_names}
    )
    sources = [pydicom.dcmread(path) for path in list_series_files(job["dce"][job["early"]])]
    write_results(sources, mask, score.probability or 0.0, Path(job["out"]))


if __name__ == "__main__":
    main()
