"""Rebuild the shipped models.

python -m maintenance.shipped_models.build COHORTS_DIR [OUT_DIR]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from maintenance.shipped_models.cohorts import (
    GBSG2,
    ISPY1,
    ISPY2,
    METABRIC,
    ROTTERDAM,
    PublicCohort,
)
from models.bundle.card import TargetSpec, Timing
from models.bundle.scoring import ModelBundle
from models.dataset import TrainingRequest
from models.dataset.source import TableSource
from models.evaluation import evaluate_model
from models.registry import SHIPPED_MODELS_DIRECTORY
from models.tables import write_table
from models.training import train_model
from pipelines.catalog import PIPELINES_BY_ORGAN

# Increment when a rebuild changes the parameters of any model.
MODEL_VERSION = "1"

# The columns that give the subtype, which validation reads even if they are not inputs.
RECEPTOR_COLUMNS = ("er", "pr", "hr", "her2")
EXTENT_NOTE = (
    "The trials' extent is a radiologist's reading of all disease in the breast. The node's is "
    "measured from its outlines, and the two have not been compared."
)
TRIAL_NOTE = (
    "I-SPY2 enrolled high-risk stage II and III cancers and gave many of them experimental drugs. "
    "Its probabilities may not hold elsewhere: check it with `prognode models validate`."
)
PCR_DEFINITION = (
    "No invasive cancer in the breast or the nodes at surgery, after neoadjuvant chemotherapy."
)


class ModelBuildSpec(NamedTuple):
    training_cohort: PublicCohort
    test_cohorts: tuple[PublicCohort, ...]
    inputs: tuple[str, ...]
    target: TargetSpec
    timing: Timing
    card_fields: dict[str, Any]


BUILD_SPECS = {
    "breast-pcr": ModelBuildSpec(
        ISPY2,
        (ISPY1,),
        ("age", "extent_mm", "hr", "her2"),
        TargetSpec(column="pcr"),
        "pre-treatment",
        {
            "definition": PCR_DEFINITION,
            "notes": (
                EXTENT_NOTE,
                TRIAL_NOTE,
                "Nearly all of the model's skill comes from HR and HER2.",
            ),
        },
    ),
    "breast-pcr-early": ModelBuildSpec(
        ISPY2,
        (),
        ("baseline_ftv_ml", "ftv_ml_change_pct", "hr", "her2"),
        TargetSpec(column="pcr"),
        "on-treatment",
        {
            "definition": PCR_DEFINITION,
            # The trial's first on-treatment MRI was scheduled after 3 weeks.
            "days_since_start": (14.0, 35.0),
            "omitted_outside_days": True,
            "notes": (
                "It has no external test. Its figures are from cross-validation in one trial.",
                "It covers the first MRI during treatment, which the trial took after 3 weeks.",
                "The trial's functional tumour volume is from the phase about 150 s after "
                "contrast, inside a box that a reader drew, at a threshold of 70% enhancement that "
                "sites could adjust. The node applies 70% inside its own outline, in its early "
                "phase, which by default is the one nearest 120 s. An earlier phase counts less of "
                "the slowly enhancing tissue; an early phase of 150 s matches the trial.",
                TRIAL_NOTE,
            ),
        },
    ),
    "breast-pcr-followup": ModelBuildSpec(
        ISPY2,
        (ISPY1,),
        ("age", "baseline_extent_mm", "extent_mm_change_pct", "hr", "her2"),
        TargetSpec(column="pcr"),
        "pre-surgery",
        {
            "definition": PCR_DEFINITION,
            "notes": (
                EXTENT_NOTE,
                TRIAL_NOTE,
                "It covers only the scan after chemotherapy, before surgery.",
            ),
        },
    ),
    "breast-nodes": ModelBuildSpec(
        METABRIC,
        (ROTTERDAM,),
        ("age", "diameter_mm"),
        TargetSpec(column="node_positive"),
        "pre-treatment",
        {
            "endpoint": "axillary node metastasis",
            "definition": "At least one axillary node holds tumour at primary surgery.",
            "notes": (
                "The cohorts' size is the pathologist's, and Rotterdam gives three classes of "
                "it. The node supplies the lesion's longest diameter on MRI, which can differ.",
                "It uses no image of the axilla, and is too weak to guide axillary surgery.",
            ),
        },
    ),
    "breast-recurrence": ModelBuildSpec(
        ROTTERDAM,
        (GBSG2, METABRIC),
        ("age", "pathology_size_mm", "positive_nodes", "grade", "er", "pr"),
        TargetSpec(column="progression", time="years", time_unit="years", horizon_years=5),
        "post-surgery",
        {
            "endpoint": "recurrence or death within 5 years",
            "definition": "Relapse at any site, or death, within 5 years of primary surgery.",
            "needs_untreated": True,
            "notes": (
                "It scores only from surgical pathology, with no neoadjuvant treatment.",
                "Rotterdam's and GBSG2's receptors are assays, positive from 10 fmol. The node's "
                "are stains, positive from 1% of cells.",
                "Rotterdam has three size classes and no grade 1; other values are extrapolated.",
                "Treatment was that of 1978 to 1993, with no HER2 testing. Risks today are lower: "
                "recalibrate it with `prognode models validate`.",
                "GBSG2 is all node-positive. METABRIC records relapse, not relapse or any death.",
            ),
        },
    ),
}


def build_model(name: str, directory: Path) -> ModelBundle:
    """Train model `name` on its training cohort and validate it externally, on complete cases."""
    spec = BUILD_SPECS[name]
    columns = ["patient_id", *spec.inputs, *filter(None, (spec.target.column, spec.target.time))]
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = {
            c: Path(temporary_directory) / f"{c.name}.csv"
            for c in (spec.training_cohort, *spec.test_cohorts)
        }
        other_columns = {}
        for cohort, path in paths.items():
            table = cohort.load_table(directory).dropna(subset=columns)
            other_columns[cohort] = [c for c in RECEPTOR_COLUMNS if c in table and c not in columns]
            write_table(table[columns + other_columns[cohort]], path)
        request = TrainingRequest(
            paths[spec.training_cohort],
            "auto",
            spec.target,
            name=name,
            timing=spec.timing,
            pipelines=PIPELINES_BY_ORGAN["breast"],
            pipelines_by_organ=PIPELINES_BY_ORGAN,
            excluded_columns=tuple(other_columns[spec.training_cohort]),
            rounds=1 if spec.test_cohorts else 10,
            measurements={"extent_mm": "mm", "diameter_mm": "mm", "ftv_ml": "ml"},
        )
        bundle = train_model(request).bundle
        test_metrics = [
            evaluate_model(
                bundle, TableSource(paths[c]), spec.target, method=f"external test on {c.name}"
            ).validation
            for c in spec.test_cohorts
        ]
    internal_metrics = bundle.card.validation
    internal_metrics = internal_metrics.model_copy(
        update={"method": f"{internal_metrics.method} on {spec.training_cohort.name}"}
    )
    validation, *other_validations = (*test_metrics, internal_metrics)
    card_updates = {
        "version": MODEL_VERSION,
        "validation": validation,
        "other_validations": tuple(other_validations),
        "sources": tuple(f"{cohort.name}: {cohort.attribution}" for cohort in paths),
    }
    assert not bundle.card.holds_training_rows
    return replace(bundle, card=bundle.card.model_copy(update=card_updates | spec.card_fields))


def main(directory: str, output_directory: str | Path = SHIPPED_MODELS_DIRECTORY) -> None:
    for name in BUILD_SPECS:
        bundle = build_model(name, Path(directory))
        bundle.save(Path(output_directory) / name)
        print(f"{name}: {bundle.card.performance}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
