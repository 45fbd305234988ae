"""The router's stream in OpenAI's shapes. A whole choice is one large piece of the stream."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from pydantic_core import to_json

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis.openai.logprobs import Json, Logprobs
from kvrelay.services.gateway.apis.openai.requests import ReplyOptions
from kvrelay.services.gateway.buffered import BufferedChoice

RouterOutput = inference_pb2.GenerateResponse
Usage = inference_pb2.Usage
Scored = RouterOutput | BufferedChoice  # where the logprobs are
_STAGE = tuple(inference_pb2.Stage.DESCRIPTOR.fields_by_name)
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_ABORT: "abort",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ResponseFormatter(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, options: ReplyOptions, request_id: str, *, as_ids: bool) -> None:
        self.options = options
        self.id = f"{self.prefix}-{request_id}"
        kind = self.chunk_object if options.stream else self.whole_object
        self._envelope = {"id": self.id, "object": kind, "created": int(time.time())}
        self._logprobs: dict[int, Logprobs] = defaultdict(lambda: Logprobs(as_ids=as_ids))

    def whole(
        self, choices: Mapping[int, BufferedChoice], encode: Callable[[Json], Iterator[bytes]]
    ) -> Iterator[bytes]:
        """The body in parts. Only one choice is unpacked at a time."""
        ending: Json = {}  # the members that follow the choices
        usages: dict[int, Usage] = {}
        for index in sorted(choices):
            piece = choices[index].merged()
            if usages:
                yield b","
            else:
                yield to_json(self._opening(piece)).removesuffix(b"}") + b',"choices":['
            yield from encode(self._choice(piece, choices[index], ending))
            usages[index] = usage_of(piece)
        ending["usage"] = self._total_usage(usages)
        parts = encode(ending)
        yield b"]," + next(parts).removeprefix(b"{")
        yield from parts

    def chunk(self, piece: RouterOutput) -> Json:
        body = self._opening(piece)
        body["choices"] = [self._choice(piece, piece, body)]
        if (options := self.options.stream_options).include_usage:
            is_continuous = options.continuous_usage_stats
            body["usage"] = _usage([piece.usage], [piece.usage]) if is_continuous else None
        return body

    def usage_chunk(self, usages: Mapping[int, Usage]) -> Json:
        return self._envelope | {"choices": [], "usage": self._total_usage(usages)}

    def _opening(self, piece: RouterOutput) -> Json:
        """A new body. The first piece of all names the model."""
        self._envelope.setdefault("model", piece.model)
        return dict(self._envelope)

    def _total_usage(self, usages: Mapping[int, Usage]) -> Json:
        # A prompt counts once, however many choices it has.
        prompts = [usage for index, usage in usages.items() if not index % self.options.n]
        return _usage(prompts, list(usages.values()))

    def _choice(self, piece: RouterOutput, scored: Scored, body: Json) -> Json:
        choice: Json = {"index": piece.index, "logprobs": None, "finish_reason": None}
        if piece.finish_reason:
            choice["finish_reason"] = _FINISH_REASONS[piece.finish_reason]
            stop = piece.WhichOneof("stop_reason")
            choice["stop_reason"] = getattr(piece, stop) if stop else None
            if self.options.return_timeline:
                choice["timeline"] = [{f: getattr(s, f) for f in _STAGE} for s in piece.timeline]
        about_prompt = self._add_content(piece, scored, choice, body)
        if self.options.return_token_ids:
            choice["token_ids"] = iter(piece.token_ids)
            if piece.prompt_token_ids:
                about_prompt["prompt_token_ids"] = iter(piece.prompt_token_ids)
        if self.options.prompt_logprobs and scored.prompt_logprobs:
            described = self._logprobs[piece.index].for_prompt(scored.prompt_logprobs)
            about_prompt["prompt_logprobs"] = described
        return choice

    @abstractmethod
    def _add_content(self, piece: RouterOutput, scored: Scored, choice: Json, body: Json) -> Json:
        """Returns the object in which facts about the prompt belong."""


class CompletionFormatter(ResponseFormatter):
    prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _add_content(self, piece: RouterOutput, scored: Scored, choice: Json, body: Json) -> Json:
        choice["text"] = piece.prompt_text + piece.text
        if self.options.logprobs:
            prompt = scored.prompt_logprobs if self.options.echo else ()
            choice["logprobs"] = self._logprobs[piece.index].for_completion(
                prompt, scored.logprobs, len(piece.prompt_text)
            )
        return choice


class ChatFormatter(ResponseFormatter):
    prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, options: ReplyOptions, request_id: str, *, as_ids: bool) -> None:
        super().__init__(options, request_id, as_ids=as_ids)
        self._calls: dict[int, int] = {}  # so far, for each choice that has begun

    def _add_content(self, piece: RouterOutput, scored: Scored, choice: Json, body: Json) -> Json:
        options = self.options
        index = piece.index
        message: Json = {"content": piece.text}
        if index not in self._calls:
            self._calls[index] = 0
            message = {"role": "assistant", "content": options.echoed_message + piece.text}
        if piece.reasoning and options.include_reasoning:  # vLLM's name now, and its earlier one
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        for call in piece.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            place = {"index": self._calls[index]} if options.stream else {}
            calls = message.setdefault("tool_calls", [])
            calls.append(place | {"id": call.id, "type": "function", "function": function})
            self._calls[index] += 1
        if options.stream:
            choice["delta"] = message
        else:
            if not message["content"] and (piece.tool_calls or piece.reasoning):
                message["content"] = None
            choice["message"] = {"refusal": None, "reasoning": None} | message
        if options.logprobs:
            choice["logprobs"] = self._logprobs[index].for_chat(scored.logprobs)
        return body


def usage_of(piece: RouterOutput) -> Usage:
    """A copy, since a part of a message keeps the whole of it in memory."""
    usage = Usage()
    usage.CopyFrom(piece.usage)
    return usage


def _usage(prompts: list[Usage], choices: list[Usage]) -> Json:
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(usage.completion_tokens for usage in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in choices)
        },
    }
