"""Encryption of typed text that must pass through a URL or a cookie, which browsers retain."""

import json
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken


class FormCipher:
    """The key exists only in memory, so a restart invalidates every token."""

    def __init__(self) -> None:
        self._fernet = Fernet(Fernet.generate_key())

    def encrypt_fields(self, fields: dict[str, str]) -> str:
        return self._fernet.encrypt(json.dumps(fields).encode()).decode().rstrip("=")

    def decrypt_fields(self, token: str, max_age_seconds: int) -> dict[str, str]:
        """Return the fields in `token`, or no fields if it is invalid or too old."""
        with suppress(InvalidToken):
            padded_token = (token + "=" * (-len(token) % 4)).encode()
            return dict(json.loads(self._fernet.decrypt(padded_token, max_age_seconds)))
        return {}
