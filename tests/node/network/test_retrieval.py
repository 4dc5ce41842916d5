import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from node.errors import NetworkError, RetrievalError
from node.network.clients import create_archive_client, create_prior_clients
from node.network.dimse.query_retrieve import STUDY_ROOT_FIND, QueryRetrieveScu
from node.network.query import (
    DateTimeRange,
    PartitionedQuery,
    QueryResponse,
    StudyQuery,
    StudyRecord,
)
from node.network.retrieval import StudyDownload
from tests.support.environment import find_free_port, find_program
from tests.support.network import (
    associate_with_node,
    make_config,
    make_dataset,
    make_peer,
    run_dcmtk,
    run_mock_scp,
    run_server_process,
    run_storage_scp,
    save_datasets,
    send_store_request,
)
from tests.support.orthanc import start_orthanc

RETRIEVE_METHODS = ["get", "move", "web"]
SPECIAL_PATIENT_IDS = ["A*", "A?", "A\\B", "A,B", "A&B=C", "12 34/5+%41#", "Zoë"]


def make_study_instance(
    study_uid, patient_id, study_date="20260302", sop_class=uid.MRImageStorage, **attributes
):
    return make_dataset(
        sop_class,
        StudyInstanceUID=study_uid,
        SeriesInstanceUID=f"{study_uid}.1",
        SpecificCharacterSet="ISO_IR 192",
        PatientID=patient_id,
        StudyDate=study_date,
        **attributes,
    )


def compress_dataset(dataset):
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    return dataset


def make_archive_datasets():
    breast_attributes = {"IssuerOfPatientID": "NORTH", "StudyDescription": "MRI Breast [L]"}
    return [
        *(
            make_study_instance("2.1", "AB", "20250101", AccessionNumber="X1", **breast_attributes)
            for _ in range(3)
        ),
        compress_dataset(
            make_study_instance("2.1", "AB", "20250101", AccessionNumber="X1", **breast_attributes)
        ),
        make_study_instance(
            "2.1",
            "AB",
            "20250101",
            uid.BasicTextSRStorage,
            AccessionNumber="X1",
            **breast_attributes,
        ),
        make_study_instance("2.2", "AB", "20250601", IssuerOfPatientID="SOUTH"),
        make_study_instance("2.3", "ab", "20250602", Modality="PT"),
        *(
            make_study_instance(f"3.{index}", patient_id)
            for index, patient_id in enumerate(SPECIAL_PATIENT_IDS)
        ),
        *(
            make_study_instance("4.1", "PRIVATE", sop_class=class_uid)
            for class_uid in ("1.2.840.113619.4.30", uid.MRImageStorage) * 3
        ),
    ]


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    with start_orthanc(directory) as server:
        server.node_port = find_free_port()
        server.add_modality("node", "PROGNODE", server.node_port)
        server.upload_files(save_datasets(directory, *make_archive_datasets()))
        yield server


def make_archive_config(server, method="get", **sections):
    return make_config(
        node={"port": getattr(server, "node_port", 0)},
        peers=[
            make_peer(
                "ORTHANC", port=server.port, fetch_priors="off" if method == "web" else method
            )
        ],
        dicomweb=[
            {"name": "web", "url": f"{server.url}/dicom-web", "fetch_priors": method == "web"}
        ],
        **sections,
    )


def create_client(server, method, **sections):
    (client,) = create_prior_clients(make_archive_config(server, method, **sections))
    return client


def find_study_uids(client, **query):
    return [record.study_uid for record in client.find_studies(StudyQuery(**query))]


@pytest.mark.parametrize("method", ["get", "web"])
def test_find_applies_query_filters(pacs, method):
    client = create_client(pacs, method)
    (record,) = client.find_studies(StudyQuery(accession_numbers=("X1", "ABSENT")))
    day, description = date(2025, 1, 1), "MRI Breast [L]"
    assert record == StudyRecord("2.1", "AB", "NORTH", day, "", "X1", description, ("MR",), 5)
    assert find_study_uids(client, since=date(2025, 6, 1), until=date(2025, 6, 2)) == ["2.2", "2.3"]
    assert find_study_uids(client, modality="pt") == ["2.3"]
    assert find_study_uids(client, description="*breast [l]") == ["2.1"]
    same_id_records = client.find_studies(StudyQuery(patient_ids=("AB",)))
    assert [(match.study_uid, match.issuer) for match in same_id_records] == [
        ("2.1", "NORTH"),
        ("2.2", "SOUTH"),
    ]
    assert len(find_study_uids(client)) == 11


@pytest.mark.parametrize("method", ["get", "web"])
def test_patient_id_is_literal_and_not_logged(pacs, method, caplog):
    client = create_client(pacs, method)
    with caplog.at_level(logging.DEBUG):
        for index, patient_id in enumerate(SPECIAL_PATIENT_IDS):
            assert find_study_uids(client, patient_ids=(patient_id,)) == [f"3.{index}"], patient_id
    assert find_study_uids(client, patient_ids=("*", "")) == []
    assert "PatientID" not in caplog.text and "A&B" not in caplog.text


@pytest.mark.parametrize("method", RETRIEVE_METHODS)
def test_retrieve_preserves_pixel_data(pacs, method, tmp_path):
    client = pickle.loads(pickle.dumps(create_client(pacs, method)))
    fetched = [pydicom.dcmread(path) for path in client.retrieve_study("2.1", tmp_path / "new")]
    expected_pixels = {
        item.SOPInstanceUID: item.pixel_array for item in pacs.find_datasets(StudyInstanceUID="2.1")
    }
    assert len(fetched) == 5
    assert all((item.pixel_array == expected_pixels[item.SOPInstanceUID]).all() for item in fetched)


@pytest.mark.parametrize("method", RETRIEVE_METHODS)
def test_retrieve_tolerates_private_sop_class(pacs, method, tmp_path):
    paths = create_client(pacs, method).retrieve_study("4.1", tmp_path)
    assert [pydicom.dcmread(path).SOPClassUID for path in paths].count(uid.MRImageStorage) == 3


@pytest.mark.parametrize("method", RETRIEVE_METHODS)
def test_retrieve_ignores_stale_file_meta_uid(pacs, method, tmp_path):
    dataset = make_study_instance("7.1", "STALE")
    (path,) = save_datasets(tmp_path, dataset)
    actual_uid = dataset.SOPInstanceUID.encode()
    path.write_bytes(path.read_bytes().replace(actual_uid, b"9" * len(actual_uid), 1))
    (orthanc_id,) = pacs.upload_files([path])
    fetched = create_client(pacs, method).retrieve_study("7.1", tmp_path / "fetched")
    pacs.request("DELETE", f"/studies/{orthanc_id}")
    assert [item.stem for item in fetched] == [dataset.SOPInstanceUID]


@pytest.mark.parametrize("method", RETRIEVE_METHODS)
def test_failed_retrieval_leaves_no_files(pacs, method, tmp_path):
    with pytest.raises(RetrievalError, match=r"limits\.study_instances"):
        create_client(pacs, method, limits={"study_instances": 2}).retrieve_study("2.1", tmp_path)
    for missing_uid in ("9.9", "../2.1", ""):
        with pytest.raises(RetrievalError, match="study was not found"):
            create_client(pacs, method).retrieve_study(missing_uid, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", RETRIEVE_METHODS)
def test_incomplete_retrieval_raises(pacs, method, tmp_path):
    study_uid = f"5.{RETRIEVE_METHODS.index(method)}"
    images = [
        make_study_instance(study_uid, "CUT"),
        make_study_instance(study_uid, "CUT", Rows=99),
        make_study_instance(study_uid, "CUT"),
    ]
    (orthanc_id,) = pacs.upload_files(save_datasets(tmp_path, *images))
    with pytest.raises(RetrievalError, match="of 3 instances received"):
        create_client(pacs, method).retrieve_study(study_uid, tmp_path / "fetched")
    pacs.request("DELETE", f"/studies/{orthanc_id}")
    assert not list(tmp_path.glob("fetched/*"))


def test_moved_instances_bypass_live_ingestion(pacs, tmp_path):
    config = make_archive_config(pacs, "move")
    with run_storage_scp(config) as node, ThreadPoolExecutor() as executor:
        (client,) = create_prior_clients(config, node)
        futures = [executor.submit(client.retrieve_study, "2.1", tmp_path / name) for name in "ab"]
        assert [len(future.result()) for future in futures] == [5, 5]
        with associate_with_node(node.port, ae_title="ORTHANC") as association:
            late_instance = make_study_instance("2.1", "AB")
            assert send_store_request(
                association, late_instance, MoveOriginatorApplicationEntityTitle="PROGNODE"
            ).Status
            with node.move_router.register_move("2.1", config.peers[0], pytest.fail):
                assert (
                    send_store_request(
                        association, pushed := make_study_instance("2.1", "AB")
                    ).Status
                    == 0
                )
        with pytest.raises(RetrievalError, match="Beside a running node, use C-GET"):
            create_client(pacs, "move").retrieve_study("2.1", tmp_path)
    assert [instance.sop_instance_uid for instance in node.received] == [pushed.SOPInstanceUID]


def test_unsolicited_instance_is_always_ingested(pacs):
    config, moved = make_archive_config(pacs, "move"), []
    with (
        run_storage_scp(config) as node,
        associate_with_node(node.port, ae_title="ORTHANC") as association,
        node.move_router.register_move("2.1", config.peers[0], moved.append),
    ):
        assert send_store_request(association, make_study_instance("2.1", "AB")).Status == 0
        assert not send_store_request(
            association, make_study_instance("2.1", "AB"), MoveOriginatorApplicationEntityTitle="X"
        ).Status
    assert (len(node.received), len(moved)) == (2, 1)


@pytest.mark.parametrize("has_data_directory", [False, True])
def test_temporary_scp_rejects_unsolicited_instances(pacs, tmp_path, has_data_directory):
    settings = {
        "port": find_free_port(),
        "data_dir": tmp_path if has_data_directory else tmp_path / "none",
    }
    config = make_config(node=settings, peers=[make_peer("ORTHANC", port=pacs.port)])
    download = StudyDownload("2.1", tmp_path, config.limits)
    with (
        QueryRetrieveScu(config.peers[0], config, "move")._open_storage_scp(download) as listener,
        associate_with_node(listener.port, ae_title="ORTHANC") as association,
    ):
        assert send_store_request(association, make_study_instance("2.1", "AB")).Status == (
            0xA700 if has_data_directory else 0
        )
        assert send_store_request(association, make_study_instance("2.2", "AB")).Status == 0xA700
    assert len(download.paths) == (not has_data_directory)
    assert ("Use C-GET" in str(download.storage_error)) == has_data_directory


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        ("get", "retrieval.MAX_MATCHES"),
        ("web", "retrieval.MAX_MATCHES"),
        ("web", "dicomweb.MAX_PAGE_BYTES"),
    ],
)
def test_query_over_limit_raises(pacs, monkeypatch, method, limit):
    monkeypatch.setattr(f"node.network.{limit}", 3)
    with pytest.raises(RetrievalError, match="use a shorter date range"):
        find_study_uids(create_client(pacs, method))


def test_client_is_created_from_url(pacs):
    for source in (f"dicom://ORTHANC@127.0.0.1:{pacs.port}", f"{pacs.url}/dicom-web/"):
        assert find_study_uids(create_archive_client(source, make_config()), modality="PT") == [
            "2.3"
        ]
    for source in ("pacs", "dicom://127.0.0.1:x", "http://me:hunter2@127.0.0.1/dicom-web"):
        with pytest.raises(NetworkError) as exc_info:
            create_archive_client(source, make_config())
        assert "hunter2" not in str(exc_info.value)


def test_truncated_responses_are_partitioned(tmp_path):
    times = [(f"2026030{1 + index % 2}", f"{8 + index:02}00") for index in range(11)]
    studies = [
        make_study_instance(f"6.{index}", f"P{index}", day, StudyTime=time)
        for index, (day, time) in enumerate(times)
    ]
    with start_orthanc(tmp_path, LimitFindResults=3) as server:
        server.add_modality("node", "PROGNODE", find_free_port())
        server.upload_files(save_datasets(tmp_path, *studies))
        for method in ("get", "web"):
            assert (
                len(find_study_uids(create_client(server, method), since=date(2026, 1, 1))) == 11
            ), method
        with pytest.raises(RetrievalError, match="at 3 matches: specify a date range"):
            find_study_uids(create_client(server, "get"))


@settings(max_examples=60)
@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 1439)), max_size=40), st.integers(2, 9))
def test_partitioned_query_finds_all_matches(moments, limit):
    first_date = date(2026, 3, 1)
    records = [
        StudyRecord(
            f"{day}.{minute}",
            study_date=first_date + timedelta(day),
            study_time=f"{minute // 60:02}{minute % 60:02}00",
        )
        for day, minute in moments
    ]

    def send_query(keys):
        since, until = keys["StudyDate"].split("-")
        start, end = keys.get("StudyTime", "0-3").split("-")
        days = [record for record in records if since <= f"{record.study_date:%Y%m%d}" <= until]
        return QueryResponse(
            [record for record in days if start <= record.study_time <= end][:limit]
        )

    assert set(
        PartitionedQuery(send_query).iter_matches({}, DateTimeRange.from_dates(first_date, None))
    ) == set(records)


def test_c_find_failure_raises():
    def handle_find(event):
        yield 0xFF00, make_dataset()
        yield 0xC001, None

    with run_mock_scp([STUDY_ROOT_FIND], EVT_C_FIND=handle_find) as port:
        config = make_config(peers=[make_peer("PACS", port=port)])
        with pytest.raises(RetrievalError, match="pacs: C-FIND failed: status C001"):
            find_study_uids(QueryRetrieveScu(config.peers[0], config))


def test_query_and_retrieve_from_dcmqrscp(tmp_path):
    port, node_port, settings_file = find_free_port(), find_free_port(), tmp_path / "dcmqrscp.cfg"
    settings_file.write_text(
        f"NetworkTCPPort = {port}\nMaxPDUSize = 16384\nMaxAssociations = 16\n"
        f"HostTable BEGIN\nnode = (PROGNODE, 127.0.0.1, {node_port})\nHostTable END\n"
        "VendorTable BEGIN\nVendorTable END\n"
        f"AETable BEGIN\nPACS {tmp_path} RW (10, 1024mb) ANY\nAETable END\n"
    )
    files = save_datasets(
        tmp_path / "sent", *(make_study_instance("2.1", "AB", StudyTime="0900") for _ in range(3))
    )
    config = make_config(
        node={"port": node_port}, peers=[make_peer("PACS", port=port, issuer="NORTH")]
    )
    with run_server_process([find_program("dcmqrscp"), "-c", settings_file], port):
        assert run_dcmtk("storescu", port, files=files, called_ae="PACS").returncode == 0
        for method in ("get", "move"):
            client = create_archive_client("pacs", config, method)
            (record,) = client.find_studies(StudyQuery(patient_ids=("AB",), modality="MR"))
            assert (record.study_uid, record.issuer) == ("2.1", "NORTH")
            assert len(client.retrieve_study("2.1", tmp_path / method)) == 3
