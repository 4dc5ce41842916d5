"""Console users and login sessions. Passwords and tokens are stored only as hashes."""

import functools
import hashlib
import re
import secrets
import time
from typing import NamedTuple

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import Store, StoreError

MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 256

_hasher = PasswordHasher()


class User(NamedTuple):
    name: str
    created: float


class LoginSession(NamedTuple):
    user: str
    # The CSRF token that every form of this session must include.
    csrf: str


def normalize_username(raw_name: str) -> str:
    return raw_name.strip().lower()


def generate_password() -> str:
    """Generate a password with about 80 bits of entropy from unambiguous characters."""
    alphabet = "abcdefghjkmnpqrstuvwxyz23456789"
    return "-".join("".join(secrets.choice(alphabet) for _ in range(4)) for _ in range(4))


def set_user(store: Store, name: str, password: str, actor: str = NODE_ACTOR) -> None:
    """Create the user `name`, or change its password and delete its sessions."""
    name = normalize_username(name)
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise StoreError("A user name has 1 to 64 letters, digits and the signs . _ @ -")
    if name == NODE_ACTOR:
        raise StoreError(f"The name {NODE_ACTOR} stands for the node itself in the audit trail.")
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise StoreError(
            f"A password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters."
        )
    if len(set(password)) < 5 or password.lower() == name:
        raise StoreError("This password is too easy to guess.")
    password_hash = _hasher.hash(password)
    with store.atomic():
        action = "password changed" if has_user(store, name) else "user added"
        store.execute(
            "INSERT INTO users VALUES (:name, :hash, :now) "
            "ON CONFLICT DO UPDATE SET password_hash = :hash",
            {"name": name, "hash": password_hash, "now": time.time()},
        )
        store.execute("DELETE FROM sessions WHERE user = ?", (name,))
        record_audit_event(store, actor, action, detail=name)


def remove_user(store: Store, name: str, actor: str = NODE_ACTOR) -> None:
    name = normalize_username(name)
    with store.atomic():
        if not store.execute("DELETE FROM users WHERE name = ?", (name,)).rowcount:
            raise StoreError(f"There is no user called {name}.")
        store.execute("DELETE FROM sessions WHERE user = ?", (name,))
        record_audit_event(store, actor, "user removed", detail=name)


def list_users(store: Store) -> list[User]:
    return [User(*row) for row in store.execute("SELECT name, created FROM users ORDER BY name")]


def has_user(store: Store, name: str) -> bool:
    return _get_password_hash(store, normalize_username(name)) is not None


def create_session(store: Store, name: str, password: str, lifetime_hours: float) -> str | None:
    """Verify the credentials, and return a new session token or None.

    An unknown `name` takes as long as a wrong `password`, which prevents user enumeration.
    """
    name = normalize_username(name)
    password_hash, dummy_hash = _get_password_hash(store, name), _get_dummy_hash()
    try:
        _hasher.verify(password_hash or dummy_hash, password)
    except VerificationError, InvalidHashError:
        return None
    token, now = secrets.token_urlsafe(32), time.time()
    with store.atomic():
        if _get_password_hash(store, name) != password_hash:
            return None
        store.execute("DELETE FROM sessions WHERE expires < ?", (now,))
        store.execute(
            "INSERT INTO sessions VALUES (?, ?, ?, ?)",
            (_hash_token(token), name, secrets.token_urlsafe(32), now + 3600 * lifetime_hours),
        )
    return token


def find_session(store: Store, token: str) -> LoginSession | None:
    sql = "SELECT user, csrf FROM sessions WHERE token_hash = ? AND expires > ?"
    row = store.execute(sql, (_hash_token(token), time.time())).fetchone()
    return LoginSession(*row) if row else None


def delete_session(store: Store, token: str) -> None:
    store.execute("DELETE FROM sessions WHERE token_hash = ?", (_hash_token(token),))


def _get_password_hash(store: Store, name: str) -> str | None:
    row = store.execute("SELECT password_hash FROM users WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


@functools.cache
def _get_dummy_hash() -> str:
    return _hasher.hash(secrets.token_urlsafe())
