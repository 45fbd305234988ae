"""From text or token ids to a prompt that fits the context."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.text.encoder import MAX_WINDOW_BYTES

_TOO_LONG = "context_length_exceeded"


def encoder(
    request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest,
    model: ServedModel,
    *,
    guarded: bool,
) -> Callable[[str], Iterator[list[int]]]:
    """Gives a text's ids in pieces, so that the caller can stop when there are too many."""
    chat = request.HasField("chat")  # a template writes its own start token
    special = request.add_special_tokens if request.HasField("add_special_tokens") else not chat

    def pieces(text: str) -> Iterator[list[int]]:
        chosen = model.guard.encoder_for(text) if chat and guarded else model.vocabulary.encoder
        return chosen.pieces(text, add_special_tokens=special)

    return pieces


class PromptFitter:
    def __init__(
        self, request: inference_pb2.GenerateRequest, model: ServedModel, limit: int, guarded: bool
    ) -> None:
        """`limit` is for the prompt and the reply together."""
        self._model, self._limit = model, limit
        self._encode = encoder(request, model, guarded=guarded)
        self._param = "messages" if request.HasField("chat") else "prompt"
        self._kept = None
        if request.HasField("truncate_prompt_tokens"):
            kept = request.truncate_prompt_tokens
            kept = max(1, limit - max(1, request.sampling.max_tokens)) if kept == -1 else kept
            limits.check_range("truncate_prompt_tokens", kept, 1, limit)
            self._kept = kept

    def fit(self, source: str | Sequence[int]) -> list[int]:
        if isinstance(source, str):
            ids: Sequence[int] = self._tail(source) if self._kept else self._tokenize(source)
        else:
            ids = source[-self._kept :] if self._kept else source
        if not ids:
            raise RequestError("The prompt is empty.", self._param)
        if len(ids) >= self._limit:
            raise self._too_long(f"{len(ids)} tokens")
        limits.check_token_ids(self._param, ids, self._model.info.vocab_size)
        return list(ids)

    def check_room(self, length: int, max_tokens: int) -> None:
        if length + max_tokens > self._limit:
            raise RequestError(
                f"The prompt's {length} tokens and max_tokens of {max_tokens} exceed the context. "
                f"This model's maximum context length is {self._limit} tokens. "
                f"Shorten the prompt, or lower max_tokens to {self._limit - length}.",
                "max_tokens",
                _TOO_LONG,
            )

    def _tail(self, text: str) -> deque[int]:
        """All of the text is tokenized, because its beginning can change how its end is cut."""
        tail = deque[int](maxlen=self._kept)
        for piece in self._encode(text):
            tail.extend(piece)
        return tail

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > self._limit * self._model.vocabulary.longest_token_chars:
            raise self._too_long(f"{len(text)} characters")
        ids: list[int] = []
        pieces = self._encode(text)
        try:
            while len(ids) <= self._limit and (piece := next(pieces, None)) is not None:
                ids += piece
            unfinished = any(pieces)
        except RequestError:
            raise self._too_long(f"a word of about {MAX_WINDOW_BYTES} bytes or more") from None
        if unfinished:
            raise self._too_long(f"{len(text)} characters and over {len(ids)} tokens")
        return ids

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt is too long: it has {size}. This model's maximum context length is "
            f"{self._limit} tokens, reply included.",
            self._param,
            _TOO_LONG,
        )
