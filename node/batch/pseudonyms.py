"""Pseudonymization of patient and study identifiers in a cohort table."""

import hashlib
import hmac
import json
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from models.clinical.dates import parse_date
from models.errors import ClinicalError
from models.files import write_atomically
from models.tables import is_identifier
from node.batch.errors import BatchError

MIN_KEY_LENGTH = 16
MAX_CATEGORIES = 20
_PERSONAL_COLUMN_PATTERN = re.compile(
    r"(?<!regimen_)(?<!drug_)(?<!trial_)name|birth_?(day|date)|address|street|phone|insurance"
    r"|post_?code|comment|remark|surgeon|physician|doctor|oncologist|radiologist|pathologist"
    r"|(^|_)(dob|of_birth|born|zip\w*|e?mail|ssn|nhs|initials?_?$|notes?|city|town)(_|$)"
    r"|_(no|nr|num|number)$"
)
_NUMBER_PATTERN = re.compile(r"[<>≤≥+-]?\s*(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?\s*%?")
# One word, or a few with only the first capitalized: "ypT0N0", "Not evaluable", "grade 2".
_CATEGORY_PATTERN = re.compile(r"[^\s@]{1,24}( [^\sA-Z@]{1,16}| [IVX]+| [A-Z]{2,4}){0,3}")
_LONG_WORD_PATTERN = re.compile(r"\b(?!true|false)[^\W\d]{4}", re.IGNORECASE)
_UID_PATTERN = re.compile(r"\b\d+(\.\w+){3,}")


class Pseudonymizer:
    """Keyed HMAC pseudonyms. Tables built with the same key can be joined."""

    def __init__(self, key_file: Path) -> None:
        try:
            if not key_file.exists():
                _generate_key_file(key_file)
            self._key = key_file.read_bytes().strip()
        except OSError as error:
            raise BatchError(f"The key {key_file} cannot be used: {error.strerror}.") from None
        if len(self._key) < MIN_KEY_LENGTH:
            raise BatchError(f"The key in {key_file} is shorter than {MIN_KEY_LENGTH} characters.")

    def __call__(self, prefix: str, *identifiers: str) -> str:
        message = json.dumps([prefix, *identifiers]).encode()
        return f"{prefix}-{hmac.new(self._key, message, hashlib.sha256).hexdigest()[:16]}"


def _generate_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.touch(mode=0o600)
                temporary_path.write_text(secrets.token_hex(32))


def redact_uids(reason: str) -> str:
    """Replace the UIDs in `reason`, which identifies a series by UID if it has no number."""
    return _UID_PATTERN.sub("(unnumbered)", reason)


def is_identifying_column(name: str, cells: Sequence[str]) -> bool:
    """Return whether the column `name` could identify a patient.

    Quantities and categories are safe; names, record numbers, dates and free text are not.
    """
    if is_identifier(name) or _PERSONAL_COLUMN_PATTERN.search(name):
        return True
    numbers = [cell for cell in cells if _NUMBER_PATTERN.fullmatch(cell)]
    word_counts = Counter(cell for cell in cells if not _NUMBER_PATTERN.fullmatch(cell))
    return (
        _are_serial_numbers(numbers)
        or _is_free_text(word_counts, len(cells))
        or any(map(_is_date, word_counts))
    )


def _are_serial_numbers(numbers: Sequence[str]) -> bool:
    """Return whether `numbers` are long integers, like record numbers or serial dates."""
    long_integers = [number for number in numbers if number.isdecimal() and len(number) >= 5]
    return len(long_integers) > 0.9 * len(numbers) or any(
        len(number) >= 8 for number in long_integers
    )


def _is_free_text(word_counts: Counter[str], cell_count: int) -> bool:
    if len(word_counts) > MAX_CATEGORIES or any(re.search(r"\d{4}", word) for word in word_counts):
        return True
    unique_words = [word for word, count in word_counts.items() if count == 1]
    # In a very small table even "yes" may be unique, but names are capitalized.
    name_candidates = [
        word for word in unique_words if word[0].isupper() and _LONG_WORD_PATTERN.search(word)
    ]
    return len(name_candidates) > cell_count / 2 or not all(
        map(_CATEGORY_PATTERN.fullmatch, unique_words)
    )


def _is_date(text: str) -> bool:
    for date_order in ("day-first", "month-first"):
        try:
            return bool(parse_date(text, date_order))
        except ClinicalError:
            continue
    return False
