"""Turns one choice's events into responses, and decides when each is sent.

The choice's task takes events from a queue, and may wait for a slow reader. While that task is
idle, plain tokens bypass the queue: they are processed as soon as the worker's report is read.
"""

from collections.abc import Sequence
from functools import partial

from kvrelay.errors import CannotResumeError
from kvrelay.proto.v1 import generation_pb2
from kvrelay.resume import output_chars
from kvrelay.services.router.frontend import resuming, text_queues
from kvrelay.services.router.frontend.checked_request import CheckedRequest, ResumedChoice
from kvrelay.services.router.frontend.output_processor import OutputProcessor
from kvrelay.services.router.grpc.feed import MAX_DELTA_CHARS, FeedStream
from kvrelay.services.router.grpc.readers import Response, Send
from kvrelay.services.router.workers.choice import Choice, Event, PlainToken, TakeTokens

_MAX_RESPONSE_TOKENS = 256
# A stream gets a response for each token. Once it is this far behind, larger ones let it catch up.
_CATCH_UP_TOKENS = 8
# A resumed reply is replayed on a thread in slices, between which other requests get their turns.
_REPLAY_SLICE_TOKENS = 1024
_REPLAY_SLICE_COST = 8 << 10  # as the bytes of a request that takes about as long to check
_READ_DIFFERENTLY = (
    "The request lost its router, and cannot be resumed, because this router reads its tokens as "
    "another text. Send the request again."
)


class ChoiceWriter:
    """Collects one choice's output, and sends it as responses or as deltas."""

    def __init__(
        self,
        request_id: str,
        request: CheckedRequest,
        index: int,
        send: Send,
        deltas: FeedStream | None,
    ) -> None:
        self._request_id = request_id
        self._index = index
        self._send = send
        self._deltas = deltas
        self._is_streamed = request.output.is_streamed
        self._processor = OutputProcessor(request, index)
        self._origin = request.origin
        self._resumed = request.resume.choices.get(index)
        self._arithmetic = ""
        self._has_sent_key = False

    async def replay(self, resumed: ResumedChoice) -> None:
        """Brings the detokenizer, the stop strings and the parsers to where the client is."""
        chars = 0
        for start in range(0, len(resumed.token_ids), _REPLAY_SLICE_TOKENS):
            token_ids = resumed.token_ids[start : start + _REPLAY_SLICE_TOKENS]
            replay_slice = partial(self._replay_slice, token_ids)
            chars += await text_queues.run_without_refusal(replay_slice, _REPLAY_SLICE_COST)
        if resumed.output_chars not in (None, chars):
            raise CannotResumeError(_READ_DIFFERENTLY)

    def _replay_slice(self, token_ids: Sequence[int]) -> int:
        """Discards the tokens' output, and returns its length."""
        for token_id in token_ids:
            self._processor.add_plain_token(token_id)
            if self._processor.finish_reason:
                raise resuming.ended_already(self._index)
        return output_chars(self._processor.take_response())

    async def write_until_finished(self, choice: Choice, event: Event) -> None:
        """Sends every response but the last, which is left for `take_response`."""
        processor = self._processor
        self._arithmetic = choice.arithmetic
        if isinstance(event, generation_pb2.Output) and not self._resumed:
            add_prompt = partial(processor.add_prompt, event.token)
            await text_queues.run_without_refusal(add_prompt, event.ByteSize())
        take_tokens = self._bypass_for(choice)
        is_catching_up = False
        while True:
            self.add(event)
            if processor.finish_reason:
                return
            backlog = choice.events.qsize()
            is_catching_up = backlog > 0 if is_catching_up else backlog >= _CATCH_UP_TOKENS
            sends_each_token = self._is_streamed and not is_catching_up
            # The first token always goes at once, so that the client has the key to resume with.
            if sends_each_token or self._is_full or not self._has_sent_key:
                await self._send(self.take_response())
            try:
                event = await choice.next_event(take_tokens)
            except Exception:
                if self._is_streamed and processor.unsent_token_ids:
                    # A stream gets every token that came before the error.
                    await self._send(self.take_response())
                raise

    def add(self, event: Event) -> None:
        if isinstance(event, PlainToken):
            self._processor.add_plain_token(event.id)
        elif isinstance(event, generation_pb2.Output):
            self._processor.add_output(event)
        elif event is not None:
            self._processor.finish(event)

    def take_response(self) -> Response:
        response = self._processor.take_response()
        response.request_id = self._request_id
        response.index = self._index
        if self._resumed:
            response.usage.cached_tokens = self._resumed.cached_tokens
        if not self._has_sent_key:
            self._has_sent_key = True
            response.resume_key = resuming.make_key(
                self._origin,
                cached_tokens=response.usage.cached_tokens,
                arithmetic=self._arithmetic,
            )
        return response

    @property
    def _is_full(self) -> bool:
        return len(self._processor.unsent_token_ids) >= _MAX_RESPONSE_TOKENS

    def _bypass_for(self, choice: Choice) -> TakeTokens | None:
        if not self._is_streamed:
            return partial(self._collect_tokens, choice)
        if self._deltas:
            return partial(self._send_as_deltas, choice, self._deltas)
        return None  # Each token needs a write, which only the task can wait for.

    def _collect_tokens(self, choice: Choice, token_ids: list[int]) -> int:
        """Takes tokens until a response is due, and wakes the task to send that."""
        for taken, token_id in enumerate(token_ids, start=1):
            self._processor.add_plain_token(token_id)
            if self._processor.finish_reason or self._is_full:
                choice.events.put_nowait(None)
                return taken
        return len(token_ids)

    def _send_as_deltas(self, choice: Choice, deltas: FeedStream, token_ids: list[int]) -> int:
        """Takes tokens until one needs a whole response, and wakes the task to send that."""
        count = len(token_ids)
        if count > _CATCH_UP_TOKENS or count > deltas.credit:
            return 0
        for taken, token_id in enumerate(token_ids, start=1):
            self._processor.add_plain_token(token_id)
            delta = self._processor.take_delta(MAX_DELTA_CHARS)
            if delta is None:
                choice.events.put_nowait(None)
                return taken
            text, reasoning = delta
            deltas.send_delta(self._index, token_id, text, reasoning)
        return count
