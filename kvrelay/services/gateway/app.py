"""Builds the HTTP application from the protocols' routes and the gateway's own."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from google.protobuf.message import Message

from kvrelay.services.gateway import apis, http_errors, metrics, openapi, page
from kvrelay.services.gateway.auth import request_id_of
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.protocol import RouterAccess
from kvrelay.services.gateway.upstream import Upstream


def create_app(upstream: Upstream, router: RouterAccess) -> FastAPI:
    app = FastAPI(
        title="kvrelay",
        version=version("kvrelay"),
        root_path=router.options.root_path,
        # FastAPI's two documentation pages would load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
    )
    app.openapi = cache(lambda: openapi.document(app))  # type: ignore[method-assign]
    # Starlette logs the traceback of an error that only the handler for Exception catches.
    for error_class in (*http_errors.EXPECTED, Exception):
        app.add_exception_handler(error_class, _handle_error)

    for protocol in apis.PROTOCOLS:
        protocol.add_routes(app, router)
    _add_operator_routes(app, upstream)
    return app


def _add_operator_routes(app: FastAPI, upstream: Upstream) -> None:
    @app.get("/version")
    async def server_version() -> Json:
        return {"version": app.version}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "alive"}

    @app.get("/ready")
    @app.get("/ping", operation_id="ping")  # SageMaker's name, which vLLM also serves
    async def ready() -> Json:
        await upstream.check_serving()
        return {"status": "ready"}

    @app.get("/cluster")
    async def cluster() -> Any:
        return _to_plain_json(await upstream.cluster_info())

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        return Response(await upstream.metrics_text(), media_type=metrics.CONTENT_TYPE)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return page.response()


async def _handle_error(http: Request, error: Exception) -> Response:
    return apis.error_response(http.scope["path"], error, request_id_of(http.scope).text)


def _to_plain_json(value: Any) -> Any:
    """Converts every field of a message. Protobuf's own JSON would quote 64-bit numbers."""
    if isinstance(value, Message):
        names = [field.name for field in value.DESCRIPTOR.fields]
        return {name: _to_plain_json(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _to_plain_json(item) for key, item in value.items()}
    if isinstance(value, str | int | float):
        return value
    return [_to_plain_json(item) for item in value]
