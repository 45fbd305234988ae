"""Lets a parser read streamed text as if all of it were there."""

import io
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
# A step of parsing. It yields while it waits for more text, and is run with `yield from`.
Reading: TypeAlias = Generator[None, None, _Result]
Write: TypeAlias = Callable[[str], object]

_BLANKS = re.compile(r"[ \t\r\n]*")
# Reading far ahead stops once the text has been read this many times over, so time stays linear.
_MAX_REREADS = 8


class MalformedError(Exception):
    """The text is not what its reader expects, or it ends too early."""

    def __init__(self, since: int | None = None) -> None:
        self.since = since  # where the fault begins, if that is before the scanner's position


def discard(_: object) -> None:
    """Takes what is read only to get past it."""


class _Literals:
    """Some strings, prepared for searching. Where several of them match, the longest counts."""

    def __init__(self, literals: tuple[str, ...]) -> None:
        longest_first = sorted(filter(None, literals), key=len, reverse=True)
        first_characters = sorted({literal[0] for literal in longest_first})
        self.max_chars = max(map(len, longest_first), default=0)
        self.whole = _any_of(longest_first)
        self.first_character = _any_of(first_characters)
        self.beginnings = {each[:end] for each in longest_first for end in range(len(each))}


def _any_of(literals: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, literals)) or "(?!)")


# Only the formats' own markers are looked for, so the cache stays small.
_prepared = cache(_Literals)


class Scanner:
    """A position in a text that is still growing.

    Each method waits until more text cannot change its result, and no longer.
    """

    def __init__(self) -> None:
        self.has_ended = False
        self.is_cut_off = False  # The text has ended, and the model had more to write.
        self.ends_at_closer = False  # The client's stop has removed a closer from the text's end.
        self._history = io.StringIO()
        self._window = ""  # the end of the text, which includes all that is unread
        self._window_start = 0
        self._index = 0  # in the window
        self._furthest = 0
        self._reread_chars = 0
        # While `copy_until` waits for text, these are its search for a literal and its `write`.
        self._copying: tuple[re.Pattern[str], Write] | None = None

    @classmethod
    def of(cls, text: str) -> "Scanner":
        """Returns a scanner of a text that is all there."""
        scanner = cls()
        scanner.feed(text)
        scanner.end(cut_off=False)
        return scanner

    def feed(self, text: str) -> bool:
        """Adds text, and returns whether the reader has to be resumed.

        Most tokens are plain text that is being copied, and need no more than that.
        """
        self._history.write(text)
        if self._copying and text and not self._copying[0].search(text):
            self._window_start += self._index + len(text)
            self._window = ""
            self._index = 0
            self._copying[1](text)
            return False
        self._copying = None
        self._window = self._window[self._index :] + text
        self._window_start += self._index
        self._index = 0
        return True

    def end(self, *, cut_off: bool, at_closer: bool = False) -> None:
        self.has_ended = True
        self.is_cut_off = cut_off and not at_closer
        self.ends_at_closer = at_closer

    @property
    def position(self) -> int:
        return self._window_start + self._index

    @property
    def may_reread(self) -> bool:
        """Whether a reader may still go through a text of any length, and then rewind."""
        return self._reread_chars <= _MAX_REREADS * max(self._furthest, self.position)

    def rewind(self, position: int) -> None:
        self._furthest = max(self._furthest, self.position)
        self._reread_chars += self.position - position
        if position < self._window_start:
            self._window = self.text_since(position) + self._window[self._index :]
            self._window_start = position
        self._index = position - self._window_start

    def text_since(self, position: int) -> str:
        """Returns what has been read from a position on."""
        if position >= self._window_start:
            return self._window[position - self._window_start : self._index]
        self._history.seek(position)
        text = self._history.read(self.position - position)
        self._history.seek(0, io.SEEK_END)
        return text

    def skip(self, text: str) -> None:
        """Moves past a text that is known to come next."""
        self._index += len(text)

    def peek(self, chars: int = 1) -> Reading[str]:
        """Returns the next characters, which are fewer only at the end, and leaves them unread."""
        while len(self._window) - self._index < chars and not self.has_ended:
            yield
        return self._window[self._index : self._index + chars]

    def looking_at(self, *literals: str) -> Reading[str]:
        """Returns the literal that comes next, or "" if none does, and leaves it unread."""
        prepared = _prepared(literals)
        while True:
            ahead = self._window[self._index : self._index + prepared.max_chars]
            if self.has_ended or ahead not in prepared.beginnings:
                match = prepared.whole.match(ahead)
                return match[0] if match else ""
            yield

    def ends_within(self, *literals: str) -> Reading[bool]:
        """Returns whether the text ends here, or is cut off inside one of the literals."""
        prepared = _prepared(literals)
        yield from self.looking_at(*literals)
        rest = yield from self.peek(prepared.max_chars if self.is_cut_off else 1)
        return not rest or (self.is_cut_off and rest in prepared.beginnings)

    def accept(self, *literals: str) -> Reading[str]:
        """Reads the literal that comes next, or returns "" if none does."""
        literal = yield from self.looking_at(*literals)
        self.skip(literal)
        return literal

    def accept_after_blanks(self, *literals: str) -> Reading[str]:
        """Is like `accept`, but also reads any blanks before the literal, if there is one."""
        start = self.position
        yield from self.blanks()
        literal = yield from self.accept(*literals)
        if not literal:
            self.rewind(start)
        return literal

    def expect(self, *literals: str) -> Reading[str]:
        literal = yield from self.accept(*literals)
        if not literal:
            raise MalformedError
        return literal

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Reads a run of characters. The pattern must be one class of characters and a star."""
        start = self.position
        while True:
            match = run.match(self._window, self._index)
            assert match
            self._index = match.end()
            if self._index < len(self._window) or self.has_ended:
                return self.text_since(start)
            yield

    def blanks(self) -> Reading[str]:
        return self.take(_BLANKS)

    def copy_until(
        self, literals: tuple[str, ...], write: Write, *, max_chars: int | None = None
    ) -> Reading[str]:
        """Passes text to `write` as it comes, and returns the first literal, which stays unread.

        Returns "" at the text's end, or once it has passed `max_chars`.
        """
        first_character = _prepared(literals).first_character
        limit = None if max_chars is None else self.position + max_chars
        while True:
            start = self._index
            end = len(self._window)
            if limit is not None:
                end = min(end, limit - self._window_start)
            match = first_character.search(self._window, start, end)
            self._index = match.start() if match else end
            if self._index > start:
                write(self._window[start : self._index])
            if match:
                if literal := (yield from self.looking_at(*literals)):
                    return literal
                self._index += 1
                write(match[0])
            elif self.has_ended or (limit is not None and self.position == limit):
                return ""
            else:
                self._copying = (first_character, write) if limit is None else None
                yield

    def look_ahead(self, check: Reading[bool]) -> Reading[bool]:
        """Runs a check that may read far, and goes back. Malformed text does not pass it."""
        if not self.may_reread:
            return False
        start = self.position
        try:
            has_passed = yield from check
        except MalformedError:
            has_passed = False
        self.rewind(start)
        return has_passed

    def echo(self, reading: Reading[object], write: Write) -> Reading[None]:
        """Runs a reader that never rewinds as far as it gets, and passes on the text it reads."""
        start = self.position
        try:
            for _ in reading:
                write(self.text_since(start))
                start = self.position
                self._copying = None  # The text that the reader copies has to be echoed too.
                yield
        except MalformedError:
            pass
        write(self.text_since(start))
