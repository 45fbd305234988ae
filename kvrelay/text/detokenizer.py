"""Turns tokens into text as they come, without ever splitting a character."""

from collections.abc import Sequence

from kvrelay.text.vocabulary import Vocabulary

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8  # more than any character has bytes


class Detokenizer:
    """Decodes a short window that begins with text already sent, because a token's text can
    depend on the one before it (a leading space, for one).
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        after: Sequence[int] = (),
        skip_special: bool = True,
        markers: Sequence[str] = (),
    ) -> None:
        """`markers` are never skipped, because a parser is waiting for them."""
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special else frozenset()
        if markers:
            self._skipped -= {vocabulary.added_ids.get(marker) for marker in markers}
        self._window: list[int] = []
        self._settled_tokens = self._sent_chars = 0
        earlier = [token for token in after[-_CONTEXT_TOKENS:] if token not in self._skipped]
        for start in reversed(range(len(earlier))):
            if _INCOMPLETE not in vocabulary.decode(earlier[start:]):
                self._restart(earlier[start:])
                break

    def push(self, token: int) -> str:
        if token in self._skipped or not self._vocabulary.token_bytes(token):
            return ""
        if self._settled_tokens == len(self._window) and (text := self._vocabulary.own_text(token)):
            self._window, self._settled_tokens, self._sent_chars = [token], 1, len(text)
            return text
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        open_chars = len(text) - len(text.rstrip(_INCOMPLETE))
        if overgrown := len(self._window) > 4 * _CONTEXT_TOKENS:
            # A run of invalid bytes. Only the last three can still become a character.
            open_chars = min(3, open_chars)
        new = text[self._sent_chars : len(text) - open_chars]
        self._sent_chars += len(new)
        if new and not open_chars:
            self._restart(self._window[self._settled_tokens :])
        elif overgrown:
            unsent_chars = len(text) - self._sent_chars
            self._restart(self._window[-_CONTEXT_TOKENS:])
            self._settled_tokens = 0
            self._sent_chars -= unsent_chars
        return new

    def flush(self) -> str:
        """What is left at the end: a character that was never completed."""
        return self._vocabulary.decode(self._window)[self._sent_chars :]

    def _restart(self, window: list[int]) -> None:
        self._window, self._settled_tokens = window, len(window)
        self._sent_chars = len(self._vocabulary.decode(window))
