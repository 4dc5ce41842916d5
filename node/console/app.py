"""The web console application: server-rendered pages with no external resources."""

from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from models.errors import PrognodeError
from node.config.loader import Config
from node.console import figures, list_pages, login, monitoring_page, study_actions, study_page
from node.console.dependencies import NotAuthenticatedError, SessionError
from node.console.drafts import save_draft
from node.console.encryption import FormCipher
from node.console.rendering import get_study_url, render_template
from node.console.request_policy import enforce_request_policy
from node.console.throttle import LoginThrottle

PAGE_MODULES = (login, list_pages, monitoring_page, study_page, study_actions, figures)


def create_app(config: Config) -> FastAPI:
    """Create the console application; routes added to it later require no login."""
    app = FastAPI(openapi_url=None)
    app.state.config = config
    app.state.throttle = LoginThrottle()
    app.state.cipher = FormCipher()
    app.state.recent_views = {}
    app.middleware("http")(enforce_request_policy)
    app.mount("/static", StaticFiles(packages=[("node.console", "static")]))
    for page_module in PAGE_MODULES:
        app.include_router(page_module.router)
    app.add_exception_handler(SessionError, _handle_session_error)
    app.add_exception_handler(figures.ReplacedResultError, _redirect_to_placeholder)
    for exception_type in (HTTPException, RequestValidationError, PrognodeError):
        app.add_exception_handler(exception_type, _render_error_page)
    return app


def _handle_session_error(request: Request, error: Exception) -> Response:
    """Return to the page of `request`, via the login if needed, saving its form as a draft."""
    assert isinstance(error, SessionError)
    study_uid = request.path_params.get("study_uid")
    page_path = request.url.path if request.method == "GET" else "/"
    return_path = get_study_url(study_uid) if study_uid else page_path
    response: Response
    if isinstance(error, NotAuthenticatedError):
        query = f"?{urlencode({'then': return_path})}" if return_path != "/" else ""
        response = RedirectResponse(f"/login{query}", 303)
    else:
        message = "This form has expired, so nothing was changed. Open its page again and retry."
        response = _render_problem(request, 403, message, return_path)
    save_draft(request, error.form, response)
    return response


def _redirect_to_placeholder(request: Request, error: Exception) -> Response:
    """Answer an image request of an outdated page, which shows this until its next refresh."""
    return RedirectResponse("/static/replaced.svg", 303)


def _render_error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _render_problem(request, error.status_code, error.detail)
    if isinstance(error, PrognodeError):
        return _render_problem(request, 409, str(error))
    return _render_problem(request, 404, "There is no such page.")


def _render_problem(
    request: Request, status_code: int, message: str, return_path: str = "/"
) -> Response:
    session = getattr(request.state, "session", None)
    return render_template(
        "problem.html",
        status_code,
        problem=message,
        return_path=return_path,
        is_submission=request.method == "POST",
        session=session,
    )
