"""Relays one generation to one HTTP client."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import chain

from pydantic_core import to_json

from kvrelay.errors import UnavailableError
from kvrelay.services.gateway import encoding, http_errors
from kvrelay.services.gateway.apis.openai.logprobs import Json
from kvrelay.services.gateway.apis.openai.responses import (
    ResponseFormatter,
    RouterOutput,
    Usage,
    usage_of,
)
from kvrelay.services.gateway.budget import SMALL_BYTES
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.writer import Writer

_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
_PARSED_FACTOR = 4  # about how much larger logprobs are as messages than in their wire format
_CUT_OFF = "The router ended the stream early."


async def relay(
    pieces: AsyncGenerator[RouterOutput, None], formatter: ResponseFormatter, writer: Writer
) -> None:
    """Sends no status before the first token, so that a refusal is never a 200."""
    try:
        if formatter.options.stream:
            await _send_events(pieces, formatter, writer)
        else:
            await _send_whole(pieces, formatter, writer)
    finally:
        await pieces.aclose()


async def _send_events(
    pieces: AsyncIterator[RouterOutput], formatter: ResponseFormatter, writer: Writer
) -> None:
    usages: dict[int, Usage] = {}  # of the choices that have ended
    try:
        while True:
            piece = await _next(pieces)
            is_large = bool(piece.prompt_logprobs) and piece.ByteSize() > SMALL_BYTES
            if is_large:
                writer.hold((1 + _PARSED_FACTOR) * piece.ByteSize())
            if not writer.has_started:
                await writer.start(_SSE_HEADERS)
            if piece.finish_reason:
                usages[piece.index] = usage_of(piece)
            body = b""
            if is_large:
                parts = encoding.in_parts(formatter.chunk(piece), ensure_ascii=True)
                await writer.write_parts(chain([b"data: "], parts, [b"\n\n"]))
                writer.claim.release()
            else:
                body = _event(formatter.chunk(piece))
            del piece  # the next one may be long in coming
            if len(usages) == formatter.options.choices:
                break
            await writer.write(body)
        if formatter.options.stream_options.include_usage:
            body += _event(formatter.usage_chunk(usages))
    except http_errors.EXPECTED as error:
        if not writer.has_started:
            raise
        body = _event(http_errors.describe(error)[1])
    await writer.write(body + b"data: [DONE]\n\n", more=False)


async def _send_whole(
    pieces: AsyncIterator[RouterOutput], formatter: ResponseFormatter, writer: Writer
) -> None:
    choices: dict[int, BufferedChoice] = defaultdict(BufferedChoice)
    open_choices = formatter.options.choices
    largest_bytes = 0
    while open_choices or not choices:  # A request for no choice awaits the router's refusal.
        piece = await _next(pieces)
        size_bytes = choices[piece.index].add(piece)
        if piece.finish_reason:
            open_choices -= 1
        del piece  # the next one may be long in coming
        writer.hold(size_bytes)
        largest_bytes = max(largest_bytes, size_bytes)
    is_large = writer.claim.size_bytes > SMALL_BYTES
    if is_large:
        writer.hold(_PARSED_FACTOR * largest_bytes)
    encode = encoding.in_parts if is_large else encoding.at_once
    await writer.write_json(formatter.whole(choices, encode), is_large=is_large)


async def _next(pieces: AsyncIterator[RouterOutput]) -> RouterOutput:
    try:
        return await anext(pieces)
    except StopAsyncIteration:
        raise UnavailableError(_CUT_OFF) from None


def _event(payload: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and the like.
    return b"data: " + to_json(payload, ensure_ascii=True) + b"\n\n"
