"""Serialization of findings as DICOM SR, SEG and image instances."""
