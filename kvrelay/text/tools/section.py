"""Reads a run of calls one by one, so that a broken call costs its neighbours nothing."""

from collections.abc import Callable

from kvrelay.text.parts import CallStart, Part
from kvrelay.text.tools.format import Call, ToolFormat, ToolSchemas
from kvrelay.text.tools.prose import Prose
from kvrelay.text.tools.recovery import SEPARATORS, skip_broken_call
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner, discard

# Inside a section, this much other text is held back, in case a call still follows.
_MAX_WORDS_CHARS = 120
_FENCE = "```"


class Section:
    """The calls that begin at the scanner's position, perhaps after an opener.

    The markup around a call is dropped with it. Whatever starts no call goes to `prose`.
    """

    def __init__(
        self,
        scanner: Scanner,
        format: ToolFormat,
        schemas: ToolSchemas,
        prose: Prose,
        send: Callable[[Part], object],
    ) -> None:
        self.has_call = False  # A call has started.
        self.ends_with_whole_call = False
        self.has_closer = False
        self._scanner = scanner
        self._format = format
        self._schemas = schemas
        self._prose = prose
        self._send = send
        self._is_marked = format.is_forced
        self._is_fenced = False
        self._is_list = False
        self._is_closed = False  # by the closer, or by a list's bracket
        self._unsent = scanner.position  # The text from here on is neither sent nor dropped yet.
        self._blanks_before_call = ""

    def read(self) -> Reading[bool]:
        """Returns whether anything has resembled a call. If not, it has read nothing."""
        yield from self._read_opening()
        has_found = yield from self._read_call(may_be_prose=True)
        if not has_found and (
            (yield from self._pass_mangled_element()) or (yield from self._pass_words())
        ):
            has_found = yield from self._read_call(may_be_prose=False)
        may_go_on = has_found
        while may_go_on and not self._is_closed:
            has_next = (yield from self._accept_separator()) or (yield from self._pass_words())
            may_go_on = has_next and (yield from self._read_call(may_be_prose=False))
        self._scanner.rewind(self._unsent)
        return has_found

    def is_at_closed_call(self) -> Reading[bool]:
        """Looks ahead for a whole call to an offered tool, and for a closer after it."""
        return self._scanner.look_ahead(self._read_closed_call())

    def _read_opening(self) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.accept(*self._format.openers)):
            self._is_marked = True
        if self._format.has_lists:
            self._is_fenced = bool((yield from scanner.accept_after_blanks(_FENCE, "```json")))
            self._is_list = bool((yield from scanner.accept_after_blanks("[")))

    def _read_call(self, *, may_be_prose: bool) -> Reading[bool]:
        """Reads a call and the closers after it. If nothing resembles one, it reads nothing."""
        scanner = self._scanner
        format = self._format
        start = scanner.position
        yield from scanner.blanks()
        call_start = scanner.position
        begins_like_call = yield from scanner.looking_at(format.call_start)
        call = Call(format, self._schemas, is_marked=self._is_marked, send=self._send_part)
        try:
            yield from format.read_call(scanner, call)
            call.end()
        except MalformedError as error:
            has_read_some = scanner.position > call_start
            is_element = not may_be_prose and format.has_lists and (self._is_list or has_read_some)
            if not (call.resembles_call or is_element or (self._is_marked and begins_like_call)):
                scanner.rewind(start)
                return False
            self.ends_with_whole_call = False
            yield from self._end_broken_call(call, call_start, error)
        else:
            self.ends_with_whole_call = True
            yield from self._read_closers()
        self._unsent = scanner.position
        return True

    def _end_broken_call(self, call: Call, call_start: int, error: MalformedError) -> Reading[None]:
        """Ends a call that has started. Any other is prose."""
        scanner = self._scanner
        fault = scanner.position if error.since is None else error.since
        # In a reply that is cut off, what looks like a later call may be a part of a string.
        if call.unsure_since is not None and scanner.may_reread and not scanner.is_cut_off:
            scanner.rewind(call.unsure_since)
        yield from skip_broken_call(scanner, self._format, call_start)
        malformed_text = scanner.text_since(min(fault, scanner.position))
        yield from self._read_closers()
        source = scanner.text_since(self._unsent)
        if call.has_started:
            call.end_broken(malformed_text, self._blanks_before_call + source)
        else:
            self._prose.add(source)

    def _read_closers(self) -> Reading[None]:
        scanner = self._scanner
        format = self._format
        list_closer = "]" if format.has_lists else ""
        closers = (
            format.call_closer,
            list_closer,
            _FENCE if self._is_fenced else "",
            format.closer,
        )
        if format.has_lists:
            yield from self._accept_trailing_comma()
        while closer := (yield from scanner.accept_after_blanks(*closers)):
            if closer in (list_closer, format.closer):
                self._is_closed = True
            if closer == format.closer:
                self.has_closer = True
                return

        # The reply may also end with a separator, or be cut off inside a closer.
        end = scanner.position
        yield from scanner.accept_after_blanks(*SEPARATORS)
        yield from scanner.blanks()
        if (yield from scanner.ends_within(*closers)):
            yield from scanner.copy_until((), discard)
        else:
            scanner.rewind(end)

    def _accept_trailing_comma(self) -> Reading[None]:
        scanner = self._scanner
        start = scanner.position
        yield from scanner.accept_after_blanks(",")
        yield from scanner.blanks()
        if not (yield from scanner.looking_at("]", self._format.closer)):
            scanner.rewind(start)

    def _accept_separator(self) -> Reading[bool]:
        """Reads what stands between two calls, if another may follow."""
        scanner = self._scanner
        start = scanner.position
        has_separator = yield from scanner.accept_after_blanks(*SEPARATORS)
        if has_separator and self._format.has_lists:
            return True
        yield from scanner.blanks()
        if (yield from scanner.looking_at(self._format.call_start)):
            return True
        scanner.rewind(start)
        may_lack_separator = self._format.has_lists and self.ends_with_whole_call
        return may_lack_separator and (yield from scanner.look_ahead(self._read_whole_call()))

    def _pass_mangled_element(self) -> Reading[bool]:
        """Passes on a list's first element as prose, if it has arguments and a call follows it."""
        scanner = self._scanner
        if not self._is_list or not scanner.may_reread:
            return False
        start = scanner.position
        yield from scanner.blanks()
        is_json = (yield from scanner.peek()) == "{"
        signs = ('"arguments"',) if is_json else ("(", "=")
        ends = ("}",) if is_json else ("[", "]", ",", "\n")
        stops = (*signs, *ends, *self._format.boundaries)
        if (yield from scanner.copy_until(stops, discard, max_chars=_MAX_WORDS_CHARS)) in signs:
            yield from skip_broken_call(scanner, self._format, start)
            if (yield from scanner.accept(",")) and (yield from self.is_at_closed_call()):
                self._prose.add(scanner.text_since(self._unsent))
                self._unsent = scanner.position
                return True
        scanner.rewind(start)
        return False

    def _pass_words(self) -> Reading[bool]:
        """Passes on words inside a section or a list as prose, if a closed call follows them."""
        scanner = self._scanner
        format = self._format
        is_in_section = self._is_marked or (self._is_list and self.has_call)
        if not (is_in_section and format.call_start):
            return False
        start = scanner.position
        stops = (format.call_start, *format.boundaries)
        stop = yield from scanner.copy_until(stops, discard, max_chars=_MAX_WORDS_CHARS)
        if stop != format.call_start or not (yield from self.is_at_closed_call()):
            scanner.rewind(start)
            return False
        words = scanner.text_since(start)
        self._prose.add(words.rstrip().removesuffix("[") if format.has_lists else words)
        self._unsent = scanner.position
        return True

    def _read_whole_call(self) -> Reading[bool]:
        """Reads a call to an offered tool without sending it, or raises MalformedError."""
        call = Call(self._format, self._schemas, is_marked=False)
        yield from self._scanner.blanks()
        yield from self._format.read_call(self._scanner, call)
        call.end()
        return True

    def _read_closed_call(self) -> Reading[bool]:
        format = self._format
        yield from self._read_whole_call()
        closers = (format.call_closer, format.closer)
        # Outside a section, a comma or a bracket would only show that the text is JSON.
        is_in_section = self._is_marked or self._is_list or self.has_call
        in_list = (",", "]") if format.has_lists and is_in_section else ()
        return bool((yield from self._scanner.accept_after_blanks(*closers, *in_list)))

    def _send_part(self, part: Part) -> None:
        if isinstance(part, CallStart):
            self.has_call = True
            self._blanks_before_call = self._prose.give_way_to_call()
        self._send(part)
