"""Reading and writing of CSV, TSV, Excel and Parquet tables."""

from models.tables.formats import TableError
from models.tables.reader import (
    MISSING_TOKENS,
    RawTable,
    is_identifier,
    normalize_column_name,
    read_raw_table,
    read_table,
)
from models.tables.writer import validate_table_path, write_table, write_table_chunks

__all__ = [
    "MISSING_TOKENS",
    "RawTable",
    "TableError",
    "is_identifier",
    "normalize_column_name",
    "read_raw_table",
    "read_table",
    "validate_table_path",
    "write_table",
    "write_table_chunks",
]
