"""Turns one choice's tokens into the client's responses: text, tool calls, logprobs and usage."""

from typing import TypeAlias

from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.proto.v1.inference_pb2 import GenerateResponse
from kvrelay.services.router.frontend.checked_request import CheckedRequest
from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.parts import Arguments, CallEnd, CallStart, Part, Reasoning, Text, WholeCalls
from kvrelay.text.reply_parser import ReplyParser
from kvrelay.text.stops import StopMatcher

FinishReason: TypeAlias = inference_pb2.FinishReason.ValueType

_UNFINISHED = inference_pb2.FINISH_REASON_UNSPECIFIED
_STOP = inference_pb2.FINISH_REASON_STOP


class OutputProcessor:
    """Holds the state of one choice. Its methods add to what the client will be sent next.

    A token passes through the detokenizer, the parser of reasoning, the stop matcher and the parser
    of tool calls. Each of them may hold text back until later tokens show what it is.
    """

    def __init__(self, request: CheckedRequest, choice_index: int) -> None:
        options = request.output
        prompt = request.prompt_of(choice_index)
        self._options = options
        self._structure = request.structure
        self._vocabulary = request.model.vocabulary
        self._new_call_id = request.model.template_needs.new_call_id
        self._prompt_ids = prompt.first_choice.prompt
        self._echo = prompt.echo
        self._detokenizer = Detokenizer(
            self._vocabulary,
            after=self._prompt_ids if options.continues_prompt else (),
            skip_special=options.skip_special_tokens,
            markers=request.structure.markers,
        )
        self._stop_matcher = StopMatcher(
            options.stop_strings, keep_stop=options.include_stop_str_in_output
        )
        self._parser = request.structure.new_parser(self._stop_matcher)
        self._whole_calls = None if options.return_parts else WholeCalls()
        self._eos_token_ids = request.model.info.eos_token_ids
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._cached_tokens = 0
        self._call_ids: set[str] = set()
        self._has_whole_call = False
        self._has_broken_call = False
        self.finish_reason: FinishReason = _UNFINISHED

        # What every token adds is kept outside the response, where each access would be slow.
        self.unsent_token_ids: list[int] = []
        self._unsent_text = ""
        self._unsent_reasoning = ""
        self._unsent_arguments: list[str] = []
        self._has_unsent_parts = False  # The response has parts or calls.
        self._response = GenerateResponse(model=request.model_name)

    def add_prompt(self, first_token: generation_pb2.Token) -> None:
        """Adds what the client asked to be told about the prompt."""
        response = self._response
        response.prompt_text = self._echo
        if self._options.return_prompt_token_ids:
            response.prompt_token_ids.extend(self._prompt_ids)
        if self._options.return_prompt_logprobs:
            # Nothing predicts the prompt's first token, so its entry has no logprob.
            opening = generation_pb2.Token(id=self._prompt_ids[0])
            for token in (opening, *first_token.prompt):
                self._fill_logprobs(token, response.prompt_logprobs.add())

    def add_output(self, output: generation_pb2.Output) -> None:
        options = self._options
        self._cached_tokens = output.cached_tokens
        if options.prompt_only:  # The engine always samples one token, which is not wanted here.
            self.finish(inference_pb2.FINISH_REASON_LENGTH)
            return

        token = output.token
        finish_reason = output.finish_reason
        self._completion_tokens += 1
        self.unsent_token_ids.append(token.id)
        if options.return_logprobs:
            self._fill_logprobs(token, self._response.logprobs.add())

        is_stop_token = finish_reason == _STOP
        stop_token = ""
        if is_stop_token and token.id in options.stop_token_ids:
            self._response.stop_token_id = token.id
            if token.id not in self._eos_token_ids:
                stop_token = self._vocabulary.token_bytes(token.id).decode(errors="replace")
        is_hidden = is_stop_token and not options.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.push(token.id)
        self._add_text(text, finish_reason, stop_token)

    def add_plain_token(self, token_id: int) -> None:
        """Adds a token that has no logprobs, and with which the worker has not ended the reply."""
        self._completion_tokens += 1
        self.unsent_token_ids.append(token_id)
        self._add_text(self._detokenizer.push(token_id), _UNFINISHED)

    def finish(self, finish_reason: FinishReason) -> None:
        """Ends the reply without a further token, and releases any text that was held back."""
        self._add_text("", finish_reason)

    def take_delta(self, max_chars: int) -> tuple[str, str] | None:
        """Returns the text and the reasoning that plain tokens have added, in place of a response.

        Returns None, and keeps them, if they are too long or there is more to tell.
        """
        text = self._unsent_text
        reasoning = self._unsent_reasoning
        if self.finish_reason or self._has_unsent_parts or len(text) + len(reasoning) > max_chars:
            return None
        self.unsent_token_ids.clear()
        self._unsent_text = ""
        self._unsent_reasoning = ""
        return text, reasoning

    def take_response(self) -> GenerateResponse:
        """Returns all that has been added since the last response or delta."""
        response = self._response
        response.token_ids.extend(self.unsent_token_ids)
        if self._options.return_parts:
            self._move_into_parts()
        else:
            response.text = self._unsent_text
            response.reasoning = self._unsent_reasoning
        response.finish_reason = self.finish_reason
        usage = response.usage
        usage.prompt_tokens = len(self._prompt_ids)
        usage.completion_tokens = self._completion_tokens
        usage.cached_tokens = self._cached_tokens
        usage.reasoning_tokens = self._reasoning_tokens

        self.unsent_token_ids.clear()
        self._unsent_text = ""
        self._unsent_reasoning = ""
        self._has_unsent_parts = False
        self._response = GenerateResponse()
        return response

    def _add_text(self, text: str, finish_reason: FinishReason, stop_token: str = "") -> None:
        """`stop_token` is the text of the client's own stop token, if one has ended the reply."""
        if finish_reason:
            text += self._detokenizer.flush()

        stop_matcher = self._stop_matcher
        stop_matcher.armed = self._completion_tokens > self._options.min_tokens
        if self._parser is None:
            self._unsent_text += stop_matcher.push(text)
            if finish_reason:
                self._unsent_text += stop_matcher.flush()
        else:
            self._parse(self._parser, text)
            if finish_reason or stop_matcher.matched_stop:
                cut_off = finish_reason != _STOP
                self._add_parts(self._parser.finish(cut_off=cut_off, stop=stop_token))

        if stop_matcher.matched_stop:
            finish_reason = _STOP
            self._response.stop_string = stop_matcher.matched_stop
        if finish_reason:
            is_clients_stop = bool(stop_matcher.matched_stop or stop_token)
            self.finish_reason = self._public_finish_reason(finish_reason, is_clients_stop)

    def _public_finish_reason(
        self, finish_reason: FinishReason, is_clients_stop: bool
    ) -> FinishReason:
        """Returns `tool_calls` for `stop` if the model chose the tool, as OpenAI's API does.

        That includes a call that the model itself broke, so that an agent tells it and goes on.
        """
        has_call = self._has_whole_call or (self._has_broken_call and not is_clients_stop)
        if finish_reason == _STOP and has_call and not self._structure.tool_is_named:
            return inference_pb2.FINISH_REASON_TOOL_CALLS
        return finish_reason

    def _parse(self, parser: ReplyParser, text: str) -> None:
        was_reasoning = parser.in_reasoning
        self._add_parts(parser.push(text))
        if was_reasoning or parser.in_reasoning:
            # The bound matters when the reply ends without a further token.
            self._reasoning_tokens = min(self._reasoning_tokens + 1, self._completion_tokens)

    def _add_parts(self, parts: list[Part]) -> None:
        for part in self._whole_calls.filter(parts) if self._whole_calls else parts:
            if isinstance(part, Text):
                self._unsent_text += part.text
            elif isinstance(part, Reasoning):
                if self._unsent_text and self._options.return_parts:
                    self._move_into_parts()  # Unsent reasoning counts as coming before unsent text.
                self._unsent_reasoning += part.text
            elif self._may_send_call:
                self._add_to_call(part)

    @property
    def _may_send_call(self) -> bool:
        """A client that has asked for at most one call gets the first, even if that is broken."""
        has_ended_call = self._has_whole_call or self._has_broken_call
        return self._structure.parallel_tool_calls or not has_ended_call

    def _add_to_call(self, part: CallStart | Arguments | CallEnd) -> None:
        self._has_unsent_parts = True
        if isinstance(part, Arguments):
            self._unsent_arguments.append(part.text)
            return
        if isinstance(part, CallEnd):
            self._has_broken_call |= part.is_broken
            self._has_whole_call |= not part.is_broken

        response = self._response
        if self._options.return_parts:
            self._move_into_parts()
            if isinstance(part, CallStart):
                start = inference_pb2.CallStart(id=self._id_for(part), name=part.name)
                response.parts.add(call_start=start)
            else:
                end = inference_pb2.CallEnd(
                    is_broken=part.is_broken, malformed_text=part.malformed_text
                )
                response.parts.add(call_end=end)
        elif isinstance(part, CallStart):
            response.tool_calls.add(id=self._id_for(part), name=part.name)
        else:
            response.tool_calls[-1].arguments = "".join(self._unsent_arguments)
            self._unsent_arguments.clear()

    def _id_for(self, call: CallStart) -> str:
        """Returns the model's own id, unless it has written none, or has used it in this reply."""
        call_id = call.id
        earlier_calls = self._structure.past_calls + len(self._call_ids)
        while not call_id or call_id in self._call_ids:
            call_id = self._new_call_id(call.name, earlier_calls)
            earlier_calls += 1
        self._call_ids.add(call_id)
        return call_id

    def _move_into_parts(self) -> None:
        """Moves the unsent reasoning, text or arguments to the end of the response's parts."""
        parts = self._response.parts
        if self._unsent_reasoning:
            parts.add(reasoning=self._unsent_reasoning)
            self._unsent_reasoning = ""
        if self._unsent_text:
            parts.add(text=self._unsent_text)
            self._unsent_text = ""
        if self._unsent_arguments:
            parts.add(arguments="".join(self._unsent_arguments))
            self._unsent_arguments.clear()
        self._has_unsent_parts = True

    def _fill_logprobs(
        self, token: generation_pb2.Token, entry: inference_pb2.TokenLogprobs
    ) -> None:
        token_bytes = self._vocabulary.token_bytes
        sampled = entry.sampled
        sampled.token_id = token.id
        sampled.logprob = token.logprob
        sampled.rank = token.rank
        sampled.token_bytes = token_bytes(token.id)
        top_logprobs = zip(token.top_ids, token.top_logprobs, strict=True)
        for rank, (token_id, logprob) in enumerate(top_logprobs, start=1):
            entry.top.add(
                token_id=token_id, logprob=logprob, token_bytes=token_bytes(token_id), rank=rank
            )
