"""Finds the calls in a text one by one, and leaves all that is not a valid call as text."""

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


def separate_calls(
    text: str,
    syntax: SeparateCalls,
    schemas: ToolSchemas,
    markers: tuple[str, ...],
    *,
    cut_off: bool,
) -> Iterator[ToolCall | str]:
    """Yields the calls and the text around them, in order.

    A call that neither begins with one of the format's `markers` nor follows another call may be
    prose, so it counts only if it names a tool that was offered.
    """
    yielded = 0  # the position up to which the text has been yielded
    next_in_run = -1  # where a call begins if it directly follows the last one
    position = 0
    failures = 0
    while match := syntax.start.search(text, position):
        start = match.start()
        position = match.end()
        is_marked = start == next_in_run or text.startswith(markers, start)

        found = None
        if failures < _MAX_FULL_FAILURES:
            found = _attempt(syntax.read, text, start, schemas, is_marked=is_marked)
        if found is None:
            if cut_off:  # What looks like a later call may be inside this unfinished one's value.
                break
            failures += 1
            following = syntax.start.search(text, position)
            own_text = text[start : following.start() if following else len(text)]
            repair = syntax.repair or syntax.read
            found = _attempt(repair, own_text, 0, schemas, is_marked=is_marked)
        if found is None:
            continue

        call, length = found
        yield text[yielded:start]
        yield call
        yielded = position = _after_closer(text, start + length, syntax.closer)
        next_in_run = skip_whitespace(text, yielded)
    yield text[yielded:]


def _attempt(
    read: CallReader, text: str, start: int, schemas: ToolSchemas, *, is_marked: bool
) -> tuple[ToolCall, int] | None:
    """Returns the call at `start` and its length, or None if there is none that counts."""
    try:
        call, end = read(text, start, schemas)
    except (ValueError, RecursionError):
        return None
    return (call, end - start) if is_marked or call.name in schemas else None


def _after_closer(text: str, call_end: int, closer: str) -> int:
    """Skips a closer that follows a call, or as much of one as the text still has."""
    start = skip_whitespace(text, call_end)
    following = text[start : start + len(closer)]
    return start + len(following) if following and closer.startswith(following) else call_end
