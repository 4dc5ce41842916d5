"""DICOM parsing: attributes, instances, series, geometry, pixel data and SEG objects."""
