"""Failures as gRPC statuses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from kvrelay import errors

_STATUSES: dict[type[Exception], grpc.StatusCode] = {
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.DuplicateRequestError: grpc.StatusCode.ALREADY_EXISTS,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.ModelError: grpc.StatusCode.INTERNAL,
}
_MAX_DETAIL_CHARS = 600  # a status travels in a header, and may quote the request


@asynccontextmanager
async def errors_as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_STATUSES) as error:
        trailers = {
            "retry-after": getattr(error, "retry_after_s", None),
            "error-param": getattr(error, "param", None),
            "error-code": "model_not_found"
            if isinstance(error, errors.UnknownModelError)
            else getattr(error, "code", None),
        }
        try:
            await context.abort(
                _STATUSES[type(error)],
                str(error)[:_MAX_DETAIL_CHARS].encode(errors="replace").decode(),
                tuple((name, str(value)) for name, value in trailers.items() if value is not None),
            )
        except grpc.aio.AbortError as aborted:
            asyncio.get_running_loop().call_soon(_release_request, aborted)
            raise


def _release_request(aborted: BaseException) -> None:
    """gRPC keeps this error in a reference cycle, and its frames hold the whole request."""
    aborted.__traceback__ = None
    aborted.__context__ = None
