"""Comparison, prediction and triage of measured lesions, without pixel data."""
