"""Batch processing of archives: replay and cohort building."""
