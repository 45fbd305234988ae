"""Turns tokens into text as they come, without ever splitting a character."""

from collections.abc import Sequence

from kvrelay.text.vocabulary import Vocabulary

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes a short window that begins with text already sent, because a token's text can
    depend on the one before it (a leading space, for one).
    """

    def __init__(
        self, vocabulary: Vocabulary, *, after: Sequence[int] = (), skip_special: bool = True
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special else frozenset()
        self._window: list[int] = []
        self._settled_tokens = self._sent_chars = 0
        earlier = [token for token in after[-8:] if token not in self._skipped]
        for start in reversed(range(len(earlier))):
            if _INCOMPLETE not in vocabulary.decode(earlier[start:]):
                self._restart(earlier[start:])
                break

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._sent_chars :]
        self._sent_chars += len(new)
        if new and not text.endswith(_INCOMPLETE):
            self._restart(self._window[self._settled_tokens :])
        return new

    def flush(self) -> str:
        """What is left at the end: a character that was never completed."""
        return self._vocabulary.decode(self._window)[self._sent_chars :]

    def _restart(self, window: list[int]) -> None:
        self._window, self._settled_tokens = window, len(window)
        self._sent_chars = len(self._vocabulary.decode(window))
