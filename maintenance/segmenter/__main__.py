"""Train the breast segmenter: python -m maintenance.segmenter CASES_CSV WORK_DIRECTORY."""

import argparse
import math
import shutil
from pathlib import Path

from maintenance.segmenter.export import export_network
from maintenance.segmenter.train import train_network

STEP_COUNT = 7000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m maintenance.segmenter", description=__doc__)
    parser.add_argument("manifest", type=Path, help="only its rows marked `train` are read")
    parser.add_argument("directory", type=Path, help="holds the checkpoint and receives the bundle")
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout-seconds", type=float, default=math.inf, help="then checkpoint")
    arguments = parser.parse_args()
    directory = arguments.directory
    directory.mkdir(parents=True, exist_ok=True)
    archive, checkpoint = directory / "cases.npz", directory / "checkpoint.pt"
    if not archive.exists():
        # Only this step needs Prognode's dependencies, which a GPU machine may lack.
        from maintenance.segmenter.prepare import write_archive

        write_archive(arguments.manifest, temporary := directory / "cases.tmp.npz")
        temporary.replace(archive)
    if not train_network(
        archive, checkpoint, arguments.steps, arguments.seed, arguments.timeout_seconds
    ):
        print("Timed out. Run the same command again to resume.")
        return
    bundle = directory / "bundle"
    bundle.mkdir(exist_ok=True)
    export_network(checkpoint, bundle / "model.onnx")
    shutil.copy(Path(__file__).parents[2] / "pipelines/segmentation/shipped/card.json", bundle)
    print(f"Wrote {bundle}. Update the version and figures in its card.json.")


if __name__ == "__main__":
    main()
