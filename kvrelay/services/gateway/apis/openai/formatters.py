"""The router's outputs as OpenAI's chunks and whole replies.

Both have the same structure, so a whole choice is formatted as if it were one large output.
"""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from pydantic_core import to_json

from kvrelay.proto.v1 import inference_pb2
from kvrelay.proto.v1.inference_pb2 import GenerateResponse, ReplyPart, Usage
from kvrelay.services.gateway import encoding
from kvrelay.services.gateway.apis.openai.errors import error_body
from kvrelay.services.gateway.apis.openai.logprobs import LogprobsFormatter
from kvrelay.services.gateway.apis.openai.requests import ReplyOptions
from kvrelay.services.gateway.buffered import BufferedChoice, copy_usage
from kvrelay.services.gateway.encoding import Json, JsonEncoder
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.parts import BROKEN_CALL_ENDING, parts_of
from kvrelay.services.gateway.protocol import ResponseFormatter

# A streamed output carries its own logprobs. Those of a whole choice stay in its buffer.
LogprobsSource = GenerateResponse | BufferedChoice

_EVENT_START = b"data: "
_EVENT_END = b"\n\n"
_DONE_EVENT = b"data: [DONE]\n\n"
_SAMPLE_TEXT = "sample text"
_SILENT_OUTPUTS_PER_CHUNK = 64  # Clients and proxies give up on a stream that stays silent.
_STAGE_FIELDS = tuple(inference_pb2.Stage.DESCRIPTOR.fields_by_name)
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_ABORT: "abort",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class OpenAiFormatter(ResponseFormatter):
    """What completions and chat completions share. A subclass adds each choice's content."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # the `object` field of a whole reply
    chunk_object: ClassVar[str]  # the `object` field of a chunk
    # A chat has one prompt, whose ids and logprobs go beside `choices`. Completions may have
    # several prompts, so there each choice carries its own.
    has_prompt_fields_in_body: ClassVar[bool]

    def __init__(self, request_id: str, options: ReplyOptions, *, tokens_as_ids: bool) -> None:
        super().__init__(f"{self.id_prefix}-{request_id}", stream=options.stream)
        self._options = options
        self._envelope: Json = {
            "id": self.reply_id,
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
        }
        self._logprobs: dict[int, LogprobsFormatter] = defaultdict(
            partial(LogprobsFormatter, tokens_as_ids=tokens_as_ids)
        )
        needs_more_than_text = (
            options.logprobs
            or options.return_token_ids
            or options.stream_options.continuous_usage_stats
        )
        self.takes_deltas = options.stream and not needs_more_than_text
        self._around_text: dict[int, tuple[bytes, bytes]] = {}  # by choice

    def events(self, output: GenerateResponse) -> bytes:
        return _event(self._chunk(output))

    def delta_events(self, index: int, text: str, reasoning: str) -> bytes:
        """A choice's chunks differ only in their text, so the rest is encoded once."""
        if reasoning:
            return super().delta_events(index, text, reasoning)
        if index not in self._around_text:
            # The last match is the text, because a client's request id comes before it.
            sample = super().delta_events(index, _SAMPLE_TEXT, reasoning="")
            before, _, after = sample.rpartition(to_json(_SAMPLE_TEXT))
            self._around_text[index] = before, after
        before, after = self._around_text[index]
        return before + to_json(text, ensure_ascii=True) + after

    def events_in_parts(self, output: GenerateResponse) -> Iterator[bytes]:
        yield _EVENT_START
        yield from encoding.in_parts(self._chunk(output), ensure_ascii=True)
        yield _EVENT_END

    def closing_events(self, usages: Mapping[int, Usage]) -> bytes:
        if not self._options.stream_options.include_usage:
            return _DONE_EVENT
        usage_chunk = self._envelope | {"choices": [], "usage": self._total_usage(usages)}
        return _event(usage_chunk) + _DONE_EVENT

    def error_events(self, error: HttpError) -> bytes:
        return _event(error_body(error)) + _DONE_EVENT

    def whole_reply(
        self, choices: Mapping[int, BufferedChoice], encode: JsonEncoder
    ) -> Iterator[bytes]:
        """Writes the outer object by hand, so that only one choice is unpacked at a time."""
        after_choices: Json = {}
        usages: dict[int, Usage] = {}
        for position, index in enumerate(sorted(choices)):
            output = choices[index].merged()
            if position == 0:
                yield to_json(self._new_body(output)).removesuffix(b"}") + b',"choices":['
            else:
                yield b","
            yield from encode(self._choice(output, choices[index], after_choices))
            usages[index] = copy_usage(output)
        after_choices["usage"] = self._total_usage(usages)
        closing_parts = encode(after_choices)
        yield b"]," + next(closing_parts).removeprefix(b"{")
        yield from closing_parts

    def _chunk(self, output: GenerateResponse) -> Json:
        body = self._new_body(output)
        body["choices"] = [self._choice(output, output, body)]
        stream_options = self._options.stream_options
        if stream_options.include_usage:
            body["usage"] = None
            if stream_options.continuous_usage_stats:
                body["usage"] = _usage(prompts=[output.usage], choices=[output.usage])
        return body

    def _new_body(self, output: GenerateResponse) -> Json:
        if "model" not in self._envelope:  # Only a choice's first output names the model.
            self._envelope["model"] = output.model
        return self._envelope.copy()

    def _total_usage(self, usages: Mapping[int, Usage]) -> Json:
        # Each prompt has n choices in a row, and counts only once.
        prompts = [usage for index, usage in usages.items() if index % self._options.n == 0]
        return _usage(prompts=prompts, choices=list(usages.values()))

    def _choice(self, output: GenerateResponse, source: LogprobsSource, body: Json) -> Json:
        """Returns an entry of `choices`. It may also add fields to the `body` around it."""
        options = self._options
        choice: Json = {"index": output.index, "logprobs": None, "finish_reason": None}
        if output.finish_reason:
            self._add_ending(output, choice)
        self._add_content(output, source, choice)
        prompt_fields = body if self.has_prompt_fields_in_body else choice
        if not self.stream:  # vLLM's fields are null, and not absent, if they were not asked for.
            choice["token_ids"] = None
            prompt_fields.setdefault("prompt_token_ids", None)
            prompt_fields.setdefault("prompt_logprobs", None)
        if options.return_token_ids:
            choice["token_ids"] = iter(output.token_ids)
            if output.prompt_token_ids:
                prompt_fields["prompt_token_ids"] = iter(output.prompt_token_ids)
        if options.prompt_logprobs and source.prompt_logprobs:
            logprobs = self._logprobs[output.index]
            prompt_fields["prompt_logprobs"] = logprobs.for_prompt(source.prompt_logprobs)
        return choice

    def _add_ending(self, output: GenerateResponse, choice: Json) -> None:
        choice["finish_reason"] = _FINISH_REASONS[output.finish_reason]
        stop_field = output.WhichOneof("stop_reason")
        choice["stop_reason"] = getattr(output, stop_field) if stop_field else None
        if self._options.return_timeline:
            choice["timeline"] = [_stage(stage) for stage in output.timeline]

    @abstractmethod
    def _add_content(self, output: GenerateResponse, source: LogprobsSource, choice: Json) -> None:
        """Adds the text and its logprobs to a choice."""


class CompletionFormatter(OpenAiFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    has_prompt_fields_in_body = False

    def _add_content(self, output: GenerateResponse, source: LogprobsSource, choice: Json) -> None:
        choice["text"] = output.prompt_text + output.text
        if self._options.logprobs:
            choice["logprobs"] = self._logprobs[output.index].for_completion(
                prompt=source.prompt_logprobs if self._options.echo else (),
                reply=source.logprobs,
                echoed_chars=len(output.prompt_text),
            )


class ChatFormatter(OpenAiFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_prompt_fields_in_body = True

    def __init__(self, request_id: str, options: ReplyOptions, *, tokens_as_ids: bool) -> None:
        super().__init__(request_id, options, tokens_as_ids=tokens_as_ids)
        self._tool_call_counts: dict[int, int] = {}  # for each choice that has begun
        self._silent_outputs = 0
        self.held_bytes = len(options.echoed_message)

    def events(self, output: GenerateResponse) -> bytes:
        if self._adds_nothing(output):
            self._silent_outputs += 1
            if self._silent_outputs < _SILENT_OUTPUTS_PER_CHUNK:
                return b""
        self._silent_outputs = 0
        return super().events(output)

    def delta_events(self, index: int, text: str, reasoning: str) -> bytes:
        if not text:
            return self.events(GenerateResponse(index=index, reasoning=reasoning))
        self._silent_outputs = 0
        return super().delta_events(index, text, reasoning)

    def _adds_nothing(self, output: GenerateResponse) -> bool:
        """Returns whether its chunk would be empty, as while a parser holds text back."""
        is_first = output.index not in self._tool_call_counts
        if is_first or output.finish_reason or not self.takes_deltas:
            return False
        delta = _ChatDelta(parts_of(output), earlier_call_count=0)
        shows_reasoning = bool(delta.reasonings) and self._options.include_reasoning
        return not (delta.texts or delta.calls or shows_reasoning)

    def _add_content(self, output: GenerateResponse, source: LogprobsSource, choice: Json) -> None:
        options = self._options
        index = output.index
        is_first = index not in self._tool_call_counts
        delta = _ChatDelta(parts_of(output), self._tool_call_counts.get(index, 0))
        self._tool_call_counts[index] = delta.call_count

        message: Json = {"content": "".join(delta.texts)}
        if is_first:
            message = {"role": "assistant", "content": options.echoed_message + message["content"]}
        if delta.reasonings and options.include_reasoning:
            message["reasoning"] = "".join(delta.reasonings)
            message["reasoning_content"] = message["reasoning"]  # vLLM's earlier name
        if delta.calls:
            message["tool_calls"] = [call.to_json(has_index=self.stream) for call in delta.calls]

        if self.stream:
            choice["delta"] = message
        else:
            if not message["content"] and (delta.calls or delta.reasonings):
                message["content"] = None
            choice["message"] = {"refusal": None, "reasoning": None} | message
        if options.logprobs:
            choice["logprobs"] = self._logprobs[index].for_chat(source.logprobs)


@dataclass
class _CallDelta:
    """What one output adds to one tool call."""

    index: int
    start: inference_pb2.CallStart | None  # None if the call began in an earlier output
    arguments: list[str] = field(default_factory=list)

    def to_json(self, *, has_index: bool) -> Json:
        call: Json = {"index": self.index} if has_index else {}
        arguments = "".join(self.arguments)
        if self.start is None:
            return call | {"function": {"arguments": arguments}}
        function = {"name": self.start.name, "arguments": arguments}
        return call | {"id": self.start.id, "type": "function", "function": function}


class _ChatDelta:
    """One output's parts, sorted into the fields of a chat message, which have no order."""

    def __init__(self, parts: Iterable[ReplyPart], earlier_call_count: int) -> None:
        self.texts: list[str] = []
        self.reasonings: list[str] = []
        self.calls: list[_CallDelta] = []
        self.call_count = earlier_call_count
        for part in parts:
            match part.WhichOneof("kind"):
                case "text":
                    self.texts.append(part.text)
                case "reasoning":
                    self.reasonings.append(part.reasoning)
                case "call_start":
                    self.calls.append(_CallDelta(self.call_count, part.call_start))
                    self.call_count += 1
                case "arguments":
                    self._add_arguments(part.arguments)
                case "call_end" if part.call_end.is_broken:
                    self._add_arguments(part.call_end.malformed_text + BROKEN_CALL_ENDING)

    def _add_arguments(self, arguments: str) -> None:
        if not self.calls:
            self.calls.append(_CallDelta(self.call_count - 1, start=None))
        self.calls[-1].arguments.append(arguments)


def _event(payload: Json) -> bytes:
    # An event is ASCII, because some clients split lines at U+2028 and the like.
    return _EVENT_START + to_json(payload, ensure_ascii=True) + _EVENT_END


def _stage(stage: inference_pb2.Stage) -> Json:
    return {name: getattr(stage, name) for name in _STAGE_FIELDS}


def _usage(*, prompts: list[Usage], choices: list[Usage]) -> Json:
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    cached_tokens = sum(usage.cached_tokens for usage in prompts)
    completion_tokens = sum(usage.completion_tokens for usage in choices)
    reasoning_tokens = sum(usage.reasoning_tokens for usage in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
