"""DIMSE, DICOMweb and MLLP transports."""
