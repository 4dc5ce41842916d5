"""Rebuilds the shipped breast segmenter. See docs/architecture.md."""
