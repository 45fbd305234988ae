"""Sorts streamed text into prose and tool calls, in any format.

A call that has started cannot be taken back. So the weaker the signs of a call are, the longer it
is held back:

- After an opener, it starts as soon as its name is known.
- Without one, it has to name an offered tool, and must not stand in code.
- In the middle of a sentence, after other words in a section, or after a marker in code, it is
  first read on trial. It counts only if it is whole, and ends as a call would.
"""

import re

from kvrelay.text.parts import Part
from kvrelay.text.tools.format import Call, ToolFormat, ToolSchemas
from kvrelay.text.tools.prose import CODE_MARKS, FENCES, Place, Prose
from kvrelay.text.tools.scanner import Reading, Scanner, discard
from kvrelay.text.tools.section import Section
from kvrelay.text.tools.values import JSON

_RUNS = {"`": re.compile("`*"), "~": re.compile("~*")}
_FENCE_AND_LANGUAGE = re.compile(r"[`~a-z]*")


class ToolParser:
    """Parses the tool calls of one reply.

    With `only_at_start`, a reply that does not begin with an opener is all prose.
    """

    def __init__(
        self, format: ToolFormat, schemas: ToolSchemas, *, only_at_start: bool = False
    ) -> None:
        self._format = format
        self._schemas = schemas
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._prose = Prose(self._parts.append)
        self._awaits_closer = False  # Prose has interrupted a section, whose closer may still come.
        self._has_call = False
        self._reading = self._read_reply(only_at_start)

    def push(self, text: str) -> list[Part]:
        if self._scanner.feed(text):
            next(self._reading, None)
        return self._take_parts()

    def finish(self, *, cut_off: bool, stop: str = "") -> list[Part]:
        """Returns what was held back. `cut_off` and `stop` are those of `ReplyParser.finish`."""
        closers = (self._format.closer, self._format.call_closer)
        replaces_closer = bool(stop.strip()) and stop.strip() in closers
        self._scanner.end(cut_off=cut_off, at_closer=replaces_closer)
        next(self._reading, None)
        return self._take_parts()

    def _take_parts(self) -> list[Part]:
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
                self._prose.add_code_mark((yield from scanner.take(_RUNS[trigger[0]])))
            elif trigger == format.closer and self._awaits_closer:
                scanner.skip(trigger)
                self._awaits_closer = False
            else:
                may_begin = yield from self._may_begin_section(trigger)
                if not may_begin or not (yield from self._read_section()):
                    yield from self._pass_as_prose(trigger)
        self._prose.finish()

    def _may_begin_section(self, trigger: str) -> Reading[bool]:
        format = self._format
        place = self._prose.place
        if trigger == format.closer:
            return False
        if place == Place.CODE:
            is_marker = trigger in format.boundaries
            # A reply that has made a call gives no examples. That also keeps the time linear.
            check = self._read_calls_that_end_a_line if self._has_call else self._read_calls_in_code
            return is_marker and (yield from self._scanner.look_ahead(check()))
        if trigger in format.openers:
            return True
        if trigger == format.stray_start:
            return (yield from self._silent_section().is_at_closed_call())
        if place == Place.BETWEEN_SENTENCES:
            return True
        if trigger in format.bare_starts:
            if place == Place.EXPRESSION:
                return False
            # No index is an object, so the word before one may be a misspelled opener.
            if place == Place.WORD and not (yield from self._scanner.looking_at("{", "[{")):
                return False
        return (yield from self._scanner.look_ahead(self._read_calls_that_end_a_line()))

    def _read_section(self) -> Reading[bool]:
        section = Section(
            self._scanner, self._format, self._schemas, self._prose, self._parts.append
        )
        has_found = yield from section.read()
        if section.has_call:
            self._awaits_closer = not section.has_closer
            self._has_call = True
        return has_found

    def _read_calls_in_code(self) -> Reading[bool]:
        """Tells calls from an example of one, after which the fence closes and the reply goes on.

        A model may forget to close a fence, or put the calls that it means into one.
        """
        scanner = self._scanner
        if not (yield from self._read_calls_that_end_a_line()):
            return False
        has_closed_fence = False
        while mark := (yield from scanner.looking_at(*FENCES, *self._format.openers)):
            if mark in FENCES:  # Each call may have a fence of its own.
                has_closed_fence = True
                yield from scanner.take(_FENCE_AND_LANGUAGE)
                yield from scanner.blanks()
            elif not (yield from self._read_calls_that_end_a_line()):
                break
        return not has_closed_fence or not ((yield from scanner.peek()) or scanner.is_cut_off)

    def _read_calls_that_end_a_line(self) -> Reading[bool]:
        scanner = self._scanner
        section = self._silent_section()
        yield from section.read()
        if not section.ends_with_whole_call:
            return False
        if "\n" in (yield from scanner.blanks()) or not (yield from scanner.peek()):
            return True
        return bool((yield from scanner.looking_at(*self._format.openers)))

    def _silent_section(self) -> Section:
        return Section(self._scanner, self._format, self._schemas, Prose(discard), discard)

    def _pass_as_prose(self, trigger: str) -> Reading[None]:
        """Passes on a trigger that has begun no call. If it begins JSON, nothing in that is one."""
        scanner = self._scanner
        if trigger in self._format.bare_starts and self._prose.place != Place.CODE:
            draft = Call(self._format, self._schemas, is_marked=False)
            yield from scanner.echo(JSON.copy_value(scanner, draft), self._prose.add)
        else:
            scanner.skip(trigger)
            self._prose.add(trigger)
