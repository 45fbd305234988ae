"""Finds where a broken call ends, so that the calls after it can still be read."""

import re

from kvrelay.text.tools.format import ToolFormat
from kvrelay.text.tools.scanner import Reading, Scanner, discard

SEPARATORS = (",", ";")

_MAX_HEAD_CHARS = 200  # of a call, up to the beginning of its arguments
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+(?P<closed>")?', re.DOTALL)


class _Brackets:
    """Counts the brackets that a call has opened, as well as its broken text allows."""

    def __init__(self, scanner: Scanner, call_start: int) -> None:
        self.open_lists = 0
        self.open_objects = 0  # including parentheses
        self._scanner = scanner
        self._counted = call_start

    def catch_up(self) -> None:
        text = self._scanner.text_since(self._counted)
        self._counted = self._scanner.position
        # If the quotes do not pair up, there is no telling which parts are strings.
        if all(string["closed"] for string in _STRING.finditer(text)):
            text = _STRING.sub("", text)
        self.open_lists += text.count("[") - text.count("]")
        self.open_objects += text.count("{") + text.count("(") - text.count("}") - text.count(")")


def skip_broken_call(scanner: Scanner, format: ToolFormat, call_start: int) -> Reading[None]:
    """Reads up to the next marker between calls, or up to the next call of the same list."""
    if format.list_element is None:
        yield from scanner.copy_until(format.boundaries, discard)
        return

    brackets = _Brackets(scanner, call_start)
    stops = (*format.boundaries, *SEPARATORS, "\n")
    while (stop := (yield from scanner.copy_until(stops, discard))) in (*SEPARATORS, "\n"):
        end = scanner.position
        if stop == "\n":
            brackets.catch_up()
            if brackets.open_objects <= 0:
                return
        scanner.skip(stop)
        yield from scanner.blanks()
        if format.list_element.match((yield from scanner.peek(_MAX_HEAD_CHARS))):
            brackets.catch_up()
            # What looks like a call may also be an item of a list in the broken one's arguments.
            if brackets.open_lists == 0 or brackets.open_objects <= 0:
                scanner.rewind(end)
                return
