"""Failures as HTTP statuses. Each protocol gives them its own shape."""

from collections.abc import Mapping

import grpc
from starlette.exceptions import HTTPException as StarletteError

from kvrelay.errors import RequestError, UnavailableError

MAX_QUOTED_CHARS = 200  # the most of a client's own text that a message repeats

_HTTP_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.CANCELLED: 503,  # Every router that was tried was stopping.
    grpc.StatusCode.DEADLINE_EXCEEDED: 503,
    grpc.StatusCode.ABORTED: 503,  # The request could not be resumed.
}
_OVERLOADED_CODE = "rate_limit_exceeded"


class HttpError(Exception):
    """A failure with its status, in no protocol's shape yet."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param  # the field of the request that is at fault
        self.code = code  # a name for programs to match, such as "invalid_api_key"
        self.headers = headers

    def copy(self) -> "HttpError":
        return HttpError(
            self.status, self.message, param=self.param, code=self.code, headers=self.headers
        )


# The messages of these are meant for the client. Any other exception is a bug in the gateway.
EXPECTED = (HttpError, RequestError, UnavailableError, grpc.aio.AioRpcError, StarletteError)


def overloaded(cause: str, headers: Mapping[str, str] | None = None) -> HttpError:
    """Returns a 429 that tells the client to come back in a second."""
    return HttpError(
        429,
        f"{cause} Try again shortly.",
        code=_OVERLOADED_CODE,
        headers={"retry-after": "1", **(headers or {})},
    )


def as_http_error(error: Exception) -> HttpError:
    """Returns what the client is told about any exception."""
    match error:
        case HttpError():
            return error
        case RequestError():
            return HttpError(400, str(error), param=error.param, code=error.code)
        case UnavailableError():
            return HttpError(503, str(error))
        case grpc.aio.AioRpcError():
            return _from_router(error)
        case StarletteError():  # an unknown path or method
            return HttpError(error.status_code, error.detail, headers=error.headers)
        case _:
            return HttpError(500, "The gateway failed. Its log has the cause.")


def _from_router(error: grpc.aio.AioRpcError) -> HttpError:
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return HttpError(503, "The router refuses this gateway. Give both the same --api-key.")
    message = error.details() or error.code().name
    trailers = {name: str(value) for name, value in error.trailing_metadata() or ()}
    # An overloaded router says when to retry. RESOURCE_EXHAUSTED without that trailer comes from
    # gRPC itself, which has refused a message for its size.
    if "retry-after" in trailers:
        headers = {"retry-after": trailers["retry-after"]}
        return HttpError(429, message, code=_OVERLOADED_CODE, headers=headers)
    return HttpError(
        _HTTP_STATUSES.get(error.code(), 500),
        message,
        param=trailers.get("error-param"),
        code=trailers.get("error-code"),
    )
