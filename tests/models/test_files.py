import pytest

from models.files import write_atomically


def test_failed_write_preserves_content_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise ZeroDivisionError
    assert [(item, item.read_text()) for item in tmp_path.iterdir()] == [(path, "old")]


def test_directory_is_replaced_with_all_its_content(tmp_path):
    for name in ("old", "new"):
        with write_atomically(tmp_path / "bundle") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bundle", "new"]
