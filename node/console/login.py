"""Login and logout."""

import re
import secrets
import threading

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from node.console.dependencies import (
    AuthenticatedContext,
    FormDependency,
    StoreDependency,
    check_csrf_token,
    get_config,
    get_cookie_name,
    set_cookie,
)
from node.console.drafts import delete_draft
from node.console.rendering import render_template
from node.console.throttle import RATE_LIMIT_WINDOW_SECONDS, LoginThrottle
from node.store import users
from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import Store

router = APIRouter()

# Each password verification uses 64 MB.
_password_check_semaphore = threading.Semaphore(2)


@router.get("/login")
def get_login_page(request: Request, store: StoreDependency, then: str = "/") -> Response:
    return _render_login_page(request, store, then)


@router.post("/login")
def log_in(request: Request, store: StoreDependency, form: FormDependency) -> Response:
    check_csrf_token(form, request.cookies.get(get_cookie_name(request, "login"), ""))
    name, then = users.normalize_username(form.get("name", ""))[:100], form.get("then", "/")
    client_address = request.client.host if request.client else ""
    throttle: LoginThrottle = request.app.state.throttle
    if not throttle.register_attempt(name, client_address):
        error_message = (
            f"Too many failed attempts. Try again in {RATE_LIMIT_WINDOW_SECONDS // 60} minutes."
        )
        response = _render_login_page(request, store, then, error_message, status_code=429)
        response.headers["Retry-After"] = str(RATE_LIMIT_WINDOW_SECONDS)
        return response
    session_hours = get_config(request).console.session_hours
    with _password_check_semaphore:
        token = users.create_session(store, name, form.get("password", ""), session_hours)
    if not token:
        # An unknown user name may be a password entered in the wrong field.
        audit_name = name if users.has_user(store, name) else "an unknown name"
        record_audit_event(
            store, NODE_ACTOR, "login refused", detail=f"{audit_name} from {client_address}"
        )
        return _render_login_page(
            request, store, then, "The name or the password is wrong.", status_code=401
        )
    throttle.clear_attempts(name, client_address)
    record_audit_event(store, name, "logged in", detail=f"from {client_address}")
    is_console_path = re.fullmatch(r"/(studies/[0-9.]+|models|monitoring|audit)", then)
    return set_cookie(
        RedirectResponse(then if is_console_path else "/", 303), request, "session", token
    )


@router.post("/logout")
def log_out(context: AuthenticatedContext) -> Response:
    name = get_cookie_name(context.request, "session")
    users.delete_session(context.store, context.request.cookies[name])
    record_audit_event(context.store, context.user, "logged out")
    response = RedirectResponse("/login", 303)
    response.delete_cookie(name)
    delete_draft(context.request, response)
    return response


def _render_login_page(
    request: Request, store: Store, next_path: str, error_message: str = "", status_code: int = 200
) -> Response:
    csrf_token = request.cookies.get(get_cookie_name(request, "login")) or secrets.token_urlsafe(32)
    template_values = {
        "csrf": csrf_token,
        "then": next_path,
        "problem": error_message,
        "session": None,
        "has_draft": get_cookie_name(request, "draft") in request.cookies,
    }
    page = render_template(
        "login.html", status_code, has_users=bool(users.list_users(store)), **template_values
    )
    return set_cookie(page, request, "login", csrf_token)
