"""Counts and input drift of the stored results, by month and by scanner."""
