"""Exceptions that abort an analysis."""

from models.errors import PrognodeError


class NotAssessedError(PrognodeError):
    """The study cannot be assessed; the message states a cause that a technologist can correct."""
