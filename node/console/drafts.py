"""Clinical values that were submitted without a valid session, retained until the next login.

A draft only fills in the form again. It is never saved without another submission.
"""

from urllib.parse import urlsplit

from fastapi import Request, Response

from node.console.clinical_form import FORM_FIELDS, MAX_VALUE_LENGTH
from node.console.dependencies import get_cipher, get_cookie_name, set_cookie

DRAFT_LIFETIME_SECONDS = 3600


def save_draft(request: Request, form: dict[str, str], response: Response) -> None:
    """Add the clinical values in `form`, if any, to `response` as an encrypted cookie."""
    fields = {name: form[name][:MAX_VALUE_LENGTH] for name in FORM_FIELDS if form.get(name)}
    if fields and _is_same_origin(request):
        fields["study_uid"] = request.path_params.get("study_uid", "")
        token = get_cipher(request).encrypt_fields(fields)
        set_cookie(response, request, "draft", token, DRAFT_LIFETIME_SECONDS)


def load_draft(request: Request, study_uid: str) -> dict[str, str]:
    # A background refresh, as of another tab, does not show the draft and must not consume it.
    if "X-Refresh" in request.headers:
        return {}
    token = request.cookies.get(get_cookie_name(request, "draft"), "")
    fields = get_cipher(request).decrypt_fields(token, DRAFT_LIFETIME_SECONDS)
    return fields if fields.get("study_uid") == study_uid else {}


def delete_draft(request: Request, response: Response) -> None:
    response.delete_cookie(get_cookie_name(request, "draft"))


def _is_same_origin(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site only over HTTPS and to loopback, and Origin everywhere."""
    headers = request.headers
    return headers.get("Sec-Fetch-Site") == "same-origin" or (
        urlsplit(headers.get("Origin", "")).netloc == headers.get("Host")
    )
