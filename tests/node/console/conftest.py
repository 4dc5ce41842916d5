import pytest
from argon2 import PasswordHasher
from playwright.sync_api import expect

from node.store import users
from tests.support.browser import launch_chromium
from tests.support.console_client import ConsoleClient
from tests.support.result_builders import build_complete_findings

expect.set_options(timeout=240_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as page:
        yield page.context.browser


@pytest.fixture(scope="session")
def findings():
    return build_complete_findings()


@pytest.fixture
def console(tmp_path, findings, monkeypatch):
    """A console with study 1.2.3 and no session."""
    monkeypatch.setattr(users, "_hasher", PasswordHasher(time_cost=1, memory_cost=64))
    console = ConsoleClient(tmp_path / "data")
    console.add_study(findings)
    with console.store:
        yield console


@pytest.fixture
def authenticated_console(console):
    """The `console` fixture with user ada logged in."""
    assert console.log_in().status_code == 303
    return console
