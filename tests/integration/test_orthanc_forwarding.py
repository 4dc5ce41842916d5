"""Recovery of `forward.lua` from restarts and refusals, and its forwarding of rejection notes."""

import contextlib
import shutil

from pydicom import Dataset, uid

from node.errors import MalformedDataError
from tests.support.environment import PROJECT_ROOT, find_free_port, wait_until
from tests.support.network import (
    make_config,
    make_dataset,
    make_peer,
    run_storage_scp,
    save_datasets,
)
from tests.support.orthanc import start_orthanc


@contextlib.contextmanager
def start_forwarding(directory, stable_seconds, on_instance):
    """Yield an Orthanc that forwards to an SCP with the handler `on_instance`."""
    script_path = shutil.copy(PROJECT_ROOT / "deploy/orthanc/forward.lua", directory)
    config = make_config(node={"port": find_free_port()}, peers=[make_peer("ORTHANC")])
    with (
        run_storage_scp(config, on_instance),
        start_orthanc(
            directory,
            LuaScripts=[str(script_path)],
            StableAge=stable_seconds,
            ExecuteLuaEnabled=True,
        ) as orthanc,
    ):
        orthanc.add_modality("prognode", "PROGNODE", config.node.port)
        yield orthanc


def list_job_states(orthanc):
    return sorted(job["State"] for job in orthanc.request("GET", "/jobs?expand").json())


def make_key_object(series_uid, title_code):
    title = Dataset()
    title.CodeValue, title.CodingSchemeDesignator, title.CodeMeaning = title_code, "DCM", "Title"
    return make_dataset(
        uid.KeyObjectSelectionDocumentStorage,
        SeriesInstanceUID=series_uid,
        Modality="KO",
        ConceptNameCodeSequence=[title],
    )


def test_unstable_series_is_forwarded_once_after_restart(tmp_path):
    received = []
    image = make_dataset()
    # More changes than one page holds follow the image.
    ct_images = [
        make_dataset(uid.CTImageStorage, SeriesInstanceUID=f"2.{index}", Modality="CT")
        for index in range(55)
    ]
    with start_forwarding(tmp_path, 600, received.append) as orthanc:
        orthanc.upload_files(save_datasets(tmp_path, image, *ct_images))
        orthanc.stop()
        assert not received
        orthanc.start()
        wait_until(lambda: list_job_states(orthanc) == ["Success"], "the forwarding job", 60)
        orthanc.stop()
        orthanc.start()
        # Lua scripts run one at a time, so this returns after Initialize.
        orthanc.request("POST", "/tools/execute-script", content="print()")
        assert list_job_states(orthanc) == ["Success"]
    assert [instance.sop_instance_uid for instance in received] == [image.SOPInstanceUID]


def test_refused_image_does_not_block_its_series(tmp_path):
    attempted_uids, stored_uids, refused_indices = [], set(), {1}

    def store_instance(instance):
        attempted_uids.append(instance.sop_instance_uid)
        if attempted_uids.index(instance.sop_instance_uid) in refused_indices:
            raise MalformedDataError("refused")
        stored_uids.add(instance.sop_instance_uid)

    with start_forwarding(tmp_path, 600, store_instance) as orthanc:
        orthanc.upload_files(save_datasets(tmp_path, *(make_dataset() for _ in range(5))))
        # A restart forwards all instances at once. A short StableAge could expire between uploads.
        orthanc.stop()
        orthanc.start()
        wait_until(lambda: list_job_states(orthanc) == ["Failure", "Success"], "both jobs", 60)
        assert len(stored_uids) == 4
        refused_indices.clear()

        def run_heartbeat():
            orthanc.request("POST", "/tools/execute-script", content="OnHeartBeat()")
            return len(stored_uids) == 5

        wait_until(run_heartbeat, "the retry of the refused image", 60)


def test_rejection_notes_are_forwarded_but_not_key_images(tmp_path):
    received = []
    key_images = make_key_object("3.1", "113000")
    notes = [make_key_object(f"4.{code}", code) for code in ("113001", "113037", "113038")]
    with start_forwarding(tmp_path, 1, received.append) as orthanc:
        orthanc.upload_files(save_datasets(tmp_path, key_images, *notes))
        wait_until(lambda: list_job_states(orthanc) == ["Success"] * 3, "three jobs", 60)
    assert {item.sop_instance_uid for item in received} == {note.SOPInstanceUID for note in notes}
