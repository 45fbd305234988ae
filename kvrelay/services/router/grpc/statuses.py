"""Turns kvrelay's errors into gRPC statuses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from kvrelay import errors
from kvrelay.services.runtime.streams import ROUTER_ERROR_TRAILER, ROUTER_STOPPING_TRAILER

_STATUSES: dict[type[Exception], grpc.StatusCode] = {
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.DuplicateRequestError: grpc.StatusCode.ALREADY_EXISTS,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.BrokenFeedError: grpc.StatusCode.UNAVAILABLE,
    errors.RouterStoppingError: grpc.StatusCode.UNAVAILABLE,
    errors.CannotResumeError: grpc.StatusCode.ABORTED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.ModelError: grpc.StatusCode.INTERNAL,
}
_MAX_DETAIL_CHARS = 600  # A status travels in a header, and its text may quote the request.


@asynccontextmanager
async def errors_as_status(context: Any) -> AsyncIterator[None]:
    """Ends the call with the matching status if its block raises one of kvrelay's errors."""
    try:
        yield
    except tuple(_STATUSES) as error:
        details = str(error)[:_MAX_DETAIL_CHARS].encode(errors="replace").decode()
        try:
            await context.abort(_STATUSES[type(error)], details, _trailers(error))
        except grpc.aio.AbortError as aborted:
            asyncio.get_running_loop().call_soon(_release_request, aborted)
            raise


def _trailers(error: Exception) -> tuple[tuple[str, str], ...]:
    """Returns the metadata from which a gateway builds its HTTP error."""
    if isinstance(error, errors.BrokenFeedError):
        return ()  # To the gateway this looks like a lost router, so it sends the call again.
    if isinstance(error, errors.RouterStoppingError):
        return ((ROUTER_STOPPING_TRAILER, "1"),)
    is_unknown_model = isinstance(error, errors.UnknownModelError)
    trailers = {
        ROUTER_ERROR_TRAILER: 1,
        "retry-after": getattr(error, "retry_after_s", None),
        "error-param": getattr(error, "param", None),
        "error-code": "model_not_found" if is_unknown_model else getattr(error, "code", None),
    }
    return tuple((name, str(value)) for name, value in trailers.items() if value is not None)


def _release_request(aborted: BaseException) -> None:
    """Drops the error's frames, which hold the whole request. gRPC keeps the error in a cycle."""
    aborted.__traceback__ = None
    aborted.__context__ = None
