import pytest

from node.hl7.parser import Hl7Error
from node.workflow.hl7_ingest import ingest_hl7_message
from tests.support.network import make_config


@pytest.mark.parametrize(
    ("message_type", "processing_id", "expected_message"),
    [("ADT^A01", "P", "only ORU"), ("ORU^R01", "T", "training and debugging")],
)
def test_unsupported_message_is_rejected(message_type, processing_id, expected_message):
    text = f"MSH|^~\\&|LAB||||20240110||{message_type}|1|{processing_id}|2.5.1"
    with pytest.raises(Hl7Error, match=expected_message):
        ingest_hl7_message(make_config(), text, "")
