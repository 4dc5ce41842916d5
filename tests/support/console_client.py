import re

from fastapi.testclient import TestClient

from node.config.loader import Config
from node.console.app import create_app
from node.console.snapshot import load_snapshot
from node.results.digest import compute_result_digest
from node.store import instances, results, users
from node.store.database import open_store

PASSWORD = "correct horse battery"


class ConsoleClient:
    """A console application with its own data directory and one HTTP client."""

    def __init__(self, data_directory):
        self.app = create_app(Config(node={"data_dir": data_directory}))
        self.store = open_store(data_directory)
        self.client = self.create_client()
        users.set_user(self.store, "ada", PASSWORD)

    def create_client(self, client_address="10.0.0.1", **options):
        return TestClient(self.app, follow_redirects=False, client=(client_address, 1), **options)

    def get_csrf_token(self, url="/", client=None):
        return re.search(r'name="csrf" value="(.+?)"', (client or self.client).get(url).text)[1]

    def log_in(self, name="ada", password=PASSWORD, client=None, **fields):
        form = {"csrf": self.get_csrf_token("/login", client), "name": name, "password": password}
        return (client or self.client).post("/login", data=form | fields)

    def post_form(self, url, **fields):
        """Submit `fields` with the hidden fields that a freshly loaded page has."""
        hidden_fields = {"csrf": self.get_csrf_token()}
        if url.startswith("/studies/"):
            scope = "values" if url.endswith("/values") else "result"
            hidden_fields["revision"] = self.get_revision(url.split("/")[2], scope)
        return self.client.post(url, data=hidden_fields | fields)

    def get_revision(self, study_uid, scope="result"):
        return load_snapshot(self.store, study_uid).compute_revision(scope)

    def search_studies(self, query):
        return self.client.get(self.post_form("/search", query=query).headers["Location"])

    def add_study(self, findings, origin="live"):
        add_reported_study(self.store, findings, origin)


def add_reported_study(store, findings, origin="live"):
    """Store `findings` as version 1 of a study whose only image file does not exist."""
    uid, identity = findings.study_uid, findings.identity
    with store.atomic():
        instances.add_study(store, uid, origin)
        instances.add_instance(store, uid, f"{uid}.1", store.directory / "image", 1, True, 0)
        instances.set_patient(store, uid, identity.patient_id, identity.issuer)
        instances.set_study_identity(store, uid, identity)
        instances.set_pipeline(store, uid, findings.pipeline, findings.pipeline is not None)
        results.save_analysis(store, results.StudyAnalysis(findings, ""))
        version = int(origin != "prior")
        results.save_result(
            store, results.StoredResult(findings, version, compute_result_digest(findings), [])
        )
