"""Opening and versioning of the database."""

import sqlite3

import pytest

from node.store.database import SCHEMA_VERSION, StoreError, migrations, open_store


def test_schema_version_equals_migration_count(harness):
    assert len(migrations.applied(harness.store)) == SCHEMA_VERSION
    assert not migrations.pending(harness.store)


def test_newer_schema_is_rejected_unmodified(tmp_path):
    with open_store(tmp_path) as store:
        store.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    with pytest.raises(StoreError, match="newer release"):
        open_store(tmp_path)
    version = sqlite3.connect(tmp_path / "prognode.db").execute("PRAGMA user_version").fetchone()
    assert version == (SCHEMA_VERSION + 1,)


def test_corrupt_database_raises_store_error(tmp_path):
    (tmp_path / "prognode.db").write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match="cannot be opened"):
        open_store(tmp_path)
