"""What every request passes first: it gets an id, and must have a known origin and the key."""

import re
import secrets

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.services.gateway.http_errors import HttpError, error_response
from kvrelay.services.gateway.origins import OriginCheck
from kvrelay.services.runtime.credentials import client_key
from kvrelay.services.runtime.security import policy

PROBES = ("/health", "/ready", "/ping")
_OPEN = (*PROBES, "/", "")  # the page holds no data, and asks for the key itself
_USABLE_ID = re.compile(rb"[!-~]{1,256}")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, origins: OriginCheck) -> None:
        self._app = app
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(16).encode()
        scope["request_id"], scope["request_id_given"] = request_id.decode(), request_id == given

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        app = self._app
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        key = policy().key_in(headers.get(b"authorization", b""))
        client_key.set(key)
        if refusal := self._origins.refusal(headers):
            app = error_response(refusal)
        elif policy().accepted and not key and path not in _OPEN:
            challenge = {"www-authenticate": "Bearer"}
            app = error_response(HttpError(401, policy().refusal, "invalid_api_key", challenge))
        await app(scope, receive, send_with_id)
