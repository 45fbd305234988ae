"""OpenAI's error shape."""

from http import HTTPStatus

from pydantic import BaseModel

from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import HttpError


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


def error_body(error: HttpError) -> Json:
    is_server_error = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if is_server_error else "invalid_request_error",
            "param": error.param,
            "code": error.code,
        }
    }
