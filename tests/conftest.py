import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from filelock import FileLock
from hypothesis import HealthCheck, settings

from node.logs import suppress_library_logs
from tests.support.environment import PROJECT_ROOT, require
from tests.support.orthanc import start_orthanc

# Tests run in parallel, so one numerical thread per process is fastest.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

suppress_library_logs()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directory(tmp_path_factory):
    """Keep cohorts' work directories, keys and segmenters out of the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("user-config")))
        yield


@pytest.fixture(scope="session")
def realdata():
    """Return a function that unpacks a public data set by name and returns its directory."""

    def get_dataset_directory(name):
        directory = PROJECT_ROOT / ".realdata"
        if not (directory / name).is_dir():
            unpack_script = PROJECT_ROOT.parent / "shared" / "data" / "unpack"
            require(unpack_script.exists(), "the public data is not in ../shared/data")
            directory.mkdir(exist_ok=True)
            with FileLock(directory / ".lock"):
                subprocess.run(["bash", unpack_script, directory, name], check=True)
        return directory / name

    return get_dataset_directory


@pytest.fixture
def orthanc(tmp_path):
    """An empty Orthanc on loopback."""
    with start_orthanc(tmp_path / "orthanc") as server:
        yield server


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """`[tls]` sections by name. All trust one CA, which did not sign `untrusted`."""
    directory = tmp_path_factory.mktemp("tls")
    # DCMTK's default cipher suites need RSA.
    rsa_options = {"key_type": trustme.KeyType.RSA}
    authority, now = trustme.CA(), datetime.now(UTC)
    authority.cert_pem.write_to_path(directory / "authority.pem")
    leaf_certificates = {
        "node": authority.issue_cert("127.0.0.1", **rsa_options),
        "peer": authority.issue_cert("127.0.0.1", **rsa_options),
        "untrusted": trustme.CA().issue_cert("127.0.0.1", **rsa_options),
        "wrong_host": authority.issue_cert("another.example", **rsa_options),
        "expired": authority.issue_cert("127.0.0.1", not_after=now - timedelta(days=1)),
        "expiring": authority.issue_cert("127.0.0.1", not_after=now + timedelta(days=5)),
    }
    sections = {}
    for name, leaf in leaf_certificates.items():
        certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(certificate)
        leaf.private_key_pem.write_to_path(key)
        key.chmod(0o600)
        sections[name] = {
            "certificate": certificate,
            "key": key,
            "trusted": directory / "authority.pem",
        }
    return sections
