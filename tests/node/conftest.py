import pytest

from tests.support.harness import NodeHarness, write_small_study


@pytest.fixture
def harness_factory(tmp_path):
    harnesses = []

    def create_harness(**options):
        harnesses.append(NodeHarness(options.pop("directory", tmp_path / "data"), **options))
        return harnesses[-1]

    yield create_harness
    for created_harness in harnesses:
        created_harness.close()


@pytest.fixture
def harness(harness_factory):
    return harness_factory()


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return write_small_study(tmp_path_factory.mktemp("study"))
