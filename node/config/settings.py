"""Node, retention, triage and clinical settings."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from node.config.network import AeTitle, Host
from pipelines.measurements.quantities import QUANTITIES
from pipelines.options import Settings


class NodeSettings(Settings):
    ae_title: AeTitle = Field(default="PROGNODE", description="The node's AE title.")
    host: Host = Field(default="127.0.0.1", description="The address to listen on for DICOM.")
    port: int = Field(default=11112, ge=0, le=65535, description="The port to listen on for DICOM.")
    data_dir: Path = Field(
        default=Path("data"), description="Holds the database, images, results and models."
    )
    quiet_seconds: float = Field(
        default=180, ge=0, description="A study is looked at once nothing has come for this long."
    )
    give_up_seconds: float | None = Field(
        default=None,
        ge=0,
        description="An incomplete study is not assessed once nothing has come for this long. "
        "Unless set, ten times quiet_seconds.",
        examples=[1800],
    )
    workers: int = Field(default=1, ge=1, le=64, description="Studies analysed at once.")
    worker_seconds: float = Field(
        default=1800, gt=0, description="A worker is killed after this long on one study."
    )
    worker_memory_mb: float = Field(
        default=8192, gt=0, description="A worker is killed when it holds more memory than this."
    )
    worker_niceness: int = Field(
        default=10, ge=0, le=19, description="How far analysis yields the processor to receiving."
    )
    attempts: int = Field(
        default=3, ge=1, description="A study is not retried after this many consecutive failures."
    )
    retry_seconds: float = Field(
        default=2, gt=0, description="The pause after a first failure. It doubles each time."
    )
    longest_retry_seconds: float = Field(
        default=300, gt=0, description="The longest pause between tries. Deliveries never give up."
    )
    min_free_mb: float = Field(
        default=1024, ge=0, description="Images are refused while the disk has less free than this."
    )
    prior_studies: int = Field(
        default=4, ge=1, description="Fetch up to this many of a patient's latest earlier studies."
    )
    prior_days: int = Field(
        default=1095, gt=0, description="Fetch no study more than this many days older."
    )
    prior_wait_seconds: float = Field(
        default=300,
        ge=0,
        description="A report waits this long for earlier studies, and is replaced if they "
        "come later.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least severe events that are logged."
    )

    @property
    def incomplete_timeout_seconds(self) -> float:
        return 10 * self.quiet_seconds if self.give_up_seconds is None else self.give_up_seconds

    @property
    def worker_limits(self) -> dict[str, float]:
        """The keyword arguments of `Worker.run`."""
        return {"timeout_seconds": self.worker_seconds, "memory_mb": self.worker_memory_mb}

    def get_retry_delay(self, failure_count: int) -> float:
        return min(
            self.retry_seconds * 2.0 ** min(failure_count - 1, 30), self.longest_retry_seconds
        )


class RetentionSettings(Settings):
    image_days: float = Field(
        default=30, ge=0, description="Days to keep the images of a finished, delivered study."
    )


class TriageRule(Settings):
    model: str = Field(default="", description="The model whose probability, 0 to 1, is tested.")
    measurement: str = Field(
        default="", description="Or the measurement of a suspicious lesion that is tested."
    )
    at_least: float | None = Field(
        default=None, description="The rule holds from this value up.", examples=[0.6]
    )
    at_most: float | None = Field(
        default=None, description="The rule holds up to this value.", examples=[0.1]
    )
    reason: str = Field(
        default="", max_length=200, description="What the reader is told when the rule holds."
    )

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        thresholds = [
            threshold for threshold in (self.at_least, self.at_most) if threshold is not None
        ]
        if bool(self.model) == bool(self.measurement):
            raise ValueError("a rule requires either a model or a measurement")
        if not thresholds or thresholds != sorted(thresholds):
            raise ValueError("a rule needs at_least, at_most, or both with at_least <= at_most")
        if self.model and not all(0 <= threshold <= 1 for threshold in thresholds):
            raise ValueError("a probability must be between 0 and 1: write 60% as 0.6")
        if self.measurement and self.measurement not in QUANTITIES:
            raise ValueError(f"the measurement must be one of {', '.join(QUANTITIES)}")
        return self

    def is_satisfied_by(self, value: float) -> bool:
        is_below_minimum = self.at_least is not None and value < self.at_least
        return not is_below_minimum and (self.at_most is None or value <= self.at_most)


class TriageSettings(Settings):
    no_baseline: bool = Field(
        default=True,
        description="High for a suspicious lesion with no baseline, or untreated and stable.",
    )
    new_lesion: bool = Field(
        default=True, description="High for a suspicious lesion that the baseline did not show."
    )
    progression: bool = Field(default=True, description="High for progression.")
    alert_days: int = Field(
        default=14,
        ge=0,
        description="A study older than this many days sends no HL7 priority message.",
    )
    rules: tuple[TriageRule, ...] = Field(
        default=(),
        description="Further reasons for high priority. One that holds is enough.",
        examples=[
            [
                {"model": "breast-nodes", "at_least": 0.6, "reason": "Node involvement is likely"},
                {
                    "model": "breast-pcr-followup",
                    "at_most": 0.1,
                    "reason": "A complete response is unlikely",
                },
                {"measurement": "extent_mm", "at_least": 50, "reason": "Extensive disease"},
            ]
        ],
    )


class ObservationCode(Settings):
    code: str = Field(min_length=1, description="The observation's code, as in OBX-3.")
    variable: str = Field(description='The clinical variable that it gives, or "ignore".')
    specimen: Literal["any", "surgical"] = Field(
        default="any", description='"surgical" when this code is only used for resections.'
    )

    @field_validator("variable")
    @classmethod
    def _validate_variable(cls, variable: str) -> str:
        from models.clinical.variables import VARIABLES

        if variable != "ignore" and variable not in VARIABLES:
            raise ValueError(f"expected ignore or one of {', '.join(VARIABLES)}")
        return variable


class AssigningAuthority(Settings):
    name: str = Field(min_length=1, description="The assigning authority, as in PID-3.4.")
    issuer: str = Field(description="What the images call it, in Issuer of Patient ID.")


class ClinicalSettings(Settings):
    window_days: int = Field(
        default=90,
        gt=0,
        le=3650,
        description="A value counts when sampled within this many days of the pre-treatment study.",
    )
    baseline_days: int = Field(
        default=180,
        gt=0,
        le=3650,
        description="A baseline lies at most this many days before the start of treatment.",
    )
    pre_surgery_days: int = Field(
        default=112,
        gt=0,
        description="With no end of treatment or surgery date on file, a study this many days "
        "into treatment counts as the one before surgery.",
    )
    codes: tuple[ObservationCode, ...] = Field(
        default=(),
        description="Your laboratory's HL7 observation codes, beside the built-in LOINC codes.",
        examples=[[{"code": "ERSTAT", "variable": "er"}]],
    )
    authorities: tuple[AssigningAuthority, ...] = Field(
        default=(),
        description="Issuers of patient IDs that HL7 messages and images name differently.",
        examples=[[{"name": "NGH", "issuer": "North General Hospital"}]],
    )
    identifier_types: tuple[str, ...] = Field(
        default=(),
        description="The types in PID-3.5 of the IDs that the images carry, if these are not "
        "medical record numbers.",
    )
