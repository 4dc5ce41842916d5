"""Middleware that validates each request and adds security headers to its response."""

from collections.abc import Awaitable, Callable

import structlog
from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

MAX_FORM_BYTES = 16 * 1024
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src 'self'; style-src 'self'; script-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def enforce_request_policy(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Validate `request`, and add `SECURITY_HEADERS` to every response."""
    try:
        response = _validate_request(request) or await call_next(request)
    except Exception as error:
        # Log only the exception type, because its message may contain patient data.
        structlog.get_logger().error("console page failed", error=type(error).__name__)
        response = PlainTextResponse("The page failed. The node's log names the error.", 500)
    response.headers.update(SECURITY_HEADERS)
    return response


def _validate_request(request: Request) -> Response | None:
    if request.method in ("GET", "HEAD"):
        return None
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        return PlainTextResponse("Sec-Fetch-Site must be same-origin or none.", 403)
    content_length = request.headers.get("Content-Length", "")
    if not content_length.isdecimal() or "Transfer-Encoding" in request.headers:
        return PlainTextResponse("Content-Length is required, without Transfer-Encoding.", 411)
    if int(content_length) > MAX_FORM_BYTES:
        return PlainTextResponse(f"Content-Length exceeds {MAX_FORM_BYTES} bytes.", 413)
    return None
