import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from structlog.testing import capture_logs

from node.console import list_pages
from node.console.app import PAGE_MODULES
from node.console.throttle import (
    MAX_ATTEMPTS_PER_ADDRESS,
    MAX_ATTEMPTS_PER_USER,
    RATE_LIMIT_WINDOW_SECONDS,
    LoginThrottle,
)
from node.store import users
from node.store.audit import list_audit_events, record_audit_event
from node.store.outbox import enqueue_delivery
from pipelines.findings import Scanner
from tests.support.console_client import PASSWORD
from tests.support.result_builders import PREDICTION, build_identity, build_not_assessed_findings

PATH_PARAMETERS = {"study_uid": "1.2.3", "number": 1}
ROUTES = [
    (method, route.path.format(**PATH_PARAMETERS))
    for pages in PAGE_MODULES
    for route in pages.router.routes
    for method in route.methods
    if route.path != "/login"
]
POST_URLS = [url for method, url in ROUTES if method == "POST"]


def get_audit_actions(console):
    return [(event.actor, event.action) for event in list_audit_events(console.store)]


def test_all_routes_require_login(console):
    client, initial_actions = console.create_client("127.0.0.1"), get_audit_actions(console)
    assert len(ROUTES) >= 19
    for method, url in ROUTES:
        response = client.request(method, url, data={"csrf": ""} if method == "POST" else None)
        assert response.status_code == 303, url
        assert response.headers["Location"].startswith("/login")
    assert get_audit_actions(console) == initial_actions
    assert client.get("/openapi.json").status_code == client.get("/docs").status_code == 404


def test_forms_require_session_csrf_token(authenticated_console):
    other_client = authenticated_console.create_client()
    authenticated_console.log_in(client=other_client)
    foreign_token, session_token = (
        authenticated_console.get_csrf_token(client=other_client),
        authenticated_console.get_csrf_token(),
    )
    initial_actions = get_audit_actions(authenticated_console)
    for url in POST_URLS:
        for form in ({"er": "+"}, {"csrf": foreign_token}, {"csrf": "é"}):
            assert authenticated_console.client.post(url, data=form).status_code == 403, url
        for fetch_site in ("cross-site", "same-site"):
            headers = {"Sec-Fetch-Site": fetch_site}
            assert (
                authenticated_console.client.post(
                    url, data={"csrf": session_token}, headers=headers
                ).status_code
                == 403
            )
    assert get_audit_actions(authenticated_console) == initial_actions


def test_login_requires_csrf_token(console):
    form = {"name": "ada", "password": PASSWORD, "csrf": ""}
    assert console.client.post("/login", data=form).status_code == 403


def test_unknown_user_and_wrong_password_are_indistinguishable(console):
    responses = console.log_in(password="wrong"), console.log_in(name="my-secret-password")
    assert {(response.status_code, response.text) for response in responses} == {
        (401, responses[0].text)
    }
    assert [event.detail for event in list_audit_events(console.store, limit=2)] == [
        "an unknown name from 10.0.0.1",
        "ada from 10.0.0.1",
    ]


def test_login_throttle_does_not_block_other_addresses(console):
    status_codes = [console.log_in(password=f"guess {index}").status_code for index in range(7)]
    assert status_codes == [401] * 5 + [429] * 2
    assert console.log_in(name=" ADA").status_code == 429
    assert console.log_in(client=console.create_client("10.0.0.2")).status_code == 303


def test_throttle_limits_user_address_and_concurrent_attempts():
    now = [0]
    rate_limiter = LoginThrottle(lambda: now[0])
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(rate_limiter.register_attempt, ["eve"] * 50, ["a"] * 50)) == 5
    assert (
        sum(rate_limiter.register_attempt("ada", f"host {index}") for index in range(99))
        == MAX_ATTEMPTS_PER_USER
    )
    assert (
        sum(rate_limiter.register_attempt(f"name {index}", "b") for index in range(99))
        == MAX_ATTEMPTS_PER_ADDRESS
    )
    now[0] = RATE_LIMIT_WINDOW_SECONDS
    assert rate_limiter.register_attempt("eve", "a")


@pytest.mark.parametrize(
    ("next_path", "expected"),
    [("/studies/1.2.3", "/studies/1.2.3"), ("//example.org", "/"), ("/\\example.org", "/")],
)
def test_login_redirects_only_to_console_paths(console, next_path, expected):
    assert console.log_in(then=next_path).headers["Location"] == expected


def test_session_cookie_flags_and_token_hashing(console):
    cookie = console.log_in(client=console.create_client(base_url="https://node")).headers[
        "Set-Cookie"
    ]
    assert {"HttpOnly", "SameSite=lax", "Secure"} <= set(cookie.split("; "))
    database_dump = "".join(console.store.iterdump())
    assert re.search("=(.+?);", cookie)[1] not in database_dump
    assert PASSWORD not in database_dump


@pytest.mark.parametrize(
    "end_session",
    [
        lambda console: console.post_form("/logout"),
        lambda console: users.remove_user(console.store, "ada"),
        lambda console: users.set_user(console.store, "ada", "another long password"),
        lambda console: console.store.execute("UPDATE sessions SET expires = ?", [time.time()]),
    ],
    ids=["log out", "user removed", "new password", "expired"],
)
def test_session_invalidation(authenticated_console, end_session):
    cloned_client = authenticated_console.create_client(
        cookies=dict(authenticated_console.client.cookies)
    )
    assert cloned_client.get("/").status_code == 200
    end_session(authenticated_console)
    assert cloned_client.get("/").status_code == 303


def test_oversized_and_chunked_forms_are_rejected(console):
    assert console.client.post("/login", data={"name": "x" * 20_000}).status_code == 413
    assert console.client.post("/login", content=iter([b"name=x"])).status_code == 411
    assert console.client.post("/login", files={"name": b"x"}).status_code == 400


def test_html_is_escaped(authenticated_console, findings):
    xss_payload = '"><script>alert(1)</script>'
    identity = build_identity().model_copy(
        update=dict.fromkeys(
            ("patient_id", "issuer", "patient_name", "description", "accession_number"), xss_payload
        )
    )
    series = build_not_assessed_findings().series[0].model_copy(update={"description": xss_payload})
    prediction = PREDICTION.model_copy(update={"model": xss_payload, "endpoint": xss_payload})
    update = {
        "study_uid": "1.9",
        "identity": identity,
        "reason": xss_payload,
        "notes": (xss_payload,),
    }
    update |= {"series": (series,), "predictions": (prediction,)}
    update["scanner"] = Scanner(manufacturer=xss_payload)
    authenticated_console.add_study(findings.model_copy(update=update))
    record_audit_event(authenticated_console.store, xss_payload, xss_payload, "1.9", xss_payload)
    enqueue_delivery(authenticated_console.store, "1.9", xss_payload, 1, "sr", "[]")

    urls = "/", "/studies/1.9", "/audit", "/monitoring"
    pages = [authenticated_console.client.get(url) for url in urls]
    pages.append(authenticated_console.client.get("/login", params={"then": xss_payload}))
    pages.append(authenticated_console.search_studies(xss_payload))
    pages.append(authenticated_console.post_form("/studies/1.9/values", er=xss_payload))
    for page in pages:
        assert "&lt;script&gt;alert(1)" in page.text, page.url
        assert "<script>" not in page.text
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert page.headers["Cache-Control"] == "no-store"


def test_unhandled_error_logs_no_patient_data(authenticated_console, monkeypatch):
    def raise_error(*args):
        raise ValueError("Plant^Ed")

    monkeypatch.setattr(list_pages, "list_worklist_studies", raise_error)
    with capture_logs() as log_entries:
        response = authenticated_console.client.get("/")
    assert response.status_code == 500
    assert log_entries[0]["error"] == "ValueError"
    assert "Plant" not in response.text + str(log_entries)


def test_search_url_hides_query_and_needs_its_session(authenticated_console):
    console = authenticated_console
    url = console.post_form("/search", query="PATIENT-4711").headers["Location"]
    assert "4711" not in url
    assert console.client.get(url).status_code == 200
    console.log_in()
    for expired_url in (url, "/search?token=é", "/search"):
        assert console.client.get(expired_url).status_code == 410


@pytest.mark.parametrize(
    ("origin", "is_restored"), [("http://testserver", True), ("http://other.example", False)]
)
@pytest.mark.parametrize("has_new_session", [False, True])
def test_draft_is_encrypted_and_only_from_own_origin(console, origin, is_restored, has_new_session):
    if has_new_session:
        console.log_in()
    form = {"csrf": "of an ended session", "her2": "2+ FISH negative"}
    response = console.client.post("/studies/1.2.3/values", data=form, headers={"Origin": origin})
    assert response.status_code == (403 if has_new_session else 303)
    assert "FISH" not in str(response.headers)
    console.log_in()
    restored = [
        'value="2+ FISH negative"' in console.client.get("/studies/1.2.3", headers=headers).text
        for headers in ({"X-Refresh": "1"}, {}, {})
    ]
    assert restored == [False, is_restored, False]
    assert "entered" not in dict(map(reversed, get_audit_actions(console)))
