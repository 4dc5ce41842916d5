"""Parsing, versioning and selection of clinical values."""
