"""Loading and validation of `config.toml`."""

import difflib
import tomllib
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from models.errors import PrognodeError
from node.config.network import (
    ConsoleSettings,
    DicomWebSettings,
    Hl7Settings,
    LimitSettings,
    PeerSettings,
    ResultKind,
    RisSettings,
    TlsSettings,
)
from node.config.settings import ClinicalSettings, NodeSettings, RetentionSettings, TriageSettings
from pipelines.options import SEGMENTER_SETTING_NAMES, AnalysisSettings, Settings

SEGMENTERS_DIRECTORY_NAME = "segmenters"


class ConfigError(PrognodeError):
    """The config file is missing or invalid."""


class Config(Settings):
    node: NodeSettings = Field(default_factory=NodeSettings, description="The node itself.")
    peers: tuple[PeerSettings, ...] = Field(
        default=(),
        description="DICOM peers. Only these may connect.",
        examples=[
            [
                {
                    "name": "pacs",
                    "ae_title": "ORTHANC",
                    "host": "127.0.0.1",
                    "port": 4242,
                    "send_results": True,
                }
            ]
        ],
    )
    dicomweb: tuple[DicomWebSettings, ...] = Field(
        default=(),
        description="Servers that get results by STOW-RS.",
        examples=[[{"name": "archive", "url": "http://127.0.0.1:8042/dicom-web"}]],
    )
    ris: tuple[RisSettings, ...] = Field(
        default=(),
        description="Systems that get each study's priority as an HL7 ORU message.",
        examples=[[{"name": "ris", "host": "127.0.0.1", "port": 2576}]],
    )
    analysis: AnalysisSettings = Field(
        default_factory=AnalysisSettings, description="How images are read and analysed."
    )
    triage: TriageSettings = Field(
        default_factory=TriageSettings, description="What makes a study high priority."
    )
    clinical: ClinicalSettings = Field(
        default_factory=ClinicalSettings, description="How clinical values are read and chosen."
    )
    hl7: Hl7Settings = Field(
        default_factory=Hl7Settings, description="The listener for clinical values by HL7."
    )
    console: ConsoleSettings = Field(
        default_factory=ConsoleSettings, description="The web console."
    )
    tls: TlsSettings = Field(default_factory=TlsSettings, description="Certificates.")
    retention: RetentionSettings = Field(
        default_factory=RetentionSettings, description="How long things are kept."
    )
    limits: LimitSettings = Field(
        default_factory=LimitSettings, description="Input past these is refused."
    )

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        destinations: tuple[Any, ...] = (*self.peers, *self.dicomweb, *self.ris)
        for name, count in Counter(destination.name for destination in destinations).items():
            if count > 1:
                raise ValueError(f"the name {name!r} is used by {count} peers or destinations")
        return self

    @property
    def requested_result_kinds(self) -> frozenset[ResultKind]:
        destinations: tuple[PeerSettings | DicomWebSettings, ...] = (*self.peers, *self.dicomweb)
        return frozenset(
            kind for item in destinations if item.send_results for kind in item.objects
        )


def load_config(path: Path) -> Config:
    """Load the config at `path`, resolving relative paths against its directory."""
    try:
        config = Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. `prognode init` writes one.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f"{path} cannot be read as UTF-8 TOML: {_format_syntax_error(error)}"
        ) from None
    except (UnicodeDecodeError, OSError) as error:
        raise ConfigError(f"{path} cannot be read as UTF-8 TOML: {error}") from None
    except ValidationError as error:
        messages = "\n".join(f"  {_format_validation_error(details)}" for details in error.errors())
        raise ConfigError(f"{path} is invalid:\n{messages}") from None
    return _resolve_segmenters(_resolve_paths(config, path.resolve().parent))


def get_section_type(annotation: Any) -> type[BaseModel] | None:
    """Return the settings class in `annotation`, or None if it has none."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _resolve_paths(value: Any, directory: Path) -> Any:
    if isinstance(value, Path):
        return directory / value.expanduser()
    if isinstance(value, tuple):
        return tuple(_resolve_paths(item, directory) for item in value)
    if isinstance(value, BaseModel):
        return value.model_copy(
            update={name: _resolve_paths(item, directory) for name, item in value}
        )
    return value


def _format_syntax_error(error: tomllib.TOMLDecodeError) -> str:
    """Name a space or quotation mark that looks like ASCII, as text pasted from a document has."""
    character = error.doc[error.pos : error.pos + 1]
    if character.isascii() or unicodedata.category(character) not in ("Zs", "Cf", "Pi", "Pf", "Ps"):
        return str(error)
    return f"{error}. Retype the {unicodedata.name(character).lower()} there as plain ASCII."


def _resolve_segmenters(config: Config) -> Config:
    directory = config.node.data_dir / SEGMENTERS_DIRECTORY_NAME
    update = {
        SEGMENTER_SETTING_NAMES[organ]: str(directory / name.strip())
        for organ, name in config.analysis.site_segmenters.items()
    }
    return config.model_copy(update={"analysis": config.analysis.model_copy(update=update)})


def _format_validation_error(details: ErrorDetails) -> str:
    """Format `details` without the input value, which may be a secret."""
    location = details["loc"]
    name = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    name = name.lstrip(".") or "config"
    if details["type"] != "extra_forbidden":
        return f"{name}: {details['msg'].removeprefix('Value error, ')}"
    section: type[BaseModel] = Config
    for part in location[:-1]:
        if isinstance(part, str) and part in section.model_fields:
            section = get_section_type(section.model_fields[part].annotation) or section
    field_names = list(section.model_fields)
    if close_matches := difflib.get_close_matches(str(location[-1]).lower(), field_names, n=1):
        return f"{name}: unknown setting. Did you mean {close_matches[0]}?"
    return f"{name}: unknown setting. Valid settings: {', '.join(field_names)}."


def get_default_issuer(config: Config | None) -> str:
    """Return the patient ID issuer that all peers share, or an empty string."""
    issuers = {peer.issuer for peer in config.peers} if config else set()
    return issuers.pop() if len(issuers) == 1 else ""
