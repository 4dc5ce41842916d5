"""Structured logging to standard error: JSON lines, or plain text on a terminal.

The message of an unexpected exception can contain patient data, so only its type and source
location are logged.
"""

import functools
import logging
import re
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import PrognodeError

# structlog is imported on first use, because every command imports this module.
if TYPE_CHECKING:
    from structlog.typing import EventDict, Processor, WrappedLogger

SUPPRESSED_LIBRARIES = (
    # Their messages contain attribute values and URLs.
    *("pynetdicom", "pydicom", "python_multipart", "urllib3"),
    # They log conditions that are also raised or returned.
    *("pykwalify", "radiomics"),
)


def format_exception(error: BaseException) -> str:
    """Return a description of `error` that contains no patient data."""
    if isinstance(error, PrognodeError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames)]
    cause = getattr(error, "sqlite_errorname", None) or getattr(error, "strerror", None)
    error_name = f"{type(error).__name__} ({cause})" if cause else type(error).__name__
    return f"{error_name} at {' < '.join(locations)}" if locations else error_name


def configure_logging(level: str = "info") -> None:
    import structlog

    renderer: Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            _redact_exception,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(level=logging.ERROR, handlers=[_RedactingLogHandler()], force=True)
    logging.captureWarnings(True)
    suppress_library_logs()
    threading.excepthook = _log_thread_exception


def _redact_exception(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    match event.pop("exc_info", None):
        case BaseException() as error:
            event["error"] = format_exception(error)
        case True if current := sys.exception():
            event["error"] = format_exception(current)
    return event


def _log_thread_exception(hook_args: threading.ExceptHookArgs) -> None:
    import structlog

    structlog.get_logger().error("thread failed", exc_info=hook_args.exc_value)


class _RedactingLogHandler(logging.Handler):
    """Log the source location of a library's error record, without its message."""

    def emit(self, record: logging.LogRecord) -> None:
        import structlog

        if record.levelno >= logging.ERROR:
            structlog.get_logger().error(
                "library error",
                source=f"{record.name}:{record.lineno}",
                exc_info=record.exc_info and record.exc_info[1],
            )


@functools.cache
def suppress_library_logs() -> None:
    """Discard the logs and warnings of `SUPPRESSED_LIBRARIES`, whenever they are imported.

    The entry point of each process calls this: the CLI, a worker, or a task on Dask.
    """
    logging.setLoggerClass(_FilteredLogger)
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            _add_suppression_filter(logger)
    for name in SUPPRESSED_LIBRARIES:
        warnings.filterwarnings("ignore", module=rf"{re.escape(name)}(\.|$)")


class _FilteredLogger(logging.Logger):
    def __init__(self, name: str, level: int = logging.NOTSET) -> None:
        super().__init__(name, level)
        _add_suppression_filter(self)


def _add_suppression_filter(logger: logging.Logger) -> None:
    # Libraries reset their loggers' levels and handlers on import, but not their filters.
    if f"{logger.name}.".startswith(tuple(f"{name}." for name in SUPPRESSED_LIBRARIES)):
        logger.addFilter(lambda _: False)
