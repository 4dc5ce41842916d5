"""Rate limiting of login attempts."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

RATE_LIMIT_WINDOW_SECONDS = 600
# The per-pair limit is lowest, so one client neither locks its user name for other addresses nor
# its address for other users.
MAX_ATTEMPTS_PER_USER_AND_ADDRESS = 5
MAX_ATTEMPTS_PER_USER = 20
MAX_ATTEMPTS_PER_ADDRESS = 30
MAX_ATTEMPTS_TOTAL = 1000


class LoginAttempt(NamedTuple):
    time: float
    name: str
    address: str


class LoginThrottle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._attempts: list[LoginAttempt] = []

    def register_attempt(self, name: str, address: str) -> bool:
        """Record an attempt, and return whether it is within the limits.

        Call this before verifying the password, so that concurrent attempts are limited too.
        """
        with self._lock:
            now = self._clock()
            recent_attempts = self._attempts = [
                entry for entry in self._attempts if now - entry.time < RATE_LIMIT_WINDOW_SECONDS
            ]
            user_attempts = [attempt for attempt in recent_attempts if attempt.name == name]
            is_allowed = (
                sum(attempt.address == address for attempt in user_attempts)
                < MAX_ATTEMPTS_PER_USER_AND_ADDRESS
                and len(user_attempts) < MAX_ATTEMPTS_PER_USER
                and sum(attempt.address == address for attempt in recent_attempts)
                < MAX_ATTEMPTS_PER_ADDRESS
                and len(recent_attempts) < MAX_ATTEMPTS_TOTAL
            )
            if is_allowed:
                recent_attempts.append(LoginAttempt(now, name, address))
            return is_allowed

    def clear_attempts(self, name: str, address: str) -> None:
        with self._lock:
            self._attempts = [
                entry for entry in self._attempts if (entry.name, entry.address) != (name, address)
            ]
