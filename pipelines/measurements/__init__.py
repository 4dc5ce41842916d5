"""Quantitative lesion measurements."""
