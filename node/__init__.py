"""The service: sockets, the database, DICOM output and the command line."""

__version__ = "0.2.0"
