import contextlib
from datetime import date
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from models.clinical.variables import VARIABLES
from models.errors import PrognodeError
from node.clinical.values import get_current_values
from node.config.settings import ClinicalSettings, ObservationCode
from node.hl7.codes import LATERALITY_CODE, LOINC_VARIABLES
from node.hl7.oru_parser import parse_oru
from node.hl7.parser import Hl7Message
from tests.support.hl7_messages import ER, HER2, HER2_IHC, KI67, NODES, PR, build_message, build_obx


def parse_message(text, **options):
    return parse_oru(Hl7Message(text), ClinicalSettings(**options), "DEFAULT").values


def get_warnings(text):
    return " ".join(w.text for w in parse_oru(Hl7Message(text), ClinicalSettings()).warnings)


def resolve_in_every_order(*messages):
    """Return the usable values, which must not depend on the order of `messages`."""
    (results,) = {
        frozenset(get_current_values(value for text in ordering for value in parse_message(text)))
        for ordering in permutations(messages)
    }
    return sorted((value for value in results if value.status != "preliminary"), key=str)


def test_pathology_report_is_parsed():
    values = parse_message(
        build_message(
            build_obx(ER, "10828004^Positive^SCT", "CWE"),
            build_obx("14230-7", "<^1", "SN", "%"),
            build_obx(HER2, "Negative (1+)"),
            build_obx(KI67, "^20^-^30", "SN", "%"),
            build_obx("33728-7", "12", "NM", "mm"),
            build_obx("22637-3", "Invasive carcinoma.\\.br\\See comment", "TX"),
            "NTE|1||comment",
            specimen="&Core biopsy^^^&Left breast",
        )
    )
    assert {value.name: value.value for value in values} == {
        "er": 1,
        "pr": 0,
        "her2": 0,
        "ki67": 25,
    }
    assert {(v.patient_id, v.issuer, v.date, v.side, v.surgical, v.birth_date) for v in values} == {
        ("P1", "NORTH", date(2024, 1, 5), "left", False, date(1970, 1, 2))
    }


def test_resection_is_surgical_with_converted_units():
    specimen = "SPM|1|||^Mastectomy specimen||||^Breast|R||||||||20240301"
    values = parse_message(
        build_message(build_obx(ER, "positive"), build_obx("33728-7", "2.3", "NM", "cm"), specimen)
    )
    assert [(v.value, v.surgical, v.side, v.date) for v in values] == [
        (value, True, "right", date(2024, 3, 1)) for value in (1, 23)
    ]


def test_bilateral_report_assigns_sides():
    sides = [
        build_obx(LATERALITY_CODE, "^Left", "CE", sub_id="1"),
        build_obx(LATERALITY_CODE, "^Right", "CE", sub_id="2"),
    ]
    values = parse_message(
        build_message(
            *sides, build_obx(ER, "pos", sub_id="2"), build_obx(ER, "neg", site="^left breast")
        )
    )
    assert [(value.side, value.value) for value in values] == [("right", 1), ("left", 0)]
    assert "names both breasts" in get_warnings(build_message(*sides, build_obx(ER, "pos")))


def test_specimens_of_one_order_are_corrected_separately():
    def parse_report(status, right_result):
        second_obr = "OBR|2||S1||||20240105||||||||^^^Right"
        results = (
            build_obx(ER, "pos", status=status),
            second_obr,
            build_obx(ER, right_result, status=status),
        )
        return parse_message(build_message(*results, specimen="^^^Left"))

    values = get_current_values(parse_report("F", "pos") + parse_report("C", "neg"))
    assert [(value.side, value.value) for value in values] == [("left", 1), ("right", 0)]


def test_site_codes_override_builtin_codes():
    codes = [
        ObservationCode(code="RXSTART", variable="treatment_start"),
        ObservationCode(code="16112-5", variable="ignore"),
    ]
    values = parse_message(
        build_message(build_obx("RXSTART", "20240201", "DT"), build_obx(ER, "see text")),
        codes=codes,
    )
    assert [(value.name, value.value) for value in values] == [("treatment_start", "2024-02-01")]
    with pytest.raises(ValidationError, match="expected ignore or one of"):
        ObservationCode(code="X", variable="estrogen")


@pytest.mark.parametrize(
    ("field", "expected_patients"),
    [
        ("P1", [("P1", "DEFAULT")]),
        ("A\\S\\1\\T\\2^^^NORTH&1.2.3&ISO", [("A^1&2", "NORTH")]),
        ("P1^^^&1.2.3&ISO^MR", [("P1", "1.2.3")]),
        ("999^^^SSA^SS~P1^^^NORTH^MR~P2^^^SOUTH^PI", [("P1", "NORTH"), ("P2", "SOUTH")]),
        ("999-99-9999^^^SSA^SS~00123^^^NORTH^PT", [("00123", "NORTH")]),
        ("E77^^^REGION^EPI~00124^^^NORTH^mrn", [("00124", "NORTH")]),
        ("E77^^^^PT~P1^^^^MR", [("P1", "DEFAULT")]),
        ("999^^^USSSA~P1^^^NORTH", [("P1", "NORTH")]),
        ("55^^^NORTH^AN~943^^^NHS^NH", [("943", "NHS")]),
        ("~".join(["1^^^NORTH^VN"] * 12) + "~P1^^^NORTH^MR", [("P1", "NORTH")]),
    ],
)
def test_patient_identifiers_are_parsed(field, expected_patients):
    assert [
        value[:2] for value in parse_message(build_message(build_obx(ER, "pos"), patient=field))
    ] == expected_patients


def test_social_security_number_is_used_only_if_configured():
    text = build_message(build_obx(ER, "pos"), patient="999^^^SSA^SS")
    with pytest.raises(PrognodeError, match="no identifier is a medical record number"):
        parse_message(text)
    assert parse_message(text, identifier_types=["ss"])[0].patient_id == "999"


def test_assigning_authority_maps_to_issuer():
    authorities = [{"name": "NORTH", "issuer": "North General"}]
    assert (
        parse_message(build_message(build_obx(ER, "pos")), authorities=authorities)[0].issuer
        == "North General"
    )


def test_results_are_assigned_per_pid_segment():
    values = parse_message(build_message(build_obx(ER, "pos"), "PID|2||P2", build_obx(ER, "neg")))
    assert [(value.patient_id, value.value) for value in values] == [("P1", 1), ("P2", 0)]


def test_alternative_delimiters_are_equivalent():
    text = build_message(build_obx(ER, "^Positive", "CE"))
    assert (
        parse_message(text.replace("\r", "\r\n") + "\n")
        == parse_message(text.replace("|", "!"))
        == parse_message(text)
    )


@pytest.mark.parametrize(
    ("versions", "expected_values"),
    [
        ([("P", "neg"), ("F", "pos")], [1]),
        ([("F", "neg"), ("C", "pos")], [1]),
        ([("F", "pos"), ("C", "neg"), ("C", "pos")], [1]),
        ([("F", "pos"), ("W", "pos")], []),
        ([("F", "pos"), ("D", ""), ("F", "neg")], [0]),
        ([("F", "pos"), ("C", "unknown")], []),
        ([("I", ""), ("F", "pos")], [1]),
        ([("F", "neg"), ("F", "pos")], [0, 1]),
        ([("C", "neg"), ("F", "pos")], [0, 1]),
        ([("F", "pos"), ("C", "see comment")], []),
        ([("F", "pos"), ("C", "Cannot be determined")], []),
        ([("F", "pos"), ("F", "Cannot be determined")], []),
        ([("F", "pending"), ("F", "pos")], [1]),
        ([("F", "pos"), ("P", "neg")], [1]),
        ([("P", "neg"), ("P", "pos"), ("U", "")], [1]),
        ([("P", "neg"), ("U", "pos")], [1]),
        ([("F", "pos"), ("M", "neg")], []),
        ([("F", "pos"), ("M", "neg"), ("F", "neg")], [0]),
        ([("F", "pos"), ("M", "neg"), ("U", "")], [0]),
    ],
)
def test_corrections_are_order_independent(versions, expected_values):
    messages = [
        build_message(build_obx(ER, text, status=status), message_time=f"2024011{day}")
        for day, (status, text) in enumerate(versions)
    ]
    assert [value.value for value in resolve_in_every_order(*messages)] == expected_values


@pytest.mark.parametrize(
    ("report_status", "status", "expected_values"),
    [
        ("M", "", []),
        ("M", "P", []),
        ("M", "I", []),
        ("M", "C", [0]),
        ("M", "F", [0]),
        ("C", "?", []),
    ],
)
def test_corrected_report_withdraws_the_earlier_result(report_status, status, expected_values):
    values = resolve_in_every_order(
        build_message(build_obx(ER, "pos")),
        build_message(
            build_obx(ER, "neg", status=status), message_time="20240111", status=report_status
        ),
    )
    assert [value.value for value in values] == expected_values


@pytest.mark.parametrize(
    ("obx", "options"),
    [
        (build_obx(HER2_IHC, "Cannot be determined", status="C"), {}),
        (build_obx(HER2, "see comment", status="C", sub_id="2"), {}),
        (build_obx(HER2, "1+", status="C"), {"specimen": "left and right"}),
        (build_obx(HER2, "1+", status="C"), {"sample_time": "2024"}),
        (build_obx(HER2, "", status="C"), {"message_time": ""}),
        (build_obx(HER2, "", status="C"), {"message_time": "20240110"}),
    ],
)
def test_unreadable_correction_withdraws_only_its_variable(obx, options):
    final = build_message(build_obx(ER, "pos"), build_obx(HER2, "3+"), specimen="left")
    correction = build_message(obx, **{"message_time": "20240111"} | options)
    assert [value.name for value in resolve_in_every_order(final, correction)] == ["er"]


def test_correction_of_one_side_keeps_the_other():
    values = resolve_in_every_order(
        build_message(build_obx(ER, "pos", site="left"), build_obx(ER, "pos", site="right")),
        build_message(build_obx(ER, "neg", status="C", site="right"), message_time="20240111"),
    )
    assert {(value.side, value.value) for value in values} == {("left", 1), ("right", 0)}


@pytest.mark.parametrize(
    ("final_times", "correction_times"),
    [
        # The correction follows the end of daylight saving time.
        (("202410270245+0200", ""), ("202410270215+0100", "")),
        (("202410271200+0100", "202410271200"), ("202410270700-0500", "202410270700")),
        # Without an offset, a time is in the zone of the other.
        (("202410271200", ""), ("202410271230+0900", "")),
    ],
)
def test_versions_are_ordered_with_utc_offsets(final_times, correction_times):
    messages = [
        build_message(build_obx(ER, text, status=status), message_time=sent, report_time=issued)
        for text, status, (sent, issued) in (
            ("pos", "F", final_times),
            ("neg", "C", correction_times),
        )
    ]
    assert [value.value for value in resolve_in_every_order(*messages)] == [0]


@pytest.mark.parametrize(
    ("specimen", "is_surgery"),
    [
        ("&Core needle biopsy^^^&Left axillary lymph node", False),
        ("FNA", False),
        ("Sentinel lymph node biopsy", False),
        ("&Excision^^^&Left axillary lymph node", False),
        ("Axillary lymphadenectomy", False),
        ("Core biopsy of the mastectomy scar", False),
        ("Post-lumpectomy core biopsy", False),
        ("Lumpectomy with sentinel node biopsy", True),
        ("Left breast excision and axillary nodes", True),
        ("Needle-localized excision", True),
        ("Low anterior resection with lymph nodes", True),
        ("", True),
    ],
)
def test_node_count_is_used_only_from_surgery(specimen, is_surgery):
    values = resolve_in_every_order(build_message(build_obx(NODES, "1", "NM"), specimen=specimen))
    assert [value.surgical for value in values] == [True] * is_surgery


def test_nodes_removed_with_the_tumor_are_surgical():
    values = resolve_in_every_order(
        build_message(build_obx(NODES, "1", "NM"), specimen="Sentinel node biopsy"),
        build_message(build_obx(ER, "pos"), specimen="Lumpectomy", order_number="S2"),
    )
    assert {(v.name, v.surgical) for v in values} == {("er", True), ("positive_nodes", True)}


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("M\\XC39C\\1", "MÜ1"),
        ("M\\XC3\\\\X9C\\1", "MÜ1"),
        ("M\\XDC\\1", "MÜ1"),
        ("A\\1\\2", "A\\1\\2"),
    ],
)
def test_hexadecimal_escapes_are_decoded(field, expected):
    obx = build_obx(PR, "Negative\\X0D0A\\(\\X3C\\1%)")
    (value,) = parse_message(build_message(obx, patient=field))
    assert (value.patient_id, value.value) == (expected, 0)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("hello", "does not begin with an MSH"),
        (build_message() + "\r" + build_message(), "second MSH"),
        (build_message(build_obx(ER, "pos"), patient=""), "no patient ID"),
        (build_message(build_obx(ER, "^" * 200_000)), "more than 100000 fields"),
        (build_message(*[build_obx(ER, "pos")] * 101), "more than 100 results"),
    ],
    ids=lambda value: value[:25],
)
def test_invalid_message_reports_cause(text, expected_message):
    with pytest.raises(PrognodeError, match=expected_message):
        parse_message(text)


@pytest.mark.parametrize(
    ("obx", "expected_message"),
    [
        (build_obx(KI67, "high"), "OBX 2, Ki-67: expected a percentage"),
        (build_obx(HER2, "1", "NM"), "could be a score of 1"),
        (build_obx("1558-6", "90", "NM", "{fasting}"), "no unit"),
        (build_obx("751-8", "30", "NM", "%"), "expected a number in"),
        (build_obx(PR, "pos", status="Q"), "result status"),
        (build_obx(PR, "pos" + "\\.sk999999999\\x" * 400), "longer than 600"),
    ],
    ids=lambda value: value[:25],
)
def test_unreadable_observation_is_reported_and_the_rest_is_read(obx, expected_message):
    text = build_message(build_obx(ER, "pos"), obx)
    assert expected_message in get_warnings(text)
    assert [value.name for value in resolve_in_every_order(text)] == ["er"]


def test_builtin_codes_have_valid_check_digits():
    for code in (*LOINC_VARIABLES, LATERALITY_CODE):
        digits = [int(digit) for digit in reversed(code.replace("-", ""))]
        doubled = sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
        assert (sum(digits[::2]) + doubled) % 10 == 0, code
    assert set(LOINC_VARIABLES.values()) <= set(VARIABLES)


VALID_MESSAGE = build_message(
    build_obx(ER, "^Positive", "CE"), build_obx(KI67, "^20", "SN", "%"), "SPM|1|||^Biopsy"
)
MUTATIONS = st.tuples(
    st.integers(0, len(VALID_MESSAGE)), st.integers(0, 12), st.text("|^~\\&\r1LéMSH", max_size=4)
)


@settings(max_examples=400)
@given(st.lists(MUTATIONS, min_size=1, max_size=4))
def test_mutated_message_is_parsed_or_rejected(edits):
    text = VALID_MESSAGE
    for start, length, insertion in edits:
        text = text[:start] + insertion + text[start + length :]
    with contextlib.suppress(PrognodeError):
        assert all(value.patient_id and value.name in VARIABLES for value in parse_message(text))


@pytest.mark.parametrize(
    ("service_code", "specimen", "side"),
    [
        ("BX^Breast biopsy^L", "", None),
        ("BX^Breast biopsy^L", "TISS&Tissue&L^^^RB&Right breast&L", "right"),
        ("H2^HER2 RT-PCR", "", None),
        ("BX^Breast biopsy^L", "TISS^^^Breast^L", "left"),
    ],
)
def test_local_coding_system_is_not_laterality(service_code, specimen, side):
    text = build_message(build_obx(ER, "pos"), specimen=specimen)
    (value,) = parse_message(text.replace("11529-5^Surgical pathology study^LN", service_code))
    assert value.side == side


def test_sample_date_defaults_to_report_date():
    (value,) = parse_message(build_message(build_obx(ER, "pos")).replace("202401050930", ""))
    assert value.date == date(2024, 1, 10)


def test_canceled_report_withdraws_all_results():
    messages = (
        build_message(build_obx(ER, "pos"), build_obx(HER2, "3+")),
        build_message(build_obx(KI67, "20%"), order_number="S12"),
        build_message(message_time="20240111", status="X"),
    )
    for ordering in permutations(messages):
        values = get_current_values(value for text in ordering for value in parse_message(text))
        assert [value.name for value in values] == ["ki67"]
