"""Failures in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Any

import grpc
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from kvrelay.errors import RequestError, UnavailableError

EXPECTED = (grpc.aio.AioRpcError, RequestError, UnavailableError, HTTPException)
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 503,
}


class HttpError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code = code

    def copy(self) -> "HttpError":
        return HttpError(self.status_code, self.detail, self.code, self.headers)


def overloaded(cause: str, headers: Mapping[str, str] | None = None) -> HttpError:
    headers = {"retry-after": "1", **(headers or {})}
    return HttpError(429, f"{cause} Try again shortly.", "rate_limit_exceeded", headers)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    param, code = getattr(error, "param", None), getattr(error, "code", None)
    if isinstance(error, grpc.aio.AioRpcError):
        status, message = _STATUSES.get(error.code(), 500), error.details() or error.code().name
        trailers = _trailers(error)
        param, code = trailers.get("error-param"), trailers.get("error-code")
        if "retry-after" in trailers:  # without it, gRPC itself refused a message for its size
            status, code = 429, "rate_limit_exceeded"
        elif error.code() == grpc.StatusCode.UNAUTHENTICATED:
            status, message = 503, "The router refuses this gateway. Give both the same --api-key."
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EXPECTED):
        status, message = 400 if isinstance(error, RequestError) else 503, str(error)
    else:
        status, message, param, code = 500, "The gateway failed. Its log has the cause.", None, None
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    if isinstance(error, HTTPException):
        return JSONResponse(body, status, error.headers)
    wait = _trailers(error).get("retry-after")
    return JSONResponse(body, status, {"retry-after": wait} if wait else None)


def _trailers(error: Exception) -> dict[str, str]:
    trailers = error.trailing_metadata() if isinstance(error, grpc.aio.AioRpcError) else None
    return {name: str(value) for name, value in trailers or ()}
