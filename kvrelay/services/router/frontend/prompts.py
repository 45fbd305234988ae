"""Turns text or token ids into a prompt that fits the model's context."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.text.encoder import MAX_WINDOW_BYTES

PromptSource = str | Sequence[int]

_TOO_LONG_CODE = "context_length_exceeded"
_AS_MANY_AS_FIT = -1  # a value of truncate_prompt_tokens


class TextEncoder:
    """Tokenizes text in the way that a request asks for."""

    def __init__(
        self,
        request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest,
        model: ServedModel,
        *,
        guard_controls: bool,
    ) -> None:
        is_chat = request.HasField("chat")
        self._model = model
        self._text_is_marked = is_chat and guard_controls
        if request.HasField("add_special_tokens"):
            self._add_special_tokens = request.add_special_tokens
        else:
            self._add_special_tokens = not is_chat  # A chat template writes its own start token.

    def windows(self, text: str) -> Iterator[list[int]]:
        """Yields the token ids a window at a time, so the caller can stop when it has too many."""
        if self._text_is_marked:
            encoder = self._model.escaper.encoder_for(text)
        else:
            encoder = self._model.vocabulary.encoder
        return encoder.encode_by_window(text, add_special_tokens=self._add_special_tokens)

    def has_at_most(self, text: str, max_tokens: int) -> bool:
        """Stops as soon as the text is known to have more tokens."""
        if len(text) > max_tokens * self._model.vocabulary.longest_token_chars:
            return False
        try:
            return all(count <= max_tokens for count in accumulate(map(len, self.windows(text))))
        except RequestError:  # The text has a word that is too long to tokenize.
            return False


class PromptTokenizer:
    """Tokenizes and truncates the prompts of one request, and refuses those that are too long."""

    def __init__(
        self,
        request: inference_pb2.GenerateRequest,
        model: ServedModel,
        max_model_len: int,
        *,
        guard_controls: bool,
    ) -> None:
        self._model = model
        self._max_model_len = max_model_len
        self._encoder = TextEncoder(request, model, guard_controls=guard_controls)
        self._param = "messages" if request.HasField("chat") else "prompt"
        self._truncate_to = _truncated_length(request, max_model_len)

    def token_ids(self, source: PromptSource) -> list[int]:
        token_ids: Sequence[int]
        if isinstance(source, str):
            token_ids = self._tokenize_tail(source) if self._truncate_to else self._tokenize(source)
        else:
            token_ids = source[-self._truncate_to :] if self._truncate_to else source
        if not token_ids:
            raise RequestError("The prompt is empty.", self._param)
        if len(token_ids) >= self._max_model_len:
            raise self._too_long(f"{len(token_ids)} tokens")
        limits.check_token_ids(self._param, token_ids, self._model.info.vocab_size)
        return list(token_ids)

    def check_room_for_reply(self, prompt_length: int, max_tokens: int) -> None:
        room = self._max_model_len - prompt_length
        if max_tokens > room:
            raise RequestError(
                f"The prompt's {prompt_length} tokens and max_tokens of {max_tokens} exceed the "
                f"context. This model's maximum context length is {self._max_model_len} tokens. "
                f"Shorten the prompt, or lower max_tokens to {room}.",
                "max_tokens",
                _TOO_LONG_CODE,
            )

    def _tokenize_tail(self, text: str) -> deque[int]:
        """Tokenizes all of the text, because its beginning can change how its end is split."""
        tail = deque[int](maxlen=self._truncate_to)
        for window in self._encoder.windows(text):
            tail.extend(window)
        return tail

    def _tokenize(self, text: str) -> list[int]:
        """Stops as soon as the text is known to be too long, which bounds time and memory."""
        if len(text) > self._max_model_len * self._model.vocabulary.longest_token_chars:
            raise self._too_long(f"{len(text)} characters")
        token_ids: list[int] = []
        windows = self._encoder.windows(text)
        try:
            for window in windows:
                token_ids += window
                if len(token_ids) > self._max_model_len:
                    break
            has_more_tokens = any(windows)
        except RequestError:
            raise self._too_long(f"a word of about {MAX_WINDOW_BYTES} bytes or more") from None
        if has_more_tokens:
            raise self._too_long(f"{len(text)} characters and over {len(token_ids)} tokens")
        return token_ids

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt is too long: it has {size}. This model's maximum context length is "
            f"{self._max_model_len} tokens, reply included.",
            self._param,
            _TOO_LONG_CODE,
        )


def _truncated_length(request: inference_pb2.GenerateRequest, max_model_len: int) -> int | None:
    """Returns how many of a prompt's last tokens to keep, or None to keep them all."""
    if not request.HasField("truncate_prompt_tokens"):
        return None
    length = request.truncate_prompt_tokens
    if length == _AS_MANY_AS_FIT:
        reply_tokens = max(1, request.sampling.max_tokens)
        length = max(1, max_model_len - reply_tokens)
    limits.check_range("truncate_prompt_tokens", length, 1, max_model_len)
    return length
