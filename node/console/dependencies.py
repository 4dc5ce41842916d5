"""FastAPI dependencies: the store, form data and authenticated request context."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from node.config.loader import Config
from node.console.encryption import FormCipher
from node.console.rendering import render_template
from node.store import users
from node.store.audit import record_audit_event
from node.store.database import Store, open_store

# Pages refresh automatically, so a repeated view is audited once per interval.
VIEW_AUDIT_INTERVAL_SECONDS = 300


class SessionError(Exception):
    """The request has no session, or its `form` was rendered for another one."""

    def __init__(self, form: dict[str, str]) -> None:
        self.form = form


class NotAuthenticatedError(SessionError):
    pass


class ExpiredFormError(SessionError):
    pass


def get_config(request: Request) -> Config:
    config: Config = request.app.state.config
    return config


def get_cookie_name(request: Request, purpose: str) -> str:
    """Return a port-specific cookie name, since browsers share cookies across ports."""
    return f"prognode-{get_config(request).console.port}-{purpose}"


def set_cookie(
    response: Response, request: Request, purpose: str, value: str, max_age: int | None = None
) -> Response:
    # SameSite=Lax lets a RIS link open a study; GET requests do not modify state.
    secure = request.url.scheme == "https"
    name = get_cookie_name(request, purpose)
    response.set_cookie(name, value, max_age, httponly=True, samesite="lax", secure=secure)
    return response


def get_cipher(request: Request) -> FormCipher:
    cipher: FormCipher = request.app.state.cipher
    return cipher


def _open_request_store(request: Request) -> Iterator[Store]:
    with open_store(get_config(request).node.data_dir) as store:
        yield store


async def _read_form(request: Request) -> dict[str, str]:
    if request.method != "POST":
        return {}
    async with request.form(max_files=0) as form:
        return {name: str(value) for name, value in form.items()}


StoreDependency = Annotated[Store, Depends(_open_request_store)]
FormDependency = Annotated[dict[str, str], Depends(_read_form)]


def check_csrf_token(form: dict[str, str], expected_token: str) -> None:
    if not expected_token or not secrets.compare_digest(
        form.get("csrf", "").encode(), expected_token.encode()
    ):
        raise ExpiredFormError(form)


@dataclass(frozen=True)
class RequestContext:
    request: Request
    store: Store
    session: users.LoginSession
    form: dict[str, str]

    @property
    def user(self) -> str:
        return self.session.user

    @property
    def config(self) -> Config:
        return get_config(self.request)

    def render_page(
        self, template: str, status_code: int = 200, **template_values: Any
    ) -> Response:
        return render_template(template, status_code, session=self.session, **template_values)

    def record_view(self, action: str, study_uid: str | None = None) -> None:
        recent_views: dict[object, float] = self.request.app.state.recent_views
        key, now = (self.session, action, study_uid), time.monotonic()
        for view_key, viewed_at in list(recent_views.items()):
            if now - viewed_at > VIEW_AUDIT_INTERVAL_SECONDS:
                recent_views.pop(view_key, None)
        if key not in recent_views:
            record_audit_event(self.store, self.user, action, study_uid)
            recent_views[key] = now


def _authenticate_request(
    request: Request, store: StoreDependency, form: FormDependency
) -> RequestContext:
    session = users.find_session(
        store, request.cookies.get(get_cookie_name(request, "session"), "")
    )
    if not session:
        raise NotAuthenticatedError(form)
    request.state.session = session
    if request.method == "POST":
        check_csrf_token(form, session.csrf)
    return RequestContext(request, store, session, form)


AuthenticatedContext = Annotated[RequestContext, Depends(_authenticate_request)]
