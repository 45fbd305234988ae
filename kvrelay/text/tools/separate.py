"""Finds the calls in a text one by one, and leaves all that is not a valid call as text."""

import re
from collections.abc import Iterator

from kvrelay.text.tools.format import (
    CallReader,
    SeparateCalls,
    ToolCall,
    ToolSchemas,
    skip_whitespace,
)

# A read that fails may have looked at all the rest of the text. After this many, a read sees only
# the text up to the next call's start, which keeps the time in line with the length.
_MAX_FULL_FAILURES = 8

_LISTED_CALL = re.compile(
    r',\s*+(\{)\s*+"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"(?:arguments|parameters)"'
)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+(?P<closed>")?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]]")


def separate_calls(
    text: str,
    syntax: SeparateCalls,
    schemas: ToolSchemas,
    markers: tuple[str, ...],
    *,
    cut_off: bool,
) -> Iterator[ToolCall | str]:
    """Yields the calls and the text around them, in order.

    A call may be prose unless it, or the run of calls that it continues, begins with one of the
    format's `markers`. It then has to pass `counts_without_marker`.
    """
    yielded = 0  # the position up to which the text has been yielded
    next_in_run = -1  # where a call begins if it directly follows the last one
    next_element: int | None = None  # where the next call of an open list begins
    is_marked = False
    failures = 0
    match = syntax.start.search(text)
    while True:
        if next_element is not None:
            start = next_element
            is_listed = True
        elif match:
            start = match.start()
            is_listed = bool(syntax.list_start and syntax.list_start.match(text, start))
            is_marked = text.startswith(markers, start) or (is_marked and start == next_in_run)
            match = syntax.start.search(text, match.end())
        else:
            break

        found = None
        if failures < _MAX_FULL_FAILURES:
            found = _attempt(syntax.read, text, start, schemas, is_marked=is_marked)
        if found is None:
            if cut_off:  # What looks like a later call may be inside this unfinished one's value.
                break
            failures += 1
            end = match.start() if match else len(text)
            next_element = _next_element(text, start, end) if is_listed else None
            own_text = text[start : next_element or end]
            repair = syntax.repair or syntax.read
            found = _attempt(repair, own_text, 0, schemas, is_marked=is_marked)
        if found is None:
            continue

        call, length = found
        yield text[yielded:start]
        yield call
        yielded = _after_closer(text, start + length, syntax.closer)
        next_in_run = skip_whitespace(text, yielded)
        if match and match.start() < yielded:  # That start was inside one of the call's values.
            match = syntax.start.search(text, yielded)
        if not is_listed:
            next_element = None
        elif text[yielded - 1] == "," and text.startswith("{", next_in_run):
            next_element = next_in_run
        else:
            next_element = _next_element(text, start, match.start() if match else len(text))
    yield text[yielded:]


def _next_element(text: str, start: int, end: int) -> int | None:
    """Returns where the next call of the same list begins, after one at `start` that may be broken.

    An object that follows a comma is in some list. The square brackets tell whether that is the
    list of calls, or one inside a call's arguments.
    """
    position = text.index("{", start)
    depth = 0
    for candidate in _LISTED_CALL.finditer(text, position, end):
        for bracket in _BRACKET.findall(_without_strings(text[position : candidate.start()])):
            depth += 1 if bracket == "[" else -1
            if depth < 0:
                return None
        position = candidate.start(1)
        if depth == 0:
            return position
    return None


def _without_strings(text: str) -> str:
    """Leaves the text as it is if its quotes do not pair up, since its strings are then unknown."""
    quotes_pair_up = all(string["closed"] for string in _STRING.finditer(text))
    return _STRING.sub("", text) if quotes_pair_up else text


def _attempt(
    read: CallReader, text: str, start: int, schemas: ToolSchemas, *, is_marked: bool
) -> tuple[ToolCall, int] | None:
    """Returns the call at `start` and its length, or None if there is none that counts."""
    try:
        call, end = read(text, start, schemas)
    except (ValueError, RecursionError):
        return None
    return (call, end - start) if is_marked or call.counts_without_marker(schemas) else None


def _after_closer(text: str, call_end: int, closer: str) -> int:
    """Skips a closer that follows a call, or as much of one as the text still has."""
    start = skip_whitespace(text, call_end)
    following = text[start : start + len(closer)]
    return start + len(following) if following and closer.startswith(following) else call_end
