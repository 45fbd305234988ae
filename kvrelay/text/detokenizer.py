"""Turns tokens into text as they come, without ever splitting a character."""

from collections.abc import Sequence

from kvrelay.text.vocabulary import REPLACEMENT_CHARACTER, Vocabulary

_CONTEXT_TOKENS = 8  # more than any character has bytes
_MAX_WINDOW_TOKENS = 4 * _CONTEXT_TOKENS
_MAX_INCOMPLETE_BYTES = 3  # A UTF-8 character has at most four.


class Detokenizer:
    """Decodes one reply incrementally.

    A token's text can depend on the token before it, which may decide on a leading space or hold a
    character's first bytes. So a short window of tokens is decoded. It begins with a prefix whose
    text has been sent, and the new text is whatever follows that.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        after: Sequence[int] = (),
        skip_special: bool = True,
        markers: Sequence[str] = (),
    ) -> None:
        """Starts a reply that continues the text of the tokens in `after`.

        `markers` are never skipped as special tokens, because a parser is waiting for them.
        """
        self._vocabulary = vocabulary
        self._skipped_ids = vocabulary.special_ids if skip_special else frozenset()
        if markers:
            self._skipped_ids -= {vocabulary.added_ids.get(marker) for marker in markers}
        self._window: list[int] = []
        self._prefix_tokens = 0  # the window's first tokens, all of whose text has been sent
        self._sent_chars = 0  # of the window's text

        # The first prefix is the shortest end of the prompt that decodes to whole characters.
        context = [token for token in after[-_CONTEXT_TOKENS:] if token not in self._skipped_ids]
        for start in reversed(range(len(context))):
            if REPLACEMENT_CHARACTER not in vocabulary.decode(context[start:]):
                self._restart_window(context[start:])
                break

    def push(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        if token in self._skipped_ids or not self._vocabulary.token_bytes(token):
            return ""
        if self._prefix_tokens == len(self._window):
            # Nothing is pending, so most tokens' text can be looked up instead of decoded.
            text = self._vocabulary.standalone_text(token)
            if text:
                self._window = [token]
                self._prefix_tokens = 1
                self._sent_chars = len(text)
                return text

        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        incomplete_chars = len(text) - len(text.rstrip(REPLACEMENT_CHARACTER))
        window_is_full = len(self._window) > _MAX_WINDOW_TOKENS
        if window_is_full:
            # This is a run of invalid bytes, and only its last few can still become a character.
            incomplete_chars = min(_MAX_INCOMPLETE_BYTES, incomplete_chars)
        delta = text[self._sent_chars : len(text) - incomplete_chars]
        self._sent_chars += len(delta)

        if delta and not incomplete_chars:
            self._restart_window(self._window[self._prefix_tokens :])
        elif window_is_full:
            unsent_chars = len(text) - self._sent_chars
            self._restart_window(self._window[-_CONTEXT_TOKENS:])
            self._prefix_tokens = 0
            self._sent_chars -= unsent_chars
        return delta

    def flush(self) -> str:
        """Returns what is left at the reply's end: a character that was never completed."""
        return self._vocabulary.decode(self._window)[self._sent_chars :]

    def _restart_window(self, prefix: list[int]) -> None:
        self._window = prefix
        self._prefix_tokens = len(prefix)
        self._sent_chars = len(self._vocabulary.decode(prefix))
