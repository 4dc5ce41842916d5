"""Building and sending of pathology ORU messages."""

import hl7
from hl7.client import MLLPClient

ER, PR, KI67 = "16112-5^ER^LN", "16113-3^PR^LN", "29593-1^Ki-67^LN"
HER2, HER2_IHC, HER2_ISH = "48676-1^HER2^LN", "18474-7^HER2 IHC^LN", "85318-4^HER2 ISH^LN"
NODES = "21893-3^Regional lymph nodes positive^LN"


def build_obx(code, value, value_type="ST", unit="", status="F", sub_id="", site=""):
    return f"OBX|1|{value_type}|{code}|{sub_id}|{value}|{unit}|||||{status}|||||||||{site}"


def build_message(
    *segments,
    patient="P1^^^NORTH^MR",
    birth_date="19700102",
    specimen="",
    sample_time="202401050930",
    message_time="20240110120000",
    report_time="",
    order_number="S1",
    status="",
):
    service = "11529-5^Surgical pathology study^LN"
    return "\r".join(
        (
            f"MSH|^~\\&|LAB|NORTH|PROGNODE||{message_time}||ORU^R01|1|P|2.5.1",
            f"PID|1||{patient}||Doe^Jane||{birth_date}|F",
            f"OBR|1||{order_number}|{service}|||{sample_time}||||||||{specimen}"
            f"|||||||{report_time}|||{status}",
            *segments,
        )
    )


def send_message(port, text):
    """Send `text` by MLLP to `port` on the loopback interface, and return the parsed ACK."""
    with MLLPClient("127.0.0.1", port) as client:
        return hl7.parse(client.send_message(text).decode().strip("\x0b\x1c\r"))
