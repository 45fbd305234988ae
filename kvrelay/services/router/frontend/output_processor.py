"""Turns one choice's tokens into the public stream: text, stops, tool calls, logprobs and usage."""

import secrets

from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend.input_processor import Admitted, Prompt
from kvrelay.services.router.grpc.readers import Response
from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.reader import Parts
from kvrelay.text.stops import StopMatcher

_STOP = inference_pb2.FINISH_REASON_STOP


class OutputProcessor:
    def __init__(self, admitted: Admitted, prompt: Prompt) -> None:
        given, request = admitted.given, prompt.request
        self._given, self._prompt, self._structure = given, prompt, admitted.structure
        self._vocabulary = admitted.model.vocabulary
        sampling = given.sampling
        self._logprobs, self._min_tokens = sampling.HasField("logprobs"), sampling.min_tokens
        self._only_prompt = sampling.HasField("max_tokens") and not sampling.max_tokens
        self._tokens = self._reasoning_tokens = self._cached_tokens = self._calls = 0
        continues = not given.HasField("chat") or given.chat.continue_final_message
        self._detokenizer = Detokenizer(
            self._vocabulary,
            # A grammar has seen the reply's own bytes, a leading space included.
            after=request.prompt if continues or admitted.structure.grammar else (),
            skip_special=sampling.skip_special_tokens
            or not sampling.HasField("skip_special_tokens"),
            markers=admitted.structure.markers,
        )
        self._stops = StopMatcher(
            list(sampling.stop), keep_stop=sampling.include_stop_str_in_output
        )
        self._reader = admitted.structure.reader()

    def describe_prompt(self, first: generation_pb2.Token, response: Response) -> None:
        ids = self._prompt.request.prompt
        response.prompt_text = self._prompt.echo
        if self._given.return_prompt_token_ids:
            response.prompt_token_ids.extend(ids)
        if self._given.sampling.HasField("prompt_logprobs"):
            for token in (generation_pb2.Token(id=ids[0]), *first.prompt):
                self._describe(token, response.prompt_logprobs.add())

    def add(self, output: generation_pb2.Output, response: Response) -> None:
        token, finish = output.token, output.finish_reason
        self._cached_tokens = output.cached_tokens
        if self._only_prompt:  # the engine always draws one token
            return self._emit("", inference_pb2.FINISH_REASON_LENGTH, response)
        self._tokens += 1
        response.token_ids.append(token.id)
        if self._logprobs:
            self._describe(token, response.logprobs.add())
        if finish == _STOP:
            if token.id in self._given.sampling.stop_token_ids:
                response.stop_token_id = token.id
            if not self._given.sampling.include_stop_str_in_output:
                return self._emit("", finish, response)
        return self._emit(self._detokenizer.push(token.id), finish, response)

    def end(self, finish: inference_pb2.FinishReason.ValueType, response: Response) -> None:
        """Ends the reply without a further token."""
        self._emit("", finish, response)

    def count(self, response: Response) -> None:
        usage = response.usage
        usage.prompt_tokens, usage.completion_tokens = (
            len(self._prompt.request.prompt),
            self._tokens,
        )
        usage.cached_tokens, usage.reasoning_tokens = self._cached_tokens, self._reasoning_tokens

    def _emit(
        self, text: str, finish: inference_pb2.FinishReason.ValueType, response: Response
    ) -> None:
        if finish:
            text += self._detokenizer.flush()
        text = self._stops.push(text, armed=self._tokens > self._min_tokens)
        if self._stops.stopped:
            finish, response.stop_string = _STOP, self._stops.stopped
        elif finish:
            text += self._stops.flush()
        if (reader := self._reader) is None:
            response.text += text
        else:
            was_reasoning = reader.reasoning
            self._sort(reader.push(text), response)
            if (was_reasoning or reader.reasoning) and self._reasoning_tokens < self._tokens:
                self._reasoning_tokens += 1
            if finish:
                self._sort(reader.finish(cut_off=finish != _STOP), response)
            if finish == _STOP and self._calls and not self._structure.named:
                finish = inference_pb2.FINISH_REASON_TOOL_CALLS
        if finish:
            response.finish_reason = finish

    def _sort(self, parts: Parts, response: Response) -> None:
        response.text += parts.content
        response.reasoning += parts.reasoning
        for call in parts.calls:
            if not (self._calls and self._structure.one_call):
                self._calls += 1
                call_id = call.id or f"call_{secrets.token_hex(12)}"
                response.tool_calls.add(id=call_id, name=call.name, arguments=call.arguments)

    def _describe(self, token: generation_pb2.Token, entry: inference_pb2.TokenLogprobs) -> None:
        spell, sampled = self._vocabulary.token_bytes, entry.sampled
        sampled.token_id, sampled.logprob, sampled.rank = token.id, token.logprob, token.rank
        sampled.token_bytes = spell(token.id)
        for rank, (id_, logprob) in enumerate(zip(token.top_ids, token.top_logprobs, strict=True)):
            entry.top.add(token_id=id_, logprob=logprob, token_bytes=spell(id_), rank=rank + 1)
