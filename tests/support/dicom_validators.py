"""Wrappers for third-party DICOM validators and readers."""

import json
import os
import subprocess

from tests.support.environment import find_program

JAVA_OPTIONS = (
    "-Djava.awt.headless=true -XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    "-Djdk.xml.xpathExprGrpLimit=0 -Djdk.xml.xpathExprOpLimit=0 -Djdk.xml.xpathTotalOpLimit=0"
)


def run_tool(name, *arguments, check=True, **options):
    command = [find_program(name), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert not (check and process.returncode), process.stdout + process.stderr
    return process.stdout + process.stderr


def get_dciodvfy_errors(results):
    """Return the dciodvfy errors of one instance per series in `results`."""
    errors = []
    for result in {result.series_uid: result for result in results}.values():
        lines = run_tool("dciodvfy", result.path, check=False).splitlines()
        assert {
            "MRImage",
            "Segmentation",
            "SCImage",
            "EncapsulatedPDF",
            "Comprehensive3DSR",
            "KeyObjectSelectionDocument",
        } & set(lines), lines
        errors += [f"{result.kind}: {line}" for line in lines if "Error" in line]
    return errors


def get_pixelmed_errors(path):
    output = run_tool(
        "DicomSRValidator", path, env=os.environ | {"JAVA_TOOL_OPTIONS": JAVA_OPTIONS}
    )
    assert "Found Root Template TID_1500" in output, output
    assert "IOD validation complete" in output, output
    return [line for line in output.splitlines() if line.startswith("Error")]


def run_dsrdump(path):
    output = run_tool("dsrdump", "+Pl", path)
    assert not [line for line in output.splitlines() if line.startswith(("E:", "F:"))]
    return output


def run_tid1500reader(path):
    json_path = path.with_suffix(".json")
    run_tool("tid1500reader", "--inputDICOM", path, "--outputMetadata", json_path)
    return json.loads(json_path.read_text())
