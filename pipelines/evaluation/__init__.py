"""Comparison of automatic segmentations with reference masks."""
