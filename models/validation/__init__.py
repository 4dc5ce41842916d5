"""Outcomes, patient-level folds and validation statistics."""
