"""Sorts streamed text into prose and tool calls, in any format.

A call that has started cannot be taken back. So the weaker the signs of a call are, the longer it
is held back:

- After an opener, it starts as soon as its name is known.
- Without one, it has to name an offered tool, and must not stand in code.
- In the middle of a sentence, or after other words in a section, it is first read on trial, and
  counts only if it is whole and ends as a call would.
"""

from kvrelay.text.parts import CallStart, Part
from kvrelay.text.tools.format import Call, ToolFormat, ToolSchemas
from kvrelay.text.tools.prose import CODE_MARKS, Place, Prose
from kvrelay.text.tools.recovery import SEPARATORS, skip_broken_call
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner, discard
from kvrelay.text.tools.values import JSON

# After an opener, this much text is held back, in case a call still follows.
_MAX_WORDS_CHARS = 120
_FENCES = ("```", "```json")


class ToolParser:
    """Parses the tool calls of one reply.

    With `only_at_start`, a reply that does not begin with an opener is all prose.
    """

    def __init__(
        self, format: ToolFormat, schemas: ToolSchemas, *, only_at_start: bool = False
    ) -> None:
        self._format = format
        self._schemas = schemas
        self._has_lists = format.list_element is not None
        self._call_start = format.call_opener or ("{" if self._has_lists else "")
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._prose = Prose(self._parts.append)
        # The text from here on has been neither sent nor dropped. It counts only in a section.
        self._unsent = 0
        self._blanks_before_call = ""
        self._awaits_closer = False  # Prose has interrupted a section, whose closer may still come.
        self._is_section_open = False
        self._reading = self._read_reply(only_at_start)

    def push(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        return self._resume()

    def finish(self, *, cut_off: bool, stop: str = "") -> list[Part]:
        """Returns what was held back. `cut_off` and `stop` are those of `ReplyParser.finish`."""
        closers = (self._format.closer, self._format.call_closer)
        replaces_closer = bool(stop.strip()) and stop.strip() in closers
        self._scanner.end(cut_off=cut_off and not replaces_closer)
        return self._resume()

    def _resume(self) -> list[Part]:
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def _read_reply(self, only_at_start: bool) -> Reading[None]:
        scanner = self._scanner
        format = self._format
        triggers = (*format.openers, format.closer, format.call_opener, format.stray_start)
        triggers += (*format.bare_starts, *CODE_MARKS)
        if format.is_forced:
            yield from self._read_section()
        elif only_at_start:
            self._prose.add((yield from scanner.blanks()))
            if not (yield from scanner.looking_at(*format.openers)):
                triggers = ()

        while trigger := (yield from scanner.copy_until(triggers, self._prose.add)):
            if trigger in CODE_MARKS:
                scanner.skip(trigger)
                self._prose.add_code_mark(trigger)
            elif trigger == format.closer and self._awaits_closer:
                scanner.skip(trigger)
                self._awaits_closer = False
            elif not (
                (yield from self._may_begin_section(trigger)) and (yield from self._read_section())
            ):
                yield from self._pass_as_prose(trigger)
        self._prose.finish()

    def _may_begin_section(self, trigger: str) -> Reading[bool]:
        format = self._format
        if trigger in format.openers:
            return True
        place = self._prose.place
        if trigger == format.closer or place == Place.CODE:
            return False
        if trigger == format.stray_start:
            return (yield from self._on_trial(self._is_closed_call()))
        if place == Place.BETWEEN_SENTENCES:
            return True
        if place == Place.EXPRESSION and trigger in format.bare_starts:
            return False
        return (yield from self._on_trial(self._are_calls_that_end_a_line()))

    def _pass_as_prose(self, trigger: str) -> Reading[None]:
        """Passes on a trigger that has begun no call. If it begins JSON, nothing in that is one."""
        scanner = self._scanner
        if trigger in self._format.bare_starts and self._prose.place != Place.CODE:
            yield from scanner.echo(JSON.copy_value(scanner, self._new_draft()), self._prose.add)
        else:
            scanner.skip(trigger)
            self._prose.add(trigger)

    def _read_section(self) -> Reading[bool]:
        """Reads a run of calls. If nothing there resembles a call, it reads nothing."""
        scanner = self._scanner
        format = self._format
        start = self._unsent = scanner.position
        is_marked = bool((yield from scanner.accept(*format.openers))) or format.is_forced
        self._awaits_closer = False
        fence = ""
        if self._has_lists:
            fence = yield from scanner.accept_after_blanks(*_FENCES)
            yield from scanner.accept_after_blanks("[")

        has_call = yield from self._read_call(is_marked, fence, is_expected=False)
        if not has_call and is_marked and (yield from self._skip_words()):
            has_call = yield from self._read_call(is_marked, fence, is_expected=True)
        if not has_call:
            scanner.rewind(start)
            return False
        while self._is_section_open and (
            (yield from self._accept_separator()) or (is_marked and (yield from self._skip_words()))
        ):
            if not (yield from self._read_call(is_marked, fence, is_expected=True)):
                break
        scanner.rewind(self._unsent)
        return True

    def _read_call(self, is_marked: bool, fence: str, *, is_expected: bool) -> Reading[bool]:
        """Reads a call and the closers after it. If nothing resembles one, it reads nothing.

        `is_expected` says that other calls or words of the same section have come before.
        """
        scanner = self._scanner
        start = scanner.position
        call = Call(self._format, self._schemas, is_marked=is_marked, send=self._send)
        if self._format.openers or self._has_lists:
            yield from scanner.blanks()
        call_start = scanner.position
        begins_like_call = yield from scanner.looking_at(self._call_start)
        try:
            yield from self._format.read_call(scanner, call)
            call.end()
        except MalformedError as error:
            is_in_list = is_expected and self._has_lists and scanner.position > call_start
            if not (call.name or is_in_list or (is_marked and begins_like_call)):
                scanner.rewind(start)
                return False
            yield from self._end_broken_call(call, call_start, error, fence)
        else:
            yield from self._accept_closers(fence)
        if call.has_started:
            self._awaits_closer = not scanner.text_since(call_start).endswith(self._format.closer)
        self._unsent = scanner.position
        return True

    def _end_broken_call(
        self, call: Call, call_start: int, error: MalformedError, fence: str
    ) -> Reading[None]:
        """Ends a call that has started. Any other is prose."""
        scanner = self._scanner
        fault = scanner.position if error.since is None else error.since
        # In a reply that is cut off, what looks like a later call may be a part of the string.
        if call.unsure_since is not None and scanner.may_reread and not scanner.is_cut_off:
            scanner.rewind(call.unsure_since)
        yield from skip_broken_call(scanner, self._format, call_start)
        malformed_text = scanner.text_since(min(fault, scanner.position))
        yield from self._accept_closers(fence)
        source = scanner.text_since(self._unsent)
        if call.has_started:
            call.end_broken(malformed_text, self._blanks_before_call + source)
        else:
            self._prose.add(source)

    def _accept_closers(self, fence: str = "") -> Reading[None]:
        """Reads the markers after a call, and notes whether they have closed the section."""
        scanner = self._scanner
        format = self._format
        section_closers = (format.closer, "]" if self._has_lists else "")
        closers = (format.call_closer, *section_closers, "```" if fence else "")
        self._is_section_open = True
        while closer := (yield from scanner.accept_after_blanks(*closers)):
            if closer in section_closers:
                self._is_section_open = False
            if closer == format.closer:
                return
        end = scanner.position
        yield from scanner.accept_after_blanks(*SEPARATORS)
        yield from scanner.blanks()
        if (yield from scanner.ends_within(*closers)):
            yield from scanner.copy_until((), discard)
        else:
            scanner.rewind(end)

    def _accept_separator(self) -> Reading[bool]:
        """Reads what stands between two calls, and returns whether another may follow."""
        scanner = self._scanner
        start = scanner.position
        has_separator = yield from scanner.accept_after_blanks(*SEPARATORS)
        yield from scanner.blanks()
        if (has_separator and self._has_lists) or (yield from scanner.looking_at(self._call_start)):
            return True
        scanner.rewind(start)
        return False

    def _skip_words(self) -> Reading[bool]:
        """Passes on words inside a section as prose, but only if a whole call follows them."""
        scanner = self._scanner
        if not self._call_start:
            return False
        start = scanner.position
        stops = (self._call_start, *self._format.boundaries)
        stop = yield from scanner.copy_until(stops, discard, max_chars=_MAX_WORDS_CHARS)
        if stop != self._call_start or not (yield from self._on_trial(self._is_closed_call())):
            scanner.rewind(start)
            return False
        words = scanner.text_since(start)
        self._prose.add(words.rstrip().removesuffix("[") if self._has_lists else words)
        self._unsent = scanner.position
        return True

    def _on_trial(self, check: Reading[bool]) -> Reading[bool]:
        """Runs a check that reads ahead, and goes back to where it began."""
        scanner = self._scanner
        if not scanner.may_reread:
            return False
        start = scanner.position
        try:
            has_passed = yield from check
        except MalformedError:
            has_passed = False
        scanner.rewind(start)
        return has_passed

    def _is_closed_call(self) -> Reading[bool]:
        yield from self._read_draft()
        format = self._format
        in_list = ("]", ",") if self._has_lists and not format.stray_start else ()
        closers = (format.call_closer, format.closer, *in_list)
        return bool((yield from self._scanner.accept_after_blanks(*closers)))

    def _are_calls_that_end_a_line(self) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.accept("[")
        while True:
            yield from scanner.blanks()
            yield from self._read_draft()
            yield from self._accept_closers()
            if not self._is_section_open or not (yield from self._accept_separator()):
                break
        return "\n" in (yield from scanner.blanks()) or not (yield from scanner.peek())

    def _read_draft(self) -> Reading[None]:
        draft = self._new_draft()
        yield from self._format.read_call(self._scanner, draft)
        draft.end()

    def _new_draft(self) -> Call:
        return Call(self._format, self._schemas, is_marked=False)

    def _send(self, part: Part) -> None:
        if isinstance(part, CallStart):
            self._blanks_before_call = self._prose.give_way_to_call()
        self._parts.append(part)
