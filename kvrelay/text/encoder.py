"""Tokenizes a text of any length in bounded memory.

A tokenizer needs some 400 bytes for each token that it works on, so a long text goes through it in
overlapping windows. Two windows are joined at the start of a word that both of them see, far from
the edge of either. From there on the later window cuts words as the whole text would, and no merge
crosses a word's edge, so the ids are those of the whole text.

A SentencePiece tokenizer does not cut text into words. There, any token that both windows agree on
will do, because a sequence of tokens is BPE's result if each pair of neighbours is.
"""

import threading
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

from kvrelay.errors import RequestError

WINDOW_CHARS = 16 << 10
# A window grows until it has a place to join the next. At this size it takes some 120 MiB, which
# is what a router has to spare while it compiles the most expensive grammars.
MAX_WINDOW_BYTES = 512 << 10
_LONG_WINDOW_BYTES = 128 << 10  # Only one longer window is tokenized at a time.
_MIN_MARGIN_CHARS = 128
_MARGIN_WORDS = 3  # Text beyond a window can change how its last words are cut.
_COMPARED_TOKENS = 2  # on each side of a join

_long_window_lock = threading.Lock()


class _Window:
    """A tokenized part of a text. Positions count characters from the start of the whole text."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        encoded = text[start:end].encode()[:MAX_WINDOW_BYTES]
        part = encoded.decode(errors="ignore")  # The limit may have split the last character.
        self.start = start
        self.end = start + len(part)
        self.visible_end = start + len(part.rstrip())  # An added token may swallow the blanks.
        if len(encoded) <= _LONG_WINDOW_BYTES:
            self._tokenize(tokenizer, part)
        else:
            with _long_window_lock:
                self._tokenize(tokenizer, part)
                self._compact()

    def _tokenize(self, tokenizer: Tokenizer, part: str) -> None:
        # The batch call releases the GIL.
        (encoding,) = tokenizer.encode_batch([part], add_special_tokens=False)
        self.ids: Sequence[int] = encoding.ids
        self._offset_of: Callable[[int], int] = partial(_offset_in, encoding)
        self._word_of: Callable[[int], int] = lambda index: encoding.token_to_word(index) or 0

    def _compact(self) -> None:
        """Keeps 12 bytes of each token, and frees the tokenizer's result for the next window."""
        indices = range(len(self.ids))
        self.ids = array("I", self.ids)
        self._offset_of = array("I", map(self._offset_of, indices)).__getitem__
        self._word_of = array("I", map(self._word_of, indices)).__getitem__

    def position(self, index: int) -> int:
        """Returns the position at which the token with this index starts."""
        return self.start + self._offset_of(index)

    def index_at(self, position: int) -> int:
        """Returns the index of the first token that starts at the position or later."""
        return bisect_left(range(len(self.ids)), position, key=self.position)

    def word_start(self, index: int) -> int:
        """Returns the index of the first token of this token's word."""
        return bisect_left(range(index), self._word_of(index), key=self._word_of)

    def tokens_around(self, index: int) -> list[tuple[int, int, bool]]:
        """Returns each nearby token's id, its position, and whether it starts a word."""
        start = max(0, index - _COMPARED_TOKENS)
        end = min(len(self.ids), index + _COMPARED_TOKENS)
        return [
            (self.ids[nearby], self.position(nearby), self.word_start(nearby) == nearby)
            for nearby in range(start, end)
        ]


class _Join(NamedTuple):
    """A token at which the next window takes over from the current one."""

    next_window: _Window
    index_in_current: int
    index_in_next: int


def _offset_in(encoding: Encoding, index: int) -> int:
    span = encoding.token_to_chars(index)
    assert span
    return int(span[0])


class Encoder:
    """Gives the ids that its tokenizer gives for a whole text, a window at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder().values()
        longest_added_chars = max((len(token.content) for token in added_tokens), default=0)
        self._margin_chars = _MIN_MARGIN_CHARS + longest_added_chars
        splitter = tokenizer.pre_tokenizer
        # Gemma's files split at blanks, but their normalizer has replaced every blank by then.
        normalizer = tokenizer.normalizer
        sample = "a b" if normalizer is None else normalizer.normalize_str("a b")
        self._splits_words = splitter is not None and len(splitter.pre_tokenize_str(sample)) > 1

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(
            chain.from_iterable(self.encode_by_window(text, add_special_tokens=add_special_tokens))
        )

    def encode_by_window(self, text: str, *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yields the text's ids, a few thousand at a time."""
        if len(text) <= WINDOW_CHARS:
            (encoding,) = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
            yield encoding.ids
            return
        leading_ids, trailing_ids = self._surrounding_ids() if add_special_tokens else ([], [])
        yield leading_ids
        window = _Window(self._tokenizer, text, 0, WINDOW_CHARS)
        first_unsent = 0  # an index in the window
        while window.end < len(text):
            join = self._find_join(text, window, first_unsent)
            if join is None:
                window = self._double(text, window)
                continue
            yield list(window.ids[first_unsent : join.index_in_current])
            window = join.next_window
            first_unsent = join.index_in_next
        yield list(window.ids[first_unsent:])
        yield trailing_ids

    def _surrounding_ids(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens that the tokenizer puts before any text, and after it."""
        sample = self._tokenizer.encode("a")
        of_text = [
            index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None
        ]
        return sample.ids[: of_text[0]], sample.ids[of_text[-1] + 1 :]

    def _find_join(self, text: str, window: _Window, first_unsent: int) -> _Join | None:
        """Returns None if the window has no safe place for a join, and so has to grow."""
        index = self._step_back(window, window.visible_end, words=_MARGIN_WORDS)
        if index <= first_unsent:
            return None
        position = window.position(index)
        overlap_index = self._step_back(window, position, words=1)
        if overlap_index == 0:
            return None

        next_start = window.position(overlap_index)
        next_window = _Window(self._tokenizer, text, next_start, window.end + WINDOW_CHARS)
        if next_window.end <= window.end:
            return None
        # Several tokens may start at one position, such as the bytes of a character.
        earlier_at_position = index - window.index_at(position)
        next_index = next_window.index_at(position) + earlier_at_position
        if next_window.tokens_around(next_index) != window.tokens_around(index):
            return None
        return _Join(next_window, index_in_current=index, index_in_next=next_index)

    def _step_back(self, window: _Window, position: int, *, words: int) -> int:
        """Returns the index of the token a margin and so many words before the position, or 0."""
        index = window.index_at(position - self._margin_chars)
        for _ in range(words):
            if index == 0:
                break
            index = window.word_start(index - 1) if self._splits_words else index - 1
        return index

    def _double(self, text: str, window: _Window) -> _Window:
        """Returns a window with the same start and twice the length, within the limit."""
        with_next_character = text[window.start : window.end + 1]
        if len(with_next_character.encode()) > MAX_WINDOW_BYTES:
            raise RequestError(
                f"The text runs on for about {MAX_WINDOW_BYTES} bytes without a break between "
                "words, which is the limit.",
                "prompt",
            )
        length = window.end - window.start
        return _Window(self._tokenizer, text, window.start, window.end + length)
