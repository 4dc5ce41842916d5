"""Lesion detection and segmentation."""
