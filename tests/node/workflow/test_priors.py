from datetime import date, timedelta

from node.store.status import read_status
from node.store.studies import list_worklist_studies
from tests.support.corrections import build_rejection_note
from tests.support.harness import (
    PACS_SETTINGS,
    RIS_SETTINGS,
    read_with_overrides,
    write_small_study,
)


def test_prior_fetch_retries_and_prior_is_not_reported(harness_factory, orthanc, study, tmp_path):
    study_dates = [date.today() - timedelta(days=days) for days in (10, 12)]
    baseline = write_small_study(tmp_path / "baseline", 22, study_date=study_dates[0])
    brain_study = write_small_study(tmp_path / "brain", study_date=study_dates[1])
    read_with_overrides(brain_study.paths[0], StudyDescription="MRI BRAIN").save_as(
        brain_study.paths[0]
    )
    orthanc.upload_files([*baseline.paths, brain_study.paths[0]])
    address = {"ae_title": orthanc.ae_title, "port": orthanc.port}
    harness = harness_factory(
        peers=[PACS_SETTINGS | address | {"fetch_priors": "get"}], ris=[RIS_SETTINGS]
    )
    orthanc.add_modality("prognode", harness.config.node.ae_title, harness.config.node.port)

    # A note about an image that the node never had must not stand in for the study.
    rejected_image = read_with_overrides(baseline.paths[0], SOPInstanceUID="1.2.9")
    harness.receive_and_process(build_rejection_note([rejected_image], "113001"))

    orthanc.stop()
    harness.receive_and_process(*study.paths)
    assert (
        harness.get_study_row(study).version,
        harness.get_result(study).findings.comparison,
    ) == (1, None)
    assert list(read_status(harness.store).fetch_failures.values()) == [1]

    orthanc.start()
    harness.advance_time(300)
    harness.run_until_idle()
    assert harness.get_result(study).findings.comparison.baseline_study_uid == baseline.study_uid
    assert (
        harness.get_study_row(baseline).origin,
        harness.list_deliveries(baseline),
        harness.get_study_row(brain_study),
    ) == ("prior", [], None)
    assert [row.study_uid for row in list_worklist_studies(harness.store)] == [study.study_uid]

    harness.receive_and_process(*baseline.paths)
    assert (harness.get_study_row(baseline).origin, harness.get_study_row(baseline).version) == (
        "live",
        1,
    )
    assert harness.get_study_row(study).version == 2
