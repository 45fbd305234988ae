"""Passes on the text around tool calls, and knows whether a call without a marker fits in it."""

from collections.abc import Callable
from enum import Enum, auto

from kvrelay.text.parts import Part, Text

FENCES = ("```", "~~~")
CODE_MARKS = ("`", *FENCES)  # Each may go on with more of the same character.

_SENTENCE_ENDS = ".!?\u2026\u3002\uff01\uff1f"
_BEFORE_OPERAND = "=([{"
_INDENTED_CODE = "\n\n    "


class Place(Enum):
    """Where the text so far ends."""

    CODE = auto()  # in a Markdown fence, or between backticks
    EXPRESSION = auto()  # as after "x = ", or in a block of code that is indented
    WORD = auto()  # as after "items", where a bracket begins an index
    SENTENCE = auto()
    BETWEEN_SENTENCES = auto()


class Prose:
    """Sends text as it comes, but holds trailing blanks back, since a call would replace them."""

    def __init__(self, send: Callable[[Part], object]) -> None:
        self._send = send
        self._blanks: list[str] = []
        self._last_character = ""  # that is not blank; empty at the start and after a call
        self._follows_call = False
        self._code_mark = ""  # the one that has opened the code, inside which the text ends

    @property
    def place(self) -> Place:
        if self._code_mark:
            return Place.CODE
        last = self._last_character
        self._blanks = ["".join(self._blanks)]
        blanks = self._blanks[0]
        if not last:
            return Place.BETWEEN_SENTENCES
        if last in _BEFORE_OPERAND or blanks.endswith(_INDENTED_CODE):
            return Place.EXPRESSION
        if last in _SENTENCE_ENDS or "\n" in blanks:
            return Place.BETWEEN_SENTENCES
        return Place.WORD if last.isascii() and last.isalnum() and not blanks else Place.SENTENCE

    def add(self, text: str) -> None:
        if "\n" in text and not self._code_mark.startswith(FENCES):
            self._code_mark = ""
        visible = text.rstrip()
        if not visible:
            self._blanks.append(text)
            return
        self._send(Text("".join(self._blanks) + visible))
        self._blanks = [text[len(visible) :]]
        self._last_character = visible[-1]
        self._follows_call = False

    def add_code_mark(self, mark: str) -> None:
        self.add(mark)
        if not self._code_mark:
            self._code_mark = mark
        elif mark.startswith(self._code_mark):
            self._code_mark = ""

    def give_way_to_call(self) -> str:
        """Returns the blanks that were held back, which are not sent."""
        blanks = "".join(self._blanks)
        self._blanks = []
        self._last_character = ""
        self._follows_call = True
        return blanks

    def finish(self) -> None:
        blanks = "".join(self._blanks)
        if blanks and not self._follows_call:
            self._send(Text(blanks))
