"""The middleware that gives each request an id, and checks its origin and its API key."""

import re
import secrets
from typing import NamedTuple

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.services.gateway import apis
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.origins import Headers, OriginCheck
from kvrelay.services.gateway.protocol import HttpProtocol
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.security import policy

PROBE_PATHS = ("/health", "/ready", "/ping")
_PAGE_PATHS = ("/", "")  # The page holds no data, and asks its user for the key.
_VALID_REQUEST_ID = re.compile(rb"[!-~]{1,256}")
_SCOPE_KEY = "kvrelay.request_id"


class RequestId(NamedTuple):
    """The value of the response's X-Request-Id header."""

    text: str
    is_from_client: bool


def request_id_of(scope: Scope) -> RequestId:
    request_id: RequestId = scope[_SCOPE_KEY]
    return request_id


class AuthMiddleware:
    def __init__(self, app: FastAPI, origins: OriginCheck) -> None:
        self._app = app
        self._origins = origins
        # A proxy may or may not remove its prefix, and the application serves both forms.
        self._paths_without_key = {
            prefix + path for prefix in ("", app.root_path) for path in PROBE_PATHS + _PAGE_PATHS
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = dict(scope["headers"])
        request_id = _choose_request_id(headers)
        scope[_SCOPE_KEY] = request_id
        protocol = _protocol_of(path, headers)
        id_header_names = filter(None, ("x-request-id", protocol.request_id_header))
        id_headers = [(name.encode(), request_id.text.encode()) for name in id_header_names]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        key = _accepted_key(protocol, headers)
        client_key.set(key)
        refusal = self._origins.refusal(headers) or self._key_refusal(path, protocol, key)
        respond: ASGIApp = (
            protocol.error_response(refusal, request_id.text) if refusal else self._app
        )
        await respond(scope, receive, send_with_id)

    def _key_refusal(self, path: str, protocol: HttpProtocol, key: str) -> HttpError | None:
        needs_key = bool(policy().accepted) and path not in self._paths_without_key
        if key or not needs_key:
            return None
        message = policy().refusal
        if protocol.key_header:
            message += f" '{protocol.key_header}: KEY' works too."
        challenge = {"www-authenticate": "Bearer"}
        return HttpError(401, message, code="invalid_api_key", headers=challenge)


def _protocol_of(path: str, headers: Headers) -> HttpProtocol:
    for protocol in apis.PROTOCOLS:
        if protocol.claims(path, headers):
            return protocol
    return apis.protocol_at(path)


def _choose_request_id(headers: Headers) -> RequestId:
    given = headers.get(b"x-request-id", b"")
    if _VALID_REQUEST_ID.fullmatch(given):
        return RequestId(given.decode(), is_from_client=True)
    return RequestId(secrets.token_hex(16), is_from_client=False)


def _accepted_key(protocol: HttpProtocol, headers: Headers) -> str:
    """Returns the server's API key that the request carries, or "" if it carries none."""
    if not policy().accepted:
        return ""
    if key := policy().key_in(headers.get(b"authorization", b"")):
        return key
    if protocol.key_header is None:
        return ""
    return policy().key_in(b"Bearer " + headers.get(protocol.key_header.encode(), b""))
