"""Network-isolated Chromium, and an OHIF server that proxies Orthanc."""

import contextlib
import json
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.environment import PROJECT_ROOT, find_program, require

VIEWER_DIRECTORY = PROJECT_ROOT / ".viewer" / "dist"
CHROMIUM_FLAGS = [
    *("--use-angle=swiftshader", "--enable-unsafe-swiftshader"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
VIEWER_CONFIG = {
    "routerBasename": "/",
    "extensions": [],
    "modes": [],
    "showStudyList": True,
    "maxNumberOfWebWorkers": 1,
    "investigationalUseDialog": {"option": "never"},
    "defaultDataSourceName": "orthanc",
    "dataSources": [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": "orthanc",
            "configuration": {
                "name": "orthanc",
                "qidoRoot": "/dicom-web",
                "wadoRoot": "/dicom-web",
                "imageRendering": "wadors",
                "thumbnailRendering": "wadors",
                "enableStudyLazyLoad": True,
                "bulkDataURI": {"enabled": True},
            },
        }
    ],
}


@contextlib.contextmanager
def launch_chromium(width=1440, height=900):
    executable = find_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        try:
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(240_000)
            yield page
        finally:
            browser.close()


def save_screenshot(page, name):
    """Save a screenshot of `page` in the directory `$SCREENSHOTS`, if it is set."""
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(directory) / f"{name}.png", full_page=True)


@contextlib.contextmanager
def serve_ohif(orthanc):
    """Yield the URL of an OHIF server with the same origin as Orthanc's DICOMweb."""
    require(
        (VIEWER_DIRECTORY / "index.html").exists(), "`make .viewer/dist/index.html` fetches OHIF"
    )

    class OhifRequestHandler(SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=VIEWER_DIRECTORY)

        def do_GET(self):
            route = self.path.partition("?")[0]
            with contextlib.suppress(ConnectionError):
                if route.startswith("/dicom-web/"):
                    forwarded_headers = {name: self.headers[name] for name in ("Accept", "Host")}
                    response = orthanc.http.get(self.path, headers=forwarded_headers)
                    content_type = response.headers.get("Content-Type", "text/plain")
                    self.send_body(response.status_code, content_type, response.content)
                elif route == "/app-config.js":
                    # The file that ships with OHIF points at a public server.
                    script = f"window.config = {json.dumps(VIEWER_CONFIG)};"
                    self.send_body(200, "text/javascript", script.encode())
                else:
                    self.path = route if (VIEWER_DIRECTORY / route[1:]).is_file() else "/index.html"
                    super().do_GET()

        def send_body(self, status, content_type, body):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), OhifRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
