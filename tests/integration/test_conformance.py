import numpy as np
from pynetdicom import build_context

from docs.tables import PAGES, TABLE_PLACEHOLDER, build_tables, render_pages
from node.config.network import PeerSettings
from node.network.dimse.query_retrieve import STUDY_ROOT_FIND
from node.network.dimse.scu import open_association
from node.network.sop_classes import (
    ANALYZED_SOP_CLASSES,
    LOSSLESS_SYNTAXES,
    RESULT_SOP_CLASSES,
    build_retrieval_contexts,
)
from node.results.writer import write_results
from pipelines.imaging.volume import Volume
from tests.support.network import make_config, make_peer, run_storage_scp
from tests.support.result_builders import build_findings, build_noise_volume, build_reference


def test_generated_doc_tables_are_current():
    for page, text in render_pages().items():
        assert page.read_text("utf-8") == text, "run `make docs`"
    placeholders = {
        match[2] for page in PAGES for match in TABLE_PLACEHOLDER.finditer(page.read_text("utf-8"))
    }
    assert placeholders == build_tables().keys()


def test_accepted_contexts_match_conformance_statement():
    documented = {
        (sop_class, syntax) for sop_class in ANALYZED_SOP_CLASSES for syntax in LOSSLESS_SYNTAXES
    }
    proposed_contexts = [
        build_context(STUDY_ROOT_FIND),
        *(build_context(*pair) for pair in documented),
    ]
    with run_storage_scp() as node:
        target = PeerSettings(**make_peer("PROGNODE", port=node.port))
        with open_association(
            target, make_config(node={"ae_title": "SCANNER"}), proposed_contexts
        ) as association:
            accepted = {
                (context.abstract_syntax, context.transfer_syntax[0])
                for context in association.accepted_contexts
            }
    assert accepted == documented


def test_result_sop_classes_match_conformance_statement(tmp_path):
    subtraction = build_noise_volume(build_reference())
    overlay = Volume(np.zeros(subtraction.grid.shape, np.uint8), subtraction.grid)
    written = write_results(
        build_findings(), tmp_path, subtractions={0: subtraction}, kinetic_overlays={0: overlay}
    )
    written = write_results(
        build_findings(), tmp_path, version=2, previous=written, requested_kinds=RESULT_SOP_CLASSES
    )
    assert {item.kind: item.sop_class_uid for item in written} == RESULT_SOP_CLASSES


def test_c_get_contexts_fit_one_association():
    assert len(build_retrieval_contexts()) < 128
