import pytest

from tests.support.batch import write_small_rectal_study


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    """Isolate tests from the checkout's config and the user's pseudonym key."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def rectal_archive(tmp_path_factory):
    """A directory of eight small rectal studies, one per patient."""
    directory = tmp_path_factory.mktemp("rectal-archive")
    for index in range(8):
        write_small_rectal_study(directory / str(index), f"R-{index:02}", seed=index)
    return directory
