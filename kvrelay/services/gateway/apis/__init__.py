"""The HTTP protocols that the gateway speaks. ../protocol.py says how to write one."""

from fastapi import Response

from kvrelay.services.gateway.apis.anthropic import AnthropicProtocol
from kvrelay.services.gateway.apis.openai import OpenAiProtocol
from kvrelay.services.gateway.apis.responses import ResponsesProtocol
from kvrelay.services.gateway.apis.tokenize import TokenizeProtocol
from kvrelay.services.gateway.http_errors import as_http_error
from kvrelay.services.gateway.protocol import HttpProtocol

# The first one also shapes the errors of paths that no protocol owns, such as /cluster.
PROTOCOLS: list[HttpProtocol] = [
    OpenAiProtocol(),
    ResponsesProtocol(),
    TokenizeProtocol(),
    AnthropicProtocol(),
]


def protocol_at(path: str) -> HttpProtocol:
    """Returns the protocol that owns a path, which may still have a proxy's prefix."""
    for protocol in PROTOCOLS:
        if any(f"{owned}/" in f"{path}/" for owned in protocol.paths):
            return protocol
    return PROTOCOLS[0]


def error_response(path: str, error: Exception, request_id: str | None = None) -> Response:
    """Returns the response to a failed request, in the shape of its protocol."""
    return protocol_at(path).error_response(as_http_error(error), request_id)
