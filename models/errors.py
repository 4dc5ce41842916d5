"""The base class of Prognode's exceptions, and the exceptions of `models`."""


class PrognodeError(Exception):
    """An expected error. Its message states the cause and contains no patient name or ID."""


class ModelError(PrognodeError):
    """A model cannot be found, read, trained or used."""


class ClinicalError(PrognodeError):
    """A clinical value, table or message is invalid."""
