"""The interface between an HTTP protocol, such as OpenAI's, and the rest of the gateway.

A protocol is one module in apis/, and one entry in `apis.PROTOCOLS`. It has three parts:

1. A `RequestBody` model (bodies.py) for each POST route, and a function that translates it into
   the router's request.
2. A `ResponseFormatter`, which turns the router's outputs into events, or into one whole reply.
3. An `HttpProtocol`, which adds the routes and gives errors their shape.

A route's handler joins the first two through the `RouterAccess`:

    @app.post("/v1/example")
    async def example(http: Request) -> Response:
        def translate(body: ExampleRequest) -> tuple[GenerateRequest, ResponseFormatter]:
            formatter = ExampleFormatter(router.request_id(http), stream=body.stream)
            return GenerateRequest(text=body.text), formatter

        request, formatter = await router.read_body(http, ExampleRequest, translate)
        return await router.generate(http, request, formatter)

The gateway supplies the rest: limits and deadlines, memory budgets, keys and origins, request ids,
tracing, flow control, and the cancellation of a request whose client has left. The router checks
the ranges of fields. To refuse a request, raise `RequestError` for a 400, or `HttpError` for any
status. tests/e2e/test_custom_protocol.py has a small protocol in full.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import ClassVar, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from kvrelay.config.api import GatewayOptions
from kvrelay.directory.records import RecordStore
from kvrelay.proto.v1.inference_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    GenerateRequest,
    GenerateResponse,
    ModelInfo,
    TokenizeRequest,
    TokenizeResponse,
    Usage,
)
from kvrelay.services.gateway.bodies import RequestBody
from kvrelay.services.gateway.budget import MemoryBudget
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.detached import DetachedTasks, EventQueue
from kvrelay.services.gateway.encoding import Json, JsonEncoder
from kvrelay.services.gateway.http_errors import HttpError

Paths = Mapping[str, type[RequestBody] | None]
Body = TypeVar("Body", bound=RequestBody)
Translated = TypeVar("Translated")


class ResponseFormatter(ABC):
    """Turns the router's outputs for one request into the bytes of its response.

    An output is what is new in one choice. The outputs of several choices interleave, and each
    choice's last output has a `finish_reason`.

    For a stream, the gateway calls `events` with each output in order. It ends with one call of
    `closing_events` or of `error_events`. So a formatter may keep state, such as a sequence number,
    and it sends any opening events with those of the first output. The gateway adds no framing.

    For a reply that is not streamed, the gateway calls `whole_reply` once.

    A formatter lives as long as its request. It should keep only the few fields of the request body
    that it needs, and count in `held_bytes` whatever may be large.
    """

    stream_content_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    def __init__(self, reply_id: str, *, stream: bool) -> None:
        """`reply_id` names the request in logs. It ends with `RouterAccess.request_id`."""
        self.reply_id = reply_id
        self.stream = stream
        # A formatter sets this if it needs no `token_ids`, and `usage` only at a choice's end.
        # Outputs that add nothing but text or reasoning may then lack those, and cost far less.
        self.takes_deltas = False
        self.held_bytes = 0  # of the request and of the reply so far; the reply budget counts it

    @abstractmethod
    def events(self, output: GenerateResponse) -> bytes:
        """Returns the events for one output, if any. This runs for every token."""

    def delta_events(self, index: int, text: str, reasoning: str) -> bytes:
        """Returns the same bytes as `events`, for an output that has only these fields.

        With `takes_deltas`, most tokens come here, so a quicker way to the same bytes pays off.
        """
        return self.events(GenerateResponse(index=index, text=text, reasoning=reasoning))

    def events_in_parts(self, output: GenerateResponse) -> Iterator[bytes]:
        """Yields the same bytes as `events`, for an output with a long prompt's logprobs.

        A protocol that offers prompt logprobs overrides this, so that megabytes of JSON are made
        no faster than the client reads them.
        """
        yield self.events(output)

    async def before_closing(self, usages: Mapping[int, Usage]) -> None:  # noqa: B027
        """Does what must be done before the client gets `closing_events`, such as storing them."""

    async def before_whole_reply(self, choices: Mapping[int, BufferedChoice]) -> None:  # noqa: B027
        """Does the same for `whole_reply`."""

    def close(self) -> None:  # noqa: B027
        """Is called last, however the request has ended."""

    @abstractmethod
    def closing_events(self, usages: Mapping[int, Usage]) -> bytes:
        """Returns what ends a stream whose choices have all finished. `usages` is by choice."""

    @abstractmethod
    def error_events(self, error: HttpError) -> bytes:
        """Returns what ends a stream that fails after its first output.

        A failure before the first output gets an HTTP status and `HttpProtocol.error_body`.
        """

    @abstractmethod
    def whole_reply(
        self, choices: Mapping[int, BufferedChoice], encode: JsonEncoder
    ) -> Iterator[bytes]:
        """Returns the JSON of a reply that is not streamed, in parts.

        This is usually `encode(reply)`. The gateway picks an encoder that suits the reply's size.
        """


class RouterAccess(ABC):
    """What the gateway does for a protocol's handlers."""

    options: GatewayOptions
    records: RecordStore | None  # It is None without --response-store-ttl.
    detached: DetachedTasks
    reply_budget: MemoryBudget  # Detached work counts its own memory against this.

    @abstractmethod
    def request_id(self, http: Request, id_in_body: str = "") -> str:
        """Returns the client's X-Request-Id, or else `id_in_body`, or else a random id."""

    @abstractmethod
    async def read_body(
        self, http: Request, model: type[Body], translate: Callable[[Body], Translated]
    ) -> Translated:
        """Receives the body, parses it as `model`, and returns what `translate` makes of it.

        For a large body, `translate` runs on a thread. Its result should not refer to the parsed
        body, which takes many times the memory of its text.
        """

    @abstractmethod
    async def generate(
        self, http: Request, request: GenerateRequest, formatter: ResponseFormatter
    ) -> Response:
        """Returns a response that relays the reply. It sets `request_id` and `few_messages`."""

    @abstractmethod
    def generate_detached(
        self, http: Request, request: GenerateRequest, reply_id: str
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Returns the outputs of a request that goes on when its client leaves.

        Read them in a task of `detached`. Closing the generator cancels the request.
        """

    @abstractmethod
    def send_json(self, body: bytes) -> Response:
        """Returns a response with JSON that may be large, and is counted until it has been read."""

    @abstractmethod
    def stream_events(self, events: EventQueue) -> Response:
        """Returns a response that streams what detached work puts into the queue."""

    @abstractmethod
    def enlarge_body(self, http: Request, size_bytes: int) -> int:
        """Counts input from elsewhere as part of the body, and returns the request's new size."""

    @abstractmethod
    def tokenize(
        self,
        http: Request,
        request: TokenizeRequest,
        format_reply: Callable[[TokenizeResponse], Json],
    ) -> Response:
        """Returns a response with the formatted answer. Give its long arrays as iterators."""

    @abstractmethod
    def detokenize(
        self,
        http: Request,
        request: DetokenizeRequest,
        format_reply: Callable[[DetokenizeResponse], Json],
    ) -> Response:
        """Returns a response with the formatted answer."""

    @abstractmethod
    async def model_info(self) -> ModelInfo:
        """Asks the router about the model that it serves."""


class HttpProtocol(ABC):
    """A set of routes, with one shape for their errors."""

    # The paths that the protocol serves, each with the model of its POST body if it has one. The
    # protocol also owns the paths below these, so its 404s and 405s have its own shape.
    paths: ClassVar[Paths]
    # This describes `error_body` in the OpenAPI document.
    error_model: ClassVar[type[BaseModel]]
    # A header, in lower case, that may carry the bare API key. A bearer token always may.
    key_header: ClassVar[str | None] = None
    # A header, in lower case, that repeats the response's X-Request-Id under another name.
    request_id_header: ClassVar[str | None] = None

    def claims(self, path: str, headers: Mapping[bytes, bytes]) -> bool:
        """Returns whether a request for another protocol's path comes from a client of this one.

        Its key is then read, and a wrong one refused, as on this protocol's own paths.
        """
        return False

    @abstractmethod
    def add_routes(self, app: FastAPI, router: RouterAccess) -> None:
        """Adds a handler for each route. A handler gets its body from `router.read_body`."""

    @abstractmethod
    def error_body(self, error: HttpError) -> Json:
        """Returns the JSON for any failure on the protocol's paths.

        That includes failures before a handler runs, such as 401, 403, 408, 429 and 431.
        """

    def error_response(self, error: HttpError, request_id: str | None) -> Response:
        """Returns the whole response. A protocol with statuses of its own overrides this.

        A request has no id if it is refused before its headers have been read.
        """
        return JSONResponse(self.error_body(error), error.status, error.headers)
