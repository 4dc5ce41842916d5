import pytest
from typer.testing import CliRunner

from node.cli import app
from node.store import users
from node.store.database import StoreError, open_store


@pytest.fixture
def run_users_command(tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("")

    def run_command(*arguments, stdin=None):
        arguments = ["users", *arguments, "--config", str(config_path)]
        return CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False).output

    return run_command


def test_add_reset_list_and_remove_user(run_users_command, tmp_path):
    assert "No one can log in" in run_users_command("list")
    generated_password = run_users_command("add", "A.Sato", "--generate").split()[-1]
    with open_store(tmp_path / "data") as store:
        assert users.create_session(store, "a.sato", generated_password, 1)
        with pytest.raises(StoreError, match="--reset"):
            run_users_command("add", "a.sato", "--generate")
        run_users_command("add", "a.sato", "--reset", stdin="ein längeres Wort\r\n")
        assert not users.create_session(store, "a.sato", generated_password, 1)
        assert users.create_session(store, "a.sato", "ein längeres Wort", 1)
    assert run_users_command("list").startswith("a.sato")
    run_users_command("remove", "a.sato")
    with pytest.raises(StoreError, match="no user called"):
        run_users_command("remove", "a.sato")


@pytest.mark.parametrize(
    ("name", "password", "expected_message"),
    [
        ("ada", "short", "12 to 256"),
        ("ada", "a" * 20, "easy to guess"),
        ("<b>", "a long enough one", "letters, digits"),
        ("node", "a long enough one", "audit trail"),
    ],
)
def test_weak_password_and_invalid_name_are_rejected(
    run_users_command, name, password, expected_message
):
    with pytest.raises(StoreError, match=expected_message):
        run_users_command("add", name, stdin=password)
