"""Relays the router's outputs for one request, through a protocol's formatter, to the client."""

from collections import defaultdict
from collections.abc import AsyncIterator

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1.inference_pb2 import GenerateResponse, Usage
from kvrelay.services.gateway import encoding, http_errors
from kvrelay.services.gateway.budget import SMALL_BYTES, ClaimState
from kvrelay.services.gateway.buffered import BufferedChoice, copy_usage
from kvrelay.services.gateway.outgoing import OutgoingRequest
from kvrelay.services.gateway.protocol import ResponseFormatter
from kvrelay.services.gateway.upstream import Upstream
from kvrelay.services.gateway.writer import ReplyWriter

NO_BUFFERING_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
_PARSED_SIZE_FACTOR = 4  # about how much larger logprobs are when parsed than in the wire format
_HELD_STEP_BYTES = 4 << 10  # A formatter's memory is reserved this far ahead.
_MAX_PROTECTED_STREAM_BYTES = 256 << 10
_ENDED_EARLY = "The router ended the stream early."


async def relay(
    upstream: Upstream,
    request: OutgoingRequest,
    formatter: ResponseFormatter,
    choice_count: int,
    writer: ReplyWriter,
) -> None:
    """Sends the whole response. Its status waits for a token, so a refusal is never a 200."""

    def write_delta(index: int, text: str, reasoning: str) -> bool:
        if writer.chunks.would_wait() or formatter.held_bytes > writer.claim.size_bytes:
            return False
        writer.chunks.write(formatter.delta_events(index, text, reasoning))
        return True

    outputs = upstream.generate(request, write_delta if formatter.takes_deltas else None)
    send = _send_stream if formatter.stream else _send_whole
    try:
        _reserve_held_memory(formatter, writer)
        await send(outputs, formatter, choice_count, writer)
    finally:
        formatter.close()
        await outputs.aclose()


def _reserve_held_memory(formatter: ResponseFormatter, writer: ReplyWriter) -> None:
    unreserved_bytes = formatter.held_bytes - writer.claim.size_bytes
    if unreserved_bytes > 0:
        writer.reserve(unreserved_bytes + _HELD_STEP_BYTES)


def _protect_running_stream(writer: ReplyWriter) -> None:
    """An eviction cuts a stream off, so an ordinary one makes new requests wait instead."""
    is_ordinary = writer.claim.size_bytes <= _MAX_PROTECTED_STREAM_BYTES
    writer.claim.state = ClaimState.PROTECTED if is_ordinary else ClaimState.ACTIVE


async def _send_stream(
    outputs: AsyncIterator[GenerateResponse],
    formatter: ResponseFormatter,
    choice_count: int,
    writer: ReplyWriter,
) -> None:
    usages: dict[int, Usage] = {}  # of the choices that have finished
    try:
        async for output in outputs:
            if formatter.held_bytes:
                _reserve_held_memory(formatter, writer)
                _protect_running_stream(writer)
            is_large = bool(output.prompt_logprobs) and output.ByteSize() > SMALL_BYTES
            if is_large:
                writer.reserve((1 + _PARSED_SIZE_FACTOR) * output.ByteSize())
            if not writer.has_started:
                content_type = (b"content-type", formatter.stream_content_type.encode())
                await writer.start([content_type, *NO_BUFFERING_HEADERS])
            if output.finish_reason:
                usages[output.index] = copy_usage(output)
            if is_large:
                await writer.write_parts(formatter.events_in_parts(output))
                writer.claim.release()
                events = b""
            else:
                events = formatter.events(output)
            del output  # This frees it while the next one is awaited, which may take long.
            if len(usages) == choice_count:
                await formatter.before_closing(usages)
                last_events = events + formatter.closing_events(usages)
                break
            await writer.write(events)
        else:
            raise UnavailableError(_ENDED_EARLY)
    except http_errors.EXPECTED as error:
        if not writer.has_started:
            raise
        last_events = formatter.error_events(http_errors.as_http_error(error))
    await writer.write(last_events, more=False)


async def _send_whole(
    outputs: AsyncIterator[GenerateResponse],
    formatter: ResponseFormatter,
    choice_count: int,
    writer: ReplyWriter,
) -> None:
    choices: dict[int, BufferedChoice] = defaultdict(BufferedChoice)
    finished_count = 0
    largest_output_bytes = 0
    async for output in outputs:
        size_bytes = choices[output.index].add(output)
        if output.finish_reason:
            finished_count += 1
        del output  # This frees it while the next one is awaited, which may take long.
        writer.reserve(size_bytes)
        largest_output_bytes = max(largest_output_bytes, size_bytes)
        if finished_count == choice_count:
            break
    else:
        raise UnavailableError(_ENDED_EARLY)

    if writer.is_large:
        writer.reserve(_PARSED_SIZE_FACTOR * largest_output_bytes)  # One is parsed at a time.
    encode = encoding.in_parts if writer.is_large else encoding.at_once
    await formatter.before_whole_reply(choices)
    await writer.write_json(formatter.whole_reply(choices, encode))
