"""The public cohorts, in the node's variable names and units."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from models.dataset.source import TableSource

# Rotterdam records only a size class. Each maps to METABRIC's median size in that class.
ROTTERDAM_SIZES_MM = {"<=20": 16.0, "20-50": 29.0, ">50": 63.5}
_ASSAY_MAPPINGS = ("pid=patient_id", "nodes=positive_nodes", "er:fmol=er", "pgr:fmol=pr")
_SURVIVAL_PACKAGE_ATTRIBUTION = "Royston and Altman 2013, through R's survival package, LGPL"


class PublicCohort(NamedTuple):
    name: str
    attribution: str
    # The table, then those to join.
    file_names: tuple[str, ...]
    mappings: tuple[str, ...]
    derive_columns: Callable[[pd.DataFrame], pd.DataFrame]

    def load_table(self, directory: Path) -> pd.DataFrame:
        path, *joins = (directory / name for name in self.file_names)
        source = TableSource(path, joins=tuple(map(str, joins)), mappings=self.mappings)
        return self.derive_columns(source.read_table(()).to_dataframe())


def _derive_extent_columns(table: pd.DataFrame) -> pd.DataFrame:
    baseline = table["extent_mm"].where(table["extent_mm"] > 0)
    return table.assign(
        extent_mm=baseline,
        baseline_extent_mm=baseline,
        extent_mm_change_pct=100 * (table["final_extent_mm"] - baseline) / baseline,
    )


def _derive_surgical_columns(table: pd.DataFrame) -> pd.DataFrame:
    size = table["pathology_size_mm"].where(table["pathology_size_mm"] > 0)
    return table.assign(
        pathology_size_mm=size, diameter_mm=size, node_positive=np.sign(table["positive_nodes"])
    )


def _derive_rotterdam_columns(table: pd.DataFrame) -> pd.DataFrame:
    # A death after the last relapse assessment leaves the interval between them unobserved.
    died_in_follow_up = (table["death"] == 1) & (table["death_years"] <= table["years"])
    return _derive_surgical_columns(
        table.assign(
            pathology_size_mm=table["size"].map(ROTTERDAM_SIZES_MM),
            progression=((table["recur"] == 1) | died_in_follow_up).astype(int),
        )
    )


ISPY2 = PublicCohort(
    "I-SPY2",
    "Li, Newitt, Hylton et al., The Cancer Imaging Archive, doi:10.7937/TCIA.D8Z0-9T85, CC BY 4.0",
    ("ispy2/Multi-feature-MRI-NACT-Data.xlsx", "ispy2/ISPY2-Imaging-Cohort-1-Clinical-Data.xlsx"),
    (
        "CLINICAL-TRIAL-SUBJECT-ID=patient_id", "Age_at_Screening=age", "HR=hr", "HER2=her2",
        "pCR=pcr", "LD_T0:cm=extent_mm", "LD_T3:cm=final_extent_mm",
        "VOLUME_TUM_BLU_V10=baseline_ftv_ml", "FTV_pch_T0_T1=ftv_ml_change_pct",
    ),
    _derive_extent_columns,
)  # fmt: skip
ISPY1 = PublicCohort(
    "I-SPY1",
    "Newitt and Hylton, The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2016.HdHpgJLK, CC BY 3.0",
    ("ispy1/I-SPY_1_All_Patient_Clinical_and_Outcome_Data.xlsx",),
    (
        "SUBJECTID=patient_id", "HR Pos=hr", "Her2MostPos=her2", "PCR=pcr",
        "MRI LD Baseline=extent_mm", "MRI LD PreSurg=final_extent_mm",
    ),
    _derive_extent_columns,
)  # fmt: skip
METABRIC = PublicCohort(
    "METABRIC",
    "the METABRIC consortium, through cBioPortal, ODbL",
    ("metabric/brca_metabric_clinical_data.tsv",),
    (
        "Patient ID=patient_id", "Age at Diagnosis=age", "Tumor Size=pathology_size_mm",
        "Lymph nodes examined positive=positive_nodes", "Neoplasm Histologic Grade=grade",
        "ER Status=er", "PR Status=pr", "HER2 Status=her2", "Relapse Free Status=progression",
        "Relapse Free Status (Months)=years",
    ),
    _derive_surgical_columns,
)  # fmt: skip
ROTTERDAM = PublicCohort(
    "Rotterdam",
    _SURVIVAL_PACKAGE_ATTRIBUTION,
    ("gbsg_rotterdam/rotterdam.csv",),
    (*_ASSAY_MAPPINGS, "rtime:days=years", "dtime:days=death_years"),
    _derive_rotterdam_columns,
)
GBSG2 = PublicCohort(
    "GBSG2",
    _SURVIVAL_PACKAGE_ATTRIBUTION,
    ("gbsg_rotterdam/gbsg.csv",),
    (*_ASSAY_MAPPINGS, "size=pathology_size_mm", "status=progression", "rfstime:days=years"),
    _derive_surgical_columns,
)
