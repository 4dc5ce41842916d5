"""Reloading of the sections of `config.toml` that decide a study's result."""

from pathlib import Path

import structlog

from node.config.loader import Config, ConfigError, load_config

log = structlog.get_logger()

RELOADED_SECTIONS = ("analysis", "triage")


class ConfigReloader:
    """Supplies the config of each job. Without a `path`, it is always `config`."""

    def __init__(self, config: Config, path: Path | None) -> None:
        self._config, self._path = config, path and path.absolute()

    def load_current_config(self, is_required: bool) -> Config:
        """Return the config with the file's current `RELOADED_SECTIONS`.

        An invalid file raises if `is_required`; otherwise the last valid sections apply.
        """
        if self._path:
            try:
                edited = load_config(self._path)
            except ConfigError as error:
                if is_required:
                    raise
                log.warning("config not reloaded", cause=str(error))
            else:
                sections = {name: getattr(edited, name) for name in RELOADED_SECTIONS}
                self._config = self._config.model_copy(update=sections)
        return self._config
