import json

import numpy as np
import pandas as pd
import pytest

from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.dataset.groups import build_comparison_groups
from models.dataset.labels import read_labels
from models.dataset.loader import load_dataset
from models.dataset.rows import read_feature_set_ref
from models.errors import PrognodeError
from models.tables import read_raw_table

EXPECTED_INPUT_NAMES = [
    *("age", "hr", "her2", "extent_mm"),
    *("DCE_original_glcm_Contrast", "DCE_original_glcm_Id", "T2_original_firstorder_Mean"),
]


@pytest.fixture
def load_frame(write_file):
    def load_from_frame(frame, target="pcr", recipe="auto", **options):
        target = TargetSpec(column=target) if isinstance(target, str) else target
        return load_dataset(
            TrainingRequest(
                write_file(frame), recipe, target, measurements={"extent_mm": "mm"}, **options
            )
        )

    return load_from_frame


def get_input_names(dataset):
    return [model_input.name for model_input in dataset.inputs]


def test_leaking_columns_are_excluded(load_frame, patient_table):
    noise = np.random.default_rng(0).integers(0, 3, 60)
    excluded_by_name = dict.fromkeys(
        ("MRN", "Birth date", "recurrence", "OS months", "rfstime", "RCB class", "ypT", "pcrn"),
        noise,
    ) | dict.fromkeys(
        ("Smith grade", "positive_nodes", "pathology_size_mm", "size_change_pct", "Years"), noise
    )
    excluded_by_value = {
        "x1": 1 - patient_table["pcr"],
        "x2": np.where(patient_table["pcr"], "good", "bad"),
        "x3": np.random.default_rng(0).permutation(60),
        "x4": [f"seen by {index}" for index in range(60)],
    }
    dataset = load_frame(
        patient_table.assign(**excluded_by_name, **excluded_by_value, smoker=noise)
    )
    assert get_input_names(dataset) == [*EXPECTED_INPUT_NAMES, "smoker"]
    assert all(name in " ".join(dataset.notes) for name in (*excluded_by_name, *excluded_by_value))


def test_groups_file_cannot_include_outcome(load_frame, patient_table, write_file):
    groups = write_file('a = ["DCE_*", "pcr", "relapse"]\nb = ["Age"]', "groups.toml")
    dataset = load_frame(patient_table.assign(relapse=np.arange(60) % 3), groups=groups)
    assert {group: len(group_inputs) for group, group_inputs in dataset.groups.items()} == {
        "a": 2,
        "b": 1,
    }
    with pytest.raises(PrognodeError, match="names agee, which is not a column"):
        load_frame(patient_table, groups=write_file("column,group\nagee,b\n", "groups.csv"))


def test_cohort_inputs_are_limited_to_node_variables(load_frame, cohort_table):
    extra_rows = [
        cohort_table[:4].assign(status="failed"),
        cohort_table[:3].assign(timing="pre-surgery"),
    ]
    extra_rows += [
        cohort_table[:2].assign(lesion=2, is_index=False),
        cohort_table[5:11].assign(reader=2),
    ]
    table = pd.concat([cohort_table, *extra_rows])
    dataset = load_frame(
        table.assign(went_well=np.arange(75) % 3, positive_nodes=np.arange(75) % 4)
    )
    assert get_input_names(dataset) == EXPECTED_INPUT_NAMES
    assert sorted(dataset.rows.exclusion_counts.values()) == [2, 3, 4, 6]
    assert len(dataset.sample.values) == 60
    assert list(np.flatnonzero(~np.isnan(dataset.sample.repeated_values[0, :, 0]))) == [
        5,
        6,
        7,
        8,
        9,
        10,
    ]
    assert len(load_frame(table, recipe="nodes").sample.values) == 62


def test_feature_set_is_read_from_sidecar(write_file, cohort_table):
    write_file(json.dumps({"setting": {"binWidth": 5}}), "table.csv.feature-set.json")
    feature_set = read_feature_set_ref(read_raw_table(write_file(cohort_table)))
    assert (feature_set.fingerprint, feature_set.definition) == (
        "00123e45",
        {"setting": {"binWidth": 5}},
    )
    cohort_table.loc[3, "feature_fingerprint"] = "other"
    with pytest.raises(PrognodeError, match="mixes features"):
        read_feature_set_ref(read_raw_table(write_file(cohort_table)))


def test_comparison_group_count(load_frame, patient_table):
    dataset = load_frame(patient_table.assign(ADC_original_firstorder_Mean=np.sin(np.arange(60))))
    assert len(build_comparison_groups(dataset.inputs)) == 9


def test_minimum_event_count_is_per_patient(load_frame, patient_table):
    with pytest.raises(PrognodeError, match=r"Too few events.*9 patients had the event"):
        load_frame(pd.concat([patient_table[:18]] * 3))


def test_parse_error_reports_line_number(load_frame, patient_table):
    patient_table["extent_mm"] = patient_table["extent_mm"].astype(str)
    patient_table.loc[4, "extent_mm"] = "1O.5"
    with pytest.raises(PrognodeError, match=r"line 6, column extent_mm: '1O.5'"):
        load_frame(patient_table)


def test_receptor_assay_is_separate_input(load_frame, patient_table):
    dataset = load_frame(patient_table.assign(er=np.arange(60) ** 2 % 397))
    assert (dataset.inputs[-1].name, dataset.inputs[-1].column) == ("er_as_given", "er")


def test_surgical_inputs_are_allowed_for_relapse(load_frame, patient_table):
    table = patient_table.rename(columns={"pcr": "relapse"}).assign(
        positive_nodes=np.arange(60) % 5
    )
    dataset = load_frame(table, "relapse")
    assert (dataset.timing, get_input_names(dataset)[-1]) == ("post-surgery", "positive_nodes")
    assert (
        get_input_names(load_frame(table, "relapse", timing="pre-treatment"))
        == EXPECTED_INPUT_NAMES
    )


@pytest.mark.parametrize(
    ("table", "target", "expected"),
    [
        ("Smith grade\n5\n4\nNA", {"column": "pcr"}, [1, 0, np.nan]),
        ("smith_grade,ypN\n5,ypN0\n5,N1mi\n5,1a\n4,0", {"column": "pcrn"}, [1, 1, 0, 0]),
        ("smith_grade,ypN\n5,ypN1(mi)\n5,ypN1(sn)", {"column": "pcrn"}, [1, 0]),
        (
            "shrinkage_pattern\npCR\nConcentric\ndiffuse\nSD",
            {"column": "shrinkage_type"},
            [1, 1, 0, 0],
        ),
        ("shrinkage_type\n1\n2", {"column": "shrinkage_type"}, [1, 0]),
        ("positive_nodes\n0\n3/12", {"column": "node_positive"}, [0, 1]),
        ("trg_dworak\n4\n3\n1", {"column": "good_response"}, [1, 1, 0]),
        ("trg\n4\n3\n1", {"column": "good_response", "trg_scale": "mandard"}, [0, 0, 1]),
        ("TRG AJCC\n0\n1\n3", {"column": "pcr"}, [1, 0, 0]),
        (
            "cT,cN,ypT,ypN\n3,1,3,0\n3,0,2,0\n4,0,3,0\n3,2,0,1",
            {"column": "down_staging"},
            [1, 1, 0, 0],
        ),
        ("result\npCR\nnon-pCR", {"column": "Result"}, [1, 0]),
        ("status\n1:Recurred\n0:Not Recurred", {"column": "status"}, [1, 0]),
        ("arm\ngood\npoor\nfair", {"column": "arm", "positive": ["Good", "fair"]}, [1, 0, 1]),
    ],
)
def test_endpoint_derivation(write_file, table, target, expected):
    labels = read_labels(read_raw_table(write_file(table)), TargetSpec(**target))
    np.testing.assert_array_equal(labels.outcome.events, expected)


@pytest.mark.parametrize(
    ("table", "target", "message"),
    [
        ("trg\n4\n1", {"column": "good_response"}, "--trg-scale"),
        ("trg_dworak\n4\n5", {"column": "good_response"}, "line 3.*a grade from 0 to 4"),
        ("result\n1\n2", {"column": "result"}, "line 3.*--positive"),
        ("result\n1\n0", {"column": "reslut"}, "Did you mean result"),
        ("e,t\n1,36\n0,3", {"column": "e", "time": "t", "horizon_years": 2}, "months or years"),
        ("e,days\n1,36\n0,3", {"column": "e", "time": "days", "horizon_years": 2}, "does not suit"),
    ],
)
def test_ambiguous_outcome_is_rejected(write_file, table, target, message):
    with pytest.raises(PrognodeError, match=message):
        read_labels(read_raw_table(write_file(table)), TargetSpec(**target))


@pytest.mark.parametrize(
    "times", [(730.5, 3000), (24, 100), (2, 8)], ids=["days", "months", "years"]
)
def test_follow_up_unit_is_inferred(write_file, times):
    table = read_raw_table(write_file("e,t\n1,{}\n1,{}".format(*times)))
    outcome = read_labels(table, TargetSpec(column="e", time="t", horizon_years=5)).outcome
    assert (list(outcome.events), list(outcome.years)) == ([1, 0], pytest.approx([2, 5]))


def test_disjoint_readers_are_retained(load_frame, patient_table):
    assert len(load_frame(patient_table.assign(reader=["A", "B", "B"] * 20)).sample.values) == 60
