"""`prognode extract`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from node.cli.options import OptionalConfigOption, load_optional_config

app = typer.Typer()


@app.command()
def extract(
    image: Annotated[
        Path,
        typer.Argument(
            exists=True, help="A DICOM file or directory, or a NIfTI, NRRD or MetaImage file."
        ),
    ],
    mask: Annotated[
        Path, typer.Argument(exists=True, help="A SEG, RTSTRUCT, NIfTI, NRRD or MetaImage file.")
    ],
    features: Annotated[
        str,
        typer.Option(
            metavar="SET",
            help="shrinkage, cad-pcr, nodes, rectal, or a PyRadiomics parameter file.",
        ),
    ],
    role: Annotated[
        str | None, typer.Option("--role", metavar="ROLE", help="dce, t2, adc or pet.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N", help="The number or name of a label or segment. Repeat it to join several."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Write one row here instead of printing.")
    ] = None,
    config: OptionalConfigOption = None,
) -> None:
    """Compute one role's part of a feature set from an image and a mask.

    Example: prognode extract t2.nii.gz tumour.nii.gz --features rectal --out features.csv
    """
    from pipelines.features.extraction import extract_role_features
    from pipelines.features.loader import find_region_warnings, read_region
    from pipelines.features.sets import load_feature_set
    from pipelines.options import AnalysisSettings

    settings = (
        node_config.analysis
        if (node_config := load_optional_config(config))
        else AnalysisSettings()
    )
    feature_set = load_feature_set(features, settings)
    region, role = read_region(image, mask, feature_set, role, label or (), settings)
    for warning in find_region_warnings(region):
        print(warning, file=sys.stderr)
    results = extract_role_features(feature_set, role, region)
    values = {name: value for name, value in results.items() if isinstance(value, float)}
    if out is None:
        print("\n".join(f"{name}\t{values.get(name, '')}" for name in results))
    else:
        import pandas as pd

        from models.tables import write_table

        metadata = {"feature_set": feature_set.name, "feature_fingerprint": feature_set.fingerprint}
        write_table(pd.DataFrame([metadata | values], columns=[*metadata, *results]), out)
        feature_set.save_definition(out)
        print(f"Wrote {len(results):,} features to {out}.")
    if role is None:
        print("The names have no role in front, as models need: add --role.", file=sys.stderr)
    for reason, count in Counter(
        result for result in results.values() if isinstance(result, str)
    ).items():
        print(f"{count:,} missing: {reason}", file=sys.stderr)
