"""Use cases: ingest, analysis, history, publication, delivery and user commands."""
