"""The interval from the injection of a PET tracer to the decay reference time.

Times are seconds since local midnight.
"""

import math
from datetime import datetime, timedelta

from pipelines.dicom.attributes import SECONDS_PER_DAY, DicomAttributes
from pipelines.errors import NotAssessedError

_ACQUISITION_TIME_KEYWORDS = ("AcquisitionTime", "FrameAcquisitionDateTime", "AcquisitionDateTime")
_INJECTION_DATETIME_KEYWORD = "RadiopharmaceuticalStartDateTime"
# A reference time at most this long after the acquisition time is treated as equal to it.
_TIME_TOLERANCE_SECONDS = 1
_MAX_INJECTION_TIME_DIFFERENCE_SECONDS = 60
# An injection on the table follows the start of the scan by up to this, or the frame duration.
_MIN_TABLE_INJECTION_WINDOW_SECONDS = 120
_MAX_HALF_LIVES = 4
# A date further from the scan is a placeholder, or was shifted by de-identification.
_MAX_DATE_DIFFERENCE = timedelta(days=7)


def compute_uptake_seconds(
    attributes: DicomAttributes, radiopharmaceutical: DicomAttributes, decay_constant: float
) -> float:
    """Return the uptake time, which is negative for an injection after the start of the scan."""
    half_life_seconds = math.log(2) / decay_constant
    is_long_lived = half_life_seconds > SECONDS_PER_DAY / 4
    reference_time = _get_decay_reference_time(attributes, decay_constant)
    scan_start = attributes.get_datetime("AcquisitionDate", "AcquisitionTime")
    if scan_start is None or attributes.get_time_seconds("AcquisitionTime") is None:
        scan_start = attributes.get_datetime("SeriesDate", "SeriesTime")
    injection = _read_injection_datetime(attributes, radiopharmaceutical)
    date_interval = scan_start - injection if scan_start and injection else None
    if date_interval and abs(date_interval) > _MAX_DATE_DIFFERENCE * (5 if is_long_lived else 1):
        date_interval = None
    injection_time = _select_injection_time(
        injection, radiopharmaceutical, has_valid_date=date_interval is not None
    )
    if date_interval is None and is_long_lived:
        raise NotAssessedError("the tracer is long-lived and the injection date is missing")

    acquisition_time = _get_local_time(attributes, *_ACQUISITION_TIME_KEYWORDS)
    min_seconds = -max(
        (attributes.get_float("ActualFrameDuration") or 0) / 1000,
        _MIN_TABLE_INJECTION_WINDOW_SECONDS,
    )
    if acquisition_time is not None:
        min_seconds -= max(_wrap_interval(acquisition_time - reference_time), 0)
    seconds = (reference_time - injection_time - min_seconds) % SECONDS_PER_DAY + min_seconds
    # Scanners give an injection before midnight the date of the scan, so equal dates prove nothing.
    if (
        scan_start
        and injection
        and date_interval is not None
        and (is_long_lived or scan_start.date() != injection.date())
    ):
        seconds = date_interval.total_seconds() + _wrap_interval(
            reference_time - _get_time_of_day(scan_start)
        )
    if not min_seconds <= seconds <= _MAX_HALF_LIVES * half_life_seconds:
        raise NotAssessedError(
            f"the injection time is after the scan, or over {_MAX_HALF_LIVES} half-lives before it"
        )
    return seconds


def _read_injection_datetime(
    attributes: DicomAttributes, radiopharmaceutical: DicomAttributes
) -> datetime | None:
    """Return Radiopharmaceutical Start DateTime in the time zone of the scan."""
    keyword = _INJECTION_DATETIME_KEYWORD
    start_time = radiopharmaceutical.get_time_seconds("RadiopharmaceuticalStartTime")
    injection = radiopharmaceutical.get_datetime(keyword, keyword)
    # The conversion below overflows for the placeholder years 1 and 9999.
    if injection is None or not 1 < injection.year < 9999:
        return None
    if radiopharmaceutical.get_time_seconds(keyword) is None:
        return None if start_time is None else injection + timedelta(seconds=start_time)
    if (offset := radiopharmaceutical.get_utc_offset_seconds(keyword)) is None:
        return injection
    if (local_offset := _get_local_utc_offset(attributes)) is not None:
        return injection + timedelta(seconds=local_offset - offset)
    if start_time is not None:
        # Start Time is local, and UTC offsets are multiples of 15 minutes.
        difference = _wrap_interval(start_time - _get_time_of_day(injection))
        return injection + timedelta(seconds=900 * round(difference / 900) if offset == 0 else 0)
    if offset == 0:
        raise NotAssessedError("the injection time is in UTC, and the scan's UTC offset is missing")
    return injection


def _select_injection_time(
    injection: datetime | None, radiopharmaceutical: DicomAttributes, has_valid_date: bool
) -> float:
    """Reconcile `injection` with Radiopharmaceutical Start Time."""
    start_time = radiopharmaceutical.get_time_seconds("RadiopharmaceuticalStartTime")
    injection_time = _get_time_of_day(injection) if injection else None
    is_placeholder = not has_valid_date and injection_time == 0
    if injection_time is None or is_placeholder:
        if start_time is None:
            raise NotAssessedError("the injection time is missing")
        return start_time
    if (
        start_time is not None
        and abs(_wrap_interval(injection_time - start_time))
        > _MAX_INJECTION_TIME_DIFFERENCE_SECONDS
    ):
        raise NotAssessedError(
            "the injection times in Radiopharmaceutical Start DateTime and Start Time disagree by "
            f"{abs(_wrap_interval(injection_time - start_time)) / 60:.0f} minutes"
        )
    return injection_time


def _get_local_utc_offset(attributes: DicomAttributes) -> int | None:
    return attributes.get_utc_offset_seconds(
        "TimezoneOffsetFromUTC", "AcquisitionDateTime", "FrameAcquisitionDateTime"
    )


def _get_local_time(attributes: DicomAttributes, *keywords: str) -> float | None:
    """Return the first time in `keywords`, converted from its own UTC offset if it has one."""
    for keyword in keywords:
        if (seconds := attributes.get_time_seconds(keyword)) is not None:
            offset = attributes.get_utc_offset_seconds(keyword)
            if offset is None or (local_offset := _get_local_utc_offset(attributes)) is None:
                return seconds
            return seconds + local_offset - offset
    return None


def _get_time_of_day(timestamp: datetime) -> float:
    return (
        timestamp.hour * 3600
        + timestamp.minute * 60
        + timestamp.second
        + timestamp.microsecond / 1e6
    )


def _wrap_interval(seconds: float) -> float:
    """Reduce a difference between times of day to within 12 hours of zero."""
    return math.remainder(seconds, SECONDS_PER_DAY)


def _get_decay_reference_time(attributes: DicomAttributes, decay_constant: float) -> float:
    """Return the time, in seconds since midnight, to which activity is decay-corrected."""
    decay_correction = attributes.get_string("DecayCorrection")
    if (
        not decay_correction
        and (declared_time := _get_local_time(attributes, "DecayCorrectionDateTime")) is not None
    ):
        return declared_time
    if decay_correction not in ("START", "NONE"):
        raise NotAssessedError("it does not say how it was corrected for decay")
    acquisition_time = _get_local_time(attributes, *_ACQUISITION_TIME_KEYWORDS)
    if decay_correction == "START":
        if (declared_time := _get_local_time(attributes, "GeScanDateTime")) is not None:
            return declared_time
        series_time = attributes.get_time_seconds("SeriesTime")
        if series_time is not None and (
            acquisition_time is None or _is_not_after(series_time, acquisition_time)
        ):
            return series_time
    duration = (attributes.get_float("ActualFrameDuration") or 0) / 1000
    offset = 0 if decay_correction == "NONE" else attributes.get_float("FrameReferenceTime")
    # With Frame Reference Time 0, the reference time is the acquisition time.
    if decay_correction == "START" and offset == 0 and acquisition_time is not None:
        return acquisition_time
    if acquisition_time is None or duration <= 0 or offset is None:
        raise NotAssessedError("the times needed to correct it for decay are missing")
    # The time within the frame at which the activity equals the frame average.
    average_activity_time = (
        math.log(decay_constant * duration / -math.expm1(-decay_constant * duration))
        / decay_constant
    )
    return acquisition_time + average_activity_time - offset / 1000


def _is_not_after(time_seconds: float, reference_seconds: float) -> bool:
    return (
        reference_seconds + _TIME_TOLERANCE_SECONDS - time_seconds
    ) % SECONDS_PER_DAY < SECONDS_PER_DAY / 4
