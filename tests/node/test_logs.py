import subprocess
import sys

import pytest

EMIT_MESSAGES = """
import logging, pydicom, radiomics
logging.basicConfig(level=logging.DEBUG, force=True)
pydicom.DataElement("PatientID", "LO", "SECRET" * 20)
for name in ("pydicom", "pynetdicom.dul", "radiomics.glcm", "urllib3.connectionpool"):
    logging.getLogger(name).error("SECRET")
logging.getLogger("other").error("visible")
"""


@pytest.mark.parametrize("first_statement", ["pass", "import pydicom"])
def test_library_messages_are_suppressed_in_any_import_order(first_statement):
    code = f"{first_statement}; import node.logs; node.logs.suppress_library_logs(){EMIT_MESSAGES}"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr == "ERROR:other:visible\n"
