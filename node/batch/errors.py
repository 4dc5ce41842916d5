"""Exceptions of batch processing."""

from models.errors import PrognodeError


class BatchError(PrognodeError):
    """A batch run cannot proceed, or cannot retrieve a study."""
