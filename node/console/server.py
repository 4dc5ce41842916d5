"""HTTP server thread for the console, `/health` and `/metrics`."""

import socket
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager

import structlog
import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from node.config.loader import Config, ConfigError
from node.console.app import create_app
from node.network.tcp import get_address_family
from node.workflow.metrics import NodeMetrics

log = structlog.get_logger()


def _create_root_app(
    config: Config, metrics: NodeMetrics, check_health: Callable[[], list[str]]
) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    def get_health() -> Response:
        health_problems = check_health()
        body = {"status": "failing" if health_problems else "ok", "problems": health_problems}
        return JSONResponse(body, status_code=503 if health_problems else 200)

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.mount("/", create_app(config))
    return app


@contextmanager
def serve_console(
    config: Config, metrics: NodeMetrics, check_health: Callable[[], list[str]]
) -> Generator[int | None]:
    """Run the server and yield its port, or None if the port cannot be bound.

    A bind failure must not stop the node from receiving images.
    """
    console_settings, tls_settings = config.console, config.tls
    server_config = uvicorn.Config(
        _create_root_app(config, metrics, check_health),
        log_config=None,
        # URLs can contain a patient ID from a search.
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=5,
        ssl_certfile=tls_settings.certificate if console_settings.tls else None,
        ssl_keyfile=tls_settings.key if console_settings.tls else None,
    )
    if console_settings.tls and not tls_settings.certificate:
        raise ConfigError("console.tls requires tls.certificate.")
    try:
        server_config.load()
    except OSError:
        raise ConfigError("tls.certificate and tls.key cannot be read as a PEM pair.") from None
    try:
        server_socket = socket.create_server(
            (console_settings.host, console_settings.port),
            family=get_address_family(console_settings.host),
        )
    except OSError as error:
        log.error("the console is not served", port=console_settings.port, cause=error.strerror)
        yield None
        return
    server = uvicorn.Server(server_config)
    thread = threading.Thread(target=server.run, args=([server_socket],), name="console")
    with server_socket:
        port = server_socket.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()
